"""This module sends weights in 8 bits and gradients in 4, in blocks that each have a scale.

`Float8AllGather` is the exception: it has one scale for a tensor, and changes no result.

Here a *block* is a run of consecutive elements. A value is off by at most half a quantization step, which is its
block's largest magnitude divided by 254 in 8 bits, or by 14 in 4 bits. A block with an infinity or a NaN comes out as
NaN, so an overflow is still seen.

All ranks' rows of a buffer are coded in one call, so the number of kernels does not grow with the ranks. The kernels
write into memory that they are given, because they run on side streams, which must not allocate. Only Inductor's
encoder has a temporary, of one number for each block.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.side_streams import SideStreams
from zcompile.comm.transport import AllGather, Finish, ReduceScatter, Transport

BLOCKS = {8: 256, 4: 64}
# This is the most values that one kernel call takes, keyed by whether the kernel is compiled. Compiled kernels index in
# 32 bits, and eager kernels need a float32 copy of the values.
_SLAB = {True: 2**30, False: 2**24}
_LEAST_MAGNITUDE = 1e-12  # torchao computes a float8 scale from at least this magnitude.


def _encode(bits: int, blocks: Tensor, codes: Tensor, scales: Tensor, work: Tensor) -> None:
    most = 2 ** (bits - 1) - 1
    torch.amax(work.copy_(blocks).abs_(), 1, keepdim=True, out=scales)
    work.copy_(blocks).div_(scales.div_(most)).nan_to_num_(0, 0, 0).round_().clamp_(-most, most).add_(most)
    if bits == 4:
        low, high = work.chunk(2, 1)
        work = low.add_(high, alpha=16)
    codes.copy_(work)


def _decode(bits: int, blocks: Tensor, codes: Tensor, scales: Tensor, work: Tensor) -> None:
    if bits == 4:
        low, high = work.chunk(2, 1)
        high.copy_(codes).div_(16).floor_()
        low.copy_(codes).sub_(high, alpha=16)
    else:
        work.copy_(codes)
    blocks.copy_(work.sub_(2 ** (bits - 1) - 1).mul_(scales))


@functools.cache
def _compiled(kernel: Callable[..., None], bits: int, dtype: torch.dtype, device: torch.device) -> Callable[..., None]:
    def fused(blocks: Tensor, codes: Tensor, scales: Tensor) -> tuple[()]:
        kernel(bits, blocks, codes, scales, torch.empty_like(blocks, dtype=torch.float32))
        return ()

    compat.checks.require_toolchain(device)
    kinds = ((BLOCKS[bits], dtype), (BLOCKS[bits] * bits // 8, torch.uint8), (1, torch.float32))
    return compat.lowering.compile_kernel(
        fused, [torch.empty(4099, width, dtype=kind, device=device) for width, kind in kinds]
    )


class Codec:
    def __init__(self, bits: int, dtype: torch.dtype, side: SideStreams, compiled: bool) -> None:
        self.bits = bits
        self.block = BLOCKS[bits]
        self.side = side
        self.compiled = compiled
        self.encode, self.decode = (
            _compiled(kernel, bits, dtype, side.device) if compiled else functools.partial(kernel, bits)
            for kernel in (_encode, _decode)
        )


class Coder:
    """A `Coder` encodes and decodes the buffers of one bucket, which take turns to use its scratch memory.

    A message has a row for each rank. Each buffer has a *part* of every row: the buffer's scales, and then its codes.
    """

    def __init__(self, codec: Codec, buffers: Sequence[Tensor]) -> None:
        self._codec = codec
        self._dtype = buffers[0].dtype
        self._world = len(buffers[0])
        counts = [-(-buffer.shape[1] // codec.block) for buffer in buffers]
        code_bytes = codec.block * codec.bits // 8
        self._widths = [count * (torch.float32.itemsize + code_bytes) for count in counts]
        most = self._world * max(counts)
        self._slab = _SLAB[codec.compiled] // codec.block
        self._codes = codec.side.empty((most, code_bytes), torch.uint8)
        self._scales = codec.side.empty((most, 1), torch.float32)
        self._work = [] if codec.compiled else [codec.side.empty((min(most, self._slab), codec.block), torch.float32)]

    def message(self) -> tuple[Tensor, Sequence[Tensor]]:
        """Return an empty message and its parts."""
        message = self._codec.side.empty((self._world, sum(self._widths)), torch.uint8)
        return message, message.split(self._widths, 1)

    def encode(self, rows: Tensor, part: Tensor) -> None:
        if not self._fits(rows):
            padded = self._padded(rows)
            width = rows.shape[1]
            padded[:, :width].copy_(rows)
            padded[:, width:].zero_()
            rows = padded
        self._run(self._codec.encode, rows)
        for sent, scratch in self._fields(part, rows):
            sent.copy_(scratch)

    def decode(self, part: Tensor, rows: Tensor) -> None:
        if self._fits(rows):
            self._decode(part, rows)
        else:
            rows.copy_(self.decoded(part, rows))

    def decoded(self, part: Tensor, like: Tensor) -> Tensor:
        """Decode `part` into scratch memory, which the next call overwrites."""
        padded = self._padded(like)
        self._decode(part, padded)
        return padded[:, : like.shape[1]]

    def _decode(self, part: Tensor, rows: Tensor) -> None:
        for received, scratch in self._fields(part, rows):
            scratch.copy_(received)
        self._run(self._codec.decode, rows)

    def _fits(self, rows: Tensor) -> bool:
        return not (rows.shape[1] % self._codec.block or rows.data_ptr() % 16)  # Kernels may assume aligned inputs.

    @functools.cached_property
    def _blocks(self) -> Tensor:
        return self._codec.side.empty((len(self._codes), self._codec.block), self._dtype)

    def _padded(self, rows: Tensor) -> Tensor:
        return self._blocks[: len(rows) * -(-rows.shape[1] // self._codec.block)].view(len(rows), -1)

    def _fields(self, part: Tensor, rows: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return the scales and the codes, each as a pair of its place in `part` and its place in scratch memory."""
        count = rows.numel() // self._codec.block
        scratch = [buffer[:count].view(len(rows), -1).view(torch.uint8) for buffer in (self._scales, self._codes)]
        return list(zip(part.split([field.shape[1] for field in scratch], 1), scratch))

    def _run(self, kernel: Callable[..., None], rows: Tensor) -> None:
        blocks = rows.view(-1, self._codec.block)
        for slab in zip(*(buffer[: len(blocks)].split(self._slab) for buffer in (blocks, self._codes, self._scales))):
            kernel(*slab, *(work[: len(slab[0])] for work in self._work))


