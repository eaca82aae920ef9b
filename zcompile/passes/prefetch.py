"""Starts each gather some buckets ahead of its wait, so that it overlaps the compute in between."""

from __future__ import annotations

from torch import fx

from zcompile.ops import library
from zcompile.passes.nodes import calls
from zcompile.passes.plan import Plan


def prefetch(graph: fx.Graph, plan: Plan) -> fx.Graph:
    starts, waits = calls(graph, library.allgather), calls(graph, library.wait)
    if not starts:
        return graph
    ahead = plan.buckets_ahead * plan.bucket_bytes
    begin = starts[0].all_input_nodes[0]
    begin.append(starts[0])
    # Before each wait, top up what is in flight beyond it. Oversized buckets count as one, so the link never idles.
    sizes = [min(start.meta["zcompile_bytes"], plan.bucket_bytes) for start in starts]
    issued, in_flight = 1, sizes[0]
    for number, wait in enumerate(waits):
        in_flight -= sizes[number]
        while issued < len(starts) and in_flight < ahead:
            (starts[issued - 1].append if number == 0 else wait.prepend)(starts[issued])
            in_flight += sizes[issued]
            issued += 1
    return graph
