"""The whole weights that a rank holds: those that the plan keeps, and a few that are about to be used."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.work import Work
from zcompile.control.agreement import Agreement
from zcompile.control.write_phase import WritePhases
from zcompile.planning.buckets import Cutter
from zcompile.planning.schedule import gather_starts, window_bytes, window_cost
from zcompile.runtime.execution_order import ExecutionOrder, Use
from zcompile.runtime.recorder import Recorder
from zcompile.runtime.state import ModelState, ParamGroup, Params, PrefetchDepth, Shard, ShardedParam
from zcompile.runtime.unshard import Unsharder


class Copy:
    """One weight of a bucket. Taking it out lets it be freed apart from the others."""

    def __init__(self, work: Work, index: int = 0) -> None:
        self._work: Work | None = work
        self._index = index

    @classmethod
    def of(cls, whole: Tensor) -> Copy:
        return cls(Work(lambda: [whole]))

    def wait(self) -> Tensor:
        if self._work is not None:
            self._value, self._work = self._work.take(self._index), None
        return self._value


class Prefetcher:
    def __init__(
        self, unsharder: Unsharder, agreement: Agreement, phases: WritePhases, recorder: Recorder, params: Params,
        depth: PrefetchDepth,
    ) -> None:  # fmt: skip
        self._unsharder, self._agreement, self._phases, self._recorder = unsharder, agreement, phases, recorder
        self._params, self._depth = params, depth
        self._order = ExecutionOrder()
        self._copies: dict[int, Copy] = {}

    def read(self, shard: Shard, dtype: torch.dtype, working: bool = True) -> Tensor:
        """The whole value, contiguous. It may be shared, so the caller must not write to it."""
        weight = shard.weight
        if weight and weight.quantizer and not (working or weight.pin_count):
            return self._unsharder.gather([shard], [dtype]).wait()[0]
        if self._phases.current or self._phases.off_training_thread:
            weight = None
        backward = compat.backward_id() is not None
        # No hook announces a backward pass, a leaf whose hook Dynamo has traced away, or a layer that is not called.
        if weight and (weight.group.leaf or backward or working):
            self.visit(weight.group)
        if (held := self.at_hand(shard, dtype)) is not None:
            return held.to(dtype)
        if weight is None or weight.wire_dtype not in (dtype, shard.local.dtype):
            return self._unsharder.gather([shard], [dtype]).wait()[0]
        copy = self._copies.get(shard.id)
        whole = copy.wait() if copy else self._unsharder.gather([shard], [weight.wire_dtype], working=True).wait()[0]
        if weight.reshard.keeps(backward):
            shard.keep(whole)
        return whole.to(dtype)

    def at_hand(self, shard: Shard, dtype: torch.dtype) -> Tensor | None:
        """The whole value, if this rank keeps it or can read it in place."""
        weight, in_phase = shard.weight, self._phases.current is not None
        if (whole := self._unsharder.in_place(shard, in_phase)) is not None:
            return whole
        if weight is None or in_phase:
            return None
        if weight.pin_count and shard.unsharded(shard.local.dtype) is None:
            shard.keep(self._unsharder.gather([shard], [shard.local.dtype]).wait()[0])
        return shard.unsharded(dtype)

    def forget(self) -> None:
        """Drop every copy but the kept ones: weights may be about to change."""
        self._order.note(None)
        self._drop_all_but(())

    # The eager path

    def visit(self, group: ParamGroup) -> None:
        """Note that `group` is used now. Gather it if it is not here, and whatever should come next."""
        weights = group.weights
        if not weights or self._phases.current:
            return
        weights[0].model.require_initialized()
        if weights[0].pin_count or self._phases.off_training_thread:
            return
        here, before = _use(weights), self._order.latest
        if here == before:
            return
        self._order.note(here)
        self._recorder.note("use", here.weights)
        if all(weight.in_place for weight in weights):
            return
        model = weights[0].model
        model.first_used = min(model.first_used, weights[0].id)
        if model.first_used == weights[0].id and not self._agreement.training:
            self._agreement.end_pass()  # the next may never come, so no lease spans the two
        for weight in weights:
            if (whole := weight.shard.unsharded(weight.wire_dtype)) is not None:
                self.after_use(weight, whole, here.backward, soon=True)
        later = self._predict(model, here.backward)
        self._drop_all_but([weights, self._travelling(before), *later])
        self._prefetch([self._travelling(here), *later], model.buckets.nbytes)

    def _prefetch(self, groups: list[list[ShardedParam]], size: int) -> None:
        """Gather the first group, which is in use, and open buckets for those that the window allows."""
        costs = [sum(weight.nbytes for weight in group) for group in groups]
        starts = gather_starts(costs, window_bytes(self._depth.buckets, size, eager=True))
        bucket: dict[ShardedParam, None] = {}
        cutter = Cutter(size)
        for group, start in zip(groups, starts):
            # Each pass starts a new bucket, so ranks whose buckets have drifted apart cut them alike again.
            if bucket and (cutter.full or (group and group[0].id == group[0].model.first_used)):
                self.start(list(bucket))
                bucket, cutter = {}, Cutter(size)
            if not bucket and start > 1:
                break
            lacking = [weight for weight in group if weight not in bucket and not self.copy_of(weight)]
            bucket |= dict.fromkeys(lacking)
            cutter.add(sum(weight.nbytes for weight in lacking))
        if bucket:
            self.start(list(bucket))

    # Compiled graphs

    def announce(
        self, uses: Sequence[Sequence[ShardedParam]], model: ModelState, backward: bool
    ) -> list[list[ShardedParam]]:
        """Note a graph's uses, and return those that should follow it."""
        for weights in uses:
            self._order.note(_use(weights))
        later = self._predict(model, backward)
        self._drop_all_but([*uses, *later])
        return later

    def copy_of(self, weight: ShardedParam) -> Copy | None:
        return self._copies.get(weight.shard.id)

    def start(self, weights: list[ShardedParam], lockstep: bool | None = None) -> None:
        shards = [weight.shard for weight in weights]
        work = self._unsharder.gather(shards, [weight.wire_dtype for weight in weights], lockstep, working=True)
        self._copies |= {shard.id: Copy(work, index) for index, shard in enumerate(shards)}

    def after_use(self, weight: ShardedParam, whole: Tensor, backward: bool, soon: bool) -> None:
        """Keep `whole` if the plan says so, or else leave it in the window if it is needed again `soon`."""
        shard = weight.shard
        if copy := self._copies.pop(shard.id, None):
            copy.wait()
        if weight.in_place or weight.pin_count:
            return
        keep = weight.reshard.keeps(backward)
        shard.keep(whole if keep else None)
        if soon and not keep:
            self._copies[shard.id] = Copy.of(whole)

    # Both

    def _travelling(self, use: Use | None) -> list[ShardedParam]:
        """The weights of `use` that take a place in the window."""
        weights = filter(None, map(self._params.get, use.weights if use else ()))
        return [w for w in weights if not (w.in_place or w.pin_count or w.shard.unsharded(w.wire_dtype) is not None)]

    def _predict(self, model: ModelState, backward: bool) -> list[list[ShardedParam]]:
        """A backward pass looks a block ahead, so that recomputation and differentiation share a gather."""
        if self._order.is_new:  # next time it will prefetch, in other buckets
            self._agreement.lease.spoil()
        size = model.buckets.nbytes
        horizon = max(window_bytes(self._depth.buckets, size), model.buckets.reuse_distance * backward)
        groups, seen = [], set[ShardedParam]()
        for use in self._order.upcoming():
            group = self._travelling(use)
            if horizon <= 0 and not seen.issuperset(group):
                break
            horizon -= window_cost(sum(weight.nbytes for weight in group if weight not in seen), size)
            seen.update(group)
            groups.append(group)
        return groups

    def _drop_all_but(self, groups: Iterable[Sequence[ShardedParam]]) -> None:
        wanted = {weight.shard.id for group in groups for weight in group}
        for stale in [shard for shard in self._copies if shard not in wanted]:
            self._copies.pop(stale).wait()


def _use(weights: Sequence[ShardedParam]) -> Use:
    return Use(tuple(weight.id for weight in weights), compat.backward_id() is not None)
