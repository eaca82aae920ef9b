"""This module groups gradients into buckets in the order that they are computed, and reduces each when it is ready."""

from __future__ import annotations

from collections import Counter

import torch
from torch import fx

from zcompile.ops import library
from zcompile.passes import markers
from zcompile.passes.nodes import add_call, add_copy, base, calls, nbytes, positions, readers, token_node, viewed
from zcompile.passes.plan import Plan
from zcompile.planning.buckets import cut


def place_reductions(graph: fx.Graph, plan: Plan) -> fx.Graph:
    found = calls(graph, markers.gradient)
    if not found:
        return graph
    token = token_node(graph, found[0].all_input_nodes[1])
    token.meta["zcompile_gradients"] = Counter(marker.args[2] for marker in found)
    position = positions(graph)
    for marker in found:
        _hoist(marker, position, token)
    hoisted = calls(graph, markers.gradient)
    for bucket in cut(hoisted, [nbytes(marker.all_input_nodes[0]) for marker in hoisted], plan.buckets.gradient_bytes):
        with graph.inserting_before(bucket[-1]):
            grads = [_unshared(graph, marker) for marker in bucket]
            node = add_call(graph, library.reduce_scatter, (token, -1, grads))
        node.meta["zcompile_indices"] = tuple(marker.args[2] for marker in bucket)
        node.meta["zcompile_dtypes"] = tuple(grad.meta["val"].dtype for grad in grads)
    _drop_markers(graph, found)
    return graph


def _hoist(marker: fx.Node, position: dict[fx.Node, int], token: fx.Node) -> None:
    """Move a marker, and the views that lead to it, up to where its gradient is computed."""
    chain = [marker.all_input_nodes[0]]
    while source := viewed(chain[-1]):
        chain.append(source)
    after, *views = reversed(chain)
    if position[after] > position[token] and all(len(view.all_input_nodes) == 1 for view in views):
        for node in (*views, marker):
            after.append(node)
            after = node


def _unshared(graph: fx.Graph, marker: fx.Node) -> fx.Node:
    """Return a gradient that nothing else reads, copying it if needed.

    The reduction uses the gradient's own memory, and is still running after the `reduce_scatter` node has returned.
    """
    grad = marker.all_input_nodes[0]
    if base(grad).op == "call_function" and set(readers(base(grad))) == {marker}:
        return grad
    return add_copy(graph, grad)


def _drop_markers(graph: fx.Graph, found: list[fx.Node]) -> None:
    """Remove the markers. Autograd summed their results as the anchor's gradient, which nothing needs."""
    doomed = set(found)
    pending = list(found)
    while pending:
        for user in pending.pop().users:
            if user.op != "output" and user not in doomed:
                doomed.add(user)
                pending.append(user)
    output = graph.output_node()
    position = positions(graph)
    ordered = sorted(doomed, key=position.__getitem__, reverse=True)
    for total in (node for node in ordered if output in node.users):
        value = total.meta["val"]
        with graph.inserting_before(output):
            zero = add_call(graph, torch.ops.aten.full.default, ([], 0.0), value)
        zero.kwargs = {"dtype": value.dtype, "device": value.device}
        output.replace_input_with(total, zero)
    for node in ordered:
        graph.erase_node(node)
