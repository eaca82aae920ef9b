"""Counts of what this rank has communicated."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

import torch


class CommLog:
    """Counts, bytes and host time for each kind of communication. It never synchronizes the device.

    Any rank may read or reset its own alone.
    """

    def __init__(self) -> None:
        self._kinds: dict[str, dict[str, float]] = {}

    def summary(self) -> dict[str, dict[str, float]]:
        """For each kind so far: `count`, `bytes` of the whole tensors moved, and `seconds` that the host spent."""
        return {kind: dict(totals) for kind, totals in self._kinds.items()}

    def reset(self) -> None:
        self._kinds = {}


comm_log = CommLog()


@contextlib.contextmanager
def logged(kind: str, nbytes: int = 0, count: int = 1) -> Iterator[None]:
    start = time.perf_counter()
    with torch.profiler.record_function(f"zcompile {kind}"):
        yield
    totals = comm_log._kinds.setdefault(kind, {"count": 0, "bytes": 0, "seconds": 0.0})
    totals["count"] += count
    totals["bytes"] += nbytes
    totals["seconds"] += time.perf_counter() - start
