"""This module keeps `.grad` as None for weights that a loss on a block's captured outputs does not reach.

A block's graph may return its router's logits beside its own result. If only those logits get a gradient, the backward
graph still runs in full, on zeros. A *late weight* is one that the graph first reads after it has computed all captured
outputs, so only the block's own result can give it a gradient.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from zcompile import compat

# A time is a node's position in its graph, after the positions of the checkpoints that it is nested in.
_Time = tuple[float, ...]


def watch(compiled: Callable[..., Any], graph_module: fx.GraphModule, places: list[int]) -> Callable[..., Any]:
    """Wrap `compiled`, a block's graph whose weights were the inputs at `places`, if any of them are late."""
    first_reads, made = _times(graph_module)
    results = graph_module.graph.output_node().args[0]
    values = [isinstance(node, fx.Node) and compat.dynamo.traced_value(node) for node in results]  # type: ignore[union-attr]
    floats = [n for n, value in enumerate(values) if isinstance(value, Tensor) and value.is_floating_point()]
    if len(floats) < 2:
        return compiled
    *_, last_captured, own = sorted(floats, key=made.__getitem__)
    late = frozenset(index for index, place in enumerate(places) if first_reads[place] > made[last_captured])
    return functools.partial(_run, compiled, own, late)


def _run(compiled: Callable[..., Any], own: int, late: frozenset[int], anchor: Tensor, *args: Any) -> Any:
    results = compiled(anchor, *args)
    node: Any = anchor.grad_fn
    if node is not None and results[own].requires_grad:
        reached: set[int | None] = set()  # These backward passes have given the block's own result a gradient.
        results[own].register_hook(lambda grad: None if grad is None else reached.add(compat.autograd.backward_id()))
        node.unreached = lambda: frozenset() if compat.autograd.backward_id() in reached else late
    return results


def _times(graph_module: Any) -> tuple[list[_Time], list[_Time]]:
    """Return when the graph first reads each of its inputs, and when it has computed each of its results."""
    graph = graph_module.graph
    first_reads: dict[Any, _Time] = {}
    made: dict[Any, _Time] = {}
    inner_results: dict[fx.Node, list[_Time]] = {}
    for position, node in enumerate(graph.nodes):
        made[node] = (position,)
        reads = [(source, made[node]) for source in node.all_input_nodes]
        if getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
            inner_reads, results = _times(graph_module.get_submodule(node.args[0].target))
            reads = [(source, (position, *time)) for source, time in zip(node.args[1:], inner_reads)]
            inner_results[node] = [(position, *time) for time in results]
        elif node.target is operator.getitem and node.args[0] in inner_results:
            made[node] = inner_results[node.args[0]][node.args[1]]
        for source, time in reads:
            first_reads[source] = min(time, first_reads.get(source, time))
    inputs = graph.find_nodes(op="placeholder")
    outputs = compat.tensors.flatten(graph.output_node().args[0])[0]
    return [first_reads.get(node, (math.inf,)) for node in inputs], [made.get(node, ()) for node in outputs]
