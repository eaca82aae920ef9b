"""This module computes which rows of a tensor make up each rank's local shard."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

# Dimensions are folded if the padding would exceed both `_MOST_PADDING` of the tensor and `_TRIFLE` elements.
_MOST_PADDING = 0.1
_TRIFLE = 64
Box = tuple[slice, ...]  # A box has a slice for each leading dimension.


@dataclass(frozen=True)
class Layout:
    """A `Layout` divides a tensor's rows among ranks as `torch.chunk` does, so the last ranks may get fewer or none.

    Rows lie along the first dimension, and a scalar counts as one row. If there are too few rows to divide without
    much padding, leading dimensions are *folded* into one, as by `flatten`. Either way, a rank's local shard is one
    contiguous run of the flattened tensor.
    """

    shape: tuple[int, ...]
    world: int
    run: int | None = None  # If set, this is the number of rows for each rank. `in_blocks` sets it.

    @cached_property
    def key(self) -> str:
        """Return a key that equal layouts share. It is a string because a string caches its hash."""
        return sys.intern(repr(self))

    @cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def stride(self) -> tuple[int, ...]:
        """Return the strides of a contiguous tensor of this shape."""
        return tuple(math.prod(max(size, 1) for size in self.shape[dim + 1 :]) for dim in range(len(self.shape)))

    @cached_property
    def row_dims(self) -> int:
        """Return how many leading dimensions are folded into rows: the fewest that keep the padding small."""

        def padding(dims: int) -> float:
            padded = -math.prod(self.shape[:dims]) % self.world * math.prod(self.shape[dims:])
            return max(padded, _MOST_PADDING * self.numel, _TRIFLE)

        return min(range(1, len(self.shape) + 1), key=padding, default=1)

    @cached_property
    def local_stride(self) -> tuple[int, ...]:
        return self.stride[self.row_dims - 1 :] or (1,)

    @cached_property
    def chunk(self) -> int:
        """Return the number of elements that every rank sends, padding included."""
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
        """Return the rank's slice of the flattened tensor."""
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
        """Return the layout of a vector that has one entry for each block of `size` elements of this tensor.

        Each entry is on the rank that owns its block. Return None if a block spans two ranks.
        """
        if self.chunk % size and self.chunk < self.numel:
            return None
        return Layout((-(-self.numel // size),), self.world, -(-self.chunk // size))

    def boxes(self, rank: int) -> list[Box]:
        """Return the rank's local shard as boxes of the unsharded tensor, in order.

        Only a folded layout can need more than one box.
        """
        rows = self.rows(rank)
        return _boxes(self.shape[: self.row_dims], rows.start, rows.stop)

    def take(self, unsharded: Tensor, rank: int) -> Tensor:
        """Return the rank's local shard of a tensor, possibly as a view.

        `unsharded` must match this layout's shape only in the first `row_dims` dimensions.
        """
        dims = self.row_dims
        rows = self.rows(rank)
        if dims == 1:
            return (unsharded if self.shape else unsharded.unsqueeze(0))[rows]
        if unsharded.is_contiguous():
            return unsharded.flatten(0, dims - 1)[rows]
        parts = [unsharded[box].flatten(0, dims - 1) for box in self.boxes(rank)]
        return torch.cat(parts) if parts else unsharded.new_empty(0, *unsharded.shape[dims:])

    def take_operand(self, operand: Tensor, rank: int) -> Tensor:
        """Return the part of `operand` that lines up with the rank's local shard.

        `operand` broadcasts to this shape.
        """
        dims = self.row_dims
        missing = len(self.shape) - operand.ndim
        if missing >= dims:
            return operand
        sizes = (1,) * missing + operand.shape
        if sizes != self.shape and set(sizes[:dims]) == {1}:
            return operand.reshape(1, *sizes[dims:])
        return self.take(operand.expand(self.shape[:dims] + sizes[dims:]), rank).contiguous()


def _boxes(sizes: tuple[int, ...], start: int, stop: int) -> list[Box]:
    """Return the boxes that cover the flat positions from `start` to `stop` in a tensor of `sizes`.

    A *slab* is one index of the first dimension. The boxes cover the end of one slab, some full slabs, and the start of
    another slab.
    """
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
    full_slabs = [(slice(first, end), *(slice(0, size) for size in sizes[1:]))] * (first < end)
    return [*within(first - 1, start, first * slab), *full_slabs, *within(end, end * slab, stop)]


def dense_stride(tensor: Tensor) -> tuple[int, ...]:
    """Return the strides of `tensor`, with any gaps and overlaps taken out."""
    return torch.empty_like(torch.empty_strided(tensor.shape, tensor.stride(), device="meta")).stride()


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.stride() == dense_stride(tensor)
