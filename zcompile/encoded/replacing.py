"""This module turns an encoded weight into an ordinary parameter, which is sharded as the weight's parts were."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from zcompile import compat
from zcompile.runtime.context import runtime_of
from zcompile.sharding import apply, broadcast, building
from zcompile.tensor.subclass import ShardedTensor, shard_of


def replace_with_dense(tensor: Any, value: Tensor) -> None:
    """Give `tensor` the first rank's `value`, in place. For a sharded parameter, all ranks call this together."""
    is_parameter = isinstance(tensor, nn.Parameter)
    codes = tensor.codes
    dense = value.contiguous()
    compat.tensors.become(tensor, nn.Parameter(dense, requires_grad=False) if is_parameter else dense)
    for attribute in ("codes", "scales", "reading", "awaits_training"):
        vars(tensor).pop(attribute, None)
    if not (is_parameter and isinstance(codes, ShardedTensor)):
        return
    old = shard_of(codes)
    name = old.name.removesuffix(".codes")
    runtime = runtime_of(old)
    with runtime.writing(("decode", old.id), f"decoding {name}", new=True):
        if weight := old.weight:
            apply.shard_parameter(weight.model, weight.group, name, tensor, meta=False)
        else:
            with compat.tensors.plain_ops():
                building.shard_unclaimed(runtime, name, tensor, broadcast.from_first_rank(runtime, tensor), old.on_host)
