"""This module turns a sharded tensor, or a view of one, into a plain tensor."""

from __future__ import annotations

import torch
from torch import Tensor

from zcompile import compat
from zcompile.errors import ShardingError
from zcompile.runtime.context import runtime_of
from zcompile.runtime.state import Cast, Shard, restride
from zcompile.tensor.gradient import leave_gradient_narrow
from zcompile.tensor.subclass import Narrowed, ShardedTensor, shard_of, stored_dtype


def read(tensor: ShardedTensor, private: bool = False, for_compute: bool = False) -> Tensor:
    """Return the unsharded value of `tensor`, as a plain tensor.

    Unless `private` is set, the result may share memory with other readers. With `for_compute`, it may be quantized.
    """
    source = tensor._source
    shard = source if type(source) is Shard else shard_of(tensor)
    runtime = runtime_of(shard)
    if shard.lent is not None:
        for lent in shard.lent:
            lent.check()
    if runtime.checks.pending:
        runtime.checks.poll()
    if shard.gradient_of:
        runtime.before_grad_use([shard])
    if tensor._is_float8_operand:
        flat = runtime.unshard(shard, stored_dtype(tensor), for_float8=True)
    elif type(source) is Narrowed:
        flat = runtime.unshard(shard, source.dtype)
    elif type(source) is Cast:
        if not source.hooked:
            source.hooked = leave_gradient_narrow(tensor)
        flat = cast_value(source)
    elif private and not shard.in_place and not (shard.weight and shard.weight.pin_count):
        return view_onto(runtime.gather(shard), tensor)
    else:
        flat = runtime.unshard(shard, shard.local.dtype, for_compute and tensor._versioned)
        if not private and shard.stride == shard.layout.stride:  # This is a layer's usual read.
            return view_onto(flat, tensor)
    return view_onto(restride(flat.clone() if private else flat, shard), tensor)


def cast_value(cast: Cast) -> Tensor:
    if cast.value is not None:
        return cast.value
    if cast.version != cast.shard.version:
        raise ShardingError(f"{cast.shard.name} was changed in place while autocast's copy of it was still needed.")
    return runtime_of(cast.shard).unshard(cast.shard, cast.dtype)


def read_alone(tensor: ShardedTensor) -> Tensor:
    """Return an unsharded copy by peer fetch, for a caller that knows that the other ranks will not join a gather."""
    shard = shard_of(tensor)
    with compat.tensors.plain_ops():
        return view_onto(runtime_of(shard).gather(shard, lockstep=False), tensor)


def view_onto(unsharded: Tensor, tensor: ShardedTensor) -> Tensor:
    """Return a view of `unsharded` with the geometry and the dtype of `tensor`."""
    if tensor._geometry:
        return compat.tensors.reinterpret(unsharded, *tensor._geometry)
    if unsharded.dtype != tensor.dtype:
        usable = unsharded.nbytes // tensor.itemsize * tensor.itemsize
        unsharded = unsharded.as_strided((unsharded.numel(),), (1,)).view(torch.uint8)[:usable].view(tensor.dtype)
    view = compat.tensors.reinterpret(unsharded, tensor.shape, tensor.stride(), int(tensor.storage_offset()))
    return compat.tensors.with_sign_bits(view, tensor)


def geometry(tensor: ShardedTensor) -> Tensor:
    """Return a plain tensor laid out as `tensor` is, with no values."""
    return view_onto(torch.empty(shard_of(tensor).layout.numel, dtype=stored_dtype(tensor), device="meta"), tensor)
