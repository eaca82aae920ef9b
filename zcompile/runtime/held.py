"""Whole gradients that are this rank's alone, and wait for a later backward pass or for the fence."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.runtime.state import Shard, ShardedParam


class HeldGradients:
    """A held gradient that is *shown* is the weight's `.grad`, which the user may change.

    As under DDP it then includes the average of earlier passes. The owners have that already, so it is taken out again.
    """

    def __init__(self) -> None:
        self.grads: dict[ShardedParam, Tensor] = {}
        self.shown: dict[ShardedParam, Tensor | None] = {}  # with the average that each includes

    def add(self, weight: ShardedParam, grad: Tensor) -> Tensor:
        """This may write to `grad`."""
        if (held := self.grads.get(weight)) is not None:
            return held.add_(grad)
        held = self.grads[weight] = grad.to(weight.shard.local.dtype).contiguous()
        return held

    def take(self, weight: ShardedParam, grad: Tensor | None) -> Tensor | None:
        """What to send for `weight`, given its latest gradient."""
        held, average = self.grads.pop(weight, None), self.shown.pop(weight, None)
        total = grad if held is None else held if grad is None else held.add_(grad)
        if average is None:
            return total
        return -average if total is None else total - average


# DDP averages into the very tensor that `.grad` was, and the user may have kept that.


class _Sent(Tensor):
    """Its next use after the backward pass is a read of the average."""

    _fence: Callable[[], None]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if compat.backward_id() is not None:
            with compat.without_torch_function():
                return func(*args, **kwargs or {})
        compat.map_tensors(_arrive, (args, kwargs))
        return func(*args, **kwargs or {})


def await_average(weight: ShardedParam, fence: Callable[[], None]) -> None:
    for tensor in _kept(weight):
        tensor.__class__, tensor._fence = _Sent, fence


def point_at_average(weight: ShardedParam, wrap: Callable[[Shard], Tensor]) -> None:
    assert weight.grad is not None
    for tensor in forget_kept(weight):
        compat.become(tensor, wrap(weight.grad))


def forget_kept(weight: ShardedParam) -> list[Tensor]:
    kept, weight.shown_as = _kept(weight), {}
    for tensor in kept:
        tensor.__class__ = Tensor
        vars(tensor).pop("_fence", None)
    return kept


def _kept(weight: ShardedParam) -> list[Any]:
    alive = [tensor for ref in weight.shown_as.values() if type(tensor := ref()) in (Tensor, _Sent)]
    with compat.without_torch_function():
        return [t for t in alive if t is not None and t.layout == torch.strided and not compat.is_view(t)]


def _arrive(tensor: Any) -> None:
    if type(tensor) is _Sent:
        tensor.__class__ = Tensor  # type: ignore[assignment]
        vars(tensor).pop("_fence")()
