"""A model's state under the names that the plain model has."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from zcompile import compat
from zcompile.tensor import packed, sources
from zcompile.tensor.subclass import is_wrapper_weight, weight_of


def model_state(model: nn.Module) -> dict[str, Any]:
    """Its parameters and buffers themselves, not copies."""
    return {compat.dynamo.plain_key(key): value for key, value in model.state_dict(keep_vars=True).items()}


def stored_state(model: nn.Module) -> dict[str, Any]:
    """The same, with the parts of each wrapper weight in its place."""
    return in_parts(model_state(model))


def in_parts(state_dict: dict[str, Any]) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for key, value in state_dict.items():
        parts = packed.parts(value) if is_wrapper_weight(value) else {}
        state |= {f"{key}.{name}": part for name, part in parts.items()} or {key: value}
    return state


def require_filled(model: nn.Module) -> None:
    """No file may lack a value that the user has given a weight."""
    sources.check()
    for sharded in dict.fromkeys(weight.model for param in model.parameters() if (weight := weight_of(param))):
        sharded.require_initialized()


def ties(state: dict[str, Any]) -> dict[str, str]:
    """For each further name of a tensor, its first one."""
    first: dict[int, str] = {}
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    return {key: name for key, value in tensors.items() if (name := first.setdefault(id(value), key)) != key}


def is_a(model: nn.Module, kind: str) -> bool:
    """By the name of a class, whose library need not be installed. A wrapper may show its attributes too."""
    return any(cls.__name__ == kind for cls in type(model).__mro__)
