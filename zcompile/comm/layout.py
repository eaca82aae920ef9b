"""Which rows of a tensor each rank holds."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """Rows are dealt in equal runs, as by `torch.chunk`, so the last ranks may hold fewer or none.

    A scalar counts as one row.
    """

    shape: tuple[int, ...]
    world: int

    @cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def stride(self) -> tuple[int, ...]:
        """Of a contiguous tensor of this shape."""
        return tuple(math.prod(max(size, 1) for size in self.shape[dim + 1 :]) for dim in range(len(self.shape)))

    @cached_property
    def chunk(self) -> int:
        """Elements in a full run: what every rank sends, padding included."""
        return self._run * self._row_size

    @cached_property
    def _row_count(self) -> int:
        return self.shape[0] if self.shape else 1

    @cached_property
    def _row_size(self) -> int:
        return math.prod(self.shape[1:])

    @cached_property
    def _run(self) -> int:
        return -(-self._row_count // self.world)

    def rows(self, rank: int) -> slice:
        return slice(min(rank * self._run, self._row_count), min((rank + 1) * self._run, self._row_count))

    def elements(self, rank: int) -> slice:
        """The rank's part of the flattened tensor."""
        rows = self.rows(rank)
        return slice(rows.start * self._row_size, rows.stop * self._row_size)

    def local_shape(self, rank: int) -> tuple[int, ...]:
        if (shape := self._local_shapes.get(rank)) is None:
            rows = self.rows(rank)
            shape = self._local_shapes[rank] = (rows.stop - rows.start, *self.shape[1:])
        return shape

    @cached_property
    def _local_shapes(self) -> dict[int, tuple[int, ...]]:
        return {}

    def take(self, whole: Tensor, rank: int) -> Tensor:
        """A view of the rank's rows."""
        return (whole if self.shape else whole.unsqueeze(0))[self.rows(rank)]


def dense_stride(tensor: Tensor) -> tuple[int, ...]:
    """The strides of `tensor`, with any gaps and overlaps taken out."""
    return torch.empty_like(torch.empty_strided(tensor.shape, tensor.stride(), device="meta")).stride()


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.stride() == dense_stride(tensor)
