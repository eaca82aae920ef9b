"""Autocast's copies of weights. They are lazy, or autocast's cache would hold the whole model unsharded."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.runtime.state import Cast, Shard, restride
from zcompile.tensor.call import Call
from zcompile.tensor.read import cast_value, geometry, view_onto
from zcompile.tensor.subclass import ShardedTensor, view_of


def lazily(call: Call) -> Any:
    tensor, kwargs = call.args[0], call.kwargs
    shard = tensor._source
    if not compat.called_under_autocast(tensor.device):
        return NotImplemented
    if not isinstance(shard, Shard) or shard.weight is None or tensor.dtype != shard.local.dtype:
        return NotImplemented
    if kwargs.get("dtype") not in (torch.bfloat16, torch.float16) or kwargs.get("device") not in (None, tensor.device):
        return NotImplemented
    like = call.operator.op(geometry(tensor), **kwargs | {"device": None})
    if like.stride() != tensor.stride() or not tensor.is_floating_point() or tensor.is_neg():
        return NotImplemented
    cast = Cast(shard, like.dtype, shard.version)
    shard.casts = shard.casts or weakref.WeakSet()
    shard.casts.add(cast)
    like = torch.empty(shard.layout.numel, dtype=like.dtype, device="meta")
    return view_of(tensor, like.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()), cast)


def write(call: Call) -> Any:
    """A lazy copy is private to this rank, so once it has a value it is written as a plain tensor is."""
    if not any(isinstance(target._source, Cast) for target in call.targets):
        return NotImplemented

    def own_value(tensor: ShardedTensor) -> Tensor:
        cast = tensor._source
        if not isinstance(cast, Cast) or not any(tensor is target for target in call.targets):
            return tensor
        with compat.plain_ops():
            if cast.value is None:
                cast.value = cast_value(cast).clone()
            cast.value = restride(cast.value, cast.shard)
        return view_onto(cast.value, tensor)

    return call.run_on(own_value)
