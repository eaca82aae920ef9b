"""This module runs reductions in stages: an all-to-all and then a sum, or one stage for each level of the cluster.

Stages between hosts run on a separate stream. On the first stage's stream, they would delay the next bucket's first
stage, and so every later gather on the same NCCL communicator.
"""

from __future__ import annotations

import abc
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.side_streams import SideStreams
from zcompile.comm.transport import Finish, ReduceScatter, Transport

_ALIGNMENT = 256  # Kernels read faster from addresses that are aligned to this many bytes.


class WideningReduceScatter(ReduceScatter):
    """This reduction sends 16-bit gradients in 16 bits, and each receiving rank sums them in float32.

    NCCL's reduce-scatter adds in the dtype that it sends. An all-to-all moves as many elements and adds nothing, so
    this gives the float32 sum for half the bytes. It suits ranks that are all linked directly, such as the ranks of
    one host.
    """

    widens = True
    copies = 1.0

    def __init__(self, inner: Transport, side: SideStreams) -> None:
        self._inner = inner
        self._side = side
        self.divisor = inner.world

    def reduce_scatter(self, buffers: Sequence[Tensor], sums: Sequence[Tensor]) -> Finish:
        received = self._scratch_like(buffers)
        arrived = self._inner.all_to_all(buffers, received)

        def finish(timeout: float) -> None:
            arrived(timeout)
            for terms, total in zip(received, sums):
                torch.mean(terms, 0, dtype=total.dtype, out=total)

        return finish

    def _scratch_like(self, buffers: Sequence[Tensor]) -> list[Tensor]:
        """Return scratch tensors like `buffers`.

        They share one allocation, since each allocation for a side stream costs an event.
        """
        sizes = [-(-rows.nbytes // _ALIGNMENT) * _ALIGNMENT for rows in buffers]
        *offsets, total = itertools.accumulate(sizes, initial=0)
        scratch = self._side.empty([total], torch.uint8)
        by_dtype = {dtype: scratch.view(dtype) for dtype in {rows.dtype for rows in buffers}}
        return [
            compat.tensors.reinterpret(by_dtype[rows.dtype], rows.shape, rows.stride(), offset // rows.itemsize)
            for rows, offset in zip(buffers, offsets)
        ]


class Staged(ReduceScatter):
    """A `Staged` reduction runs several stages, one after another.

    Only staged reductions use its transports, so their collectives stay in order even on the CPU's worker thread.
    """

    def __init__(self, side: SideStreams, nested: bool, *inner: ReduceScatter) -> None:
        """Set up the stages.

        A `nested` reduction is a stage of another reduction, so it already runs on a side stream or the worker thread.
        """
        self._side = side
        self._nested = nested
        self.packs = all(reducer.packs for reducer in inner)
        self.widens = inner[0].widens
        self.divisor = inner[0].divisor
        self.copies = inner[0].copies

    def reduce_scatter(self, buffers: Sequence[Tensor], sums: Sequence[Tensor]) -> Finish:
        def stages(timeout: float) -> None:
            self._reduce(buffers, sums, timeout)

        return stages if self._nested else self._side.run(stages)

    @abc.abstractmethod
    def _reduce(self, buffers: Sequence[Tensor], sums: Sequence[Tensor], timeout: float) -> None: ...


class HostFirst(Staged):
    """This reduction sums within each host first, so that each sum crosses the slow link once for each host."""

    def __init__(
        self, side: SideStreams, near: ReduceScatter, neighbours: int, far: ReduceScatter, nested: bool
    ) -> None:
        super().__init__(side, nested, near, far)
        self._near = near
        self._neighbours = neighbours
        self._far = far
        if neighbours > 1:
            self.copies += 1 + (2 if near.widens else 1) / neighbours

    def _reduce(self, buffers: Sequence[Tensor], sums: Sequence[Tensor], timeout: float) -> None:
        partial = self._on_host(buffers, sums, timeout) if self._neighbours > 1 else buffers
        with self._side.move_to("across"):
            self._far.reduce_scatter([part.view(-1, len(total)) for part, total in zip(partial, sums)], sums)(timeout)

    def _on_host(self, buffers: Sequence[Tensor], sums: Sequence[Tensor], timeout: float) -> list[Tensor]:
        by_neighbour = (rows.unflatten(0, (-1, self._neighbours)).transpose(0, 1) for rows in buffers)
        dealt = [self._side.empty(rows.shape, rows.dtype).copy_(rows).flatten(1) for rows in by_neighbour]
        partial = [self._side.empty(rows.shape[1:], total.dtype) for rows, total in zip(dealt, sums)]
        self._near.reduce_scatter(dealt, partial)(timeout)
        return partial


class Replicated(Staged):
    """This reduction sums within each replica, and then across replicas."""

    def __init__(
        self, side: SideStreams, within: ReduceScatter, across: ReduceScatter, replicate_group: Transport
    ) -> None:
        super().__init__(side, False, within, across)
        self._within = within
        self._across = across
        self._replicate_group = replicate_group

    def _reduce(self, buffers: Sequence[Tensor], sums: Sequence[Tensor], timeout: float) -> None:
        self._within.reduce_scatter(buffers, sums)(timeout)
        with self._side.move_to("across"):
            all_reduce(sums, self._across, self._replicate_group, self._side, timeout)


def all_reduce(
    flats: Sequence[Tensor], reducer: ReduceScatter, replicate_group: Transport, side: SideStreams, timeout: float
) -> None:
    """All-reduce `flats` in place. Each element is summed on one rank only, so all ranks get the same bits."""
    world = replicate_group.world
    padded = [
        side.empty((world, len(flat) // world + 1), flat.dtype) if len(flat) % world else flat.view(world, -1)
        for flat in flats
    ]
    copied = [(rows.view(-1), flat) for rows, flat in zip(padded, flats) if len(flat) % world]
    for copy, flat in copied:
        copy[: len(flat)].copy_(flat)
        copy[len(flat) :].zero_()
    parts = [side.empty(rows.shape[1:], rows.dtype) for rows in padded]
    reducer.reduce_scatter(padded, parts)(timeout)
    for rows, part in zip(padded, parts):
        rows[replicate_group.rank].copy_(part)
    replicate_group.all_gather(padded)(timeout)
    for copy, flat in copied:
        flat.copy_(copy[: len(flat)])
