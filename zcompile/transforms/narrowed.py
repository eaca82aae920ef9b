"""This module defines the narrowed parameter, which is how the model sees a parameter under `param_dtype`.

A *narrowed* parameter is a lazy view, in another dtype, of a sharded parameter, which is called its *master*. It takes
the master's place in its module while the model runs. Reading it gathers the weight in that dtype. Everything else goes
to the master: writes, gradients, hooks and `.grad`. The two share a version counter, so autograd notices a write to
either.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.tensor.extension import inner_of, wrap_like
from zcompile.tensor.gradient import divert_narrow_gradient
from zcompile.tensor.subclass import Narrowed, ShardedTensor, Traced


@torch.compiler.allow_in_graph
def narrow(master: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the narrowed parameter. It stays valid until the master gets new contents, or is frozen or unfrozen."""
    if not isinstance(inner_of(master), ShardedTensor):  # AOTAutograd traces with plain tensors.
        return master.to(dtype)
    with compat.tensors.plain_ops(), torch.enable_grad():
        narrowed = _Narrow.apply(master, dtype)
    if narrowed.grad_fn is not None:
        # Autograd runs older nodes later. This node is created before the forward pass, so by default it would hold
        # its unsharded gradient until the end of the backward pass.
        compat.autograd.run_first(narrowed.grad_fn)
    return narrowed


class _Narrow(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(master: Tensor, dtype: torch.dtype) -> Tensor:
        like = inner_of(master)
        inner = compat.tensors.make_wrapper(ShardedTensor, like.shape, like.stride(), 0, dtype, like.device)
        inner._local = like._local.new_empty(0, dtype=dtype)
        if isinstance(like._source, Traced):
            inner._source = like._source
            return wrap_like(master, inner)
        inner._source = Narrowed(like._weight, dtype)
        inner._weight = like._weight
        inner._master = master
        inner._geometry = like._geometry
        return compat.tensors.as_parameter_with_version_of(master, wrap_like(master, inner))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)
        ctx.narrowed = weakref.ref(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:  # type: ignore[override]
        if grad is None:
            return None, None
        if (narrowed := ctx.narrowed()) is not None and narrowed.retains_grad:
            # Free the unsharded gradient that `retain_grad` stored. Nothing reads it, since `.grad` is the master's.
            compat.tensors.set_engine_grad(narrowed, None)
        accumulator = ctx.next_functions[0][0]
        if compat.autograd.will_accumulate(accumulator) is False:
            # `backward(inputs=...)` has named the narrowed parameter, so autograd will not reach the master.
            torch.autograd.backward(accumulator.variable, grad.to(accumulator.variable.dtype))
            return None, None
        return divert_narrow_gradient(grad), None
