"""This module computes the norms of sharded tensors from the norms of their local shards.

A list of tensors needs only one small collective.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.interrupts import uninterrupted
from zcompile.runtime.context import runtime_of
from zcompile.runtime.state import Shard, names
from zcompile.tensor.call import Call
from zcompile.tensor.subclass import covers_shard


@uninterrupted
def on_shards(call: Call) -> Any:
    """Compute the norms from the local shards, together with the other ranks.

    Return `NotImplemented` if the local shards do not suffice, as for a norm of part of a tensor, or if the other ranks
    are not making the same call.
    """
    bound = call.bound
    tensors = bound["self"] if call.operator.listwise else [bound["self"]]
    shards = call.shards
    if len(shards) < len(tensors) or not (call.covers_all or all(map(covers_shard, tensors))):
        return NotImplemented
    counts = [shard.layout.numel for shard in shards]
    if 0 in counts or bound.get("keepdim"):
        return NotImplemented
    if bound.get("dim") and len(bound["dim"]) < tensors[0].ndim:
        return NotImplemented
    order = bound.get("ord", 2)
    dtype = bound.get("dtype")
    runtime = runtime_of(shards[0])
    for shard in shards:
        pinned = shard.owner and shard.weight and shard.weight.pin_count
        if shard.comm is not runtime.comm or (shard.rank_local is not None and shard.reads_rank_local) or pinned:
            return NotImplemented
    key = ("norm", tuple([shard.id for shard in shards]), order, dtype)
    nbytes = sum(counts) * shards[0].local.itemsize
    what = names(shards)
    if not runtime.agreement.try_agree(
        key, f"taking the norm of {what}", nbytes, training=bool(shards[0].gradient_of)
    ).lockstep:
        return NotImplemented
    dtypes = [dtype or shard.local.dtype for shard in shards]
    real = {kind: kind.to_real() if kind.is_complex else kind for kind in set(dtypes)}
    wide = torch.float64 if torch.float64 in real.values() else torch.float32
    if dtype is None and all(kind.is_floating_point for kind in real):
        dtype = wide  # A low-precision norm is then rounded once, as it is without sharding.
    with compat.tensors.plain_ops():
        mine = _local_norms(shards, order, dtype, wide)
        parts = runtime.comm.exchange(mine.to(runtime.comm.device), what)
        totals = combine(parts, order)
    if not call.operator.listwise:
        return totals[0].to(real[dtypes[0]], copy=True)
    by_dtype = {kind: totals.to(result).unbind() for kind, result in real.items()}
    return [by_dtype[kind][index] for index, kind in enumerate(dtypes)]


def combine(parts: Tensor, order: float) -> Tensor:
    """Combine the norms of local shards into those of the unsharded tensors. `parts` has a row for each rank."""
    return parts.sum(0) if order == 0 else torch.linalg.vector_norm(parts, order, dim=0)


def _local_norms(shards: list[Shard], order: float, dtype: torch.dtype | None, wide: torch.dtype) -> Tensor:
    filled = [shard.local for shard in shards if shard.local.numel()]
    found = compat.tensors.foreach_norm(filled, order, dtype=dtype) if filled else ()
    if len(filled) == len(shards) and dtype == wide and len({shard.on_host for shard in shards}) == 1:
        return torch.stack(found)
    neutral = torch.full((), math.inf if order < 0 else 0.0, dtype=wide, device=shards[0].local.device)
    norms = iter(found)
    return torch.stack([next(norms).to(neutral) if shard.local.numel() else neutral for shard in shards])
