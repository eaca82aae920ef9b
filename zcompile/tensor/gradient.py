"""This module takes a sharded parameter's gradient from autograd, and implements reading and assigning its `.grad`."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.control.fingerprints import as_numbers, fingerprint
from zcompile.errors import ShardingError
from zcompile.interrupts import uninterrupted
from zcompile.runtime.context import runtime_of
from zcompile.runtime.gradients.partial import PartialGradient
from zcompile.runtime.state import NarrowGradient, ShardedParam
from zcompile.tensor import sources
from zcompile.tensor.making import same_or_new_shard
from zcompile.tensor.subclass import ShardedTensor


def take_gradients(param: Tensor) -> None:
    """Add the hook that takes each gradient. As in DDP, it runs after accumulation and after the user's hooks."""
    compat.tensors.run_last_after_accumulation(param, take_gradient_now)


def take_gradient_now(param: Any) -> None:
    """Hand the gradient that autograd has accumulated for `param` to the runtime.

    There is usually no such gradient for a compiled graph's parameter, because the graph has sent it already.
    """
    if (weight := getattr(param, "_weight", None)) is None:
        raise ShardingError(
            "A gradient came for a parameter that is not in a sharded model, so nothing would average it. Give a model "
            "from zero.Init to initialize or zcompile.shard first, and run no forward and backward pass inside "
            "GatheredParameters with a modifier_rank."
        )
    weight.showing_local_gradient = False
    if weight.narrow_grads or compat.tensors.engine_grad(param) is not None:
        _collect(param)


compat.dynamo.only_inlined(take_gradient_now.__code__)


@compat.dynamo.never_traced
def _collect(param: Any) -> None:
    weight = param._weight
    grads = []
    if weight.narrow_grads:
        grads = [_own(weight, grad) for grad in weight.narrow_grads if grad.backward == compat.autograd.backward_id()]
        weight.narrow_grads.clear()  # Gradients of other passes are left over from a backward pass that raised.
    if (grad := compat.tensors.engine_grad(param)) is not None:
        compat.tensors.set_engine_grad(param, None)
        if grad.dtype != weight.grad_dtype:
            raise ShardingError(
                f"{weight.name} has grad_dtype=None, and got a {grad.dtype} gradient. All ranks must know the dtype of "
                f"a sharded gradient beforehand, so set grad_dtype={grad.dtype}."
            )
        grads.append(grad)
    if not grads:
        return
    total = grads[0]
    if len(grads) > 1 or type(total) is not Tensor or total.requires_grad or total.layout is not torch.strided:
        with compat.tensors.plain_ops():
            first, *others = map(_plain, grads)
            total = functools.reduce(torch.add, others, first.to(weight.grad_dtype))
    if weight.model.grads.factor and (factor := weight.model.grads.factor_of_pass()) != 1:
        with compat.tensors.plain_ops():
            total = total * factor
    runtime_of(weight).add_grad(weight, total)


def _own(weight: ShardedParam, grad: NarrowGradient) -> Tensor:
    """Return the gradient in memory that nothing else uses.

    Autograd may have given the same tensor to another node, which may write to it.
    """
    if compat.tensors.version(grad.value) != grad.version:
        raise ShardingError(
            f"A backward function has overwritten the gradient that it was given, which was also the gradient of "
            f"{weight.name}. Have that function work on a copy."
        )
    return grad.value.clone() if compat.tensors.shares_memory(grad.value) else grad.value


def divert_narrow_gradient(grad: Tensor | None) -> Tensor | None:
    """Take the gradient of a parameter's 16-bit cast from autograd, and return what autograd should continue with.

    Autograd would widen the gradient to the parameter's dtype. If no code can see the widened gradient, this function
    returns None and leaves the 16-bit gradient in `narrow_grads` for the parameter's last hook. The gradient can then
    travel in 16 bits.
    """
    if type(grad) is not Tensor or grad.layout != torch.strided or torch.is_grad_enabled():
        return grad
    edges = compat.autograd.running_edges()
    param = getattr(edges[0][0], "variable", None)
    if type(param) is not ShardedTensor or not (param._weight and param.requires_grad):
        return grad
    if (
        not compat.autograd.will_accumulate(edges[0][0])
        or compat.tensors.has_user_hooks(param)
        or compat.accumulators.has_node_hooks(edges, 0)
    ):
        return grad
    param._weight.narrow_grads.append(
        NarrowGradient(compat.autograd.backward_id(), grad.detach(), compat.tensors.version(grad))
    )
    return None


def leave_gradient_narrow(view: Tensor) -> bool:
    """Add `divert_narrow_gradient` as a pre-hook to the autograd node of autocast's cast.

    `view` is the cast's result, or a view of that result. Return whether the node was found.
    """
    node: Any = compat.tensors.view_base(view).grad_fn
    if node is None or node.name() != "ToCopyBackward0":
        return False
    node.register_prehook(lambda grads: (divert_narrow_gradient(grads[0]),))
    return True


def _plain(grad: Tensor) -> Tensor:
    return grad.full_tensor() if isinstance(grad, ShardedTensor) else grad.detach().to_dense()


def get_grad(param: ShardedTensor) -> Tensor | None:
    # Autograd still holds a gradient inside a post-accumulate hook, or if the user has assigned a rank-local one.
    latest = compat.tensors.engine_grad(param)
    if param._weight is None:
        return latest
    if latest is None and compat.dynamo.inside_dynamo():
        compat.frames.refuse_to_trace_grad()
        return None
    return runtime_of(param._weight).get_grad(param._weight, param.requires_grad, latest)


def set_grad(param: ShardedTensor, value: Tensor | None) -> None:
    weight = param._weight
    if weight is None:
        return compat.tensors.set_engine_grad(param, value)
    weight.grad_source = None
    if type(value) is PartialGradient:
        value = value.plain
    latest = compat.tensors.engine_grad(param)
    if value is not None and latest is None:
        _check_assignment(param, weight, value)
    if not runtime_of(weight).set_grad(weight, param.requires_grad, value, latest):
        _assign_average(param, weight, value)
    elif latest is not None:
        compat.tensors.set_engine_grad(param, value)


def _check_assignment(param: ShardedTensor, weight: ShardedParam, value: Tensor) -> None:
    if (value.shape, value.dtype, value.device) != (param.shape, weight.grad_dtype, param.device):
        raise ShardingError(
            f"The gradient assigned to {weight.name} is {value.dtype}{list(value.shape)} on {value.device}, "
            f"but the parameter takes {weight.grad_dtype}{list(param.shape)} on {param.device}."
        )


@uninterrupted
def _assign_average(param: ShardedTensor, weight: ShardedParam, value: Any) -> None:
    """Shard `value` as the new `.grad` if it is the same on all ranks, and otherwise keep it rank-local."""
    runtime = runtime_of(weight)
    what = f"assigning the gradient of {weight.name}"
    if not runtime.write_phase and not runtime.agreement.all_equal(as_numbers(fingerprint(value)), what):
        # The value stays rank-local, for the user to all-reduce. The next backward pass or step averages it.
        runtime.set_average(weight, None)
        return compat.tensors.set_engine_grad(param, value)
    with runtime.writing(("grad", weight.id), what):
        runtime.set_average(weight, same_or_new_shard(weight.shard, weight.grad_name, value))
    if not runtime.write_phase:
        weight.grad_source = sources.watch(value, weight, "grad")
