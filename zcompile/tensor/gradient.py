"""A sharded parameter's `.grad`: how autograd's result is taken, and what the user reads and assigns."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.control.fingerprints import as_numbers, fingerprint
from zcompile.errors import ShardingError
from zcompile.runtime.context import Runtime, runtime_of
from zcompile.runtime.state import NarrowGradient, Shard, ShardedParam
from zcompile.tensor.guards import sources
from zcompile.tensor.guards.partial import PartialGradient
from zcompile.tensor.making import same_or_new_shard
from zcompile.tensor.subclass import ShardedTensor, wrap


def take_gradients(param: Tensor) -> None:
    """Autograd accumulates the whole local gradient and runs the user's hooks, as under DDP. Then we take it."""
    compat.tensors.run_last_after_accumulation(param, take_gradient_now)


def take_gradient_now(param: Any) -> None:
    """Autograd calls it also for the parameters of a compiled graph, which has sent their gradients itself."""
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
        weight.narrow_grads.clear()  # Any others are left from a pass that raised.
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
    if weight.model.gradient_factor and (factor := _factor_of_pass(weight)) != 1:
        with compat.tensors.plain_ops():
            total = total * factor
    runtime_of(weight).reducer.collect(weight, total)


def _factor_of_pass(weight: ShardedParam) -> float:
    factor = weight.model.gradient_factor
    return 1 if factor is None or compat.autograd.backward_id() is None else factor()


def _own(weight: ShardedParam, grad: NarrowGradient) -> Tensor:
    """Autograd may have given the same memory to another node, as an addition does, and that node may write to it."""
    if compat.tensors.version(grad.value) != grad.version:
        raise ShardingError(
            f"A backward function has overwritten the gradient that it was given, which was also the gradient of "
            f"{weight.name}. Have that function work on a copy."
        )
    return grad.value.clone() if compat.tensors.shares_memory(grad.value) else grad.value


