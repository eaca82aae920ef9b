"""Norms of whole sharded tensors, from the norms of their local shards: one small collective for a whole list."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.runtime.context import runtime_of
from zcompile.runtime.state import names
from zcompile.tensor.call import Call
from zcompile.tensor.subclass import covers_shard, shard_of


def on_shards(call: Call) -> Any:
    """NotImplemented if it is not of whole tensors, or if the other ranks are not asking for it."""
    operator, bound = call.operator, call.bound
    tensors = bound["self"] if operator.listwise else [bound["self"]]
    if not all([covers_shard(tensor) and tensor._source.layout.numel for tensor in tensors]) or bound.get("keepdim"):
        return NotImplemented
    if bound.get("dim") and len(bound["dim"]) < tensors[0].ndim:
        return NotImplemented
    shards, order, dtype = [shard_of(tensor) for tensor in tensors], bound.get("ord", 2), bound.get("dtype")
    runtime = runtime_of(shards[0])
    if any(
        shard.comm is not runtime.comm or shard.reads_own or (shard.owner and shard.weight and shard.weight.pin_count)
        for shard in shards
    ):
        return NotImplemented
    key = ("norm", tuple(shard.id for shard in shards), order, dtype)
    nbytes = sum(shard.layout.numel * shard.local.itemsize for shard in shards)
    what = names(shards)
    if not runtime.agreement.try_agree(
        key, f"taking the norm of {what}", nbytes, training=bool(shards[0].gradient_of)
    ).lockstep:
        return NotImplemented
    dtypes = [dtype or shard.local.dtype for shard in shards]
    dtypes = [kind.to_real() if kind.is_complex else kind for kind in dtypes]
    wide = torch.float64 if torch.float64 in dtypes else torch.float32
    with compat.plain_ops():
        mine = _local_norms([shard.local for shard in shards], order, dtype, wide)
        parts = runtime.comm.exchange(mine.to(runtime.comm.device), what)
        totals = combine(parts, order)
    if not operator.listwise:
        return totals[0].to(dtypes[0], copy=True)
    by_dtype = {kind: totals.to(kind).unbind() for kind in set(dtypes)}
    return [by_dtype[kind][index] for index, kind in enumerate(dtypes)]


def combine(parts: Tensor, order: float) -> Tensor:
    """The norms of wholes, from a row of norms for each part."""
    return parts.sum(0) if order == 0 else torch.linalg.vector_norm(parts, order, dim=0)


def _local_norms(shards: list[Tensor], order: float, dtype: torch.dtype | None, wide: torch.dtype) -> Tensor:
    filled = [local for local in shards if local.numel()]
    if dtype is None and all(local.is_floating_point() for local in shards):
        dtype = wide  # so that a low-precision norm is rounded once, as it is unsharded
    found = iter(compat.foreach_norm(filled, order, dtype=dtype) if filled else ())
    if len(filled) == len(shards) and dtype == wide and len({local.device for local in shards}) == 1:
        return torch.stack(list(found))
    neutral = torch.full((), math.inf if order < 0 else 0.0, dtype=wide, device=shards[0].device)
    return torch.stack([next(found).to(neutral) if local.numel() else neutral for local in shards])
