"""This module starts a model from the first rank's values, as DDP does.

All ranks call these functions together.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from zcompile import compat
from zcompile.comm.process_group import broadcast_copy, group_of
from zcompile.comm.topology import tp_ranks
from zcompile.control.ballots import Votes
from zcompile.runtime.context import Runtime
from zcompile.runtime.state import ModelState
from zcompile.tensor.subclass import ShardedTensor, covers_shard, shard_of


def from_first_rank(runtime: Runtime, tensor: Tensor) -> Tensor:
    if covers_shard(tensor) and shard_of(tensor).unclaimed and shard_of(tensor).comm is runtime.comm:
        return tensor
    unsharded = tensor.full_tensor() if isinstance(tensor, ShardedTensor) else tensor.detach()
    if len(runtime.client.names) == 1 or unsharded.layout != torch.strided:
        return unsharded.to(runtime.comm.device)
    return broadcast_copy(unsharded, runtime.comm.device, 0, runtime.comm.group)


def from_first_tp_rank(model: ModelState, tensors: Iterable[Tensor]) -> None:
    """Overwrite the tensors that tensor parallelism has not split with the values of the first `tp` rank."""
    ranks = tp_ranks(model.options.mesh)
    for tensor in tensors if len(ranks) > 1 else ():
        if not compat.tensors.is_wrapper(tensor) and tensor.numel() and not tensor.is_meta:
            with compat.tensors.plain_ops():
                group = group_of(tuple(ranks))
                tensor.copy_(broadcast_copy(tensor, model.comm.device, dist.get_group_rank(group, ranks[0]), group))


def without_values(runtime: Runtime, tensors: list[Tensor]) -> set[Tensor]:
    """Return the tensors that the first rank has on the meta device, and that need memory on the real device.

    The result is empty in a dry run, where all tensors stay on the meta device.
    """
    if runtime.comm.device.type == "meta":
        return set()
    meta = [index for index, tensor in enumerate(tensors) if tensor.is_meta and not runtime.client.rank]
    verdict = runtime.agreement.barrier("meta", "sharding a model", votes=Votes.of(union={"meta": meta}))
    return {tensors[index] for index in verdict.votes.union("meta")}
