"""This module has small tools for FX nodes that the passes share."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from zcompile import compat
from zcompile.ops import library
from zcompile.ops.traits import describe

_CHEAP = {
    "convert_element_type",
    "_to_copy",
    "clone",
    "full",
    "iota",
    "cat",
    "slice_scatter",
    "constant_pad_nd",
    "gather",
}


def calls(graph: fx.Graph, target: Any) -> list[fx.Node]:
    return list(graph.find_nodes(op="call_function", target=target))


def positions(graph: fx.Graph) -> dict[fx.Node, int]:
    return {node: index for index, node in enumerate(graph.nodes)}


def add_call(graph: fx.Graph, target: Any, args: tuple[Any, ...], value: Any = None) -> fx.Node:
    node = graph.call_function(target, args)
    node.meta["val"] = value
    return node


def add_copy(graph: fx.Graph, source: fx.Node) -> fx.Node:
    with compat.tensors.fake_mode_of(source.meta["val"]):
        return add_call(graph, torch.ops.aten.clone.default, (source,), source.meta["val"].clone())


def nbytes(node: fx.Node) -> int:
    """Return the size of a weight or a gradient, which is never symbolic."""
    value: Tensor = node.meta["val"]
    return int(value.numel()) * value.dtype.itemsize


def name_of(node: fx.Node) -> str:
    return node.target.overloadpacket.__name__ if isinstance(node.target, compat.tensors.OpOverload) else ""


def is_pointwise(node: fx.Node) -> bool:
    """Say whether Inductor can fuse `node` into the nodes that read it."""
    return isinstance(node.target, compat.tensors.OpOverload) and (
        torch.Tag.pointwise in node.target.tags or name_of(node) in _CHEAP
    )


def viewed(node: fx.Node) -> fx.Node | None:
    """Return the node that `node` is a view of, or None if `node` is not a view."""
    source = node.args[0] if node.op == "call_function" and node.args else None
    if not isinstance(source, fx.Node):
        return None
    if node.target is operator.getitem:
        return source if viewed(source) else None
    if isinstance(node.target, compat.tensors.OpOverload):
        described = describe(node.target)
        return source if described.view or described.name == "_unsafe_view" else None
    return None


def base(node: fx.Node) -> fx.Node:
    """Return the node that owns the memory of `node`."""
    while source := viewed(node):
        node = source
    return node


def aliases(node: fx.Node) -> Iterator[fx.Node]:
    """Yield `node` and all views of it."""
    yield node
    for user in node.users:
        if viewed(user) is node:
            yield from aliases(user)


def readers(node: fx.Node) -> list[fx.Node]:
    """Return the nodes that need the memory of `node`."""
    return [user for alias in aliases(node) for user in alias.users if viewed(user) is not alias]


def token_node(graph: fx.Graph, handle: fx.Node) -> fx.Node:
    """Return the graph's one `begin` node, and create it if there is none yet."""
    for node in calls(graph, library.begin):
        return node
    first = next(node for node in graph.nodes if node.op != "placeholder")
    # Inductor may put constants among the inputs.
    for node in [node for node in graph.nodes if node.op == "placeholder"]:
        first.prepend(node)
    with graph.inserting_before(first):
        with compat.tensors.fake_mode_of(handle.meta["val"]):
            value = handle.meta["val"].new_empty(1)
        return add_call(graph, library.begin, (handle, "", "", []), value)
