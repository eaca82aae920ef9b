"""This module numbers a graph's collectives and waits, and lists them in its `begin` node for the ranks to compare."""

from __future__ import annotations

from torch import fx

from zcompile.ops import library
from zcompile.passes.nodes import calls
from zcompile.passes.plan import Plan
from zcompile.planning.schedule import CommOp, format_schedule

KINDS = {library.allgather: "gather", library.wait: "wait", library.reduce_scatter: "reduce"}


def number_collectives(graph: fx.Graph, plan: Plan) -> fx.Graph:
    nodes = [node for node in graph.nodes if node.op == "call_function" and node.target in KINDS]
    for number, node in enumerate(nodes):
        node.update_arg(1, number)
    for begin in calls(graph, library.begin):
        begin.update_arg(1, format_schedule([_entry(node) for node in nodes]))
    return graph


def _entry(node: fx.Node) -> CommOp:
    return CommOp(KINDS[node.target], node.meta["zcompile_indices"], node.meta.get("zcompile_dtypes", ()))
