"""One call of an operator that has sharded tensors among its arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from zcompile.ops.traits import Operator, replace
from zcompile.tensor.subclass import ShardedTensor


class Call:
    def __init__(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        self.bound = operator.bind(args, kwargs)  # all arguments, by name
        self.sharded = list(sharded_in(list(self.bound.values())))
        self.targets = list(sharded_in([self.bound.get(name) for name in operator.written]))  # those that it writes

    def run(self, bound: dict[str, Any]) -> Any:
        """Call the operator with other arguments in the same places."""
        return self.operator.call(bound, len(self.args))

    def run_on(self, stand_in: Callable[[Any], Any]) -> Any:
        """Call it on a stand-in for each sharded tensor. A stand-in that it returns becomes its original again."""
        return self.operator.call_through(self.bound, len(self.args), stand_in, ShardedTensor)


def sharded_in(value: Any) -> Iterator[ShardedTensor]:
    if isinstance(value, ShardedTensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from sharded_in(item)


def replace_sharded(value: Any, change: Callable[[Any], Any]) -> Any:
    return replace(value, change, ShardedTensor)
