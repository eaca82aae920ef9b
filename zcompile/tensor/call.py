"""One call of an operator that has sharded tensors among its arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from zcompile.ops.traits import Operator, replace
from zcompile.tensor.subclass import ShardedTensor, shard_of


class Call:
    def __init__(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        self.bound = operator.bind(args, kwargs)  # all arguments, by name
        self.sharded = sharded_in(self.bound.values())
        self.targets = sharded_in([self.bound.get(name) for name in operator.written])  # those that it writes
        self.shards = [tensor._covers or shard_of(tensor) for tensor in self.sharded]

    def run(self, bound: dict[str, Any]) -> Any:
        """Call the operator with other arguments in the same places."""
        return self.operator.call(bound, len(self.args))

    def run_on(self, stand_in: Callable[[Any], Any]) -> Any:
        """Call it on a stand-in for each sharded tensor. A stand-in that it returns becomes its original again."""
        return self.operator.call_through(self.bound, len(self.args), stand_in, ShardedTensor)


def sharded_in(values: Iterable[Any]) -> list[ShardedTensor]:
    found = []
    for value in values:
        if isinstance(value, ShardedTensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += sharded_in(value)
    return found


def replace_sharded(value: Any, change: Callable[[Any], Any]) -> Any:
    return replace(value, change, ShardedTensor)
