"""Weights in 8 bits and gradients in 4, in blocks that each have a scale.

A value is off by at most half a step: its block's largest magnitude over 254, or over 14. A block with an infinity or
a NaN comes out as NaN, so an overflow is still seen.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.runtime.transport import Finish, Gatherer, Reducer, Transport

BLOCKS = {8: 256, 4: 64}


def _encode(blocks: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    values, most = blocks.float(), 2 ** (bits - 1) - 1
    scales = values.abs().amax(1, keepdim=True) / most
    codes = (values / scales).nan_to_num(0, 0, 0).round().clamp(-most, most) + most
    if bits == 4:
        low, high = codes.chunk(2, 1)
        codes = low + 16 * high
    return codes.to(torch.uint8), scales


def _decode(codes: Tensor, scales: Tensor, bits: int, dtype: torch.dtype) -> tuple[Tensor]:
    values = codes.float()
    if bits == 4:
        high = (values / 16).floor()
        values = torch.cat([values - 16 * high, high], 1)
    return (((values - (2 ** (bits - 1) - 1)) * scales).to(dtype),)


@functools.cache
def _kernels(bits: int, dtype: torch.dtype, device: torch.device, compiled: bool) -> tuple[Callable[..., Any], ...]:
    encode, decode = functools.partial(_encode, bits=bits), functools.partial(_decode, bits=bits, dtype=dtype)
    if not compiled:
        return encode, decode
    compat.require_toolchain(device)
    blocks = torch.ones(4099, BLOCKS[bits], dtype=dtype, device=device)
    return compat.compile_kernel(encode, [blocks]), compat.compile_kernel(decode, encode(blocks))


class Codec:
    """A row becomes its scales, and then its codes."""

    def __init__(self, bits: int, dtype: torch.dtype, device: torch.device, compiled: bool) -> None:
        self._block, self._bits = BLOCKS[bits], bits
        self._encode, self._decode = _kernels(bits, dtype, device, compiled)

    def message(self, buffers: Sequence[Tensor]) -> Tensor:
        width = sum(self._widths(buffers))
        return torch.empty(len(buffers[0]), width, dtype=torch.uint8, device=buffers[0].device)

    def encode(self, buffers: Sequence[Tensor], message: Tensor, rank: int) -> None:
        for buffer, part in zip(buffers, message[rank].split(self._widths(buffers))):
            row, count = buffer[rank], self._count(buffer)
            if len(row) < count * self._block or row.data_ptr() % 16:  # kernels may assume aligned inputs
                row = torch.cat([row, row.new_zeros(count * self._block - len(row))])
            codes, scales = self._encode(row.view(count, self._block))
            part[: scales.nbytes].view(torch.float32).copy_(scales.view(-1))
            part[-codes.numel() :].copy_(codes.view(-1))

    def decode(self, buffers: Sequence[Tensor], message: Tensor, rank: int) -> list[Tensor]:
        rows = []
        for buffer, part in zip(buffers, message[rank].split(self._widths(buffers))):
            count = self._count(buffer)
            scales, codes = part[: 4 * count].view(torch.float32), part[-count * self._block * self._bits // 8 :]
            rows.append(self._decode(codes.view(count, -1), scales.view(count, 1))[0].view(-1)[: buffer.shape[1]])
        return rows

    def _count(self, buffer: Tensor) -> int:
        """Blocks in a row: a multiple of 4, which keeps every part aligned."""
        return -(-buffer.shape[1] // (4 * self._block)) * 4

    def _widths(self, buffers: Sequence[Tensor]) -> list[int]:
        return [self._count(buffer) * (4 + self._block * self._bits // 8) for buffer in buffers]


class QuantisedGather(Gatherer):
    """A rank's own rows are rounded too, so all ranks compute with the same weights."""

    packs = False  # a block must not span two tensors

    def __init__(self, inner: Transport, codec: Codec) -> None:
        self._inner, self._codec, self.rank = inner, codec, inner.rank

    def all_gather(self, buffers: Sequence[Tensor]) -> Finish:
        message = self._codec.message(buffers)
        self._codec.encode(buffers, message, self.rank)
        arrived = self._inner.all_gather([message])

        def finish(timeout: float) -> None:
            arrived(timeout)
            for rank in range(len(message)):
                for buffer, row in zip(buffers, self._codec.decode(buffers, message, rank)):
                    buffer[rank].copy_(row)

        return finish


class QuantisedReduce(Reducer):
    """Each part is rounded once, and its owner adds up."""

    packs = False

    def __init__(self, inner: Transport, codec: Codec) -> None:
        self._inner, self._codec = inner, codec

    def reduce_scatter(self, buffers: Sequence[Tensor], sums: Sequence[Tensor]) -> Finish:
        codec, mine = self._codec, self._inner.rank
        sent, received = codec.message(buffers), codec.message(buffers)
        peers = [rank for rank in range(len(sent)) if rank != mine]
        for peer in peers:
            codec.encode(buffers, sent, peer)
        arrived = self._inner.all_to_all(sent, received)

        def finish(timeout: float, held: Tensor = sent) -> None:
            arrived(timeout)
            for rows, total in zip(buffers, sums):
                total.copy_(rows[mine])
            for peer in peers:
                for total, row in zip(sums, codec.decode(buffers, received, peer)):
                    total.add_(row)

        return finish
