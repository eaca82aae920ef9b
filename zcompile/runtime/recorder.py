"""This module records a training step for the planner: its uses, gradients, compute and live memory.

Inside a compiled graph the figures come from its profile. Outside, live memory is that of the tensors seen so far:
shards, what autograd has saved, and the results of graphs and of operators that read a weight.

Measuring takes much of a step's Python time. So after an optimizer's step, the recorder *follows* the last step that it
measured, the *reference*. While each event matches the reference and is no larger, the recorder reuses its figures.
At the first event that differs, the recorder finds what autograd has saved so far, and measures the rest of the step.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.communicator import Communicator
from zcompile.comm.packing import PACK_BELOW_BYTES
from zcompile.control.write_phase import WritePhases
from zcompile.planning.profile import Cost
from zcompile.planning.trace import BlockCall, Event, GraphInfo, Kind, Sizes, Trace
from zcompile.runtime.state import Params, PrefetchDepth, ShardedParam

_MAX_EVENTS = 50_000  # A loop that never steps must not grow without end.
# Assume that this many untracked tensors of the same size are live beside an eager operator's result. A loss over
# logits makes that many.
_TEMPORARIES = 3


class Recorder:
    # This is called for each event that is measured, with its index, weights, direction and memory.
    on_event: Callable[[int, tuple[int, ...], bool, int], None]

    def __init__(self, comm: Communicator, phases: WritePhases, params: Params, depth: PrefetchDepth) -> None:
        self._comm = comm
        self._phases = phases
        self._params = params
        self._depth = depth
        self.live = 0
        self.block: BlockCall | None = None  # This block's forward pass is running.
        # This has each model's latest step, with the newest last. The key is the lowest id among the step's weights.
        self.last: dict[int, Trace] = {}
        self.events: list[Event] = []
        self._tracked: dict[int, weakref.ref[Any]] = {}
        self._walked = -1
        self._recomputed = 0
        self._temporaries = _TEMPORARIES
        self._before_update: int | None = None
        # These are the events of a recomputation, which are not part of the record.
        self._repeated: list[Event] | None = None
        self._followed: list[Event] | None = None  # It is None while the recorder measures.
        self._reference: list[Event] = []  # These are the events of the last step that was measured in full.
        # This many bytes were live as this step began, and as the reference step began.
        self._first_live = self._reference_first_live = 0
        self.last_live = 0  # This many bytes were live as the reference step ended.
        self._complete = True  # Nothing of this step has escaped measuring.
        self._graph_inputs: Sequence[Any] = ()

    # Memory

    def track(self, tensor: Any) -> None:
        if type(tensor) is not Tensor or (storage := compat.tensors.storage_of(tensor)) is None:
            return
        if (key := id(storage)) not in self._tracked and tensor.device == self._comm.device:
            nbytes = storage.nbytes()
            self._tracked[key] = weakref.ref(storage, functools.partial(self._forget, key, nbytes))
            self.live += nbytes
            if self._before_update is not None and self.live > self.events[-1].memory:
                self.events[-1].memory = self.live

    def _forget(self, key: int, nbytes: int, _: object) -> None:
        del self._tracked[key]
        self.live -= nbytes

    def track_saved(self, tensors: Iterable[Any]) -> None:
        """Track what autograd has saved on the way to `tensors`, since the last call."""
        if self._followed is None and not self._phases.off_training_thread and not compat.autograd.in_backward():
            saved, self._walked = compat.autograd.saved_since(tensors, self._walked)
            for tensor in saved:
                self.track(tensor)

    def track_gradient(self, local: Tensor) -> None:
        if self._followed is None:
            self.track(local)

    def before_graph(self, inputs: Sequence[Any]) -> None:
        self.track_saved(inputs)
        if self._followed is not None:
            self._graph_inputs = inputs

    def after_graph(self, results: Sequence[Any]) -> None:
        self._graph_inputs = ()
        if self._followed is None:
            self.track_saved(results)
            for result in results:
                self.track(result)

    # Following

    def follow(self) -> None:
        """Follow the reference in the next step, if possible. Call this after `finish`.

        A step is always measured if it has blocks whose activations the plan decides.
        """
        if self._reference and self._reference[-1].kind == "update" and not any(e.call for e in self._reference):
            self._followed = self._reference

    def _known(self, count: int) -> list[Event]:
        """Return the next `count` events of the reference, or an empty list if the reference does not apply."""
        assert self._followed is not None
        if not self.events and self.live > self._reference_first_live:
            return []
        start = len(self.events)
        return self._followed[start : start + count] if self._before_update is None else []

    def _measure(self) -> None:
        """Stop following, and measure the rest of the step.

        What autograd has saved so far can be found only in a forward pass.
        """
        if self._followed is not None:
            self._followed = None
            self._complete = not compat.autograd.in_backward()
            self._first_live = self._reference_first_live
            self.events = [dataclasses.replace(event) for event in self.events]
            self.track_saved(self._graph_inputs)
            for weight in self._params.values():
                self.track(weight.grad and weight.grad.local)

    def must_measure(self, result: Tensor, trains: bool) -> bool:
        """Say whether to call `note_operator` for an eager operator that has read a weight.

        `trains` says whether that weight needs a gradient.
        """
        if not self.events or result.layout is not torch.strided:
            return False
        event = self.events[-1]
        shape = result.shape
        length = shape[-2] if len(shape) > 2 else 0
        if self._followed is not None:
            is_covered = result.nbytes <= event.size and length <= event.length and trains <= event.trains
            if is_covered and not event.graph:
                return False
        if self._phases.off_training_thread or self._phases.current or self._repeated is not None:
            return False
        self._measure()
        if not (event := self.events[-1]).graph:
            event.size = max(event.size, result.nbytes)
            event.length = max(event.length, length)
            event.trains |= trains
        return True

    # Events

    def note(self, kind: Kind, weights: tuple[int, ...], backward: bool, deferrable: bool = False) -> None:
        """Record a use or a gradient on the eager path."""
        if self._followed is not None:
            for known in self._known(1):
                alike = known.weights == weights and known.kind == kind and known.backward == backward
                if alike and known.deferrable == deferrable and not known.graph:
                    return self.events.append(known)
        self._recomputed *= kind == "use"
        self._add([Event(kind, weights, backward, self.live, deferrable=deferrable)])

    def note_operator(self, weight: ShardedParam, arguments: Iterable[Any], result: Tensor, matrix: int) -> None:
        """Record that an eager operator has read `weight`, and estimate its memory and its work.

        If the operator is a product, it multiplies each row by a matrix with `matrix` elements.
        """
        backward = compat.autograd.in_backward()
        self.track_saved(arguments)
        self.track(result)
        if backward and torch.is_grad_enabled():  # A checkpoint hides what it recomputes.
            self._recomputed += result.nbytes
        unseen = (
            self._temporaries * result.nbytes
            + self._recomputed
            + (weight.grad_state.table.bucketed_bytes + weight.nbytes) * backward
        )
        event = self.events[-1]
        passes = 1 + backward
        if not event.graph:
            event.memory = max(event.memory, self.live + unseen)
            event.traffic += passes * (1 + self._temporaries) * 2 * result.nbytes
            if matrix and result.ndim and result.numel():
                flops = passes * 2 * matrix * (result.numel() // result.shape[-1])
                event.flops += flops * (result.itemsize >= 4)
                event.half_flops += flops * (result.itemsize < 4)
        self.on_event(len(self.events) - 1, event.weights, backward, self.live + unseen)

    @contextlib.contextmanager
    def fused_loss(self) -> Iterator[None]:
        """Wrap the call of a model whose loss Inductor has compiled.

        A fused loss needs only one temporary as large as the logits, which is their gradient.
        """
        before = self._temporaries
        self._temporaries = 1
        try:
            yield
        finally:
            self._temporaries = before

    def note_scratch(self, nbytes: int) -> None:
        """Note that the eager operator that has just run needs `nbytes` inside it, now or in its backward pass."""
        if self.events and not self._phases.off_training_thread:
            self.events[-1].memory = max(self.events[-1].memory, self.live + nbytes)

    def note_exchange(self, weights: tuple[int, ...], nbytes: int, flops: int, is_half: bool) -> None:
        """Record a use of experts that exchange tokens: the `nbytes` that it waits for, and its work."""
        self.note("use", weights, compat.autograd.in_backward())
        if self._followed is None and self._repeated is None:
            self.events[-1].exchanged = nbytes
            self.events[-1].flops = flops * (not is_half)
            self.events[-1].half_flops = flops * is_half

    def note_graph(
        self, graph: GraphInfo, points: Sequence[tuple[str, tuple[int, ...]]], costs: Sequence[Cost],
        deferring: set[int],
    ) -> None:  # fmt: skip
        """Record a graph that is about to run. Its `points` are its start, its waits and its reductions."""
        backward = compat.autograd.in_backward()
        events = []
        if self._followed is not None and len(known := self._known(len(points))) == len(points):
            for event, (kind, ids), cost in zip(known, points, costs):
                deferrable = kind == "reduce" and deferring.issuperset(ids)
                alike = event.weights == ids and event.kind == _KINDS[kind] and event.backward == backward
                if not (alike and event.graph and event.deferrable == deferrable and abs(cost.memory) <= event.size):
                    break
            else:
                return self.events.extend(known)
        self._measure()
        for (kind, ids), (memory, flops, half_flops, traffic, span) in zip(points, costs, strict=True):
            figures = (self.live + memory, flops, traffic, span, kind == "reduce" and deferring.issuperset(ids))
            events.append(Event(_KINDS[kind], ids, backward, *figures, graph, half_flops, size=abs(memory)))
        self._add(events)
        for index, event in enumerate(events if self._repeated is None else (), len(self.events) - len(events)):
            self.on_event(max(index, 0), event.weights, backward, event.memory)

    # Blocks whose activations the plan decides

    def enter_block(self, call: BlockCall, first: Tensor | None) -> int:
        """Record the start of a block, and return the bytes that are live, its `first` input included."""
        self._measure()
        self.track_saved([first])
        self.track(first)
        self.mark_block(call)
        return self.live

    @contextlib.contextmanager
    def running(self, call: BlockCall) -> Iterator[None]:
        outer = self.block
        self.block = call
        try:
            yield
        finally:
            self.block = outer

    def saved_in_block(self, results: list[Tensor], before: int) -> int:
        self.track_saved(results)
        for result in results:
            self.track(result)
        return max(0, self.live - before - sum(result.nbytes for result in results if result.layout == torch.strided))

    def mark_block(self, call: BlockCall) -> None:
        if not self._phases.off_training_thread:
            self._add([Event("block", (), compat.autograd.in_backward(), self.live, call=call)])

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        outer = self._repeated
        self._repeated = []
        try:
            yield
        finally:
            repeated = self._repeated
            self._repeated = outer
            # The backward pass continues the recomputation's last use without noting it, so note that use here.
            if repeated and not repeated[-1].graph:
                self.note("use", repeated[-1].weights, compat.autograd.in_backward())

    def _add(self, events: list[Event]) -> None:
        if self._repeated is not None:
            self._repeated += events
            return
        self._measure()
        if self._before_update is not None:  # The previous step was waiting for an optimizer that never came.
            self.events = []
            self._before_update = None
        if not self.events:
            self._first_live = self.live
        if len(self.events) < _MAX_EVENTS:
            self.events += events

    # The end of a step

    def begin_update(self, weights: Iterable[ShardedParam]) -> None:
        traffic = 8 * sum([(weight.sizes or _sizes(weight)).local_grad for weight in weights if weight.grad])
        if self._before_update is None:  # Several optimizers make one update.
            self.events.append(Event("update", memory=self.live))
            self._before_update = self.live
        self.events[-1].traffic += traffic

    def finish(self) -> Trace | None:
        """Return the step that has just ended, if it used any weight."""
        # State that the update made will be there all through the next step.
        grown = 0 if self._before_update is None else max(0, self.live - self._before_update)
        for event in self.events[:-1] if grown else ():
            event.memory += grown
        trace = self.so_far()
        if self._followed is None:
            self._reference = self.events if self._complete else []
            self._reference_first_live = self._first_live
            self.last_live = self.live
        self.events = []
        self._before_update = None
        self._followed = None
        self._complete = True
        if trace:
            first = min(trace.sizes)
            self.last = {n: old for n, old in self.last.items() if n != first and n in self._params} | {first: trace}
        return trace

    def so_far(self) -> Trace | None:
        known = self._params
        weights = {n: known.get(n) for n in dict.fromkeys([n for event in self.events for n in event.weights])}
        living = [weight for weight in weights.values() if weight]
        if not living:
            return None
        for event in self.events if len(living) < len(weights) else ():
            event.weights = tuple(number for number in event.weights if weights[number])
        models = {weight.model for weight in living}
        buckets = max(model.buckets for model in models)
        sizes = {w.id: w.sizes or _sizes(w) for w in living}
        reuse_distance = max(model.buckets.reuse_distance for model in models)
        return Trace(list(self.events), sizes, buckets.nbytes, reuse_distance, prefetch_depth=self._depth.least)


_KINDS: dict[str, Kind] = {"start": "start", "wait": "use", "reduce": "gradient"}


def _sizes(weight: ShardedParam) -> Sizes:
    layout = weight.shard.layout
    local = weight.shard.local
    padded = layout.chunk * layout.world
    sent_dtype, route = weight.gradient_route(weight.wire_dtype)
    reduced = padded * sent_dtype.itemsize
    uploaded = layout.chunk * (weight.shard.on_host and weight.model.options.offload == "parameters")
    weight.sizes = Sizes(
        weight.name,
        gathered=0 if weight.in_place else (padded + uploaded) * weight.wire_dtype.itemsize,
        reduced=reduced,
        accumulated=layout.numel * weight.grad_dtype.itemsize,
        local_grad=layout.chunk * local.itemsize,
        stage=weight.model.options.stage,
        frugal=weight.model.budget == "min",
        offloaded=weight.shard.on_host,
        copied=reduced * (padded > layout.numel or reduced < PACK_BELOW_BYTES),
        landing=round(reduced * route.copies),
        reduced_after_deferring=padded * weight.gradient_route(weight.grad_dtype)[0].itemsize,
    )
    if weight.stays_with_owner:
        travelling = ("gathered", "reduced", "accumulated", "copied", "landing", "reduced_after_deferring")
        weight.sizes = dataclasses.replace(weight.sizes, **dict.fromkeys(travelling, 0))  # type: ignore[arg-type]
    return weight.sizes
