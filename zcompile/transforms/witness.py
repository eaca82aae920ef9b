"""This module checks that code which runs a second time, in the backward pass, computes what it did the first time.

A snapshot cannot restore all the state that the code might read. So the first run leaves a *witness*, which is a sample
of each tensor that the second run must recompute, and the second run's tensors are compared with the witness.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from zcompile import compat
from zcompile.control.fingerprints import sample

# Kernels that add in no fixed order, as atomic additions do, differ by this much between two runs.
_LEAST_TOLERANCE = 1e-4
_ROUNDINGS = 2
_offsets = itertools.count()


class Witness:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        """Sample `tensors`. There must be at least one, and all must be plain, dense and on one device."""
        self._offset = next(_offsets)  # Each witness samples different elements.
        self._tolerance = tolerance_for({tensor.dtype for tensor in tensors})
        samples = self._samples(tensors)
        self._sizes = [len(values) for values in samples]
        self.values = torch.cat(samples)

    def contradicts(self, tensors: Sequence[Tensor]) -> Tensor:
        """Say whether any of the second run's `tensors` differs from the witness by more than rounding.

        The answer is a boolean tensor, so that the caller need not wait for the device.
        """
        samples = self._samples(tensors)
        if [len(values) for values in samples] != self._sizes:
            return torch.tensor(True, device="cpu")
        return differs(self.values, torch.cat(samples), self._sizes, self._tolerance)

    def _samples(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        samples = [sample(tensor, self._offset) for tensor in tensors]
        # `cat` has no rule for promoting a float of 8 bits.
        return [values.float() if values.itemsize == 1 and values.is_floating_point() else values for values in samples]


def tolerance_for(dtypes: Iterable[torch.dtype]) -> float:
    """Return the relative error to allow.

    A float32 tensor may be computed from a 16-bit tensor, so the coarsest dtype decides. Floats of 8 bits are ignored.
    """
    steps = [torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1]
    return max(_LEAST_TOLERANCE, _ROUNDINGS * max(steps, default=0))


def differs(first: Tensor, second: Tensor, sizes: list[int], tolerance: float) -> Tensor:
    """Split two flat tensors into pieces of these `sizes`, and say whether any relative error is over `tolerance`."""
    wide = torch.promote_types(first.dtype, torch.float32)
    expected = first.to(wide)
    rows = torch.stack([second - expected, expected]).nan_to_num_(0, 0, 0)
    pieces = [piece for row in rows for piece in row.split(sizes)]
    errors, scales = torch.stack(compat.tensors.foreach_norm(pieces)).view(2, -1)
    return (errors > tolerance * scales).any()
