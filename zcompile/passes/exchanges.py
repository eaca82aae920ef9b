"""This module fixes the place of each all-to-all of sequence parallelism among a graph's other collectives."""

from __future__ import annotations

from torch import fx

from zcompile.ops import library
from zcompile.passes.nodes import calls
from zcompile.passes.plan import Plan


def order_exchanges(graph: fx.Graph, plan: Plan) -> fx.Graph:
    """Make each all-to-all depend on `begin`'s result, so that Inductor cannot move it past another collective.

    NCCL needs the same order on all ranks of a group.
    """
    for begin in calls(graph, library.begin):
        for exchange in calls(graph, library.exchange):
            exchange.update_arg(2, begin)
    return graph
