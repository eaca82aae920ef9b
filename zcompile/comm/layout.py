"""Which rows of a tensor each rank holds."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

# Dimensions are folded if the padding would be more than this share of the tensor, and more than so many elements.
_MOST_PADDING = 0.1
_TRIFLE = 64
Box = tuple[slice, ...]  # of the leading dimensions


@dataclass(frozen=True)
class Layout:
    """Rows are dealt in equal runs, as by `torch.chunk`, so the last ranks may hold fewer or none.

    The rows are those of the first dimension, and a scalar counts as one. Where they are too few to go round evenly,
    leading dimensions are *folded* into one, as by `flatten`. A rank's part is one run of the elements either way.
    """

    shape: tuple[int, ...]
    world: int
    run: int | None = None  # the rows that each rank gets, where that follows from another layout

    @cached_property
    def key(self) -> str:
        """Equal layouts have equal keys. A string keeps its hash, which a layout works out each time."""
        return sys.intern(repr(self))

    @cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def stride(self) -> tuple[int, ...]:
        """Of a contiguous tensor of this shape."""
        return tuple(math.prod(max(size, 1) for size in self.shape[dim + 1 :]) for dim in range(len(self.shape)))

    @cached_property
    def row_dims(self) -> int:
        """How many dimensions count the rows: the fewest that pad little, or else that pad least."""

        def padding(dims: int) -> float:
            padded = -math.prod(self.shape[:dims]) % self.world * math.prod(self.shape[dims:])
            return max(padded, _MOST_PADDING * self.numel, _TRIFLE)

        return min(range(1, len(self.shape) + 1), key=padding, default=1)

    @cached_property
    def local_stride(self) -> tuple[int, ...]:
        return self.stride[self.row_dims - 1 :] or (1,)

    @cached_property
    def chunk(self) -> int:
        """Elements in a full run: what every rank sends, padding included."""
        return self._run * self._row_size

    @cached_property
    def _row_count(self) -> int:
        return math.prod(self.shape[: self.row_dims])

    @cached_property
    def _row_size(self) -> int:
        return math.prod(self.shape[self.row_dims :])

    @cached_property
    def _run(self) -> int:
        return self.run or -(-self._row_count // self.world)

    def rows(self, rank: int) -> slice:
        return slice(min(rank * self._run, self._row_count), min((rank + 1) * self._run, self._row_count))

    def elements(self, rank: int) -> slice:
        """The rank's part of the flattened tensor."""
        rows = self.rows(rank)
        return slice(rows.start * self._row_size, rows.stop * self._row_size)

    def local_shape(self, rank: int) -> tuple[int, ...]:
        if (shape := self._local_shapes.get(rank)) is None:
            rows = self.rows(rank)
            shape = self._local_shapes[rank] = (rows.stop - rows.start, *self.shape[self.row_dims :])
        return shape

    @cached_property
    def _local_shapes(self) -> dict[int, tuple[int, ...]]:
        return {}

    def in_blocks(self, size: int) -> Layout | None:
        """Of a vector with an entry for each `size` elements, on the rank that has those. None if two share one."""
        if self.chunk % size and self.chunk < self.numel:
            return None
        return Layout((-(-self.numel // size),), self.world, -(-self.chunk // size))

    def boxes(self, rank: int) -> list[Box]:
        """The rank's rows, in order, as blocks of the whole tensor. Unless it is folded, they are one."""
        rows = self.rows(rank)
        return _boxes(self.shape[: self.row_dims], rows.start, rows.stop)

    def take(self, whole: Tensor, rank: int) -> Tensor:
        """The rank's rows, which may be a view. After the dimensions that count rows, `whole` may have any sizes."""
        dims = self.row_dims
        rows = self.rows(rank)
        if dims == 1:
            return (whole if self.shape else whole.unsqueeze(0))[rows]
        if whole.is_contiguous():
            return whole.flatten(0, dims - 1)[rows]
        parts = [whole[box].flatten(0, dims - 1) for box in self.boxes(rank)]
        return torch.cat(parts) if parts else whole.new_empty(0, *whole.shape[dims:])

    def take_operand(self, operand: Tensor, rank: int) -> Tensor:
        """What lines up with the rank's rows, of a tensor that broadcasts to this shape."""
        dims = self.row_dims
        missing = len(self.shape) - operand.ndim
        if missing >= dims:
            return operand
        sizes = (1,) * missing + operand.shape
        if sizes != self.shape and set(sizes[:dims]) == {1}:
            return operand.reshape(1, *sizes[dims:])
        return self.take(operand.expand(self.shape[:dims] + sizes[dims:]), rank).contiguous()


def _boxes(sizes: tuple[int, ...], start: int, stop: int) -> list[Box]:
    """A run of the positions in `sizes`: the end of one slab of the first dimension, whole slabs, and a beginning."""
    if start >= stop:
        return []
    if len(sizes) <= 1:
        return [(slice(start, stop),) * len(sizes)]
    slab = math.prod(sizes[1:])
    first = -(-start // slab)
    end = stop // slab

    def within(index: int, start: int, stop: int) -> list[Box]:
        return [(slice(index, index + 1), *box) for box in _boxes(sizes[1:], start - index * slab, stop - index * slab)]

    if first > end:
        return within(end, start, stop)
    whole = [(slice(first, end), *(slice(0, size) for size in sizes[1:]))] * (first < end)
    return [*within(first - 1, start, first * slab), *whole, *within(end, end * slab, stop)]


def dense_stride(tensor: Tensor) -> tuple[int, ...]:
    """The strides of `tensor`, with any gaps and overlaps taken out."""
    return torch.empty_like(torch.empty_strided(tensor.shape, tensor.stride(), device="meta")).stride()


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.stride() == dense_stride(tensor)
