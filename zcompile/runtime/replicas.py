"""Keeps the replicas of a hybrid mesh the same, to the bit, where ranks did not act in step."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from zcompile.comm.hierarchical import all_reduce
from zcompile.runtime.state import Shard

if TYPE_CHECKING:
    from zcompile.runtime.context import Team


def add_pushed(team: Team, pushed: Mapping[int, Tensor], numbers: Iterable[int]) -> Mapping[int, Tensor]:
    """At a fence. A rank on its own pushes only within its replica, so these sums still lack the other replicas'."""
    twins = team.twins
    if twins.world == 1:
        return pushed
    sums = {}
    for number in numbers:
        if weight := team.weights.get(number):
            local = weight.shard.local
            total = sums[number] = torch.zeros(
                local.numel(), dtype=torch.promote_types(local.dtype, torch.float32), device=team.device
            )
            if number in pushed:
                total.copy_(pushed[number])
    if flats := [total for total in sums.values() if total.numel()]:
        team.complete(functools.partial(all_reduce, flats, twins, twins, team.lane), "the other replicas' gradients")
    return sums


def follow_first(team: Team, shards: Iterable[Shard]) -> None:
    """In a section, after a write of values that may differ by rank: all take the first replica's rows."""
    twins = team.twins
    for shard in shards if twins.world > 1 else ():
        if shard.local.numel():
            rows = shard.local.view(1, -1).to(team.device).repeat(twins.world, 1)
            team.complete(twins.all_gather([rows]), f"the first replica's {shard.name}")
            shard.local.view(-1).copy_(rows[0])
