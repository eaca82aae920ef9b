"""This module holds a rank's unsharded weights, and carries out the prefetch plan of `step_plan.py` for eager code.

A weight is *resident* if it needs no gather: it can be read in place, or the plan or `gathered` retains it. Otherwise
it is *prefetched* from the start of its gather until shortly after its use. Those copies fill the *window*.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.compute_stream import ComputeStream
from zcompile.comm.work import Work
from zcompile.control.agreement import Agreement
from zcompile.control.write_phase import WritePhases
from zcompile.interrupts import uninterrupted
from zcompile.runtime.execution_order import WRITE, Use
from zcompile.runtime.recorder import Recorder
from zcompile.runtime.registry import ShardRegistry
from zcompile.runtime.state import ParamGroup, Shard, ShardedParam
from zcompile.runtime.step_plan import StepPlan
from zcompile.runtime.unshard import Unsharder
from zcompile.timing import timer


@dataclass(slots=True)
class Prefetched:
    """This is one weight of a gathered bucket. After `wait`, it can be freed separately from the rest of the bucket."""

    source: Any  # This is the bucket's `Work` before `wait`, and the unsharded tensor afterwards.
    index: int = 0

    def wait(self) -> Tensor:
        if type(self.source) is Work:
            self.source = self.source.take(self.index)
        return self.source


@dataclass(eq=False)
class Prefetcher:
    _compute: ComputeStream
    _unsharder: Unsharder
    _agreement: Agreement
    _phases: WritePhases
    _recorder: Recorder
    _registry: ShardRegistry
    plan: StepPlan
    prefetched: dict[int, Prefetched] = field(default_factory=dict)  # The key is the weight's id.

    def read(self, shard: Shard, dtype: torch.dtype, for_compute: bool = True, for_float8: bool = False) -> Tensor:
        """Return the unsharded value, contiguous. Other readers may share it, so the caller must not write to it.

        With `for_compute` the value may be quantized, and with `for_float8` it may be rounded to float8.
        """
        if self._compute.is_on_other_stream():
            return self._compute.call(self.read, shard, dtype, for_compute, for_float8)
        weight = shard.weight
        if weight and weight.quantizer and not weight.pin_count:
            may_be_rounded = for_float8 if weight.travels_in_float8 else for_compute
            if not may_be_rounded:
                return self._unsharder.copy(shard, dtype)
        backward = compat.autograd.in_backward()
        if self._phases.current or (not backward and self._phases.off_training_thread):
            weight = None
        # The read itself counts as a visit where no forward pre-hook has run: in a backward pass, in a leaf whose hook
        # Dynamo has traced away, or when code reads a layer's weight without calling the layer.
        elif weight and (backward or for_compute or weight.group.leaf):
            group = weight.group
            if not group.uses or group.uses[backward] != self.plan.order.latest:
                self._visit(group, backward)
        unsharded = self.resident(shard, dtype) if weight is None or weight.may_be_resident else None
        if unsharded is None:
            if weight is None or weight.wire_dtype not in (dtype, shard.local.dtype):
                return self._unsharder.copy(shard, dtype)
            copy = self.prefetched.get(weight.id)
            unsharded = copy.wait() if copy else self._unsharder.copy(shard, weight.wire_dtype, for_compute=True)
            if weight.reshard > backward and weight.is_retained_after(backward):
                shard.retain(unsharded)
        return unsharded if unsharded.dtype == dtype else unsharded.to(dtype)

    def resident(self, shard: Shard, dtype: torch.dtype) -> Tensor | None:
        """Return the unsharded value, if this rank retains it or can read it in place."""
        in_phase = self._phases.current is not None
        if (unsharded := self._unsharder.in_place(shard, in_phase)) is not None:
            return unsharded
        if (weight := shard.weight) is None or in_phase:
            return None
        if weight.pin_count and shard.retained(shard.local.dtype) is None:
            shard.retain(self._unsharder.copy(shard, shard.local.dtype))
        return shard.retained(dtype)

    def expect_dtype(self, weight: ShardedParam, read: torch.dtype) -> None:
        """Set the wire dtype of `weight` for a module or graph that is about to read it in the dtype `read`.

        Later prefetches of the weight use the same wire dtype.
        """
        dtype = weight.wire_dtype_for(read)
        if dtype == weight.wire_dtype or self._phases.off_training_thread:
            return
        if weight.wire_dtype != weight.shard.local.dtype and weight.id in self.prefetched:
            self.drop([weight.id])
        if not weight.pin_count and weight.shard.retained(dtype) is None:
            weight.shard.retain(None)
        weight.set_wire_dtype(dtype)

    def forget(self) -> None:
        """Drop every prefetched copy, because weights may be about to change."""
        self.plan.order.note(WRITE)
        self.drop(list(self.prefetched))

    # Eager modules

    def expect_precision(self, group: ParamGroup, precision: tuple[bool, torch.dtype | None]) -> None:
        """Note how the group's module is being called: whether under `param_dtype`, and with which autocast dtype."""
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
        """Note that `group` is used now. Gather it if it is not here, and prefetch what should come next."""
        if self._phases.current:
            return
        if not self._phases.off_training_thread:
            self._compute.run(self._visit, group, compat.autograd.in_backward())
        elif weights := group.weights:
            weights[0].model.require_initialized()

    def _visit(self, group: ParamGroup, backward: bool) -> None:
        if not (weights := group.weights):
            return
        timer.note_use(backward)
        order = self.plan.order
        first = weights[0]
        model = first.model
        if model.uninitialized:
            model.require_initialized()
        if group.uses is None:
            ids = tuple(weight.id for weight in weights)
            group.uses = (order.number(Use(ids, False)), order.number(Use(ids, True)))
        before = order.latest
        if first.pin_count or group.uses[backward] == before:
            return
        self._note(group.uses[backward])
        self._recorder.note("use", order.uses[order.latest].weights, backward)
        if first.in_place and all(weight.in_place for weight in weights):
            return
        if first.id < model.first_used:
            model.first_used = first.id
            self._registry.sets.invalidate()
        if model.first_used == first.id and not self._agreement.training:
            # Another forward pass may never come, so no replayed schedule may span two forward passes.
            self._agreement.end_pass()
        for weight in weights:
            if weight.shard.copies and (unsharded := weight.shard.retained(weight.wire_dtype)) is not None:
                self.after_use(weight, unsharded, backward, soon=True)
        drop, start = self.plan.for_module(model, before, self._outlook(), tuple(self.prefetched))
        if drop:
            self._drop(drop)
        for bucket in start:
            self.start(self._registry.weights(bucket))

    # Compiled graphs

    def announce(self, uses: Iterable[int]) -> bytes:
        """Note all of a graph's uses at its start, and return `ExecutionOrder.outlook` for the uses after it."""
        for use in uses:
            self._note(use)
        return self._outlook()

    # Eager modules and compiled graphs

    @uninterrupted
    def start(self, weights: list[ShardedParam], lockstep: bool | None = None) -> None:
        """Start to gather one bucket ahead of its use."""
        if weights:
            shards = [weight.shard for weight in weights]
            work = self._unsharder.gather(shards, [weight.wire_dtype for weight in weights], lockstep, for_compute=True)
            work.on_failure = self._discard
            for index, weight in enumerate(weights):
                self.prefetched[weight.id] = Prefetched(work, index)

    def after_use(self, weight: ShardedParam, unsharded: Tensor, backward: bool, soon: bool) -> None:
        """Retain `unsharded` if the plan says so, or else leave it in the window if it is needed again `soon`."""
        if copy := self.prefetched.get(weight.id):
            copy.wait()
            del self.prefetched[weight.id]
        if weight.in_place or weight.pin_count:
            return
        if weight.reshard > backward and weight.is_retained_after(backward):
            return weight.shard.retain(unsharded)
        if weight.shard.copies:
            weight.shard.retain(None)
        if soon:
            self.prefetched[weight.id] = Prefetched(unsharded)

    def drop(self, ids: Sequence[int]) -> None:
        if ids:
            self._compute.run(self._drop, ids)

    def _drop(self, ids: Sequence[int]) -> None:
        for number in ids:
            self.prefetched[number].wait()  # A transfer's buffers must outlive it.
            del self.prefetched[number]

    def _discard(self, failed: Work) -> None:
        for number in [number for number, copy in self.prefetched.items() if copy.source is failed]:
            del self.prefetched[number]

    def _note(self, use: int) -> None:
        # A write through `to_local` is noticed only by `Shard.retained`, so call it to drop stale copies.
        if self.plan.order.latest == WRITE:
            for weight in self._registry.params.values():
                weight.shard.retained(weight.wire_dtype)
        self.plan.order.note(use)

    def _outlook(self) -> bytes:
        # With no forecast, this run cannot prefetch. The next run will, and so will gather different buckets.
        if not (outlook := self.plan.order.outlook()):
            self._agreement.replay.skip_recording()
        return outlook
