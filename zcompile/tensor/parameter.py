"""This module implements a sharded parameter's `.data`, its conversion and its copying."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from zcompile import compat
from zcompile.comm.process_group import broadcast_copy
from zcompile.control.fingerprints import fingerprint
from zcompile.errors import ShardingError
from zcompile.interrupts import uninterrupted
from zcompile.runtime import replicas
from zcompile.runtime.context import Runtime, runtime_of
from zcompile.runtime.state import Consistency, ModelState, ParamGroup, Shard, ShardedParam, restride
from zcompile.tensor import checks, packed, sources, write
from zcompile.tensor.extension import inner_of
from zcompile.tensor.gradient import take_gradients
from zcompile.tensor.making import empty_shard, same_or_new_shard, shard_from
from zcompile.tensor.subclass import ShardedTensor, covers_shard, shard_of, wrap


def install(param: Tensor, model: ModelState, group: ParamGroup, shard: Shard) -> ShardedParam:
    """Turn `param` into a sharded parameter, in place."""
    weight = runtime_of(model).registry.new_param(model, group, shard)
    point_at(param, weight)
    return weight


def point_at(param: Tensor, weight: ShardedParam) -> None:
    with compat.tensors.plain_ops():
        new = wrap(weight.shard)
    new._weight = weight
    weight.installs += 1
    kind = packed.sharded_class(type(param)) if packed.is_4bit(param) else None
    compat.tensors.become(param, new)
    weight.ask_grad_dtype(param.grad_dtype)
    if kind:
        param.__class__ = kind
    take_gradients(param)


@uninterrupted
def set_data(tensor: ShardedTensor, value: Tensor) -> None:
    """Assign `.data`. As with a plain tensor, `tensor` gets new storage, and earlier aliases keep the old values."""
    old = shard_of(tensor)
    runtime = runtime_of(old)
    if covers_shard(value) and covers_shard(tensor) and shard_of(value) is old:
        return
    if old.unclaimed and not isinstance(value, ShardedTensor):
        return _set_unclaimed(tensor, value)
    if value.device != runtime.comm.device:
        raise _cannot_move(old.name, runtime, value.device)
    is_reshaped = (value.shape, value.dtype) != (tensor.shape, tensor.dtype)
    if (runtime.has_grads_in_flight and is_reshaped) or (runtime.has_new_grads and old.gradient_of):
        runtime.sync_grads(f"replacing {old.name}")
    checks.check_write("data", [old])
    if (weight := tensor._weight) and weight.data_source:
        with compat.tensors.plain_ops():
            weight.data_source.catch_up(tensor)
        weight.data_source = None
    if runtime.write_phase:
        return _point_at_shard(tensor, same_or_new_shard(old, old.name, value), value)
    what = f"assigning {value.dtype}{list(value.shape)} to {old.name}"
    votes = write.meet(runtime, (old.id, what), what, not is_reshaped and write.may_differ([old]))
    if write.edit_mode(votes) is write.EditMode.ALONE:
        with compat.tensors.plain_ops():
            unsharded = value.full_tensor() if isinstance(value, ShardedTensor) else value.detach()
            return runtime.rank_local.replace_alone({old: restride(unsharded, old)})
    with runtime.phase():
        _assign_together(runtime, tensor, value)
    if weight:
        weight.data_source = sources.watch(value, weight, "data")


def _assign_together(runtime: Runtime, tensor: ShardedTensor, value: Tensor) -> None:
    """Assign a value that all ranks have brought to the same barrier, and that may differ between them."""
    old = shard_of(tensor)
    shard = same_or_new_shard(old, old.name, value)
    if not covers_shard(value):
        replicas.follow_first(runtime.comm, [shard])
    runtime.budget.before_edit([old] if tensor._weight else [])
    _point_at_shard(tensor, shard, value)
    if not isinstance(value, ShardedTensor):
        with compat.tensors.plain_ops():
            if write.may_differ([shard]):
                runtime.rank_local.replace({shard: restride(value.detach(), shard)})
            else:
                shard.set_consistency(Consistency.MIXED, edit=fingerprint(value.detach()))


def _point_at_shard(tensor: ShardedTensor, shard: Shard, value: Tensor) -> None:
    """Give a parameter, a gradient or any other sharded tensor the `shard` that was made from `value`."""
    old = shard_of(tensor)
    if (weight := tensor._weight) is None:
        compat.tensors.become(tensor, wrap(shard))
        if (owner := old.gradient_of and old.gradient_of()) and owner.grad_tensor is tensor:
            owner.set_average(shard, tensor)
        return
    if isinstance(value, ShardedTensor) and not covers_shard(value):
        checks.note_alias(weight, shard_of(value).weight)
    if (value.shape, value.dtype) != (tensor.shape, tensor.dtype) and weight.grad is not None:
        weight.set_average(None)
    shard.version = max(shard.version, old.version)
    weight.assign(shard)
    point_at(tensor, weight)


def _set_unclaimed(tensor: ShardedTensor, value: Tensor) -> None:
    """Assign the first rank's value to a sharded parameter that is in no model yet.

    The value may be on any device, since a module's constructor makes its tensors on the host.
    """
    old = shard_of(tensor)
    what = f"assigning {value.dtype}{list(value.shape)}"
    runtime = runtime_of(old)
    with runtime.writing((old.id, what), f"{what} to {old.name}", new=True), compat.tensors.plain_ops():
        unsharded = broadcast_copy(value.detach(), old.comm.device, 0, old.comm.group)
        shard = shard_from(runtime, old.name, unsharded, value, on_host=old.on_host)
        shard.unclaimed = True
        compat.tensors.become(tensor, wrap(shard))


def convert(outer: Tensor, change: Callable[[Tensor], Tensor]) -> None:
    """Apply one of `Module.to`'s conversions to the local shard.

    All ranks call this together, unless the conversion changes nothing.
    """
    if packed.is_packed(outer):  # Packed bytes are not numbers, so they must not be converted.
        return
    param: ShardedTensor = inner_of(outer)
    weight = param._weight
    assert weight is not None
    runtime = runtime_of(weight)
    old = weight.shard
    with compat.tensors.plain_ops():
        # A probe with at most two elements in each dimension shows which strides the conversion gives.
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
        if (changed.dtype, stride) == (old.local.dtype, old.stride):  # `to_empty` returns here, for example.
            return
        if param is not outer:
            raise ShardingError(f"{weight.name} is split by tensor parallelism. Convert the model before splitting it.")
        if runtime.has_grads_in_flight:
            runtime.sync_grads(f"converting {weight.name}")
        what = f"converting {weight.name} to {changed.dtype}"
        with runtime.writing(("convert", old.id, changed.dtype, stride), what):
            weight.assign(_converted(old, changed.dtype, stride))
            if grad := weight.grad:
                average = weight.grad_state.average
                runtime.set_average(weight, _converted(grad, weight.grad_dtype, stride))
                weight.grad_state.set_average(average)
                _copy_rank_local_value(grad, weight.grad)
            _copy_rank_local_value(old, weight.shard)
    point_at(param, weight)


def _converted(old: Shard, dtype: torch.dtype, stride: tuple[int, ...]) -> Shard:
    local = empty_shard(runtime_of(old), old.local, dtype, old.on_host).copy_(old.local)
    return runtime_of(old).registry.new_shard(old.name, local, old.layout.shape, stride, old.on_host)


def _copy_rank_local_value(old: Shard, new: Shard | None) -> None:
    if new and old.reads_rank_local and old.rank_local is not None:
        with compat.tensors.plain_ops():
            runtime_of(new).rank_local.replace({new: restride(old.rank_local.to(new.local.dtype, copy=True), new)})


def _cannot_move(name: str, runtime: Runtime, device: torch.device) -> ShardingError:
    return ShardingError(
        f"{name} is sharded on {runtime.comm.device} and cannot move to {device}. "
        "For an unsharded copy elsewhere, use param.full_tensor().to(device)."
    )


def copy_parameter(param: ShardedTensor, memo: dict[int, Any]) -> Tensor:
    weight = param._weight
    assert weight is not None
    copied = nn.Parameter(torch.empty(0, dtype=param.dtype, device="cpu"), param.requires_grad)
    with runtime_of(weight).writing(("copy", weight.id), f"making a deep copy of {weight.name}", new=True):
        shard = shard_from(runtime_of(weight), f"the copy of {weight.name}", param, on_host=weight.shard.on_host)
        copied_weight = install(copied, copy.deepcopy(weight.model, memo), copy.deepcopy(weight.group, memo), shard)
        copied_weight.configure(exact=weight.exact, float8_route=weight.float8_route)
        _copy_rank_local_value(weight.shard, shard)
    return copied
