"""Where a transfer's work runs beside compute: on side streams of a device, or on CPU, on a thread."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from zcompile.comm.streams import Streams
from zcompile.comm.transport import Finish


@dataclass
class Queued:
    """One transfer's work on side streams. `owner`, the stream that started it, must wait for all its `events`."""

    owner: Any
    events: list[Any] = field(default_factory=list)
    scratch: list[Tensor] = field(default_factory=list)  # held until then


class SideStreams:
    def __init__(self, streams: Streams, device: torch.device, timeout: Callable[[], float]) -> None:
        self.streams = streams
        self.device = device
        self._timeout = timeout
        self._worker = None if streams.has_queues else ThreadPoolExecutor(1, "zcompile-reduce")
        self._queued: Queued | None = None

    @contextlib.contextmanager
    def queue(self, stream: str) -> Iterator[Queued]:
        """Queue the whole of one transfer. Its events are recorded now, so they cover no later transfer."""
        queued = self._queued = Queued(self.streams.current())
        try:
            with self.move_to(stream):
                yield queued
        finally:
            self._queued = None

    @contextlib.contextmanager
    def move_to(self, stream: str) -> Iterator[None]:
        """Go on with the transfer on another stream, after all that the current one has been given."""
        streams = self.streams
        queued = self._queued
        if queued is None:
            yield
            return
        ready = streams.record()
        with streams.on(stream):
            streams.wait(ready)
            yield
            queued.events.append(streams.record())

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Scratch memory. It is the compute stream's: the allocator would keep a pool apart for each side stream."""
        streams = self.streams
        queued = self._queued
        if queued is None:
            return torch.empty(shape, dtype=dtype, device=self.device)
        with streams.on(queued.owner):
            queued.scratch.append(torch.empty(shape, dtype=dtype, device=self.device))
            free = streams.record()  # follows the last use of that memory
        streams.wait(free)
        return queued.scratch[-1]

    def run(self, stages: Finish) -> Finish:
        """Run stages that each wait for the one before. On a stream those waits do not hold the host."""
        if self._worker is None:
            return stages
        future = self._worker.submit(stages, self._timeout())
        return lambda timeout: future.result()

    def close(self) -> None:
        if self._worker:
            self._worker.shutdown(wait=False, cancel_futures=True)
