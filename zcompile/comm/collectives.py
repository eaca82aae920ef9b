"""Runs gathers and reductions on side streams, overlapped with compute.

Every buffer is allocated on the compute stream and held until that stream has waited for the side stream's last
use. The allocator then reuses memory in stream order, so there is no `record_stream`, no host synchronisation,
and a host that runs ahead allocates no more than one that does not. All of a transfer's work is queued when it
starts, so waiting for it never waits for a later one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zcompile.comm.layout import Layout
from zcompile.comm.side_streams import Lane
from zcompile.comm.transport import Finish, Transport
from zcompile.comm.work import Backlog
from zcompile.profiling import logged

# Smaller tensors are packed into one message. Larger ones are sent from, and received into, where they lie.
PACK_BELOW_BYTES = 256 * 1024
_TAKEN = torch.empty(0, device="cpu")


class Part(NamedTuple):
    """One tensor of a bucket: this rank's rows to gather, or a whole gradient (None for zeros) to reduce."""

    tensor: Tensor | None
    layout: Layout
    dtype: torch.dtype
    via: Any = None  # a Gatherer or a Reducer, in place of the scheduler's transport

    @property
    def nbytes(self) -> int:
        return self.layout.numel * self.dtype.itemsize


class Transfer:
    """A bucket on its way. It holds its buffers until `wait`."""

    def __init__(self, finish: Callable[[], list[Tensor]]) -> None:
        self._finish: Callable[[], list[Tensor]] | None = finish
        self._result: list[Tensor] = []

    def wait(self) -> list[Tensor]:
        """Its tensors, safe to use on the current stream."""
        finish, self._finish = self._finish, None
        if finish is not None:
            self._result = finish()
        return self._result

    def take(self, index: int) -> Tensor:
        """One of its tensors, which it then no longer holds."""
        result = self.wait()
        tensor, result[index] = result[index], _TAKEN
        return tensor


