"""This module runs a transfer's work beside compute: on side streams of a device, or on a thread on CPU."""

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
    """`Queued` is one transfer's work on side streams.

    `owner`, the stream that started it, must wait for all `events`.
    """

    owner: Any
    events: list[Any] = field(default_factory=list)
    scratch: list[Tensor] = field(default_factory=list)  # These tensors stay alive until the owner has waited.


class SideStreams:
    def __init__(self, streams: Streams, device: torch.device, timeout: Callable[[], float]) -> None:
        self.streams = streams
        self.device = device
        self._timeout = timeout
        self._worker = None if streams.has_queues else ThreadPoolExecutor(1, "zcompile-reduce")
        self._queued: Queued | None = None

    @contextlib.contextmanager
    def queue(self, stream: str) -> Iterator[Queued]:
        """Queue all the work of one transfer. Its events are recorded now, so they cover no later transfer."""
        queued = self._queued = Queued(self.streams.current())
        try:
            with self.move_to(stream):
                yield queued
        finally:
            self._queued = None

    @contextlib.contextmanager
    def move_to(self, stream: str) -> Iterator[None]:
        """Continue the transfer on another stream, after all the work queued on the current one."""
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
        """Allocate scratch memory on the compute stream.

        If side streams allocated, the allocator would keep a separate pool for each of them.
        """
        queued = self._queued
        if queued is None:
            return torch.empty(shape, dtype=dtype, device=self.device)
        with self.streams.on(queued.owner):
            queued.scratch.append(torch.empty(shape, dtype=dtype, device=self.device))
            # This event follows the last use of the memory that the allocator has just reused.
            free = self.streams.record()
        self.streams.wait(free)
        return queued.scratch[-1]

    def run(self, stages: Finish) -> Finish:
        """Run stages that each wait for the stage before, without blocking the calling thread.

        On CPU they start now, on the worker thread. On a device they are returned as they are, because waits on a
        stream do not block the host.
        """
        if self._worker is None:
            return stages
        future = self._worker.submit(stages, self._timeout())
        return lambda timeout: future.result()

    def close(self) -> None:
        if self._worker:
            self._worker.shutdown(wait=False, cancel_futures=True)
