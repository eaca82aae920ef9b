"""This module takes the randomness out of a trial run, so that code in training mode treats equal tokens equally."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from zcompile import compat


class ConstantNoise(compat.tensors.TorchDispatchMode):
    """In this mode, all elements of a random tensor are equal, and dropout drops nothing.

    Random integers are left alone, since they may be a permutation.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.native_dropout.default:
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        result = op(*args, **kwargs or {})
        is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
        if is_random and isinstance(result, Tensor) and (result.is_floating_point() or result.dtype is torch.bool):
            result.fill_(1 if "bernoulli" in op.name() else 0.75)
        return result
