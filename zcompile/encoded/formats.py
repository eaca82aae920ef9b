"""This module decodes fp8 and MXFP4 with plain integer operators, which every device and compiler has."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

_HALF_EXPONENT_BITS = 5
_FLOAT_MANTISSA_BITS = 23


class Format(NamedTuple):
    """A format describes the codes. One scale applies to a block of the last two dimensions, and blocks may be partial.

    A scale is a float, or a byte that holds the biased exponent of a power of two.
    """

    exponent_bits: int
    values_in_byte: int
    block_rows: int
    block_columns: int

    def shape_of(self, codes_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*codes_shape[:-1], codes_shape[-1] * self.values_in_byte)

    def rows_of_a_scale(self, dimensions: int) -> int:
        """Return how many indices of the first dimension share their scales."""
        return self.block_rows if dimensions == 2 else 1


MXFP4 = Format(exponent_bits=2, values_in_byte=2, block_rows=1, block_columns=32)
EXPONENT_BITS = {torch.float8_e4m3fn: 4, torch.float8_e5m2: 5}


def decode(codes: Tensor, scales: Tensor, format: Format) -> Tensor:
    """Return the float32 values of `codes`, which are bytes. The first row of `codes` must start a block."""
    if format.values_in_byte == 2:  # The low half of a byte comes first.
        codes = torch.stack([codes << 4, codes & 0xF0], dim=-1).flatten(-2)
    # Each code now fills the top of its byte. It becomes a float16 whose exponent lacks some leading zeros.
    missing_bits = _HALF_EXPONENT_BITS - format.exponent_bits
    sign_and_magnitude = -0x8000 | (0x7FFF >> missing_bits)
    bits = (codes.view(torch.int8).to(torch.int16) << (8 - missing_bits)) & sign_and_magnitude
    bias_difference = 2 ** (_HALF_EXPONENT_BITS - 1) - 2 ** (format.exponent_bits - 1)
    values = bits.view(torch.float16).float() * 2.0**bias_difference
    if scales.dtype == torch.uint8:
        scales = (scales.to(torch.int32) << _FLOAT_MANTISSA_BITS).view(torch.float32)
    rows, columns = values.shape[-2:]
    scales = _repeat_over_blocks(scales.float(), -2, format.block_rows, rows)
    return values * _repeat_over_blocks(scales, -1, format.block_columns, columns)


def _repeat_over_blocks(scales: Tensor, dim: int, block: int, size: int) -> Tensor:
    """Repeat each scale along `dim` for the values of its block, to `size` values in all.

    A partial block is repeated by itself. If it were cut from a full block, Inductor's CPU code would split the loop
    into blocks, drop the remainder, and leave those values unwritten.
    """
    full_blocks, remainder = divmod(size, block)
    repeated = scales.narrow(dim, 0, full_blocks).repeat_interleave(block, dim)
    if not remainder:
        return repeated
    return torch.cat([repeated, scales.narrow(dim, full_blocks, 1).repeat_interleave(remainder, dim)], dim)
