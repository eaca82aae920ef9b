"""When each gather starts. The passes, both run-time paths and the planner's simulation all ask `gather_starts`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple


def window_bytes(depth: int, bucket_bytes: int, eager: bool = False) -> int:
    """A gather starts once fewer than this many bytes lie between the weights in use and its own.

    The eager path holds each module's weights until the next module is done too, which takes up a bucket of the depth.
    """
    return (depth - eager) * bucket_bytes


def window_cost(nbytes: int, bucket_bytes: int) -> int:
    """An oversized bucket counts as one, so that the link does not idle behind it."""
    return min(nbytes, bucket_bytes)


def gather_starts(costs: Sequence[int], window: int) -> list[int]:
    """For each gather, in order of use: how many of those before it must have come into use for it to start.

    With no window at all, that is one more than there are before it: it starts only when it is itself needed.
    """
    starts: list[int] = []
    used = between = 0
    for index, cost in enumerate(costs):
        while used <= index and between >= window:
            between -= costs[used]
            used += 1
        starts.append(used)
        between += cost
    return starts


class CommOp(NamedTuple):
    """One entry of a compiled graph's *schedule*: its collectives and waits, in the order that it runs them."""

    kind: str  # "gather", "wait" or "reduce". The n-th wait is for the n-th gather
    indices: tuple[int, ...]  # into the graph's weights


def format_schedule(ops: Sequence[CommOp]) -> str:
    return "; ".join(" ".join(map(str, (op.kind, *op.indices))) for op in ops)


@functools.lru_cache(maxsize=1024)
def parse_schedule(schedule: str) -> tuple[CommOp, ...]:
    return tuple(CommOp(kind, tuple(map(int, rest))) for kind, *rest in map(str.split, schedule.split(";")))


def gathers_due(ops: Sequence[CommOp], costs: Sequence[int], window: int) -> list[int]:
    """For each of a graph's `ops`, how many gathers have started by then: its own, and then those of what follows.

    A gather starts at its node, or sooner if the window allows.
    """
    starts, due = gather_starts(costs, window), []
    started = reached = waited = 0
    for op in ops:
        reached += op.kind == "gather"
        waited += op.kind == "wait"
        while started < reached or (started < len(starts) and starts[started] <= waited):
            started += 1
        due.append(started)
    return due
