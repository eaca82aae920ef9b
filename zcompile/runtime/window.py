"""The eager path's prefetch: the few whole weights that a rank holds, chosen from the order of past use.

The order is only a hint. A wrong guess costs a gather that nobody reads.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from zcompile import compat
from zcompile.runtime.records import Shard, Unit, Weight
from zcompile.runtime.scheduler import Transfer

if TYPE_CHECKING:
    from zcompile.runtime.team import Team

BUCKETS_AHEAD = 2
_MAX_UNITS_AHEAD = 64


class _Visit(NamedTuple):
    weight: int  # the id of a unit's first weight
    backward: bool


class _Copy:
    """One weight of a bucket. Taking it out lets it be freed apart from the others."""

    def __init__(self, transfer: Transfer, index: int) -> None:
        self._transfer: Transfer | None = transfer
        self._index = index

    def wait(self) -> Tensor:
        if self._transfer is not None:
            self._value, self._transfer = self._transfer.take(self._index), None
        return self._value


class Window:
    def __init__(self, team: Team) -> None:
        self._team = team
        # Two visits of context tell the uses of a shared weight apart, and recomputation from the backward pass.
        self._follows: dict[tuple[_Visit | None, _Visit | None], _Visit | None] = {}
        self._recent: tuple[_Visit | None, _Visit | None] = (None, None)
        self._copies: dict[int, _Copy] = {}

    def read(self, shard: Shard, dtype: torch.dtype) -> Tensor:
        """The whole value, contiguous. It may be shared, so the caller must not write to it."""
        team, weight = self._team, shard.weight
        if (held := self.at_hand(shard)) is not None:
            return held.to(dtype)
        if weight is not None and not team.section and not team.bystander:
            # No hook announces a backward pass, nor a leaf whose hook Dynamo has traced away.
            if weight.unit.leaf or compat.backward_id() is not None:
                self.visit(weight.unit)
            if shard.id in self._copies and weight.wire_dtype in (dtype, shard.local.dtype):
                return self._copies[shard.id].wait().to(dtype)
        return team.gather([shard], [dtype]).wait()[0]

    def at_hand(self, shard: Shard) -> Tensor | None:
        """The whole value, if this rank keeps it."""
        team, weight = self._team, shard.weight
        team.link.active = True
        if team.solo:
            return shard.local.view(shard.layout.shape)
        if weight is None or not weight.pins or team.section:
            return None
        if shard.kept is None:
            shard.kept = team.gather([shard], [shard.local.dtype]).wait()[0]
        return shard.kept

    def visit(self, unit: Unit) -> None:
        """Note that `unit` is used now. Gather it if it is not here, and whatever should come next."""
        team, weights = self._team, unit.weights
        if team.solo or not weights or weights[0].pins or team.section or team.bystander:
            return
        here, before = _Visit(weights[0].id, compat.backward_id() is not None), self._recent[1]
        if here == before:
            return
        self._record(here)
        model, size = weights[0].model, weights[0].model.bucket_bytes
        model.first_used = min(model.first_used, here.weight)
        ahead = list(self._predict((BUCKETS_AHEAD + 1) * size))
        wanted = {weight.shard.id for group in (weights, self._weights(before), *ahead) for weight in group}
        for stale in [shard for shard in self._copies if shard not in wanted]:
            self._copies.pop(stale).wait()
        self._prefetch([weights, *ahead], size)

    def forget(self) -> None:
        """Drop every copy: weights may be about to change."""
        self._record(None)
        self._recent = (None, None)
        while self._copies:
            self._copies.popitem()[1].wait()
        if len(self._follows) > 16 * len(self._team.weights) + 64:
            self._follows.clear()

    def _record(self, visit: _Visit | None) -> None:
        if visit or self._recent[1]:
            self._follows[self._recent] = visit
            self._recent = (self._recent[1], visit)

    def _weights(self, visit: _Visit | None) -> list[Weight]:
        first = visit and self._team.weights.get(visit.weight)
        return first.unit.weights if first and not first.pins else []

    def _predict(self, horizon: int) -> Iterator[list[Weight]]:
        context, seen = self._recent, {self._recent}
        while horizon > 0 and len(seen) <= _MAX_UNITS_AHEAD and (visit := self._follows.get(context)):
            context = (context[1], visit)
            if context in seen:
                return
            seen.add(context)
            weights = self._weights(visit)
            horizon -= sum(weight.nbytes for weight in weights)
            yield weights

    def _prefetch(self, groups: list[list[Weight]], size: int) -> None:
        """Gather the first group, and open buckets for the others while they are near enough."""
        bucket: dict[Weight, None] = {}
        distance = -sum(weight.nbytes for weight in groups[0])
        for group in groups:
            # Each pass starts a new bucket, so ranks whose buckets have drifted apart cut them alike again.
            if bucket and group and group[0].id == group[0].model.first_used:
                self._gather(list(bucket))
                bucket = {}
            if not bucket and distance >= BUCKETS_AHEAD * size:
                break
            bucket |= {weight: None for weight in group if weight.shard.id not in self._copies}
            distance += sum(weight.nbytes for weight in group)
            if sum(weight.nbytes for weight in bucket) >= size:
                self._gather(list(bucket))
                bucket = {}
        if bucket:
            self._gather(list(bucket))

    def _gather(self, weights: list[Weight]) -> None:
        transfer = self._team.gather([weight.shard for weight in weights], [weight.wire_dtype for weight in weights])
        self._copies |= {weight.shard.id: _Copy(transfer, index) for index, weight in enumerate(weights)}
