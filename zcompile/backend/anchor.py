"""This module links a compiled graph, which never sees the parameters, to them in autograd's graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.tensor.extension import wrap_like


class Anchor(torch.autograd.Function):
    """This autograd function makes the anchor, a scalar input of a compiled graph, from the graph's parameters.

    The executor puts the gradients that autograd must see into `ctx.handed`, and `backward` returns them.
    """

    @staticmethod
    def forward(ctx: Any, *params: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.anchored = params
        ctx.handed = {}
        ctx.unreached = frozenset  # This returns the indices whose gradients to drop. See `late_weights.py`.
        return compat.tensors.allocator(params[0].device)((), (), torch.float32)  # Nothing reads its value.

    @staticmethod
    def backward(ctx: Any, _: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if not ctx.handed:
            return (None,) * len(ctx.anchored)
        grads = ((param, ctx.handed.pop(index, None)) for index, param in enumerate(ctx.anchored))
        return tuple(None if grad is None else wrap_like(param, grad) for param, grad in grads)
