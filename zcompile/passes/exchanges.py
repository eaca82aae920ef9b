"""Fixes the place of each exchange of a split sequence among a graph's own collectives."""

from __future__ import annotations

from torch import fx

from zcompile.ops import library
from zcompile.passes.nodes import calls
from zcompile.passes.plan import Plan


def order_exchanges(graph: fx.Graph, plan: Plan) -> fx.Graph:
    """One that reads the token stays between the two that write it. NCCL needs that order to be alike on a group."""
    for begin in calls(graph, library.begin):
        for exchange in calls(graph, library.exchange):
            exchange.update_arg(2, begin)
    return graph