def divert_narrow_gradient(grad: Tensor | None) -> Tensor | None:
    """Called in the backward pass of a parameter's cast. It returns what autograd should go on with.

    Autograd would widen the gradient to the parameter's dtype. Unless some code may look at that, the gradient waits
    as it is in `narrow_grads` for the parameter's last hook, and so can travel in 16 bits.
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
    """Do that for the cast that autocast has made, of which this is a `view`. Returns whether its node was found."""
    node: Any = compat.tensors.view_base(view).grad_fn
    if node is None or node.name() != "ToCopyBackward0":
        return False
    node.register_prehook(lambda grads: (divert_narrow_gradient(grads[0]),))
    return True


def _plain(grad: Tensor) -> Tensor:
    return grad.full_tensor() if isinstance(grad, ShardedTensor) else grad.detach().to_dense()


def get_grad(param: ShardedTensor) -> Tensor | None:
    weight, local = param._weight, compat.tensors.engine_grad(param)
    if weight is None:
        return local
    if local is not None:  # inside a post-accumulate hook, or assigned by the user
        return _shown(
            weight, _with_earlier_passes(weight, local) if compat.autograd.backward_id() is not None else local
        )
    if compat.dynamo.inside_dynamo():
        compat.frames.refuse_to_trace_grad()
        return None
    runtime = runtime_of(weight)
    if param.requires_grad and runtime.gate.is_rank_local(weight):
        return _shown(weight, runtime.reducer.held.grads.get(weight))
    runtime.gate.before_access(weight, param.requires_grad)
    if weight.grad is not None and weight.grad_tensor is None:
        with compat.tensors.plain_ops():
            weight.grad_tensor = wrap(weight.grad)
    return weight.grad_tensor


def _shown(weight: ShardedParam, own: Tensor | None) -> Tensor | None:
    held = runtime_of(weight).reducer.held
    if own is None:
        return None
    if weight in held.shown and weight in held.partial:
        return PartialGradient.of(own, weight.name)
    held.note_kept(weight, own)
    return own


def _with_earlier_passes(weight: ShardedParam, latest: Tensor) -> Tensor:
    runtime, weight.showing_local_gradient = runtime_of(weight), True
    if runtime.gate.is_rank_local(weight) and (earlier := runtime.reducer.held.grads.pop(weight, None)) is not None:
        with compat.tensors.plain_ops():
            # The sum is about to be multiplied by this pass's factor, which the earlier passes have had already.
            earlier = earlier.to_sparse(latest.sparse_dim()) if latest.is_sparse else earlier
            latest.add_(earlier, alpha=1 / _factor_of_pass(weight))
        runtime.comm.compute.join()
    return latest


def set_grad(param: ShardedTensor, value: Tensor | None) -> None:
    weight = param._weight
    if weight is None:
        return compat.tensors.set_engine_grad(param, value)
    weight.grad_source = None
    if type(value) is PartialGradient:
        value = value.plain
    if (local := compat.tensors.engine_grad(param)) is not None:
        if compat.autograd.backward_id() is not None:
            _with_earlier_passes(weight, local)  # they are replaced too
        if value is not local:
            runtime_of(weight).reducer.held.release(weight)
        return compat.tensors.set_engine_grad(param, value)
    runtime = runtime_of(weight)
    if (
        value is None and weight.live and not weight.access.dirty and compat.autograd.backward_id() is None
    ):  # as in `zero_grad`
        weight.access.loop.last = weight.id
        return _clear(runtime, weight)
    if value is not None and (value.shape, value.dtype, value.device) != (param.shape, weight.grad_dtype, param.device):
        raise ShardingError(
            f"The gradient assigned to {weight.name} is {value.dtype}{list(value.shape)} on {value.device}, "
            f"but the parameter takes {weight.grad_dtype}{list(param.shape)} on {param.device}."
        )
    if param.requires_grad and (value is not None or _clears_alone(weight)) and runtime.gate.is_rank_local(weight):
        with compat.tensors.plain_ops():
            plain = value if value is None or (type(value) is Tensor and not value.is_sparse) else _plain(value)
            return runtime.gate.assign_rank_local(weight, plain)
    runtime.gate.before_access(weight, param.requires_grad, clearing=True)
    if value is None:
        _clear(runtime, weight)
    elif value is not weight.grad_tensor:
        what = f"assigning the gradient of {weight.name}"
        runtime.reducer.averaged_early.discard(weight.id)
        if not runtime.phases.current and not runtime.agreement.all_equal(as_numbers(fingerprint(value)), what):
            # It stays whole and local, for the user to all-reduce. The next backward pass or step averages it.
            hold_gradient(weight, None)
            return compat.tensors.set_engine_grad(param, value)
        with runtime.writing(("grad", weight.id), what):
            hold_gradient(weight, same_or_new_shard(weight.shard, f"the gradient of {weight.name}", value))
        if not runtime.phases.current:
            weight.grad_source = sources.watch(value, weight, "grad")


def _clears_alone(weight: ShardedParam) -> bool:
    """Whether dropping the gradient is this rank's own affair: no other rank holds any of it."""
    reducer = runtime_of(weight).reducer
    if compat.autograd.backward_id() is not None:
        return True
    nowhere_else = weight.grad is None and weight.id not in reducer.computed
    return nowhere_else and bool(weight.model.no_sync or weight.model.keeps_local or weight in reducer.held.shown)


def _clear(runtime: Runtime, weight: ShardedParam) -> None:
    if weight.grad is not None:
        runtime.agreement.cleared.append(weight.grad.id)
        weight.grad = weight.grad_tensor = None
        runtime.reducer.set_live(weight, False)


def hold_gradient(weight: ShardedParam, shard: Shard | None) -> None:
    weight.grad, weight.grad_tensor = shard, None
    runtime_of(weight).reducer.set_live(weight, shard is not None)
    if shard is not None:
        shard.gradient_of = weakref.ref(weight)
