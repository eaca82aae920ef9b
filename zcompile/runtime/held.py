"""Whole gradients that are this rank's alone, and wait for a later backward pass or for the fence."""

from __future__ import annotations

from torch import Tensor

from zcompile.runtime.state import ShardedParam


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
