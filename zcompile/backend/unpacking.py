"""This module replaces each wrapper weight among a graph's inputs with the weight's parts.

The graph then rebuilds the wrapper from those parts. `tensor/packed.py` defines wrapper weights and parts.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from zcompile import compat
from zcompile.tensor import packed
from zcompile.tensor.subclass import is_wrapper_weight, weight_of


def has_wrappers(inputs: Sequence[Any]) -> bool:
    return any(map(_is_wrapper, inputs))


def unpacked(graph_module: fx.GraphModule, inputs: Sequence[Any]) -> tuple[fx.GraphModule, Callable[..., list[Any]]]:
    """Return the new graph, and a function that makes its inputs from the old one's."""
    copied = compat.dynamo.copy_graph(graph_module)
    wrappers = {}
    graph = copied.graph
    for place, (old, value) in enumerate(zip(graph.find_nodes(op="placeholder"), inputs)):
        if _is_wrapper(value):
            names = wrappers[place] = list(packed.places(value))
            fake = compat.dynamo.traced_value(old)
            new = [
                compat.dynamo.add_input(graph, f"{old.name}_{name}", getattr(fake, name), before=old) for name in names
            ]
            position = {node: index for index, node in enumerate(graph.nodes)}
            if old.users:
                with graph.inserting_before(min(old.users, key=position.__getitem__)):
                    old.replace_all_uses_with(graph.call_function(_rebuilder(value, names), tuple(new)))
            graph.erase_node(old)
    copied.recompile()
    return copied, functools.partial(_unpack, wrappers)


def _is_wrapper(value: Any) -> bool:
    return is_wrapper_weight(value) and weight_of(value) is not None


def _rebuilder(wrapper: Any, names: list[str]) -> Callable[..., Tensor]:
    kind = type(wrapper)
    geometry = (wrapper.__tensor_flatten__()[1], wrapper.shape, wrapper.stride())

    def rebuild(*values: Tensor) -> Tensor:
        return kind.__tensor_unflatten__(dict(zip(names, values)), *geometry)

    return rebuild


def _unpack(wrappers: dict[int, list[str]], *args: Any) -> list[Any]:
    values: list[Any] = []
    for place, value in enumerate(args):
        values += [getattr(value, name) for name in wrappers[place]] if place in wrappers else [value]
    return values
