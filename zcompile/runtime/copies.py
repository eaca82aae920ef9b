"""This module defines the copies that a shard caches, and records which weights need no gather."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from zcompile.comm.work import Work

# - "retained" is the unsharded value, which the plan or a `gathered` block keeps after its use.
# - "secondary" is this rank's part of a gathered weight among its neighbours, under `secondary_shards`.
# - "on_device" is an offloaded local shard that has been uploaded.
# - "narrowed" is an offloaded local shard in its wire dtype, on the host.
CopyKind = Literal["retained", "secondary", "on_device", "narrowed"]


@dataclass
class Copy:
    """A copy is current while its local shard still has this `version`. A write through `to_local` changes that."""

    tensor: Tensor
    version: int
    pending: Work | None = None  # This gather will fill the tensor.


class WeightSets:
    """This class tracks the sets of weights that a prefetch decision depends on.

    There is a set for the retained weights, a set for the weights inside `gathered`, and a set for each wire dtype.
    Apart from these sets, a decision depends only on the order of use and on the plan. Each set is a bitmap of ids, so
    `key` is exact and needs no loop over the weights.
    """

    def __init__(self) -> None:
        self._bitmaps: dict[Hashable, int] = {}
        self.generation = 0
        self.key: tuple[int, ...] = (0,)  # It has the generation and all the bitmaps.

    def put(self, name: Hashable, weight_id: int, is_member: bool) -> None:
        bitmap = self._bitmaps.get(name, 0)
        self._bitmaps[name] = bitmap | 1 << weight_id if is_member else bitmap & ~(1 << weight_id)
        self.key = (self.generation, *self._bitmaps.values())

    def invalidate(self) -> None:
        """Discard all prefetch decisions, because the plan or a weight has changed."""
        self.generation += 1
        self.key = (self.generation, *self._bitmaps.values())
