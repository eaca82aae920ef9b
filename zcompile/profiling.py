"""This module counts what this rank has communicated."""

from __future__ import annotations

import time
from typing import Any

import torch

from zcompile import compat
from zcompile.sizes import format_bytes


class CommLog:
    """This log records the count, the bytes and the host time of each kind of communication on this rank.

    It never synchronizes the device. Any rank may read or reset its own log alone.
    """

    def __init__(self) -> None:
        self._kinds: dict[str, dict[str, float]] = {}

    def summary(self) -> dict[str, dict[str, float]]:
        """Report this rank's communication since the last `reset`. Any rank may call this alone, and it raises nothing.

        Returns:
            For each kind of communication, its `count`, the `bytes` of the unsharded tensors, and the host's `seconds`.
        """
        return {kind: dict(totals) for kind, totals in self._kinds.items()}

    def reset(self) -> None:
        """Clear this rank's log. Any rank may call this alone, and it raises nothing."""
        self._kinds = {}


comm_log = CommLog()


class logged:
    """This context manager adds its block to `comm_log`, and marks it as a range if torch's profiler is running."""

    def __init__(self, kind: str, nbytes: int = 0, count: int = 1) -> None:
        self._kind = kind
        self._nbytes = nbytes
        self._count = count

    def __enter__(self) -> None:
        self._range = (
            torch.profiler.record_function(f"zcompile {self._kind}") if compat.tensors.is_profiling() else None
        )
        if self._range:
            self._range.__enter__()
        self._start = time.perf_counter()

    def __exit__(self, *error: Any) -> None:
        if self._range:
            self._range.__exit__(*error)
        if error[0] is None:
            totals = comm_log._kinds.setdefault(self._kind, {"count": 0, "bytes": 0, "seconds": 0.0})
            totals["count"] += self._count
            totals["bytes"] += self._nbytes
            totals["seconds"] += time.perf_counter() - self._start


def describe_totals(totals: dict[str, float]) -> str:
    return f"{totals['count']:.0f} calls, {format_bytes(totals['bytes'])}, {totals['seconds']:.3f} s"
