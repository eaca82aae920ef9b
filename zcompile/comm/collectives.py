"""Runs gathers and reductions on side streams, overlapped with compute.

Every buffer is allocated on the compute stream and held until that stream has waited for the side stream's last
use. The allocator then reuses memory in stream order, so there is no `record_stream`, no host synchronization,
and a host that runs ahead allocates no more than one that does not. All of a transfer's work is queued when it
starts, so waiting for it never waits for a later one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zcompile.comm.layout import Layout
from zcompile.comm.side_streams import SideStreams
from zcompile.comm.transport import Finish, Transport
from zcompile.comm.work import Work, WorkQueue
from zcompile.profiling import logged

# Smaller tensors are packed into one message. Larger ones are sent from, and received into, where they lie.
PACK_BELOW_BYTES = 256 * 1024


class BucketItem(NamedTuple):
    """One tensor of a bucket: this rank's rows to gather, or a whole gradient (None for zeros) to reduce."""

    tensor: Tensor | None
    layout: Layout
    dtype: torch.dtype
    via: Any = None  # an `AllGather` or a `ReduceScatter`, in place of the shard group's transport

    @property
    def nbytes(self) -> int:
        return self.layout.numel * self.dtype.itemsize


class Collectives:
    def __init__(self, transport: Transport, side: SideStreams, complete: Callable[[Finish, str], None]) -> None:
        self.transport, self._side, self._streams, self._device = transport, side, side.streams, side.device
        self._complete = complete
        self.reductions = WorkQueue()

    def gather(self, items: Sequence[BucketItem], what: str, after: object = None) -> Work:
        """Start making each item whole and contiguous, once the event `after` has passed."""
        messages = _messages(items)
        buffers = [self._buffer(items, message) for message in messages]
        padded = {message[0]: buffer for message, buffer in zip(messages, buffers) if len(message) == 1}
        padded |= {index: self._buffer(items, [index]) for index in range(len(items)) if index not in padded}

        def send() -> Finish:
            if after is not None:
                self._streams.wait(after)
            for message, buffer in zip(messages, buffers):
                for index, columns in _columns(items, message, buffer):
                    local = items[index].tensor
                    assert local is not None
                    mine = columns[(items[index].via or self.transport).rank]
                    mine[: local.numel()].copy_(local.view(-1))
                    if local.numel() < len(mine):  # padding would count in a quantized block's scale
                        mine[local.numel() :].zero_()
            return _all([via.all_gather([buffers[n] for n in own]) for via, own in self._routes(items, messages)])

        def unpack() -> list[Tensor]:
            for message, buffer in zip(messages, buffers):
                for index, columns in _columns(items, message, buffer) if len(message) > 1 else ():
                    padded[index].copy_(columns)
            return [padded[i].view(-1)[: item.layout.numel].view(item.layout.shape) for i, item in enumerate(items)]

        return self._start("gather", "allgather", items, what, send, unpack)

    def reduce(self, items: Sequence[BucketItem], what: str, deliver: Callable[[list[Tensor]], None]) -> None:
        """Start summing each item over the ranks. `deliver` later gets this rank's rows, flat, and may keep them.

        A gradient may be sent from where it lies, so the caller must not write to it again.
        """
        messages = _messages(items)
        # Packed on the compute stream, so that a gradient that is copied can be freed at once.
        buffers = [self._packed(items, message) for message in messages]
        sums = [buffer.new_empty(buffer.shape[1]) for buffer in buffers]
        items = [item._replace(tensor=None) for item in items]

        def send() -> Finish:
            routes = self._routes(items, messages)
            return _all([via.reduce_scatter([buffers[n] for n in own], [sums[n] for n in own]) for via, own in routes])

        def split() -> list[Tensor]:
            rows = {i: row for message, total in zip(messages, sums) for i, row in _columns(items, message, total)}
            spans = (item.layout.elements(self.transport.rank) for item in items)
            return [
                rows[index][: span.stop - span.start] if index in rows else self._buffer(items, [index]).view(-1)
                for index, span in enumerate(spans)
            ]

        transfer = self._start("reduce", "reduce_scatter", items, what, send, split)
        self.reductions.append(lambda: deliver(transfer.wait()))

    def _start(
        self, stream: str, kind: str, items: Sequence[BucketItem], what: str,
        send: Callable[[], Finish], collect: Callable[[], list[Tensor]],
    ) -> Work:  # fmt: skip
        streams, nbytes, what = self._streams, sum(item.nbytes for item in items), f"the {kind} of {what}"
        if not streams.has_queues:
            with logged(kind, nbytes):
                arrived = send()

            def finish(held: object = send) -> list[Tensor]:
                with logged(kind, count=0):
                    self._complete(arrived, what)
                    return collect()

            return Work(finish)

        # The side stream follows the writes to the inputs, and the last use of the memory that the buffers now have.
        with logged(kind, nbytes), self._side.queue(stream) as queued:
            self._complete(send(), what)
            result = collect()

        def join(held: object = (send, collect)) -> list[Tensor]:
            for event in queued.events:
                streams.wait(event)
            return result

        return Work(join)

    def _routes(self, items: Sequence[BucketItem], messages: list[list[int]]) -> Iterable[tuple[Any, list[int]]]:
        routes: dict[Any, list[int]] = {}
        for number, message in enumerate(messages):
            routes.setdefault(items[message[0]].via or self.transport, []).append(number)
        return routes.items()

    def _buffer(self, items: Sequence[BucketItem], message: list[int]) -> Tensor:
        width = sum(items[index].layout.chunk for index in message)
        first = items[message[0]]
        return torch.empty(first.layout.world, width, dtype=first.dtype, device=self._device)

    def _packed(self, items: Sequence[BucketItem], message: list[int]) -> Tensor:
        if len(message) > 1:
            return torch.cat([self._packed(items, [index]) for index in message], dim=1)
        tensor, layout, dtype, _ = items[message[0]]
        divides = layout.numel == layout.chunk * layout.world
        if tensor is not None and tensor.dtype == dtype and divides and tensor.is_contiguous():
            return tensor.view(layout.world, layout.chunk)
        buffer = self._buffer(items, message)
        _fill(buffer, items[message[0]])
        return buffer


def _all(finishes: list[Finish]) -> Finish:
    def finish(timeout: float) -> None:
        for one in finishes:
            one(timeout)

    return finish


def _messages(items: Sequence[BucketItem]) -> list[list[int]]:
    """The items that travel together, by index. Empty ones do not travel."""
    messages: dict[object, list[int]] = {}
    for index, item in enumerate(items):
        if item.nbytes:
            packed = item.nbytes < PACK_BELOW_BYTES and (item.via is None or item.via.packs)
            messages.setdefault((item.dtype, item.via) if packed else index, []).append(index)
    return list(messages.values())


def _columns(items: Sequence[BucketItem], message: list[int], buffer: Tensor) -> list[tuple[int, Tensor]]:
    return list(zip(message, buffer.split([items[index].layout.chunk for index in message], dim=-1)))


def _fill(buffer: Tensor, item: BucketItem) -> None:
    """Copy a whole gradient in. The padding after it is summed too, and then dropped."""
    if item.tensor is None:
        buffer.zero_()
    else:
        buffer.view(-1)[: item.layout.numel].view(item.layout.shape).copy_(item.tensor)
        buffer.view(-1)[item.layout.numel :].zero_()
