"""Numbers a graph's collectives, and lists them in its `begin` node for the ranks to compare."""

from __future__ import annotations

from torch import fx

from zcompile.passes.nodes import calls
from zcompile.passes.plan import Plan
from zcompile.runtime import graph_ops
from zcompile.runtime.graph_run import Step, format_program

_KINDS = {graph_ops.allgather: "gather", graph_ops.reduce_scatter: "reduce"}


def write_program(graph: fx.Graph, plan: Plan) -> fx.Graph:
    starts = [node for node in graph.nodes if node.op == "call_function" and node.target in _KINDS]
    numbers = {node.name: number for number, node in enumerate(starts)}
    for node in starts:
        node.update_arg(1, numbers[node.name])
    for wait in calls(graph, graph_ops.wait):
        wait.update_arg(1, numbers[wait.meta["zcompile_start"]])
    for begin in calls(graph, graph_ops.begin):
        begin.update_arg(
            1, format_program([Step(_KINDS[node.target], node.meta["zcompile_indices"]) for node in starts])
        )
    return graph