class Scheduler:
    def __init__(self, transport: Transport, lane: Lane, complete: Callable[[Finish, str], None]) -> None:
        self.transport, self._lane, self._streams, self._device = transport, lane, lane.streams, lane.device
        self._complete = complete
        self.reductions = Backlog()

    def gather(self, parts: Sequence[Part], what: str, after: object = None) -> Transfer:
        """Start making each part whole and contiguous, once the event `after` has passed."""
        messages = _messages(parts)
        buffers = [self._buffer(parts, message) for message in messages]
        padded = {message[0]: buffer for message, buffer in zip(messages, buffers) if len(message) == 1}
        padded |= {index: self._buffer(parts, [index]) for index in range(len(parts)) if index not in padded}

        def send() -> Finish:
            if after is not None:
                self._streams.wait(after)
            for message, buffer in zip(messages, buffers):
                for index, columns in _columns(parts, message, buffer):
                    local = parts[index].tensor
                    assert local is not None
                    mine = columns[(parts[index].via or self.transport).rank]
                    mine[: local.numel()].copy_(local.view(-1))
                    if local.numel() < len(mine):  # padding would count in a quantised block's scale
                        mine[local.numel() :].zero_()
            return _all([via.all_gather([buffers[n] for n in own]) for via, own in self._routes(parts, messages)])

        def unpack() -> list[Tensor]:
            for message, buffer in zip(messages, buffers):
                for index, columns in _columns(parts, message, buffer) if len(message) > 1 else ():
                    padded[index].copy_(columns)
            return [padded[i].view(-1)[: part.layout.numel].view(part.layout.shape) for i, part in enumerate(parts)]

        return self._start("gather", "allgather", parts, what, send, unpack)

    def reduce(self, parts: Sequence[Part], what: str, deliver: Callable[[list[Tensor]], None]) -> None:
        """Start summing each part over the ranks. `deliver` later gets this rank's rows, flat, and may keep them.

        A gradient may be sent from where it lies, so the caller must not write to it again.
        """
        messages = _messages(parts)
        # Packed on the compute stream, so that a gradient that is copied can be freed at once.
        buffers = [self._packed(parts, message) for message in messages]
        sums = [buffer.new_empty(buffer.shape[1]) for buffer in buffers]
        parts = [part._replace(tensor=None) for part in parts]

        def send() -> Finish:
            routes = self._routes(parts, messages)
            return _all([via.reduce_scatter([buffers[n] for n in own], [sums[n] for n in own]) for via, own in routes])

        def split() -> list[Tensor]:
            rows = {i: row for message, total in zip(messages, sums) for i, row in _columns(parts, message, total)}
            spans = (part.layout.elements(self.transport.rank) for part in parts)
            return [
                rows[index][: span.stop - span.start] if index in rows else self._buffer(parts, [index]).view(-1)
                for index, span in enumerate(spans)
            ]

        transfer = self._start("reduce", "reduce_scatter", parts, what, send, split)
        self.reductions.append(lambda: deliver(transfer.wait()))

    def _start(
        self, stream: str, kind: str, parts: Sequence[Part], what: str,
        send: Callable[[], Finish], collect: Callable[[], list[Tensor]],
    ) -> Transfer:  # fmt: skip
        streams, nbytes, what = self._streams, sum(part.nbytes for part in parts), f"the {kind} of {what}"
        if not streams.has_queues:
            with logged(kind, nbytes):
                arrived = send()

            def finish(held: object = send) -> list[Tensor]:
                with logged(kind, count=0):
                    self._complete(arrived, what)
                    return collect()

            return Transfer(finish)

        # The side stream follows the writes to the inputs, and the last use of the memory that the buffers now have.
        with logged(kind, nbytes), self._lane.queue(stream) as queued:
            self._complete(send(), what)
            result = collect()

        def join(held: object = (send, collect)) -> list[Tensor]:
            for event in queued.events:
                streams.wait(event)
            return result

        return Transfer(join)

    def _routes(self, parts: Sequence[Part], messages: list[list[int]]) -> Iterable[tuple[Any, list[int]]]:
        routes: dict[Any, list[int]] = {}
        for number, message in enumerate(messages):
            routes.setdefault(parts[message[0]].via or self.transport, []).append(number)
        return routes.items()

    def _buffer(self, parts: Sequence[Part], message: list[int]) -> Tensor:
        width = sum(parts[index].layout.chunk for index in message)
        first = parts[message[0]]
        return torch.empty(first.layout.world, width, dtype=first.dtype, device=self._device)

    def _packed(self, parts: Sequence[Part], message: list[int]) -> Tensor:
        if len(message) > 1:
            return torch.cat([self._packed(parts, [index]) for index in message], dim=1)
        tensor, layout, dtype, _ = parts[message[0]]
        divides = layout.numel == layout.chunk * layout.world
        if tensor is not None and tensor.dtype == dtype and divides and tensor.is_contiguous():
            return tensor.view(layout.world, layout.chunk)
        buffer = self._buffer(parts, message)
        _fill(buffer, parts[message[0]])
        return buffer


def _all(finishes: list[Finish]) -> Finish:
    def finish(timeout: float) -> None:
        for one in finishes:
            one(timeout)

    return finish


def _messages(parts: Sequence[Part]) -> list[list[int]]:
    """The parts that travel together, by index. Empty ones do not travel."""
    messages: dict[object, list[int]] = {}
    for index, part in enumerate(parts):
        if part.nbytes:
            packed = part.nbytes < PACK_BELOW_BYTES and (part.via is None or part.via.packs)
            messages.setdefault((part.dtype, part.via) if packed else index, []).append(index)
    return list(messages.values())


def _columns(parts: Sequence[Part], message: list[int], buffer: Tensor) -> list[tuple[int, Tensor]]:
    return list(zip(message, buffer.split([parts[index].layout.chunk for index in message], dim=-1)))


def _fill(buffer: Tensor, part: Part) -> None:
    """Copy a whole gradient in. The padding after it is summed too, and then dropped."""
    if part.tensor is None:
        buffer.zero_()
    else:
        buffer.view(-1)[: part.layout.numel].view(part.layout.shape).copy_(part.tensor)
        buffer.view(-1)[part.layout.numel :].zero_()
