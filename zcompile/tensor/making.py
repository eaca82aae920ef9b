"""This module makes a shard from a value, inside a write phase."""

from __future__ import annotations

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.layout import Layout, dense_stride
from zcompile.comm.shared_memory import Region
from zcompile.runtime import meta_init
from zcompile.runtime.context import Runtime, runtime_of
from zcompile.runtime.state import Shard
from zcompile.tensor.subclass import ShardedTensor, covers_shard, shard_of


def shard_from(
    runtime: Runtime,
    name: str,
    value: Tensor,
    like: Tensor | None = None,
    home: Region | None = None,
    on_host: bool = False,
) -> Shard:
    """Make a shard from this rank's part of `value`, with the strides of `like` or of `value`.

    Call this in a write phase.
    """
    with compat.tensors.plain_ops():
        if covers_shard(value) and shard_of(value).comm is runtime.comm and not shard_of(value).layout.run:
            source = shard_of(value).local
        else:
            unsharded = value.full_tensor() if isinstance(value, ShardedTensor) else value.detach()
            source = Layout(tuple(value.shape), runtime.comm.world).take(unsharded, runtime.comm.shard_rank)
        local = home.rows(runtime.comm.shard_rank) if home else empty_shard(runtime, source, source.dtype, on_host)
        filled = meta_init.mark(local) if source.is_meta and not local.is_meta else local.copy_(source)
        shard = runtime.registry.new_shard(
            name, filled, value.shape, dense_stride(value if like is None else like), on_host
        )
        shard.shared = home
        return shard


def empty_shard(runtime: Runtime, like: Tensor, dtype: torch.dtype, on_host: bool) -> Tensor:
    return (
        runtime.comm.streams.pinned(like.shape, dtype)
        if on_host
        else torch.empty(like.shape, dtype=dtype, device=runtime.comm.device)
    )


def same_or_new_shard(beside: Shard, name: str, value: Tensor) -> Shard:
    runtime = runtime_of(beside)
    return (
        shard_of(value)
        if covers_shard(value) and shard_of(value).comm is runtime.comm
        else shard_from(runtime, name, value, on_host=beside.on_host)
    )
