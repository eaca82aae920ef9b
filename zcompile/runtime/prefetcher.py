"""The whole weights that a rank holds: those that the plan keeps, and a few that are about to be used."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.collectives import Transfer
from zcompile.runtime import meta_init
from zcompile.runtime.execution_order import Forecast, Use
from zcompile.runtime.state import Model, Shard, Unit, Weight

if TYPE_CHECKING:
    from zcompile.runtime.context import Team


class Copy:
    """One weight of a bucket. Taking it out lets it be freed apart from the others."""

    def __init__(self, transfer: Transfer, index: int = 0) -> None:
        self._transfer: Transfer | None = transfer
        self._index = index

    @classmethod
    def of(cls, whole: Tensor) -> Copy:
        return cls(Transfer(lambda: [whole]))

    def wait(self) -> Tensor:
        if self._transfer is not None:
            self._value, self._transfer = self._transfer.take(self._index), None
        return self._value


class Window:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._forecast = Forecast()
        self._copies: dict[int, Copy] = {}

    def read(self, shard: Shard, dtype: torch.dtype, working: bool = True) -> Tensor:
        """The whole value, contiguous. It may be shared, so the caller must not write to it."""
        team, weight = self._team, shard.weight
        if weight and weight.quantised and not (working or weight.pins):
            return team.gather([shard], [dtype]).wait()[0]
        if team.section or team.bystander:
            weight = None
        backward = compat.backward_id() is not None
        # No hook announces a backward pass, a leaf whose hook Dynamo has traced away, or a layer that is not called.
        if weight and (weight.unit.leaf or backward or working):
            self.visit(weight.unit)
        if (held := self.at_hand(shard, dtype)) is not None:
            return held.to(dtype)
        if weight is None or weight.wire_dtype not in (dtype, shard.local.dtype):
            return team.gather([shard], [dtype]).wait()[0]
        copy = self._copies.get(shard.id)
        whole = copy.wait() if copy else team.gather([shard], [weight.wire_dtype], working=True).wait()[0]
        if weight.keep.outlasts(backward):
            shard.keep(whole)
        return whole.to(dtype)

    def at_hand(self, shard: Shard, dtype: torch.dtype) -> Tensor | None:
        """The whole value, if this rank keeps it or can read it in place."""
        team, weight = self._team, shard.weight
        team.link.active = True
        if team.solo and not shard.on_host:
            return shard.local.view(shard.layout.shape)
        if weight is None or team.section:
            return None
        if shard.shared:
            team.await_writes(shard.name)
            return shard.shared.whole(counted=not weight.pins)
        if weight.pins and shard.whole(shard.local.dtype) is None:
            shard.keep(team.gather([shard], [shard.local.dtype]).wait()[0])
        return shard.whole(dtype)

    def forget(self) -> None:
        """Drop every copy but the kept ones: weights may be about to change."""
        self._forecast.note(None)
        self._drop_all_but(())

    # The eager path

    def visit(self, unit: Unit) -> None:
        """Note that `unit` is used now. Gather it if it is not here, and whatever should come next."""
        team, weights = self._team, unit.weights
        if not weights or team.section:
            return
        meta_init.check(weights[0].model)
        if weights[0].pins or team.bystander:
            return
        here, before = _use(weights), self._forecast.latest
        if here == before:
            return
        self._forecast.note(here)
        team.recorder.note("use", here.weights)
        if all(weight.in_place for weight in weights):
            return
        model = weights[0].model
        model.first_used = min(model.first_used, weights[0].id)
        for weight in weights:
            if (whole := weight.shard.whole(weight.wire_dtype)) is not None:
                self.after_use(weight, whole, here.backward, soon=True)
        later = self._predict(model, here.backward)
        self._drop_all_but([weights, self._travelling(before), *later])
        self._prefetch([self._travelling(here), *later], model.buckets.nbytes)

    def _prefetch(self, groups: list[list[Weight]], size: int) -> None:
        """Gather the first group, and open buckets for the others while they are near enough."""
        bucket: dict[Weight, None] = {}
        distance = -sum(weight.nbytes for weight in groups[0])
        for group in groups:
            # Each pass starts a new bucket, so ranks whose buckets have drifted apart cut them alike again.
            if bucket and group and group[0].id == group[0].model.first_used:
                self.start(list(bucket))
                bucket = {}
            if not bucket and distance >= (self._team.budget.ahead - 1) * size and group is not groups[0]:
                break
            bucket |= {weight: None for weight in group if not self.copy_of(weight)}
            distance += sum(weight.nbytes for weight in group)
            if sum(weight.nbytes for weight in bucket) >= size:
                self.start(list(bucket))
                bucket = {}
        if bucket:
            self.start(list(bucket))

    # Compiled graphs

    def announce(self, uses: Sequence[Sequence[Weight]], model: Model, backward: bool) -> list[list[Weight]]:
        """Note a graph's uses, and return those that should follow it."""
        for weights in uses:
            self._forecast.note(_use(weights))
        later = self._predict(model, backward)
        self._drop_all_but([*uses, *later])
        return later

    def copy_of(self, weight: Weight) -> Copy | None:
        return self._copies.get(weight.shard.id)

    def start(self, weights: list[Weight], together: bool | None = None) -> None:
        shards = [weight.shard for weight in weights]
        transfer = self._team.gather(shards, [weight.wire_dtype for weight in weights], together, working=True)
        self._copies |= {shard.id: Copy(transfer, index) for index, shard in enumerate(shards)}

    def after_use(self, weight: Weight, whole: Tensor, backward: bool, soon: bool) -> None:
        """Keep `whole` if the plan says so, or else leave it in the window if it is needed again `soon`."""
        shard = weight.shard
        if copy := self._copies.pop(shard.id, None):
            copy.wait()
        if weight.in_place or weight.pins:
            return
        keep = weight.keep.outlasts(backward)
        shard.keep(whole if keep else None)
        if soon and not keep:
            self._copies[shard.id] = Copy.of(whole)

    # Both

    def _travelling(self, use: Use | None) -> list[Weight]:
        """The weights of `use` that take a place in the window."""
        weights = filter(None, map(self._team.weights.get, use.weights if use else ()))
        return [w for w in weights if not (w.in_place or w.pins or w.shard.whole(w.wire_dtype) is not None)]

    def _predict(self, model: Model, backward: bool) -> list[list[Weight]]:
        """A backward pass looks a block ahead, so that recomputation and differentiation share a gather."""
        horizon = max(self._team.budget.ahead * model.buckets.nbytes, model.buckets.reach * backward)
        groups, seen = [], set[Weight]()
        for use in self._forecast.upcoming():
            group = self._travelling(use)
            if horizon <= 0 and not seen.issuperset(group):
                break
            horizon -= min(sum(weight.nbytes for weight in group if weight not in seen), model.buckets.nbytes)
            seen.update(group)
            groups.append(group)
        return groups

    def _drop_all_but(self, groups: Iterable[Sequence[Weight]]) -> None:
        wanted = {weight.shard.id for group in groups for weight in group}
        for stale in [shard for shard in self._copies if shard not in wanted]:
            self._copies.pop(stale).wait()


def _use(weights: Sequence[Weight]) -> Use:
    return Use(tuple(weight.id for weight in weights), compat.backward_id() is not None)
