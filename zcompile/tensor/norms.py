"""Norms of whole sharded tensors, from the norms of their rows: one small collective for a whole list."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.ops.traits import Operator
from zcompile.runtime.state import names
from zcompile.tensor.subclass import is_whole, shard_of


def on_shards(operator: Operator, bound: dict[str, Any]) -> Any:
    """The result, or None if the operator is no such norm or the other ranks are not asking for it."""
    if operator.name not in ("linalg_vector_norm", "_foreach_norm") or operator.written:
        return None
    tensors = bound["self"] if operator.listwise else [bound["self"]]
    if not all(is_whole(tensor) and tensor.numel() for tensor in tensors) or bound.get("keepdim"):
        return None
    if bound.get("dim") and len(bound["dim"]) < tensors[0].ndim:
        return None
    shards, order, dtype = [shard_of(tensor) for tensor in tensors], bound.get("ord", 2), bound.get("dtype")
    team = shards[0].team
    if any(shard.team is not team or (shard.weight and shard.weight.pins) for shard in shards):
        return None
    key = ("norm", [shard.id for shard in shards], order, dtype)
    nbytes = sum(shard.layout.numel * shard.local.itemsize for shard in shards)
    if not team.agree(
        key, f"taking the norm of {names(shards)}", nbytes, training=bool(shards[0].gradient_of)
    ).together:
        return None
    dtypes = [(dtype or shard.local.dtype).to_real() for shard in shards]
    wide = torch.float64 if torch.float64 in dtypes else torch.float32
    with compat.plain_ops():
        mine = _local_norms([shard.local for shard in shards], order, dtype, wide)
        parts = team.exchange(mine.to(team.device), names(shards))
        totals = combine(parts, order)
    results = [total.to(kind, copy=True) for total, kind in zip(totals.unbind(), dtypes)]
    return results if operator.listwise else results[0]


def combine(parts: Tensor, order: float) -> Tensor:
    """The norms of wholes, from a row of norms for each part."""
    return parts.sum(0) if order == 0 else torch.linalg.vector_norm(parts, order, dim=0)


def _local_norms(rows: list[Tensor], order: float, dtype: torch.dtype | None, wide: torch.dtype) -> Tensor:
    filled = [local for local in rows if local.numel()]
    if dtype is None and all(local.is_floating_point() for local in rows):
        dtype = wide  # so that a low-precision norm is rounded once, as it is unsharded
    found = iter(compat.foreach_norm(filled, order, dtype=dtype) if filled else ())
    neutral = torch.full((), math.inf if order < 0 else 0.0, dtype=wide, device=rows[0].device)
    return torch.stack([next(found).to(neutral) if local.numel() else neutral for local in rows])
