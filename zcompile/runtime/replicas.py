"""This module keeps the replicas of a hybrid mesh bitwise equal, after work that ranks did out of lockstep."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from zcompile.comm.communicator import Communicator
from zcompile.comm.hierarchical import all_reduce
from zcompile.runtime.state import Params, Shard


def add_pushed(
    comm: Communicator, params: Params, pushed: Mapping[int, Tensor], numbers: Iterable[int]
) -> Mapping[int, Tensor]:
    """Add up the replicas' pushed gradients at a gradient sync, since a rank pushes only within its own replica."""
    if comm.replicate_group.world == 1:
        return pushed
    sums = {}
    for number in numbers:
        if weight := params.get(number):
            local = weight.shard.local
            total = sums[number] = torch.zeros(
                local.numel(), dtype=torch.promote_types(weight.grad_dtype, torch.float32), device=comm.device
            )
            if number in pushed:
                total.copy_(pushed[number])
    if flats := [total for total in sums.values() if total.numel()]:
        comm.complete(
            functools.partial(all_reduce, flats, comm.replicate_group, comm.replicate_group, comm.side),
            "the other replicas' gradients",
        )
    return sums


def follow_first(comm: Communicator, shards: Iterable[Shard]) -> None:
    """Give all replicas the shards of the first replica.

    Call this in a write phase, after writing values that may differ by rank.
    """
    for shard in shards if comm.replicate_group.world > 1 else ():
        if shard.local.numel():
            rows = shard.local.view(1, -1).to(comm.device).repeat(comm.replicate_group.world, 1)
            comm.complete(comm.replicate_group.all_gather([rows]), f"the first replica's {shard.name}")
            shard.local.view(-1).copy_(rows[0])
