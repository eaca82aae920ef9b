"""This module works out which ranks shard a tensor together, which hold the same shards, and which share a host."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch.distributed.device_mesh import DeviceMesh

from zcompile.options import REPLICATE, TP

Groups = tuple[tuple[int, ...], ...]


def shard_groups(mesh: DeviceMesh) -> Groups:
    """Return the global ranks of each replica, counting only ranks with this rank's tensor-parallel index."""
    names = mesh.mesh_dim_names or ()
    grid = mesh.mesh
    if TP in names:
        grid = grid.narrow(names.index(TP), mesh.get_local_rank(TP), 1)
    grid = grid.movedim(names.index(REPLICATE), 0) if REPLICATE in names else grid[None]
    return tuple(tuple(sorted(row)) for row in grid.reshape(len(grid), -1).tolist())


def tp_ranks(mesh: DeviceMesh | None) -> list[int]:
    """Return the global ranks of this rank's tensor-parallel group, or an empty list if it has none."""
    return sorted(mesh[TP].mesh.tolist()) if mesh is not None and TP in (mesh.mesh_dim_names or ()) else []


@dataclass(frozen=True)
class Topology:
    """A `Topology` numbers the ranks of the data-parallel group.

    A *shard rank* is a rank's number within its replica.
    """

    groups: Groups
    rank: int
    per_host: int  # Each run of this many shard ranks lies on one host. The function `per_host` computes it.
    one_host: bool

    @cached_property
    def shard_group(self) -> tuple[int, ...]:
        return next(group for group in self.groups if self.rank in group)

    @cached_property
    def shard_rank(self) -> int:
        return self.shard_group.index(self.rank)

    @property
    def replicate_group(self) -> tuple[int, ...]:
        """Return the ranks that hold the same shards, including this one."""
        return tuple(group[self.shard_rank] for group in self.groups)

    @cached_property
    def size(self) -> int:
        return len(self.groups) * len(self.shard_group)


def per_host(groups: Groups, hosts: Sequence[Hashable]) -> int:
    """Return the largest size such that each run of that many shard ranks lies on one host."""
    world = len(groups[0])
    return math.gcd(world, *(n for group in groups for n in range(1, world) if hosts[group[n]] != hosts[group[n - 1]]))


def run_size(size: int, world: int) -> int:
    """Check a size for groups of neighbouring ranks, and return it, capped at `world`."""
    if size < world and world % size:
        fitting = ", ".join(str(n) for n in range(2, world + 1) if world % n == 0)
        raise ValueError(
            f"secondary_shards={size} does not divide the {world} ranks that share a model. Use {fitting}."
        )
    return min(size, world)


def neighbours(rank: int, size: int) -> range:
    return range(rank - rank % size, rank - rank % size + size)


def counterparts(rank: int, size: int, world: int) -> range:
    """Return the ranks that have the same position in their group of neighbours as `rank` has in its group."""
    return range(rank % size, world, size)
