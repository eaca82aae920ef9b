"""Gradients that were computed in 16 bits travel in 16 bits, and their owners add them up in float32.

NCCL's reduce-scatter adds in the dtype that it sends. An all-to-all moves as many elements and adds nothing, so this
gives the float32 sum for half the bytes.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from zcompile.comm.side_streams import SideStreams
from zcompile.comm.transport import Finish, ReduceScatter, Transport

_ALIGNMENT = 256  # in bytes. Kernels read faster from aligned addresses.


class WideningReduceScatter(ReduceScatter):
    """Each rank sends to every other, so this suits ranks that are all linked directly, as those of one host are."""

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
        """The tensors share one allocation, because each allocation for a side stream costs an event."""
        sizes = [-(-rows.nbytes // _ALIGNMENT) * _ALIGNMENT for rows in buffers]
        *offsets, total = itertools.accumulate(sizes, initial=0)
        scratch = self._side.empty([total], torch.uint8)
        by_dtype = {dtype: scratch.view(dtype) for dtype in {rows.dtype for rows in buffers}}
        return [
            by_dtype[rows.dtype].as_strided(rows.shape, rows.stride(), offset // rows.itemsize)
            for rows, offset in zip(buffers, offsets)
        ]