class QuantizedAllGather(AllGather):
    """This all-gather sends 8 bits. A rank's local shard is rounded too, so all ranks compute with the same weights."""

    packs = False  # A block must not span two tensors.

    def __init__(self, inner: Transport, codec: Codec) -> None:
        self._inner = inner
        self._codec = codec
        self.rank = inner.rank

    def all_gather(self, buffers: Sequence[Tensor]) -> Finish:
        coder = Coder(self._codec, buffers)
        mine = slice(self.rank, self.rank + 1)
        message, parts = coder.message()
        for rows, part in zip(buffers, parts):
            coder.encode(rows[mine], part[mine])
        arrived = self._inner.all_gather([message])

        def finish(timeout: float) -> None:
            arrived(timeout)
            for rows, part in zip(buffers, parts):
                coder.decode(part, rows)

        return finish


class Float8AllGather(AllGather):
    """This all-gather rounds each tensor to float8 under one scale, exactly as torchao's float8 training does.

    The result is decoded so that torchao rounds it to the same values again. For that, the scale must come out the same
    too: the largest magnitude is restored exactly, unless scales are powers of two, which decode without rounding.
    """

    packs = False  # Each tensor has its own scale.

    def __init__(self, inner: Transport, side: SideStreams, dtype: torch.dtype, power_of_two: bool) -> None:
        self._inner = inner
        self._side = side
        self._dtype = dtype
        self._power_of_two = power_of_two
        self._largest = torch.finfo(dtype).max
        self.rank = inner.rank

    def all_gather(self, buffers: Sequence[Tensor]) -> Finish:
        return self._side.run(functools.partial(self._stages, buffers))

    def _stages(self, buffers: Sequence[Tensor], timeout: float) -> None:
        magnitudes, scales = self._scales(buffers, timeout)
        widths = [rows.shape[1] for rows in buffers]
        message = self._side.empty((self._inner.world, sum(widths)), torch.uint8)
        parts = message.view(self._dtype).split(widths, 1)
        work = self._side.empty([max(widths)], torch.float32)
        for rows, part, scale in zip(buffers, parts, scales):
            scaled = work[: rows.shape[1]].copy_(rows[self.rank]).mul_(scale)
            part[self.rank].copy_(scaled.clamp_(-self._largest, self._largest))
        self._inner.all_gather([message])(timeout)
        for rows, part, scale, magnitude in zip(buffers, parts, scales, magnitudes):
            rows.copy_(part)
            if self._power_of_two:
                rows.div_(scale[None])
            else:
                rows.div_(self._largest).mul_(magnitude)

    def _scales(self, buffers: Sequence[Tensor], timeout: float) -> tuple[Tensor, Tensor]:
        """Return the largest magnitude and the scale of each unsharded tensor."""
        count = len(buffers)
        by_rank = self._side.empty((self._inner.world, count), torch.float32)
        for rows, largest in zip(buffers, by_rank[self.rank]):
            torch.linalg.vector_norm(rows[self.rank], math.inf, dtype=torch.float32, out=largest)
        self._inner.all_gather([by_rank])(timeout)
        magnitudes, scales = self._side.empty((2, count), torch.float32)
        wide = self._side.empty([count], torch.float64)
        torch.amax(by_rank, 0, out=magnitudes)
        scales.copy_(wide.copy_(magnitudes).clamp_(min=_LEAST_MAGNITUDE).reciprocal_().mul_(self._largest))
        if self._power_of_two:
            scales.log2_().floor_().exp2_()
        return magnitudes.clamp_(min=_LEAST_MAGNITUDE), scales


class QuantizedReduceScatter(ReduceScatter):
    """This reduce-scatter sends 4 bits, and the receiving rank sums the terms.

    Each term that is sent is rounded once. The receiving rank's own term is not rounded.
    """

    packs = False

    def __init__(self, inner: Transport, codec: Codec) -> None:
        self._inner = inner
        self._codec = codec

    def reduce_scatter(self, buffers: Sequence[Tensor], sums: Sequence[Tensor]) -> Finish:
        coder = Coder(self._codec, buffers)
        mine = self._inner.rank
        (sent, outgoing) = coder.message()
        (received, incoming) = coder.message()
        for rows, part in zip(buffers, outgoing):
            coder.encode(rows, part)
        arrived = self._inner.all_to_all([sent], [received])

        def finish(timeout: float, keep_alive: Tensor = sent) -> None:
            arrived(timeout)
            for rows, part, total in zip(buffers, incoming, sums):
                terms = coder.decoded(part, rows)
                terms[mine].copy_(rows[mine])
                torch.sum(terms, 0, out=total)

        return finish
