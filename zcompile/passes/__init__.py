"""Graph in, graph out. Nothing here communicates, and nothing depends on a rank's own shapes or timings."""

from __future__ import annotations

from collections.abc import Callable

from torch import fx

from zcompile.passes.gathers import place_gathers
from zcompile.passes.plan import Plan
from zcompile.passes.prefetch import prefetch
from zcompile.passes.program import write_program
from zcompile.passes.reductions import place_reductions
from zcompile.passes.release import place_releases
from zcompile.passes.verify import verify

Pass = Callable[[fx.Graph, Plan], fx.Graph]

PASSES: tuple[Pass, ...] = (place_gathers, place_reductions, place_releases, prefetch, write_program, verify)


def schedule(graph: fx.Graph, plan: Plan) -> fx.Graph:
    """Turn the markers of a forward, backward or inference graph into collectives, in place."""
    for run in PASSES:
        graph = run(graph, plan)
    return graph
