"""Keeps the replicas of a hybrid mesh the same, to the bit, where ranks were not in lockstep."""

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
    """At a fence. A rank on its own pushes only within its replica, so these sums still lack the other replicas'."""
    replicate_group = comm.replicate_group
    if replicate_group.world == 1:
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
            functools.partial(all_reduce, flats, replicate_group, replicate_group, comm.side),
            "the other replicas' gradients",
        )
    return sums


def follow_first(comm: Communicator, shards: Iterable[Shard]) -> None:
    """In a write phase, after a write of values that may differ by rank: all take the first replica's rows."""
    replicate_group = comm.replicate_group
    for shard in shards if replicate_group.world > 1 else ():
        if shard.local.numel():
            rows = shard.local.view(1, -1).to(comm.device).repeat(replicate_group.world, 1)
            comm.complete(replicate_group.all_gather([rows]), f"the first replica's {shard.name}")
            shard.local.view(-1).copy_(rows[0])
