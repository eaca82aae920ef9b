"""What a sharded parameter does beyond its operators: `.grad`, `.data`, conversion and copying."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from zcompile import compat, compiler
from zcompile.comm.layout import Layout, dense_stride
from zcompile.comm.shared_memory import Region
from zcompile.errors import ShardingError
from zcompile.runtime import meta_init, replicas
from zcompile.runtime.context import Runtime, runtime_of
from zcompile.runtime.state import ModelState, ParamGroup, Shard, ShardedParam
from zcompile.tensor import checks
from zcompile.tensor.extension import inner_of
from zcompile.tensor.subclass import ShardedTensor, covers_shard, shard_of, wrap


def install(param: Tensor, model: ModelState, group: ParamGroup, shard: Shard) -> ShardedParam:
    """Turn `param` into a sharded parameter, in place."""
    weight = runtime_of(model).registry.new_param(model, group, shard)
    _point_at(param, weight)
    return weight


def _point_at(param: Tensor, weight: ShardedParam) -> None:
    with compat.plain_ops():
        new = wrap(weight.shard)
    new._weight = weight
    compat.become(param, new)
    take_gradients(param)


def shard_from(
    runtime: Runtime,
    name: str,
    value: Tensor,
    like: Tensor | None = None,
    home: Region | None = None,
    on_host: bool = False,
) -> Shard:
    """In a write phase: a new shard with this rank's rows of `value`, and the strides of `like` or else its own."""
    with compat.plain_ops():
        if covers_shard(value) and shard_of(value).comm is runtime.comm:
            rows = shard_of(value).local
        else:
            whole = value.full_tensor() if isinstance(value, ShardedTensor) else value.detach()
            rows = Layout(tuple(value.shape), runtime.comm.world).take(whole, runtime.comm.shard_rank)
        local = home.rows(runtime.comm.shard_rank) if home else _empty_rows(runtime, rows, rows.dtype, on_host)
        filled = meta_init.mark(local) if rows.is_meta and not local.is_meta else local.copy_(rows)
        shard = runtime.registry.new_shard(
            name, filled, value.shape, dense_stride(value if like is None else like), on_host
        )
        shard.shared = home
        return shard


def _empty_rows(runtime: Runtime, like: Tensor, dtype: torch.dtype, on_host: bool) -> Tensor:
    return (
        runtime.comm.streams.pinned(like.shape, dtype)
        if on_host
        else torch.empty(like.shape, dtype=dtype, device=runtime.comm.device)
    )


def _same_or_new_shard(beside: Shard, name: str, value: Tensor) -> Shard:
    runtime = runtime_of(beside)
    return (
        shard_of(value)
        if covers_shard(value) and shard_of(value).comm is runtime.comm
        else shard_from(runtime, name, value, on_host=beside.on_host)
    )


# Gradients


def take_gradients(param: Tensor) -> None:
    """Autograd accumulates the whole local gradient and runs the user's hooks, as under DDP. Then we take it."""
    compat.run_last_after_accumulation(param, take_gradient_now)


def take_gradient_now(param: Any) -> None:
    """Autograd calls it also for the parameters of a compiled graph, which has sent their gradients itself."""
    param._weight.showing_local_gradient = False
    if compat.engine_grad(param) is not None:
        _collect(param)


compat.only_inlined(take_gradient_now.__code__)


@compiler.disable
def _collect(param: Any) -> None:
    grad: Any = compat.engine_grad(param)
    compat.set_engine_grad(param, None)
    with compat.plain_ops():
        if type(grad) is not Tensor or grad.requires_grad or grad.layout != torch.strided:
            grad = grad.full_tensor() if isinstance(grad, ShardedTensor) else grad.detach().to_dense()
        runtime_of(param._weight).reducer.collect(param._weight, grad)


def get_grad(param: ShardedTensor) -> Tensor | None:
    weight, local = param._weight, compat.engine_grad(param)
    if weight is None:
        return local
    if local is not None:  # inside a post-accumulate hook, or assigned by the user
        weight.showing_local_gradient = compat.backward_id() is not None
        return local
    if compat.inside_dynamo():
        compat.refuse_to_trace_grad()
        return None
    runtime_of(weight).reducer.before_access(weight, param.requires_grad)
    if weight.grad is not None and weight.grad_tensor is None:
        with compat.plain_ops():
            weight.grad_tensor = wrap(weight.grad)
    return weight.grad_tensor


def set_grad(param: ShardedTensor, value: Tensor | None) -> None:
    weight = param._weight
    if weight is None or compat.engine_grad(param) is not None:
        return compat.set_engine_grad(param, value)
    if value is None and weight.live and weight.grad and not weight.access.dirty:  # as `zero_grad` does to each
        runtime, weight.access.last = runtime_of(weight), weight.id
        runtime.agreement.cleared.append(weight.grad.id)
        weight.grad = weight.grad_tensor = None
        return runtime.reducer.set_live(weight, False)
    if value is not None and (value.shape, value.dtype, value.device) != (param.shape, param.dtype, param.device):
        raise ShardingError(
            f"The gradient assigned to {weight.name} is {value.dtype}{list(value.shape)} on {value.device}, "
            f"but the parameter is {param.dtype}{list(param.shape)} on {param.device}."
        )
    runtime = runtime_of(weight)
    runtime.reducer.continue_sweep(weight)
    runtime.reducer.before_access(weight, param.requires_grad)
    if value is None:
        if weight.grad is not None:
            runtime.agreement.cleared.append(weight.grad.id)
            _hold_gradient(weight, None)
    elif value is not weight.grad_tensor:
        what = f"assigning the gradient of {weight.name}"
        if not runtime.phases.current and not checks.same_on_all_ranks(
            runtime.agreement, checks.fingerprint(value), what
        ):
            # It stays whole and local, for the user to all-reduce. The next backward pass or step averages it.
            _hold_gradient(weight, None)
            return compat.set_engine_grad(param, value)
        with runtime.writing(("grad", weight.id), what):
            _hold_gradient(weight, _same_or_new_shard(weight.shard, f"the gradient of {weight.name}", value))


