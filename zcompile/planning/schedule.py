"""This module decides when each gather starts. The passes, the runtime and the simulation all call `gather_starts`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch


def window_bytes(depth: int, bucket_bytes: int, eager: bool = False) -> int:
    """Return the size of the prefetch window in bytes.

    A gather starts once fewer than this many bytes lie between the weights in use and the gather's own weights. The
    eager path holds each module's weights until the next module is done too, which takes up one bucket of the depth.
    """
    return (depth - eager) * bucket_bytes


def window_cost(nbytes: int, bucket_bytes: int) -> int:
    """Return a bucket's share of the window.

    An oversized bucket counts as a bucket of the normal size, so that the link does not idle behind it.
    """
    return min(nbytes, bucket_bytes)


def gather_starts(costs: Sequence[int], window: int) -> list[int]:
    """Return, for each gather in order of use, how many gathers must have come into use before it starts.

    With a window of 0, the count includes the gather itself, which then starts only when it is needed.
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
    """A `CommOp` is one entry of a graph's *schedule*, which lists the graph's collectives and waits in order."""

    kind: str  # This is "gather", "wait" or "reduce". The n-th wait is for the n-th gather.
    indices: tuple[int, ...]  # These are indices into the graph's weights.
    # These are the dtypes of the weights that a wait returns, or of the gradients that are reduced.
    dtypes: tuple[torch.dtype, ...] = ()


def format_schedule(ops: Sequence[CommOp]) -> str:
    """Encode a schedule, as in "gather 0 1; wait 0 1:bfloat16". A tensor with no suffix is float32."""

    def words(op: CommOp) -> Iterator[str]:
        yield op.kind
        for index, dtype in itertools.zip_longest(op.indices, op.dtypes, fillvalue=torch.float32):
            yield str(index) if dtype == torch.float32 else f"{index}:{str(dtype).removeprefix('torch.')}"

    return "; ".join(" ".join(words(op)) for op in ops)


@functools.lru_cache(maxsize=1024)
def parse_schedule(schedule: str) -> tuple[CommOp, ...]:
    ops = []
    for kind, *words in map(str.split, schedule.split(";")):
        pairs = [word.partition(":")[::2] for word in words]
        indices = tuple(int(index) for index, _ in pairs)
        ops.append(CommOp(kind, indices, tuple(getattr(torch, dtype or "float32") for _, dtype in pairs)))
    return tuple(ops)


def gathers_due(ops: Sequence[CommOp], costs: Sequence[int], window: int) -> list[int]:
    """Return, for each of a graph's `ops`, how many gathers have started by then, including those of later graphs.

    A gather starts at its node, or sooner if the window allows.
    """
    starts = gather_starts(costs, window)
    due = []
    started = reached = waited = 0
    for op in ops:
        reached += op.kind == "gather"
        waited += op.kind == "wait"
        while started < reached or (started < len(starts) and starts[started] <= waited):
            started += 1
        due.append(started)
    return due
