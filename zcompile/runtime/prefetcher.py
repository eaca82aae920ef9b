"""The whole weights that a rank holds: those that the plan keeps, and a few that are about to be used."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.compute_stream import ComputeStream
from zcompile.comm.work import Work
from zcompile.control.agreement import Agreement
from zcompile.control.write_phase import WritePhases
from zcompile.interrupts import uninterrupted
from zcompile.planning.buckets import Cutter
from zcompile.planning.schedule import gather_starts, window_bytes, window_cost
from zcompile.runtime.copies import WeightSets
from zcompile.runtime.execution_order import WRITE, ExecutionOrder, Use
from zcompile.runtime.recorder import Recorder
from zcompile.runtime.state import ModelState, ParamGroup, Params, PrefetchDepth, Shard, ShardedParam
from zcompile.runtime.unshard import Unsharder

Ids = tuple[int, ...]  # of weights
_Value = TypeVar("_Value")


class Copy:
    """One weight of a bucket. Taking it out lets it be freed apart from the others."""

    __slots__ = ("_index", "_source")

    def __init__(self, source: Work | Tensor, index: int = 0) -> None:
        self._source: Any = source
        self._index = index

    def wait(self) -> Tensor:
        if type(self._source) is Work:
            self._source = self._source.take(self._index)
        return self._source


class Forecast(NamedTuple):
    """The groups of weights that should come next, and must travel."""

    groups: tuple[Ids, ...]
    wanted: frozenset[int]
    key: int  # stands for the groups


class Prefetcher:
    def __init__(
        self, compute: ComputeStream, unsharder: Unsharder, agreement: Agreement, phases: WritePhases,
        recorder: Recorder, params: Params, depth: PrefetchDepth, sets: WeightSets,
    ) -> None:  # fmt: skip
        self._compute = compute
        self._unsharder, self._agreement, self._phases, self._recorder = unsharder, agreement, phases, recorder
        self._params, self._depth = params, depth
        self._sets = sets
        self.order = ExecutionOrder()
        self.copies: dict[int, Copy] = {}  # by the weight's id
        self._known: dict[int, Any] = {}

    def read(self, shard: Shard, dtype: torch.dtype, for_compute: bool = True) -> Tensor:
        """The whole value, contiguous. It may be shared, so the caller must not write to it."""
        if self._compute.has_guest():
            return self._compute.call(self.read, shard, dtype, for_compute)
        weight = shard.weight
        if weight and weight.quantizer and not (for_compute or weight.pin_count):
            return self._unsharder.copy(shard, dtype)
        backward = compat.autograd.in_backward()
        if self._phases.current or (not backward and self._phases.off_training_thread):
            weight = None
        # No hook announces a backward pass, a leaf whose hook Dynamo has traced away, or a layer that is not called.
        if weight and (weight.group.leaf or backward or for_compute):
            self._visit(weight.group, backward)
        unsharded = self.resident(shard, dtype) if weight is None or weight.may_be_resident else None
        if unsharded is None:
            if weight is None or weight.wire_dtype not in (dtype, shard.local.dtype):
                return self._unsharder.copy(shard, dtype)
            if (copy := self.copies.get(weight.id)) is None:
                copy = Copy(self._unsharder.copy(shard, weight.wire_dtype, for_compute=True))
            unsharded = copy.wait()
            if weight.is_retained_after(backward):
                shard.retain(unsharded)
        return unsharded if unsharded.dtype == dtype else unsharded.to(dtype)

    def resident(self, shard: Shard, dtype: torch.dtype) -> Tensor | None:
        """The whole value, if this rank keeps it or can read it in place."""
        weight, in_phase = shard.weight, self._phases.current is not None
        if (unsharded := self._unsharder.in_place(shard, in_phase)) is not None:
            return unsharded
        if weight is None or in_phase:
            return None
        if weight.pin_count and shard.retained(shard.local.dtype) is None:
            shard.retain(self._unsharder.copy(shard, shard.local.dtype))
        return shard.retained(dtype)

    def expect_dtype(self, weight: ShardedParam, read: torch.dtype) -> None:
        """A module or a graph is about to read `weight` in the dtype `read`. Later prefetches assume the same."""
        dtype = weight.wire_dtype_for(read)
        if dtype == weight.wire_dtype or self._phases.off_training_thread:
            return
        if weight.wire_dtype != weight.shard.local.dtype and weight.id in self.copies:
            self._drop([weight.id])
        if not weight.pin_count and weight.shard.retained(dtype) is None:
            weight.shard.retain(None)
        weight.set_wire_dtype(dtype)

    def forget(self) -> None:
        """Drop every copy but the kept ones: weights may be about to change."""
        self.order.note(WRITE)
        self._drop(list(self.copies))

    def recall(self, key: tuple[object, ...], work_out: Callable[..., _Value], *args: Any) -> _Value:
        """`work_out(*args)`, which depends only on `key`, the plan, and which weights are kept. It holds no weight."""
        hashed = hash((key, self._sets.generation, self._sets.key, self._depth.buckets))
        if (known := self._known.get(hashed)) is None:
            if len(self._known) > 1024 + 16 * len(self.order.uses):
                self._known.clear()
            known = self._known[hashed] = work_out(*args)
        return known

    # The eager path

    def expect_precision(self, group: ParamGroup, precision: tuple[bool, torch.dtype | None]) -> None:
        """The group's module is being called. `precision` says whether under `param_dtype`, and autocast's dtype."""
        if self._phases.off_training_thread:
            return
        narrowed, autocast = precision
        for weight in group.weights:
            if autocast and weight.cast_by_autocast and not weight.exact:
                self.expect_dtype(weight, autocast)
            else:
                self.expect_dtype(weight, weight.usual_wire_dtype if narrowed else weight.shard.local.dtype)
        group.precision = precision

    def visit(self, group: ParamGroup) -> None:
        """Note that `group` is used now. Gather it if it is not here, and whatever should come next."""
        if self._phases.current:
            return
        if not self._phases.off_training_thread:
            self._compute.run(self._visit, group, compat.autograd.in_backward())
        elif weights := group.weights:
            weights[0].model.require_initialized()

    def _visit(self, group: ParamGroup, backward: bool) -> None:
        order = self.order
        if group.uses and group.uses[backward] == order.latest:
            return
        if not (weights := group.weights):
            return
        first, model = weights[0], weights[0].model
        model.require_initialized()
        if first.pin_count:
            return
        if group.uses is None:
            ids = tuple(weight.id for weight in weights)
            group.uses = (order.number(Use(ids, False)), order.number(Use(ids, True)))
        here, before = group.uses[backward], order.latest
        if here == before:
            return
        self._note(here)
        self._recorder.note("use", order.uses[here].weights)
        if first.in_place and all(weight.in_place for weight in weights):
            return
        if first.id < model.first_used:
            model.first_used = first.id
            self._sets.invalidate()
        if model.first_used == first.id and not self._agreement.training:
            self._agreement.end_pass()  # the next may never come, so no lease spans the two
        for weight in weights:
            if (unsharded := weight.shard.retained(weight.wire_dtype)) is not None:
                self.after_use(weight, unsharded, backward, soon=True)
        upcoming = self._upcoming()
        key = (here, before, upcoming, tuple(self.copies))
        stale, buckets = self.recall(key, self._decide, model, here, before, upcoming)
        if stale:
            self._drop(stale)
        for bucket in buckets:
            self.start(self.weights(bucket))

    def _decide(self, model: ModelState, here: int, before: int, upcoming: Ids) -> tuple[list[int], list[Ids]]:
        """The copies to drop, and the buckets to open: for the group in use, and those that the window allows."""
        use, size = self.order.uses[here], model.buckets.nbytes
        later = self._predict(model, use.backward, upcoming)
        wanted = {*use.weights, *(weight.id for weight in self._travelling(before)), *later.wanted}
        groups, present = [self._travelling(here), *map(self.weights, later.groups)], wanted.intersection(self.copies)
        costs = [sum(weight.nbytes for weight in group) for group in groups]
        buckets: list[list[int]] = []
        cutter = None  # of the open bucket
        for group, start in zip(groups, gather_starts(costs, window_bytes(self._depth.buckets, size, eager=True))):
            # Each pass starts a new bucket, so ranks whose buckets have drifted apart cut them alike again.
            if cutter and (cutter.full or (group and group[0].id == group[0].model.first_used)):
                cutter = None
            if not cutter and start > 1:
                break
            if lacking := [weight for weight in group if weight.id not in present]:
                if not cutter:
                    cutter = Cutter(size)
                    buckets.append([])
                buckets[-1] += [weight.id for weight in lacking]
                present.update(weight.id for weight in lacking)
                cutter.add(sum(weight.nbytes for weight in lacking))
        return [number for number in self.copies if number not in wanted], [tuple(bucket) for bucket in buckets]

    # Compiled graphs

    def announce(self, uses: Sequence[Ids], model: ModelState, backward: bool) -> Forecast:
        """Note a graph's uses, and return those that should follow it."""
        for ids in uses:
            self._note(self.order.number(Use(ids, backward)))
        upcoming = self._upcoming()
        later = self.recall((upcoming, backward, model.buckets), self._predict, model, backward, upcoming)
        self._drop(list(self.copies.keys() - later.wanted.union(*uses)))
        return later

    @uninterrupted
    def start(self, weights: list[ShardedParam], lockstep: bool | None = None) -> None:
        if weights:
            shards = [weight.shard for weight in weights]
            work = self._unsharder.gather(shards, [weight.wire_dtype for weight in weights], lockstep, for_compute=True)
            work.on_failure = self._discard
            for index, weight in enumerate(weights):
                self.copies[weight.id] = Copy(work, index)

    def _discard(self, failed: Work) -> None:
        for number in [number for number, copy in self.copies.items() if copy._source is failed]:
            del self.copies[number]

    def after_use(self, weight: ShardedParam, unsharded: Tensor, backward: bool, soon: bool) -> None:
        """Keep `unsharded` if the plan says so, or else leave it in the window if it is needed again `soon`."""
        if copy := self.copies.pop(weight.id, None):
            copy.wait()
        if weight.in_place or weight.pin_count:
            return
        keep = weight.is_retained_after(backward)
        weight.shard.retain(unsharded if keep else None)
        if soon and not keep:
            self.copies[weight.id] = Copy(unsharded)

    # Both

    def weights(self, ids: Iterable[int]) -> list[ShardedParam]:
        """Those that still exist."""
        return [weight for weight in map(self._params.get, ids) if weight]

    def _note(self, use: int) -> None:
        if self.order.latest == WRITE:  # a kept copy learns that it was written through `to_local` only when asked
            for weight in self._params.values():
                weight.shard.retained(weight.wire_dtype)
        self.order.note(use)

    def _upcoming(self) -> Ids:
        if self.order.is_new:  # next time it will prefetch, in other buckets
            self._agreement.replay.skip_recording()
        return self.order.upcoming()

    def _travelling(self, use: int) -> list[ShardedParam]:
        """The weights of `use` that take a place in the window."""
        weights = self.weights(self.order.uses[use].weights)
        return [w for w in weights if not (w.in_place or w.pin_count or w.shard.retained(w.wire_dtype) is not None)]

    def _predict(self, model: ModelState, backward: bool, upcoming: Ids) -> Forecast:
        """A backward pass looks a block ahead, so that recomputation and differentiation share a gather."""
        size = model.buckets.nbytes
        horizon = max(window_bytes(self._depth.buckets, size), model.buckets.reuse_distance * backward)
        groups, seen = [], set[int]()
        for use in upcoming:
            group = self._travelling(use)
            new = [weight for weight in group if weight.id not in seen]
            if horizon <= 0 and new:
                break
            horizon -= window_cost(sum(weight.nbytes for weight in new), size)
            seen.update(weight.id for weight in new)
            groups.append(tuple(weight.id for weight in group))
        return Forecast(tuple(groups), frozenset(seen), hash(tuple(groups)))

    def _drop(self, ids: Sequence[int]) -> None:
        if ids and self._compute.has_guest():
            return self._compute.run(self._drop, ids)
        for number in ids:
            self.copies.pop(number).wait()
