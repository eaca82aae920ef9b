"""Reductions in several stages, each among some of the ranks."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from torch import Tensor

from zcompile.runtime.transport import Finish, Reducer, Transport


class Lane:
    """Runs stages one after another beside compute. A device's stream does that by itself; on CPU a thread does."""

    def __init__(self, threaded: bool, timeout: Callable[[], float]) -> None:
        self._worker, self._timeout = ThreadPoolExecutor(1, "zcompile-reduce") if threaded else None, timeout

    def run(self, stages: Callable[[float], None]) -> Finish:
        if self._worker is None:
            stages(self._timeout())
            return lambda timeout: None
        future = self._worker.submit(stages, self._timeout())
        return lambda timeout: future.result()

    def close(self) -> None:
        if self._worker:
            self._worker.shutdown(wait=False, cancel_futures=True)


class Staged(Reducer):
    """Its transports serve nothing else, so each sees its collectives in the lane's order."""

    def __init__(self, lane: Lane | None, *inner: Reducer) -> None:
        """With no lane it is itself a stage, and runs at once."""
        self._lane, self.packs = lane, all(reducer.packs for reducer in inner)

    def reduce_scatter(self, buffers: Sequence[Tensor], sums: Sequence[Tensor]) -> Finish:
        def stages(timeout: float) -> None:
            self._reduce(buffers, sums, timeout)

        return self._lane.run(stages) if self._lane else stages

    @abc.abstractmethod
    def _reduce(self, buffers: Sequence[Tensor], sums: Sequence[Tensor], timeout: float) -> None: ...


class HostFirst(Staged):
    """Neighbours add up first, so each sum crosses the slow link once for a whole host."""

    def __init__(self, lane: Lane | None, near: Transport, far: Reducer) -> None:
        super().__init__(lane, near, far)
        self._near, self._far = near, far

    def _reduce(self, buffers: Sequence[Tensor], sums: Sequence[Tensor], timeout: float) -> None:
        size = self._near.world
        dealt = [rows.unflatten(0, (-1, size)).transpose(0, 1).contiguous().flatten(1) for rows in buffers]
        partial = [rows.new_empty(rows.shape[1]) for rows in dealt]
        self._near.reduce_scatter(dealt, partial)(timeout)
        del dealt
        self._far.reduce_scatter([part.view(-1, len(total)) for part, total in zip(partial, sums)], sums)(timeout)


class Replicated(Staged):
    """Within each replica, and then across them."""

    def __init__(self, lane: Lane, within: Reducer, across: Reducer, twins: Transport) -> None:
        super().__init__(lane, within, across)
        self._within, self._across, self._twins = within, across, twins

    def _reduce(self, buffers: Sequence[Tensor], sums: Sequence[Tensor], timeout: float) -> None:
        self._within.reduce_scatter(buffers, sums)(timeout)
        all_reduce(sums, self._across, self._twins, timeout)


def all_reduce(flats: Sequence[Tensor], reducer: Reducer, twins: Transport, timeout: float) -> None:
    """In place. Each element is summed on one rank only, so all get the same bits."""
    world = twins.world
    padded = [flat.new_zeros(world, -(-len(flat) // world)) for flat in flats]
    for rows, flat in zip(padded, flats):
        rows.view(-1)[: len(flat)].copy_(flat)
    parts = [rows.new_empty(rows.shape[1]) for rows in padded]
    reducer.reduce_scatter(padded, parts)(timeout)
    for rows, part in zip(padded, parts):
        rows[twins.rank].copy_(part)
    twins.all_gather(padded)(timeout)
    for rows, flat in zip(padded, flats):
        flat.copy_(rows.view(-1)[: len(flat)])
