"""The runtime allocates, waits and frees on one stream, the *compute stream*. This module handles calls from others.

The allocator reuses freed memory at once on the stream that allocated it. So the runtime's buffers are safe only
because one stream owns them all. A model may run a layer on another stream. Each call from that
stream runs on the compute stream, between two joins, and the tensors that cross in either direction are copied.
That gives up the overlap of the two streams wherever a weight is used, and costs a model with one stream nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from zcompile import compat
from zcompile.comm.streams import Streams

_Result = TypeVar("_Result")


class ComputeStream:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._stream = streams.current()

    def is_on_other_stream(self) -> bool:
        """Say whether the calling thread is on some other stream."""
        return self._streams.has_queues and not self._streams.is_current(self._stream)

    def call(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """Call a function on the compute stream.

        It may keep the tensors in `args`, or return some that the runtime frees.
        """
        if not self.is_on_other_stream():
            return function(*args)
        result = self.run(lambda: function(*compat.tensors.map_tensors(_copy, args)))
        copy = compat.tensors.map_tensors(_copy, result)
        self.join()  # The original must outlive the copying.
        return copy

    def run(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """Call a function on the compute stream.

        It must keep no argument, and return no tensor that the runtime frees.
        """
        if not self.is_on_other_stream():
            return function(*args)
        self.join()
        try:
            with self._streams.on(self._stream):
                return function(*args)
        finally:
            with self._streams.on(self._stream):
                done = self._streams.record()
            self._streams.wait(done)

    def join(self) -> None:
        """Make the compute stream wait for all that the caller's stream has queued."""
        if self.is_on_other_stream():
            queued = self._streams.record()
            with self._streams.on(self._stream):
                self._streams.wait(queued)

    def move_here(self) -> None:
        """Make the current stream the compute stream. The runtime must hold no buffer that it will free."""
        self._streams.synchronize()
        self._stream = self._streams.current()


def _copy(tensor: Tensor) -> Tensor:
    with compat.tensors.plain_ops():
        return tensor.clone()
