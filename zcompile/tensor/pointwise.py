"""The quick way through an optimizer step: a pointwise operator whose tensors are all whole and laid out alike.

It gives what `writing` would, at a fraction of the cost in Python.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.ops.traits import UNSCALE, Operator
from zcompile.runtime.state import Shard
from zcompile.tensor.subclass import ShardedTensor, wrap

_BOOKKEEPING = {"zero_", "_foreach_zero_", UNSCALE}


class _Unlike(Exception):
    """The arguments need the general way."""


def on_rows(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The operator's result, or NotImplemented."""
    listed = operator.listwise
    firsts = args[0] if listed else args[:1]
    likes: list[Any] = [getattr(tensor, "_covers", None) for tensor in firsts]
    if not likes or None in likes or operator.name in _BOOKKEEPING or not _is_plain_step(likes[0], operator, kwargs):
        return NotImplemented
    try:
        plain = [_rows_of_list(arg, likes) if type(arg) is list else _rows(arg, likes[0], listed) for arg in args]
    except _Unlike:
        return NotImplemented
    written = [arg for name, arg in zip(operator.arguments, args) if name in operator.written]
    targets = [tensor for arg in written for tensor in arg] if listed else written
    if any(type(tensor) is not ShardedTensor for tensor in targets):
        return NotImplemented
    if not written and torch.is_grad_enabled():
        return NotImplemented
    result = operator.op(*plain, **kwargs)
    for tensor in targets:
        tensor._covers.note_write(tensor._versioned)
        tensor._covers.edits = ()
    if written:
        return None if listed else args[0]
    made = [wrap(like.team.state_like(like, rows)) for like, rows in zip(likes, result if listed else [result])]
    return made if listed else made[0]


def _is_plain_step(like: Any, operator: Operator, kwargs: dict[str, Any]) -> bool:
    team = like.team
    if team.inbox.dirty or not team.section or not team.section.frame:
        return False
    if compat.backward_id() is not None or torch.is_inference_mode_enabled():
        return False
    return all(
        _is_scalar(value) or value is torch.preserve_format for value in kwargs.values()
    ) and operator.written.isdisjoint(kwargs)


def _is_scalar(value: Any) -> bool:
    return value is None or isinstance(value, int | float) or (type(value) is Tensor and not value.ndim)


def _rows(value: Any, like: Any, scalars_only: bool = False) -> Any:
    shard: Shard | None = getattr(value, "_covers", None)
    if like.on_host or (shard and shard.on_host):
        raise _Unlike
    if shard and not scalars_only and shard.team is like.team and shard.layout.shape == like.layout.shape != ():
        return shard.local
    if _is_scalar(value):
        return value
    raise _Unlike


def _rows_of_list(values: list[Any], likes: list[Any]) -> list[Any]:
    if len(values) not in (0, len(likes)) or likes[0].team is not likes[-1].team:
        raise _Unlike
    return [_rows(value, like) for value, like in zip(values, likes)]
