"""This module starts each gather some buckets ahead of its wait, so that it overlaps the compute in between."""

from __future__ import annotations

from torch import fx

from zcompile.ops import library
from zcompile.passes.nodes import calls
from zcompile.passes.plan import Plan
from zcompile.planning.schedule import gather_starts, window_bytes, window_cost


def prefetch(graph: fx.Graph, plan: Plan) -> fx.Graph:
    gathers = calls(graph, library.allgather)
    waits = calls(graph, library.wait)
    costs = [window_cost(gather.meta["zcompile_bytes"], plan.buckets.nbytes) for gather in gathers]
    starts = gather_starts(costs, window_bytes(plan.buckets.prefetch_depth, plan.buckets.nbytes))
    for number, (gather, start) in enumerate(zip(gathers, starts)):
        if start > 1:
            waits[start - 1].prepend(gather)
        else:  # The gathers that are due by the first wait start with the graph.
            (gathers[number - 1] if number else gather.all_input_nodes[0]).append(gather)
    return graph
