"""This module decides how large buckets are, how many are in flight, and where each one ends."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from zcompile.planning.trace import MIN_PREFETCH_DEPTH, HardwareProfile

_Item = TypeVar("_Item")
_MIN_BYTES = 2**18
_MAX_BYTES = 2**28
_MAX_BLOCK_BYTES = 2**30


class Buckets(NamedTuple):
    nbytes: int
    gradient_bytes: int  # A compiled graph sends its gradients once it has this many bytes of them.
    prefetch_depth: int  # A plan allows at least this many buckets in flight besides the one in use.
    reuse_distance: int  # A weight stays gathered for a later use that is at most this many bytes away.


class Cutter:
    """A `Cutter` cuts a stream of tensors into buckets, given one size at a time.

    All code that makes buckets uses a `Cutter`.

    A bucket ends once it holds `nbytes`. If `capped` is set, it ends instead before the tensor that would take it past
    `nbytes`. With `riders`, small tensors join their neighbours' bucket, so that a bias or a norm's weight does not get
    a bucket to itself.
    """

    def __init__(self, nbytes: int, capped: bool = False, riders: bool = False) -> None:
        self._nbytes = nbytes
        self._capped = capped
        self._riders = riders
        self.filled: int | None = None  # This is None before the first tensor.

    @property
    def full(self) -> bool:
        return self.filled is not None and self.filled >= self._nbytes

    def add(self, nbytes: int, apart: bool = False) -> bool:
        """Add a tensor, and say whether it starts a new bucket.

        If `apart` is set, the tensor always starts a new bucket.
        """
        filled = self.filled
        if filled is None or apart:
            starts = True
        elif self._riders and min(nbytes, filled) * 16 < self._nbytes:
            starts = False
        else:
            starts = filled + nbytes > self._nbytes if self._capped else self.full
        self.filled = nbytes + (0 if starts else filled or 0)
        return starts


def cut(items: Sequence[_Item], sizes: Sequence[int], nbytes: int) -> list[list[_Item]]:
    buckets: list[list[_Item]] = []
    cutter = Cutter(nbytes)
    for item, size in zip(items, sizes, strict=True):
        if cutter.add(size):
            buckets.append([])
        buckets[-1].append(item)
    return buckets


def choose_buckets(
    model_bytes: int, block_bytes: int, hardware: HardwareProfile, limit: int | None, launches: bool
) -> Buckets:
    """Choose the bucket sizes, the least prefetch depth and the reuse distance.

    `launches` says that each collective costs a kernel launch. A bucket then grows to the size of a block, up to a cap,
    and fewer buckets are in flight.

    The reuse distance covers a block, so that the block's recomputation and its backward pass share a gather.
    """
    nbytes = bucket_bytes(model_bytes, hardware, limit)
    depth = least_depth(launches)
    if launches:
        nbytes = max(nbytes, min(block_bytes, model_bytes // 8, _MAX_BLOCK_BYTES))
    return Buckets(nbytes, nbytes if launches else -(-nbytes // 2), depth, max((depth + 1) * nbytes, block_bytes))


def least_depth(launches: bool) -> int:
    return MIN_PREFETCH_DEPTH - launches


def bucket_bytes(model_bytes: int, hardware: HardwareProfile, limit: int | None) -> int:
    """Return a bucket size: a small part of the model, or more if the link's latency needs it and the budget allows.

    The size that the link needs is rounded to a power of 4, because a new bucket size means compiling again.
    """
    efficient = 4 ** round(math.log(max(1, 8 * hardware.latency * hardware.bandwidth), 4))
    affordable = 4 ** int(math.log(max((limit or 0) / 800, 1), 4))
    return min(max(model_bytes // 32, min(efficient, affordable), _MIN_BYTES), _MAX_BYTES)
