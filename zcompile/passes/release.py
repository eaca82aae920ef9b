"""This module releases each gathered weight after its last use."""

from __future__ import annotations

import bisect

from torch import fx

from zcompile.ops import library
from zcompile.passes.nodes import add_call, calls, positions, readers
from zcompile.passes.plan import Plan


def place_releases(graph: fx.Graph, plan: Plan) -> fx.Graph:
    """Insert the release nodes.

    Weights that are last used between the same two waits share one release node, so that the compiler can fuse the
    operators between those waits.
    """
    position = positions(graph)
    waits = calls(graph, library.wait)
    edges = [position[wait] for wait in waits]
    groups: dict[int, list[tuple[fx.Node, fx.Node]]] = {}
    for weight in calls(graph, library.take):
        last = max(readers(weight), key=position.__getitem__)
        groups.setdefault(bisect.bisect(edges, position[last]), []).append((weight, last))
    for group in groups.values():
        with graph.inserting_after(max((last for _, last in group), key=position.__getitem__)):
            add_call(graph, library.release, (waits[0].args[0], [weight for weight, _ in group]))
    return graph
