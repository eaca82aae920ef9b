"""Whole gradients that are this rank's alone, and wait for a later backward pass or for the fence."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.runtime.state import ModelState, ShardedParam


class HeldGradients:
    """A held gradient that is *shown* is the weight's `.grad`, which the user may change.

    As under DDP it then includes the average of earlier passes. The owners have that already, so it is taken out again.
    """

    def __init__(self) -> None:
        self.grads: dict[ShardedParam, Tensor] = {}
        self.shown: dict[ShardedParam, Tensor | None] = {}  # with the average that each includes
        self.partial: weakref.WeakSet[ShardedParam] = weakref.WeakSet()  # If shown, these lack a part that was sent.
        self.kept: dict[ShardedParam, Any] = {}  # weakly, the plain tensors that `.grad` has been since the fence

    def add(self, weight: ShardedParam, grad: Tensor) -> Tensor:
        """This may write to `grad`."""
        if (held := self.grads.get(weight)) is not None:
            return held.add_(grad)
        held = grad.to(weight.grad_dtype).contiguous()
        held = self.grads[weight] = held.detach() if compat.tensors.is_view(held) else held
        return held

    def has(self, weight: ShardedParam) -> bool:
        """Whether `take` would add anything to a gradient of `weight`."""
        return weight in self.grads or self.shown.get(weight) is not None

    def take(self, weight: ShardedParam, grad: Tensor | None) -> Tensor | None:
        """What to send for `weight`, given its latest gradient."""
        held, average = self.grads.pop(weight, None), self.shown.pop(weight, None)
        total = grad if held is None else held if grad is None else held.add_(grad)
        if average is None:
            return total
        return -average if total is None else total - average

    # DDP averages into the very tensor that `.grad` was, and the user may have kept that.

    def note_kept(self, weight: ShardedParam, own: Tensor) -> None:
        if own.layout == torch.strided and not compat.tensors.is_view(own):
            self.kept.setdefault(weight, weakref.WeakValueDictionary())[id(own)] = own

    def await_average(self, model: ModelState, fence: Callable[[str], None]) -> None:
        """At the end of a backward pass outside `no_sync`."""
        for weight in [weight for weight in self.kept if weight.model is model]:
            if weight in self.grads:
                self.grads[weight] = self.grads[weight].detach()
            for tensor in self.kept[weight].values():
                tensor._sync_grads = functools.partial(fence, f"using the gradient of {weight.name}")
                tensor.__class__ = _Sent

    def release(self, weight: ShardedParam) -> list[Tensor]:
        """Forget the kept tensors. Returns those that were awaiting the average, as plain tensors again."""
        return [_plain_again(tensor) for tensor in list(self.kept.pop(weight, {}).values()) if type(tensor) is _Sent]


class _Sent(Tensor):
    """Its next use after the backward pass is a read of the average."""

    _sync_grads: Callable[[], None]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if compat.autograd.backward_id() is not None:
            with compat.tensors.without_torch_function():
                return func(*args, **kwargs or {})
        compat.tensors.map_tensors(_arrive, (args, kwargs))
        return func(*args, **kwargs or {})


def _arrive(tensor: Any) -> None:
    if type(tensor) is _Sent:
        tensor._sync_grads()
    if type(tensor) is _Sent:
        _plain_again(tensor)


def _plain_again(tensor: Any) -> Tensor:
    tensor.__class__ = Tensor
    del tensor._sync_grads
    return tensor
