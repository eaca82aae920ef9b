"""Which ranks split a tensor between them, which hold the same rows, and which share a host."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch.distributed.device_mesh import DeviceMesh

from zcompile.options import REPLICATE, TP

Groups = tuple[tuple[int, ...], ...]


def shard_groups(mesh: DeviceMesh) -> Groups:
    """The global ranks of each replica of this rank's part of the model."""
    names = mesh.mesh_dim_names or ()
    grid = mesh.mesh
    if TP in names:
        grid = grid.narrow(names.index(TP), mesh.get_local_rank(TP), 1)
    grid = grid.movedim(names.index(REPLICATE), 0) if REPLICATE in names else grid[None]
    return tuple(tuple(sorted(row)) for row in grid.reshape(len(grid), -1).tolist())


def tp_ranks(mesh: DeviceMesh | None) -> list[int]:
    """The global ranks that split layers with this one."""
    return sorted(mesh[TP].mesh.tolist()) if mesh is not None and TP in (mesh.mesh_dim_names or ()) else []


@dataclass(frozen=True)
class Topology:
    """Ranks are numbered among all that average gradients. A *shard rank* is a rank's number within its replica."""

    groups: Groups
    rank: int
    per_host: int  # see the function
    one_host: bool

    @cached_property
    def own(self) -> tuple[int, ...]:
        return next(group for group in self.groups if self.rank in group)

    @cached_property
    def shard_rank(self) -> int:
        return self.own.index(self.rank)

    @property
    def replicate_group(self) -> tuple[int, ...]:
        """The ranks that hold the same rows, this one among them."""
        return tuple(group[self.shard_rank] for group in self.groups)

    @cached_property
    def size(self) -> int:
        return len(self.groups) * len(self.own)


def per_host(groups: Groups, hosts: Sequence[Hashable]) -> int:
    """The longest runs of shard ranks, all of one length, that each lie on one host."""
    world = len(groups[0])
    return math.gcd(world, *(n for group in groups for n in range(1, world) if hosts[group[n]] != hosts[group[n - 1]]))


def run_size(size: int, world: int) -> int:
    """A size for groups of neighbours. One larger than the world means the whole world."""
    if size < world and world % size:
        fitting = ", ".join(str(n) for n in range(2, world + 1) if world % n == 0)
        raise ValueError(
            f"secondary_shards={size} does not divide the {world} ranks that share a model. Use {fitting}."
        )
    return min(size, world)


def neighbours(rank: int, size: int) -> range:
    return range(rank - rank % size, rank - rank % size + size)


def counterparts(rank: int, size: int, world: int) -> range:
    """The ranks that stand in each group of neighbours where `rank` stands in its own."""
    return range(rank % size, world, size)
