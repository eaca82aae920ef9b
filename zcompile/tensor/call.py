"""This module describes one call of an operator that has sharded tensors among its arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

from torch import Tensor

from zcompile.ops.traits import Operator, replace
from zcompile.runtime.state import Shard
from zcompile.tensor.subclass import ShardedTensor, shard_of

_covered = attrgetter("_covers")
_ONLY_SHARDED = frozenset([ShardedTensor])


class Call:
    """This is one call of an operator, with the sharded tensors among its arguments.

    A step makes thousands of calls, so a `Call` computes only what its operator's handlers need: `shards` is set only
    if the operator may run on local shards, and `targets` only if the operator writes.
    """

    __slots__ = ("_bound", "args", "covers_all", "kwargs", "operator", "sharded", "shards", "targets")

    def __init__(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator = operator
        self.args = args
        self.kwargs = kwargs
        self._bound: dict[str, Any] | None = None
        self.sharded = sharded_in((*args, *kwargs.values()) if kwargs else args)
        # If this is True, every sharded argument is known to cover its shard, so none is a view, a cast or traced.
        self.covers_all = False
        if operator.may_run_on_shards:
            self.shards: list[Shard] = list(map(_covered, self.sharded))
            self.covers_all = all(self.shards)
            if not self.covers_all:
                self.shards = list(map(shard_of, self.sharded))
        if operator.written:
            self.targets = sharded_in(
                args[:1] if operator.writes_only_first else map(self.bound.get, operator.written_in_order)
            )

    @property
    def bound(self) -> dict[str, Any]:
        """All the arguments, by name."""
        if self._bound is None:
            self._bound = self.operator.bind(self.args, self.kwargs)
        return self._bound

    def run(self, bound: dict[str, Any]) -> Any:
        """Call the operator with other arguments in the same places."""
        return self.operator.call(bound, len(self.args))

    def run_on(self, stand_in: Callable[[Any], Any]) -> Any:
        """Call the operator with `stand_in(tensor)` in place of each sharded tensor.

        If the operator returns a stand-in, the result has the original sharded tensor in its place.
        """
        return self.operator.call_through(self.bound, len(self.args), stand_in, ShardedTensor)


def sharded_in(values: Iterable[Any]) -> list[ShardedTensor]:
    found: list[ShardedTensor] = []
    for value in values:
        if isinstance(value, ShardedTensor):
            found.append(value)
        elif type(value) is not Tensor and isinstance(value, (list, tuple)):
            found += value if _ONLY_SHARDED.issuperset(map(type, value)) else sharded_in(value)
    return found


def replace_sharded(value: Any, change: Callable[[Any], Any]) -> Any:
    return replace(value, change, ShardedTensor)
