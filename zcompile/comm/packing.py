"""This module lays out a bucket's tensors in the buffers that are sent.

Steps repeat the same buckets, so `Collectives` caches each `Packing`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.layout import Layout

# Tensors below this size are packed into one message. A larger tensor has a message to itself, which saves the copy
# that packs or unpacks it.
PACK_BELOW_BYTES = 256 * 1024
# For these dtypes, every device can copy a list of tensors in one kernel.
_FUSED = (torch.float32, torch.bfloat16, torch.float16)


class BucketItem(NamedTuple):
    """A `BucketItem` is a local shard to gather, or an unsharded gradient to reduce.

    A gradient of None stands for zeros.
    """

    tensor: Tensor | None
    layout: Layout
    dtype: torch.dtype
    via: Any = None  # An `AllGather` or a `ReduceScatter` here replaces the shard group's transport.

    @property
    def nbytes(self) -> int:
        return self.layout.numel * self.dtype.itemsize


class Message:
    """A `Message` is one buffer with a row for each rank.

    A row has that rank's padded shard of each item, side by side.
    """

    def __init__(self, items: Sequence[BucketItem], indices: list[int], via: Any, device: torch.device) -> None:
        self.indices = indices
        self.via = via
        self._device = device
        self._layouts = [items[index].layout for index in indices]
        self._dtype = items[indices[0]].dtype
        self._world = self._layouts[0].world
        self._widths = [layout.chunk for layout in self._layouts]
        *self._offsets, self._width = itertools.accumulate(self._widths, initial=0)
        self._folds = [layout.row_dims - 1 for layout in self._layouts]

    def empty(self, width: int | None = None) -> Tensor:
        width = width or self._width
        return compat.tensors.allocator(self._device)((self._world, width), (width, 1), self._dtype)

    # Gathers

    def landings(self, buffer: Tensor) -> list[Tensor]:
        """Return a padded destination for each item.

        Packed items get separate memory, so that they can be freed separately.
        """
        if len(self.indices) == 1:
            return [buffer]
        allocate = compat.tensors.allocator(self._device)
        dtype = self._dtype
        return [allocate(size, stride, dtype) for size, stride in self._landings]

    @functools.cached_property
    def _landings(self) -> list[tuple[tuple[int, int], tuple[int, int]]]:
        return [((self._world, width), (width, 1)) for width in self._widths]

    def own_row(self, buffer: Tensor, items: Sequence[BucketItem], targets: list[Tensor], sources: list[Any]) -> None:
        """Append the copies that fill this rank's row to `targets` and `sources`, and zero the row's padding."""
        parts, paddings = self._own_row
        for index, size, stride, offset in parts:
            targets.append(compat.tensors.reinterpret(buffer, size, stride, offset))
            sources.append(items[index].tensor)
        for count, offset in paddings:  # Padding is zeroed because it would count in a quantized block's scale.
            compat.tensors.reinterpret(buffer, (count,), (1,), offset).zero_()

    @functools.cached_property
    def _own_row(self) -> tuple[list[tuple[int, Any, Any, int]], list[tuple[int, int]]]:
        """Return where this rank's shard of each item lies in the buffer, and where the padding after it lies."""
        parts = []
        paddings = []
        rank = self.via.rank
        for index, layout, offset in zip(self.indices, self._layouts, self._offsets):
            size = layout.local_shape(rank)
            start = rank * self._width + offset
            if count := math.prod(size):
                parts.append((index, size, layout.local_stride, start))
            if count < layout.chunk:
                paddings.append((layout.chunk - count, start + count))
        return parts, paddings

    def unpack(self, buffer: Tensor, landings: list[Tensor]) -> list[Tensor]:
        if len(landings) > 1:
            torch.split_with_sizes_copy(buffer, self._widths, 1, out=landings)
        reinterpret = compat.tensors.reinterpret
        return [reinterpret(rows, layout.shape, layout.stride, 0) for rows, layout in zip(landings, self._layouts)]

    # Reductions

    def pack(self, items: Sequence[BucketItem]) -> Tensor:
        """Pack the unsharded gradients into one buffer.

        The padding after each gradient is summed too, and `split` drops it.
        """
        grads: list[Any] = [items[index].tensor for index in self.indices]
        dtypes = {None if grad is None or not grad.ndim else grad.dtype for grad in grads}
        if len(grads) == 1:
            divides = self._layouts[0].numel == self._width * self._world
            if dtypes == {self._dtype} and divides and grads[0].is_contiguous():
                return compat.tensors.reinterpret(grads[0], (self._world, self._width), (self._width, 1), 0)
        elif len(dtypes) == 1 and dtypes <= set(_FUSED):
            grads = [grad.flatten(0, last) for grad, last in zip(grads, self._folds)] if any(self._folds) else grads
            return compat.tensors.chunk_cat(grads, 0, self._world, out=self.empty())
        parts = [self._padded(grad, layout) for grad, layout in zip(grads, self._layouts)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def empty_sum(self) -> Tensor:
        return compat.tensors.allocator(self._device)(
            (self._width,), (1,), torch.float32 if self.via.widens else self._dtype
        )

    def _padded(self, grad: Tensor | None, layout: Layout) -> Tensor:
        buffer = self.empty(layout.chunk)
        if grad is not None:
            buffer.as_strided(layout.shape, layout.stride).copy_(grad)
        buffer.view(-1)[0 if grad is None else layout.numel :].zero_()
        return buffer

    def split(self, total: Tensor, rank: int) -> list[Tensor]:
        """Return this rank's part of each sum, in the shape of its local shard."""
        return [
            compat.tensors.reinterpret(total, layout.local_shape(rank), layout.local_stride, offset)
            for layout, offset in zip(self._layouts, self._offsets)
        ]


class Packing:
    """A `Packing` is the messages of one bucket. Empty items are not sent."""

    def __init__(self, items: Sequence[BucketItem], transport: Any, device: torch.device) -> None:
        together: dict[object, list[int]] = {}
        for index, item in enumerate(items):
            if item.nbytes:
                packed = item.nbytes < PACK_BELOW_BYTES and (item.via is None or item.via.packs)
                together.setdefault((item.dtype, item.via) if packed else index, []).append(index)
        self.messages = [
            Message(items, indices, items[indices[0]].via or transport, device) for indices in together.values()
        ]
        self.routes: dict[Any, list[int]] = {}  # This maps each transport to the messages that it carries.
        for number, message in enumerate(self.messages):
            self.routes.setdefault(message.via, []).append(number)
        self.empty = [index for index, item in enumerate(items) if not item.nbytes]
        self.nbytes = sum(item.nbytes for item in items)
        self.fuses = all(item.dtype in _FUSED for item in items)
