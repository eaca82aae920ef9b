"""This module handles weights in another dtype: autocast's copies, and the narrowed parameters of `param_dtype`.

Both kinds are lazy, so they gather nothing until they are read. Otherwise autocast's cache, or the model's modules,
would hold the whole model unsharded.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.runtime.state import Cast, Shard, restride
from zcompile.tensor.call import Call
from zcompile.tensor.read import cast_value, geometry, view_onto
from zcompile.tensor.subclass import Narrowed, ShardedTensor, view_of


def lazily(call: Call) -> Any:
    """Return a lazy copy if the call is autocast's cast of a weight to 16 bits, and otherwise `NotImplemented`."""
    tensor = call.args[0]
    kwargs = call.kwargs
    shard = tensor._source
    if not compat.tensors.called_under_autocast(tensor.device):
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
    """Run a write whose target is a weight in another dtype."""
    kinds = () if call.covers_all else {type(target._source) for target in call.targets}
    return _write_to_copy(call) if Cast in kinds else _write_to_master(call) if Narrowed in kinds else NotImplemented


def _write_to_copy(call: Call) -> Any:
    """Write to autocast's lazy copy of a weight.

    The copy is private to this rank, so it gets an unsharded value of its own, and from then on acts as a plain tensor.
    """

    def own_value(tensor: ShardedTensor) -> Tensor:
        cast = tensor._source
        if not isinstance(cast, Cast) or not any(tensor is target for target in call.targets):
            return tensor
        with compat.tensors.plain_ops():
            if cast.value is None:
                cast.value = cast_value(cast).clone()
            cast.value = restride(cast.value, cast.shard)
        return view_onto(cast.value, tensor)

    return call.run_on(own_value)


def _write_to_master(call: Call) -> Any:
    """Write to the shard of a parameter that `param_dtype` has narrowed, in the shard's own precision."""
    sources = [target._source for target in call.targets if type(target._source) is Narrowed]
    narrow_dtype = sources[0].dtype
    master_dtype = sources[0].shard.local.dtype

    def on_master(tensor: Any) -> Tensor:
        source = getattr(tensor, "_source", None)
        if isinstance(source, Narrowed):
            like = torch.empty(source.shard.layout.numel, dtype=source.shard.local.dtype, device="meta")
            return view_of(
                tensor, like.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()), source.shard
            )
        is_operand = source is None and tensor.dtype == narrow_dtype and not call.operator.collective
        return tensor.to(master_dtype) if is_operand else tensor

    result = call.operator.call_through(call.bound, len(call.args), on_master, Tensor)
    if call.operator.name.removeprefix("_foreach_") == "copy_":
        # The new value may have been computed from the old value, as in a moving average. Rounding the old value would
        # stall the average, so `param_dtype` no longer narrows this weight.
        for source in sources:
            source.weight.configure(exact=True)
    return result
