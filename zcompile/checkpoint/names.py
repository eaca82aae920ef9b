"""This module lists a model's state under the names that the unsharded, uncompiled model has."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from zcompile import compat
from zcompile.tensor import packed, sources
from zcompile.tensor.subclass import is_wrapper_weight, weight_of


def model_state(model: nn.Module) -> dict[str, Any]:
    """Return the model's parameters and buffers themselves, not copies."""
    return {compat.dynamo.plain_key(key): value for key, value in model.state_dict(keep_vars=True).items()}


def stored_state(model: nn.Module) -> dict[str, Any]:
    """Return `model_state`, with each wrapper weight, such as a quantized tensor, replaced by its inner tensors."""
    return in_parts(model_state(model))


def in_parts(state_dict: dict[str, Any]) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for key, value in state_dict.items():
        parts = packed.parts(value) if is_wrapper_weight(value) else {}
        state |= {f"{key}.{name}": part for name, part in parts.items()} or {key: value}
    return state


def require_filled(model: nn.Module) -> None:
    """Raise if a weight has no values yet, or lacks a value that the user has given it."""
    sources.check()
    for sharded in dict.fromkeys(weight.model for param in model.parameters() if (weight := weight_of(param))):
        sharded.require_initialized()


def ties(state: dict[str, Any]) -> dict[str, str]:
    """Map each additional name of a tensor to its first name."""
    first: dict[int, str] = {}
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    return {key: name for key, value in tensors.items() if (name := first.setdefault(id(value), key)) != key}


def is_a(model: nn.Module, kind: str) -> bool:
    """Say whether `model` is an instance of the class named `kind`, whose library need not be installed.

    Testing for an attribute would not work, because a wrapper forwards attribute access to the model inside it.
    """
    return any(cls.__name__ == kind for cls in type(model).__mro__)