def _hold_gradient(weight: ShardedParam, shard: Shard | None) -> None:
    weight.grad, weight.grad_tensor = shard, None
    runtime_of(weight).reducer.set_live(weight, shard is not None)
    if shard is not None:
        shard.gradient_of = weakref.ref(weight)


# Values


def set_data(tensor: ShardedTensor, value: Tensor) -> None:
    """As on a plain tensor, `tensor` gets new storage, and its earlier aliases keep the old values."""
    weight, old = tensor._weight, shard_of(tensor)
    runtime = runtime_of(old)
    if covers_shard(value) and covers_shard(tensor) and shard_of(value) is old:
        return
    if value.device != runtime.comm.device:
        raise _cannot_move(old.name, runtime, value.device)
    reshaped = (value.shape, value.dtype) != (tensor.shape, tensor.dtype)
    if (runtime.reducer.pending and reshaped) or (runtime.reducer.dirty and old.gradient_of):
        runtime.reducer.fence(f"replacing {old.name}")
    checks.check_write("data", [old])
    stepping = runtime.phases.current is not None
    what = f"assigning {value.dtype}{list(value.shape)} to {old.name}"
    with runtime.writing(("data", old.id, what), what):
        shard = _same_or_new_shard(old, old.name, value)
        if not stepping and not covers_shard(value):
            replicas.follow_first(runtime.comm, [shard])
        if not stepping:
            runtime.budget.before_edit([weight] if weight else [])
            checks.note_edit([shard], value)
        if weight is not None:
            weight.exact |= torch.is_autocast_enabled(runtime.comm.device.type)
            if isinstance(value, ShardedTensor) and not covers_shard(value):
                checks.note_alias(weight, shard_of(value).weight)
            if reshaped and weight.grad is not None:
                _hold_gradient(weight, None)
            shard.version = max(shard.version, old.version)
            weight.assign(shard)
            return _point_at(tensor, weight)
        owner = old.gradient_of and old.gradient_of()
        compat.become(tensor, wrap(shard))
        if owner and owner.grad_tensor is tensor:
            _hold_gradient(owner, shard)
            owner.grad_tensor = tensor


def convert(outer: Tensor, change: Callable[[Tensor], Tensor]) -> None:
    """Apply one of `Module.to`'s conversions to the rows. One that changes nothing needs no other rank."""
    param: ShardedTensor = inner_of(outer)
    weight = param._weight
    assert weight is not None
    runtime, old = runtime_of(weight), weight.shard
    with compat.plain_ops():
        # Two elements a side show the strides that the conversion gives.
        small = torch.empty_strided([min(size, 2) for size in param.shape], param.stride(), device="meta")
        probe = torch.empty_like(small, dtype=param.dtype, device=runtime.comm.device)
        changed = change(probe)
        if changed.device != runtime.comm.device:
            raise _cannot_move(weight.name, runtime, changed.device)
        if changed is probe:
            return
        stride = old.stride
        if changed.stride() != probe.stride():
            stride = torch.empty_permuted(param.shape, changed.dim_order(), device="meta").stride()
        if (changed.dtype, stride) == (old.local.dtype, old.stride):  # as for `to_empty`
            return
        if param is not outer:
            raise ShardingError(f"{weight.name} is split by tensor parallelism. Convert the model before splitting it.")
        if runtime.reducer.pending:
            runtime.reducer.fence(f"converting {weight.name}")
        what = f"converting {weight.name} to {changed.dtype}"
        with runtime.writing(("convert", old.id, changed.dtype, stride), what):
            weight.assign(_converted(old, changed.dtype, stride))
            if grad := weight.grad:
                _hold_gradient(weight, _converted(grad, changed.dtype, stride))
    _point_at(param, weight)


def _converted(old: Shard, dtype: torch.dtype, stride: tuple[int, ...]) -> Shard:
    rows = _empty_rows(runtime_of(old), old.local, dtype, old.on_host).copy_(old.local)
    return runtime_of(old).registry.new_shard(old.name, rows, old.layout.shape, stride, old.on_host)


def _cannot_move(name: str, runtime: Runtime, device: torch.device) -> ShardingError:
    return ShardingError(
        f"{name} is sharded on {runtime.comm.device} and cannot move to {device}. "
        "For a whole copy elsewhere, use param.full_tensor().to(device)."
    )


def copy_parameter(param: ShardedTensor, memo: dict[int, Any]) -> Tensor:
    weight = param._weight
    assert weight is not None
    copied = nn.Parameter(torch.empty(0, dtype=param.dtype, device="cpu"), param.requires_grad)
    with runtime_of(weight).writing(("copy", weight.id), f"making a deep copy of {weight.name}", new=True):
        shard = shard_from(runtime_of(weight), f"the copy of {weight.name}", param, on_host=weight.shard.on_host)
        install(
            copied, copy.deepcopy(weight.model, memo), copy.deepcopy(weight.group, memo), shard
        ).exact = weight.exact
    return copied
