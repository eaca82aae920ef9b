"""This module stores values other than dense tensors, in such a way that reading them runs no code."""

from __future__ import annotations

import argparse
import importlib.util
import io
import pickle
import re
from typing import Any

import torch

from zcompile.errors import CheckpointError


def to_bytes(key: str, value: Any) -> bytes:
    """Serialize `value`. It is read back at once, so that a save never succeeds where its load would fail."""
    stream = io.BytesIO()
    try:
        torch.save(value, stream)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise CheckpointError(f"{key} cannot be saved: {error}") from error
    from_bytes(key, stream.getvalue())
    return stream.getvalue()


def from_bytes(key: str, data: bytes) -> Any:
    try:
        with allowing(plain_classes()):
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{key} holds {refused_in(error)}, and reading that could run code. "
            "Use tensors, arrays, numbers, strings and containers of them, such as an object's state_dict(); "
            "or allow its class with torch.serialization.add_safe_globals."
        ) from error


def refused_in(error: pickle.UnpicklingError) -> str:
    found = re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", str(error))
    return found[found.lastindex or 0] if found else "an object"


def allowing(items: list[Any]) -> torch.serialization.safe_globals:
    """Return a context in which `torch.load` allows `items`. What the user has allowed stays allowed afterwards."""
    known = torch.serialization.get_safe_globals()
    return torch.serialization.safe_globals([item for item in items if item not in known])


def plain_classes() -> list[Any]:
    """Return the classes that are safe to load because they only hold data."""
    return [argparse.Namespace, *_numpy_globals()]


def _numpy_globals() -> list[Any]:
    if not importlib.util.find_spec("numpy"):
        return []
    import numpy

    makers: list[Any] = [numpy.empty(0).__reduce__()[0], numpy.float64(0).__reduce__()[0]]
    named = [(maker, f"numpy.{core}.multiarray.{maker.__name__}") for maker in makers for core in ("core", "_core")]
    return [*named, numpy.ndarray, numpy.dtype, *{type(numpy.dtype(code)) for code in "?bBhHiIlLqQefdFD"}]
