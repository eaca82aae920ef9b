"""This module computes small fingerprints of values, which ranks compare to learn whether their values are equal."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

_BITS = {1: torch.uint8, 2: torch.int16}
_PIECE = 2**22  # Hashing this many elements at a time bounds the scratch memory.
_LEAST_SAMPLED = 1024
_SHORTEST_ROW = 64


def fingerprint(value: Any) -> Any:
    """Return a small stand-in for `value`, which almost surely differs if values do.

    This does not wait for the device.
    """
    if isinstance(value, list | tuple):
        return [fingerprint(item) for item in value]
    if type(value) not in (Tensor, torch.nn.Parameter):
        return value if isinstance(value, int | float | complex) else None
    if not value.ndim:
        return value.detach().clone()
    flat = value.detach().to_dense().resolve_conj().resolve_neg().flatten().contiguous()
    bits = flat.view(_BITS.get(flat.itemsize, torch.int32)) if flat.numel() else flat
    return sum(_hash(bits[start : start + _PIECE], start) for start in range(0, len(bits), _PIECE))


def _hash(bits: Tensor, start: int) -> Tensor:
    """Hash one piece of a tensor, which begins at the element `start`.

    Each word is mixed with its position, since two masks may differ only in the positions of their values. The sums are
    in integers, and so are exact.
    """
    mixed = torch.arange(len(bits), dtype=torch.int32, device=bits.device).add_(start % 2**31)
    mixed.mul_(0x3C6EF35F).add_(bits).mul_(0x2C1B3C6D)
    return mixed.bitwise_xor_(mixed >> 15).mul_(0x297A2D39).bitwise_xor_(mixed >> 13).sum(dtype=torch.int32)


def sample(tensor: Tensor, offset: int = 0) -> Tensor:
    """Return evenly spaced elements of a dense tensor: at least 1,024, or all if it has fewer.

    The spacing is at most a row's length or 64, whichever is larger. It shares no factor with a row's length, so no
    column repeats until all have been sampled. `offset` shifts the sampled positions.
    """
    count = tensor.numel()
    row = tensor.shape[-1] if tensor.ndim else 1
    spacing = max(1, min(count // _LEAST_SAMPLED, max(row, _SHORTEST_ROW)))
    while count and math.gcd(spacing, row) > 1:
        spacing -= 1
    first = offset % spacing
    if tensor.is_contiguous():
        return tensor.as_strided((len(range(first, count, spacing)),), (spacing,), tensor.storage_offset() + first)
    return tensor.take(torch.arange(first, count, spacing, device=tensor.device))


def as_numbers(marks: Any) -> Any:
    """Turn fingerprints into numbers that ranks can vote on. This waits for the device."""
    if isinstance(marks, list | tuple):
        return [as_numbers(item) for item in marks]
    return (None if marks.is_meta else marks.tolist()) if isinstance(marks, Tensor) else marks
