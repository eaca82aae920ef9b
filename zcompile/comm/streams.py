"""This module has what collectives need from a device: streams, events between them, and memory."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from zcompile import compat


class Memory(NamedTuple):
    capacity: int  # This is the memory that the process has reserved, plus what it could still get.
    peak: int
    allocated: int = 0


class Streams:
    """This base class stands for the CPU, which runs each operation immediately and has no streams."""

    has_memory = False  # This says whether the device has separate memory that nothing else needs.
    # This says whether work is queued and runs beside the host, so that offload to the host makes sense.
    has_queues = False

    def on(self, stream: Any) -> AbstractContextManager[Any]:
        """Queue work on a side stream, given by name, or on a stream that `current` returned."""
        return contextlib.nullcontext()

    def current(self) -> Any:
        return None

    def is_current(self, stream: Any) -> bool:
        return self.current() == stream

    def claim_thread(self) -> None:
        """Make this device the calling thread's current device.

        A new thread would otherwise start a CUDA context on the first GPU.
        """

    def record(self) -> Any:
        """Record an event that follows all the work queued on the current stream."""
        return None

    def wait(self, event: Any) -> None:
        """Make the current stream wait for `event`, without blocking the host."""

    def is_done(self, event: Any) -> bool:
        """Say whether all the work before `event` has run. This never waits."""
        return True

    def stamp(self) -> Any:
        """Record an event that also notes when the device passes it."""
        return time.perf_counter()

    def seconds_between(self, first: Any, second: Any) -> float:
        """Return the time between two stamps, which must both be done."""
        return second - first

    def hold_host(self, event: Any) -> None:
        """Block the host until `event`, which also delays all work that the host queues afterwards."""

    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Allocate host memory that the device can copy to and from asynchronously."""
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self.has_memory)

    def synchronize(self) -> None:
        """Block the host until the device is idle."""

    def empty_cache(self) -> None:
        """Give the memory that no tensor uses back to the device."""

    def memory(self) -> Memory | None:
        return None


class CudaStreams(Streams):
    has_memory = has_queues = True

    def __init__(self, device: torch.device) -> None:
        self._device = device
        names = ("gather", "reduce", "across", "serve", "upload", "download")
        self._side = {name: torch.cuda.Stream(device, priority=-1) for name in names}

    def on(self, stream: Any) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._side[stream] if isinstance(stream, str) else stream)

    def current(self) -> Any:
        return torch.cuda.current_stream(self._device)

    def is_current(self, stream: Any) -> bool:
        return compat.tensors.current_stream_id(stream.device_index) == stream.stream_id

    def claim_thread(self) -> None:
        torch.cuda.set_device(self._device)

    def record(self) -> Any:
        return torch.cuda.current_stream(self._device).record_event()

    def wait(self, event: Any) -> None:
        if event is not None:
            torch.cuda.current_stream(self._device).wait_event(event)

    def is_done(self, event: Any) -> bool:
        return event.query()

    def stamp(self) -> Any:
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))

    def seconds_between(self, first: Any, second: Any) -> float:
        return max(first.elapsed_time(second), 0) / 1000  # Stamps on two streams may be out of order.

    def hold_host(self, event: Any) -> None:
        event.synchronize()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._device)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def memory(self) -> Memory:
        free, total = torch.cuda.mem_get_info(self._device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self._device))
        capacity = min(free + torch.cuda.memory_reserved(self._device), allowed)
        return Memory(
            capacity, torch.cuda.max_memory_allocated(self._device), torch.cuda.memory_allocated(self._device)
        )


def streams_for(device: torch.device) -> Streams:
    return CudaStreams(device) if device.type == "cuda" else Streams()
