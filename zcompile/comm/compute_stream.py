"""This module moves calls into the runtime from other streams onto the *compute stream*.

The runtime allocates, waits and frees on the compute stream. The allocator reuses freed memory at once on the stream
that allocated it, so the runtime's buffers are safe only because one stream owns them all.

A model may run a layer on another stream. Each call from that stream runs on the compute stream instead: the compute
stream waits for the caller's stream before the call, and the caller's stream waits for the compute stream after it.
Tensors that cross in either direction are copied. This gives up the overlap of the two streams wherever a weight is
used, and costs a model with one stream nothing.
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
        """Say whether the calling thread's current stream is not the compute stream."""
        return self._streams.has_queues and not self._streams.is_current(self._stream)

    def call(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """Call `function` on the compute stream, copying the tensors that cross between streams.

        Because of the copies, `function` may keep the tensors in `args`, and may return tensors that the runtime frees.
        """
        if not self.is_on_other_stream():
            return function(*args)
        result = self.run(lambda: function(*compat.tensors.map_tensors(_copy, args)))
        copy = compat.tensors.map_tensors(_copy, result)
        self.join()  # The original must outlive the copying.
        return copy

    def run(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """Call `function` on the compute stream, without copying any tensor.

        `function` must keep no argument, and must return no tensor that the runtime frees.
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
