"""This package transforms FX graphs. No pass communicates, and no node's place depends on a rank's shapes or timings.

- A *marker* stands where a graph reads a weight or yields a gradient. The passes replace markers with collectives.
- The *token* is the result of a graph's `begin` node. Every collective writes to it, which fixes their order.
- The *joint graph* is AOTAutograd's graph of both forward and backward, which the *partitioner* splits in two.
- The *schedule* is the list of those collectives, which ranks compare before they run the graph.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import fx

from zcompile.passes.costs import write_costs
from zcompile.passes.exchanges import order_exchanges
from zcompile.passes.gathers import place_gathers
from zcompile.passes.numbering import number_collectives
from zcompile.passes.plan import Plan
from zcompile.passes.prefetch import prefetch
from zcompile.passes.reductions import place_reductions
from zcompile.passes.release import place_releases
from zcompile.passes.verify import verify

Pass = Callable[[fx.Graph, Plan], fx.Graph]

PASSES: tuple[Pass, ...] = (
    place_gathers,
    place_reductions,
    place_releases,
    prefetch,
    order_exchanges,
    number_collectives,
    write_costs,
    verify,
)


def schedule(graph: fx.Graph, plan: Plan) -> fx.Graph:
    """Turn the markers of a forward, backward or inference graph into collectives, in place."""
    for run in PASSES:
        graph = run(graph, plan)
    return graph
