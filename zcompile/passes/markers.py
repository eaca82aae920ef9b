"""This module marks where a graph reads each weight and yields each gradient, in a form that AOTAutograd can split.

The graph gets two new inputs in place of its parameters: a `handle` that names the weights, and an `anchor` that
links the graph to them in autograd. The markers never run: scheduling replaces them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from zcompile import compat
from zcompile.ops.library import define, fake_weight, library
from zcompile.options import narrower


def _unscheduled(*args: Any) -> Tensor:
    raise RuntimeError("A zcompile graph was run without being scheduled: its post-grad pass was switched off.")


def _fake_gradient(grad: Tensor, handle: Tensor, index: int) -> Tensor:
    return grad.new_empty((), dtype=torch.float32)


weight = define(
    "weight(Tensor handle, int index, int[] size, ScalarType dtype, Device device) -> Tensor", _unscheduled, fake_weight
)
gradient = define("gradient(Tensor grad, Tensor handle, int index) -> Tensor", _unscheduled, _fake_gradient)


class _Tracked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, handle: Tensor, index: int, sum_dtype: torch.dtype, *read: Any) -> Tensor:
        ctx.marker = (handle, index)
        ctx.sum_dtype = sum_dtype
        return _read(handle, index, anchor.device, *read)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return gradient(grad.to(narrower(grad.dtype, ctx.sum_dtype)), *ctx.marker), *[None] * 6


def _read(
    handle: Tensor, index: int, device: torch.device, size: list[int], stride: list[int], dtype: torch.dtype
) -> Tensor:
    value = weight(handle, index, size, dtype, device)
    if list(value.stride()) == list(stride):
        return value
    order = sorted(range(len(size)), key=lambda dim: -stride[dim])
    return value.permute(order).contiguous().permute([order.index(dim) for dim in range(len(size))])


def _parameter(
    anchor: Tensor, handle: Tensor, index: int, size: list[int], stride: list[int],
    dtype: torch.dtype, sum_dtype: torch.dtype, trainable: bool,
) -> Tensor:  # fmt: skip
    if not trainable:
        return _read(handle, index, anchor.device, size, stride, dtype)
    with torch.enable_grad():  # A parameter requires grad even if its first use is under no_grad.
        return _Tracked.apply(anchor, handle, index, sum_dtype, size, stride, dtype)


# `parameter` is an operator, because torch's compile cache refuses graphs that call unknown Python functions.
library.define(
    "parameter(Tensor anchor, Tensor handle, int index, int[] size, int[] stride, ScalarType dtype, "
    "ScalarType sum_dtype, bool trainable) -> Tensor"
)
library.impl("parameter", _parameter, "CompositeImplicitAutograd")


class Param(NamedTuple):
    """A `Param` is a sharded parameter among the inputs of Dynamo's graph."""

    position: int
    like: Tensor  # This tensor has the parameter's shape, strides and dtype.
    sum_dtype: torch.dtype
    trainable: bool
    # This rebuilds the wrapper tensor that the model holds, if it holds one.
    rebuild: Callable[[Tensor], Tensor] | None


def mark_parameters(
    graph_module: fx.GraphModule, params: Sequence[Param], anchor: Tensor, handle: Tensor
) -> fx.GraphModule:
    """Return a copy of Dynamo's graph that takes `anchor` and `handle`, and then its inputs other than `params`."""
    marked = compat.dynamo.copy_graph(graph_module)
    graph = marked.graph
    inputs = graph.find_nodes(op="placeholder")
    position = {node: index for index, node in enumerate(graph.nodes)}
    outside = _outside_transforms(graph)
    new = [compat.dynamo.add_input(graph, "handle", handle), compat.dynamo.add_input(graph, "anchor", anchor)][::-1]
    for index, param in enumerate(params):
        old = inputs[param.position]
        if old.users:
            # Autograd runs nodes in reverse order of creation, so this yields each gradient as early as can be.
            with graph.inserting_before(outside[min(old.users, key=position.__getitem__)]):
                geometry = (list(param.like.shape), list(param.like.stride()), param.like.dtype)
                args: Any = (*new, index, *geometry, param.sum_dtype, param.trainable)
                read = graph.call_function(torch.ops.zcompile.parameter.default, args)
                if param.rebuild:
                    read = graph.call_function(param.rebuild, (read,))
                old.replace_all_uses_with(read)
        graph.erase_node(old)
    marked.recompile()
    return marked


def _outside_transforms(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Map each node to itself, or to the start of the outermost `torch.func` transform around it."""
    starts = {}
    depth = 0
    start = None
    for node in graph.nodes:
        starts[node] = start = start if depth else node
        depth += compat.dynamo.enters_transform(node) - compat.dynamo.leaves_transform(node)
    return starts  # type: ignore[return-value]
