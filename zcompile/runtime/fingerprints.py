"""Small stand-ins for values, by which ranks find out whether theirs are the same."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_BITS = {1: torch.uint8, 2: torch.int16}


def fingerprint(value: Any) -> Any:
    """Almost surely different where plain values are. It does not wait for the device."""
    if isinstance(value, list | tuple):
        return [fingerprint(item) for item in value]
    if type(value) not in (Tensor, torch.nn.Parameter):
        return value if isinstance(value, int | float | complex) else None
    if not value.ndim:
        return value.detach().clone()
    flat = value.detach().to_dense().resolve_conj().resolve_neg().flatten().contiguous()
    # A sum of values misses small changes, and a sum of bits misses pairs of signs.
    forms = [flat.view(_BITS.get(flat.itemsize, torch.int32))] + [flat] * (
        flat.itemsize > 1 and flat.is_floating_point()
    )
    parts = ((form, form[1::3], form[: len(form) // 2]) for form in forms)
    return [torch.stack([part.sum(dtype=part.dtype) for part in some]) for some in parts]


def as_numbers(marks: Any) -> Any:
    """Fingerprints, fit to vote on. This waits for the device."""
    if isinstance(marks, list | tuple):
        return [as_numbers(item) for item in marks]
    return (None if marks.is_meta else marks.tolist()) if isinstance(marks, Tensor) else marks
