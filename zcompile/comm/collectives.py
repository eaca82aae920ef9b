"""This module runs gathers and reductions on side streams, overlapped with compute.

Every buffer is allocated on the compute stream and held until that stream has waited for the side stream's last
use. The allocator then reuses memory in stream order, so there is no `record_stream`, no host synchronization,
and no extra memory when the host runs ahead of the device. All of a transfer's work is queued when the transfer
starts, so waiting for one transfer never waits for a later transfer.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm import hierarchical
from zcompile.comm.packing import BucketItem, Packing
from zcompile.comm.side_streams import SideStreams
from zcompile.comm.transport import Finish, Transport
from zcompile.comm.work import Work, WorkQueue
from zcompile.errors import Text
from zcompile.profiling import logged

_MOST_PACKINGS = 1024


class Collectives:
    def __init__(self, transport: Transport, side: SideStreams, complete: Callable[[Finish, object], None]) -> None:
        self.transport = transport
        self._side = side
        self._streams = side.streams
        self._device = side.device
        self._complete = complete
        self.reductions = WorkQueue()
        self._packings: dict[object, Packing] = {}

    def gather(self, items: Sequence[BucketItem], what: object, after: object = None) -> Work:
        """Start gathering each item into an unsharded, contiguous tensor, once the event `after` has passed."""
        packing = self._packing(items)
        buffers = [message.empty() for message in packing.messages]
        landings = [message.landings(buffer) for message, buffer in zip(packing.messages, buffers)]
        all_unsharded: list[Any] = [None] * len(items)
        for index in packing.empty:
            all_unsharded[index] = torch.empty(items[index].layout.shape, dtype=items[index].dtype, device=self._device)

        def send() -> Finish:
            if after is not None:
                self._streams.wait(after)
            targets: list[Tensor] = []
            sources: list[Tensor] = []
            for message, buffer in zip(packing.messages, buffers):
                message.own_row(buffer, items, targets, sources)
            if packing.fuses and len(targets) > 1:
                compat.tensors.foreach_copy_(targets, sources)
            else:
                for target, source in zip(targets, sources):
                    target.copy_(source)
            return _all([via.all_gather([buffers[n] for n in numbers]) for via, numbers in packing.routes.items()])

        def unpack() -> list[Tensor]:
            for message, buffer, places in zip(packing.messages, buffers, landings):
                for index, unsharded in zip(message.indices, message.unpack(buffer, places)):
                    all_unsharded[index] = unsharded
            return all_unsharded

        return self._start("gather", "allgather", packing.nbytes, what, send, unpack)

    def reduce(
        self, items: Sequence[BucketItem], what: object, deliver: Callable[[list[Tensor]], None], divisor: int = 1
    ) -> None:
        """Start summing each item over the ranks, and dividing the sum by `divisor`.

        `deliver` later gets this rank's shards of the sums, and may keep them. A gradient may be sent without being
        copied, so the caller must not write to the gradient again.
        """
        packing = self._packing(items)
        rank = self.transport.rank
        # Packing runs on the compute stream, so that a gradient that is copied can be freed at once.
        buffers = [message.pack(items) for message in packing.messages]
        sums = [message.empty_sum() for message in packing.messages]
        unscaled: dict[float, list[Tensor]] = {}
        for number, message in enumerate(packing.messages):
            if (scale := message.via.divisor / divisor) == 1:
                continue
            if sums[number].dtype == torch.float16:  # A sum can overflow float16 where the mean does not.
                buffers[number] = buffers[number] * scale
            else:
                unscaled.setdefault(scale, []).append(sums[number])
        shards: list[Any] = [None] * len(items)
        for index in packing.empty:
            _, layout, dtype, _ = items[index]
            shards[index] = torch.empty(layout.local_shape(rank), dtype=dtype, device=self._device)

        def send() -> Finish:
            routes = packing.routes.items()
            return _all(
                [
                    via.reduce_scatter([buffers[n] for n in numbers], [sums[n] for n in numbers])
                    for via, numbers in routes
                ]
            )

        def split() -> list[Tensor]:
            for message, total in zip(packing.messages, sums):
                for index, part in zip(message.indices, message.split(total, rank)):
                    shards[index] = part
            return shards

        transfer = self._start("reduce", "reduce_scatter", packing.nbytes, what, send, split)

        def finish() -> None:
            arrived = transfer.wait()
            for scale, totals in unscaled.items():
                compat.tensors.foreach_mul_(totals, scale)
            deliver(arrived)

        self.reductions.append(finish)

    def all_reduce(
        self, tensors: list[Tensor], via: Transport, what: object, deliver: Callable[[list[Tensor]], None]
    ) -> None:
        """Start summing contiguous `tensors` in place over the ranks of `via`. `deliver` later gets them."""
        stages = functools.partial(hierarchical.all_reduce, [t.view(-1) for t in tensors], via, via, self._side)
        nbytes = sum(tensor.nbytes for tensor in tensors)
        transfer = self._start("across", "all_reduce", nbytes, what, lambda: self._side.run(stages), lambda: tensors)
        self.reductions.append(lambda: deliver(transfer.wait()))

    def _packing(self, items: Sequence[BucketItem]) -> Packing:
        key = tuple([(layout.key, dtype, via) for _, layout, dtype, via in items])
        if (packing := self._packings.get(key)) is None:
            if len(self._packings) == _MOST_PACKINGS:
                self._packings.clear()
            packing = self._packings[key] = Packing(items, self.transport, self._device)
        return packing

    def _start(
        self, stream: str, kind: str, nbytes: int, what: object,
        send: Callable[[], Finish], collect: Callable[[], list[Tensor]],
    ) -> Work:  # fmt: skip
        streams = self._streams
        what = Text("the {} of {}".format, kind, what)
        if not streams.has_queues:
            with logged(kind, nbytes):
                arrived = send()

            def finish(keep_alive: object = send) -> list[Tensor]:
                with logged(kind, count=0):
                    self._complete(arrived, what)
                    return collect()

            return Work(finish)

        # The side stream first waits for the compute stream. So it starts after the writes to the inputs, and after the
        # last use of the memory that the allocator has reused for the buffers.
        with logged(kind, nbytes), self._side.queue(stream) as queued:
            self._complete(send(), what)
            result = collect()

        def join(keep_alive: object = (send, collect)) -> list[Tensor]:
            for event in queued.events:
                streams.wait(event)
            return result

        return Work(join)


def _all(finishes: list[Finish]) -> Finish:
    if len(finishes) == 1:
        return finishes[0]

    def finish(timeout: float) -> None:
        for one in finishes:
            one(timeout)

    return finish
