"""This module provides attention and loss kernels for a dry run on the meta device.

The kernels compute no values, but they allocate the memory that real fused kernels would.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.flop_counter import register_flop_formula

ATTENTION = "zcompile_rehearsal"


def _attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Imitate fused attention, as a GPU runs it. On the meta device, torch's attention would keep every score."""
    return _fused(query.to(value.dtype), key.to(value.dtype), value), None


# torch's fused attention operators count as random, and so cannot be recomputed on the meta device. The two operators
# below replace them, and compute only shapes.


@torch.library.custom_op("zcompile::rehearsed_attention", mutates_args=())
def _fused(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return _result(query, key, value)


@torch.library.custom_op("zcompile::rehearsed_attention_backward", mutates_args=())
def _fused_backward(query: Tensor, key: Tensor, value: Tensor, result: Tensor, grad: Tensor) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in (query, key, value)]


def _result(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Allocate the result with tokens before heads, as a fused kernel does, so the next layer saves no copy."""
    batch, heads, tokens, _ = query.shape
    return query.new_empty((batch, tokens, heads, value.shape[-1]))


def _flops(query: Any, key: Any, *others: Any, out_shape: Any) -> int:
    """Count the floating-point operations of causal attention, which skips half of each matrix product.

    The forward pass has two products, and the backward pass has five.
    """
    return math.prod(query) * key[-2] * (2 if len(others) == 1 else 5)


_fused.register_fake(_result)
_fused_backward.register_fake(lambda *tensors: [torch.empty_like(tensor) for tensor in tensors[:3]])
_fused.register_autograd(
    lambda ctx, grad: tuple(_fused_backward(*ctx.saved_tensors, grad)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, output),
)
register_flop_formula([torch.ops.zcompile.rehearsed_attention, torch.ops.zcompile.rehearsed_attention_backward])(_flops)
transformers.AttentionInterface.register(ATTENTION, _attention)


class _Loss(torch.autograd.Function):
    """This imitates a compiled cross entropy, which holds the logits until it has made their gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, track: Callable[[Tensor], None]) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.track = track
        return logits.new_empty((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        ctx.track(grad := torch.empty_like(*ctx.saved_tensors))
        return grad, None


def loss_for(track: Callable[[Tensor], None]) -> Callable[..., Tensor]:
    # Tiling recognizes the loss by this name.
    def ForCausalLMLoss(logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return _Loss.apply(logits, track)

    return ForCausalLMLoss
