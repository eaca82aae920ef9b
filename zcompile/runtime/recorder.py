"""Records a training step for the planner: its uses and gradients, the compute between them, and what is live.

Inside a compiled graph the figures come from its profile. Outside, live memory is that of the tensors seen so far:
shards, what autograd has saved, and the results of graphs and of operators that read a weight.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.collectives import PACK_BELOW_BYTES
from zcompile.comm.communicator import Communicator
from zcompile.control.write_phase import WritePhases
from zcompile.planning.profile import Cost
from zcompile.planning.trace import Event, GraphInfo, Kind, Sizes, Trace
from zcompile.runtime.state import Params, PrefetchDepth, ShardedParam

_MAX_EVENTS = 50_000  # a loop that never steps must not grow without end
_TEMPORARIES = 3  # tensors as large as an eager result that live unseen beside it: a loss over logits makes as many


class Recorder:
    on_event: Callable[[int, Event], None]  # hears of each event that is about to run, and its index

    def __init__(self, comm: Communicator, phases: WritePhases, params: Params, depth: PrefetchDepth) -> None:
        self._comm, self._phases, self._params, self._depth = comm, phases, params, depth
        self.live = 0
        self.last: Trace | None = None
        self.events: list[Event] = []
        self._tracked: dict[int, weakref.ref[Any]] = {}
        self._walked = -1
        self._recomputed = 0
        self._before_update: int | None = None

    # Memory

    def track(self, tensor: Any) -> None:
        if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.device != self._comm.device:
            return
        storage = compat.storage_of(tensor)
        if storage is not None and id(storage) not in self._tracked:
            forget = functools.partial(self._forget, id(storage), storage.nbytes())
            self._tracked[id(storage)] = weakref.ref(storage, forget)
            self.live += storage.nbytes()
            if self._before_update is not None:
                self.events[-1].memory = max(self.events[-1].memory, self.live)

    def _forget(self, key: int, nbytes: int, _: object) -> None:
        del self._tracked[key]
        self.live -= nbytes

    def track_saved(self, tensors: Iterable[Any]) -> None:
        """Track what autograd has saved on the way to `tensors`, since the last call."""
        if not self._phases.off_training_thread and compat.backward_id() is None:
            saved, self._walked = compat.saved_since(tensors, self._walked)
            for tensor in saved:
                self.track(tensor)

    # Events

    def note(self, kind: Kind, weights: tuple[int, ...], deferrable: bool = False) -> None:
        """A use or a gradient on the eager path."""
        self._recomputed *= kind == "use"
        self._add([Event(kind, weights, compat.backward_id() is not None, self.live, deferrable=deferrable)])

    def note_operator(
        self, weight: ShardedParam, arguments: Iterable[Any], result: Tensor, multiplies: bool, unsent: int
    ) -> None:
        """An eager operator has read `weight`, while gradients of `unsent` bytes waited for their bucket."""
        backward = compat.backward_id() is not None
        if (
            self._phases.off_training_thread
            or self._phases.current
            or not self.events
            or result.layout != torch.strided
        ):
            return
        self.track_saved(arguments)
        self.track(result)
        if backward and torch.is_grad_enabled():  # a checkpoint hides what it recomputes
            self._recomputed += result.nbytes
        unseen = _TEMPORARIES * result.nbytes + self._recomputed + (unsent + weight.nbytes) * backward
        event, passes = self.events[-1], 1 + backward
        if not event.graph:
            event.memory = max(event.memory, self.live + unseen)
            event.traffic += passes * (1 + _TEMPORARIES) * 2 * result.nbytes
            if multiplies and result.ndim and result.numel():
                flops = passes * 2 * weight.shard.layout.numel * (result.numel() // result.shape[-1])
                event.flops += flops * (result.itemsize >= 4)
                event.half_flops += flops * (result.itemsize < 4)
        self.on_event(len(self.events) - 1, dataclasses.replace(event, backward=backward, memory=self.live + unseen))

    def note_graph(
        self, graph: GraphInfo, points: Sequence[tuple[str, list[ShardedParam]]], costs: Sequence[Cost]
    ) -> None:
        """A graph is about to run. Its `points` are its waits and reductions."""
        backward, events = compat.backward_id() is not None, []
        for (kind, weights), cost in zip([("start", []), *points], costs, strict=True):
            ids, deferrable = tuple(w.id for w in weights), kind == "reduce" and all(w.deferring for w in weights)
            figures = (self.live + cost.memory, cost.flops, cost.traffic, cost.span)
            events.append(Event(_KINDS[kind], ids, backward, *figures, deferrable, graph, cost.half_flops))
        self._add(events)
        for index, event in enumerate(events, len(self.events) - len(events)):
            self.on_event(max(index, 0), event)

    def _add(self, events: list[Event]) -> None:
        if self._before_update is not None:  # the step before was waiting for an optimizer that never came
            self.events, self._before_update = [], None
        if len(self.events) < _MAX_EVENTS:
            self.events += events

    # The end of a step

    def begin_update(self, weights: Iterable[ShardedParam]) -> None:
        traffic = 8 * sum(weight.shard.local.nbytes for weight in weights if weight.grad)
        if self._before_update is None:  # several optimizers make one update
            self.events.append(Event("update", memory=self.live))
            self._before_update = self.live
        self.events[-1].traffic += traffic

    def finish(self) -> Trace | None:
        """The step that has just ended, if it used any weight."""
        # State that the update made will be there all through the next step.
        grown = 0 if self._before_update is None else max(0, self.live - self._before_update)
        for event in self.events[:-1] if grown else ():
            event.memory += grown
        trace = self.so_far()
        self.events, self._before_update, self.last = [], None, trace or self.last
        return trace

    def so_far(self) -> Trace | None:
        known = self._params
        weights = {number: known.get(number) for event in self.events for number in event.weights}
        living = [weight for weight in weights.values() if weight]
        if not living:
            return None
        for event in self.events if len(living) < len(weights) else ():
            event.weights = tuple(number for number in event.weights if weights[number])
        models = {weight.model for weight in living}
        buckets, sizes = max(model.buckets for model in models), {weight.id: _sizes(weight) for weight in living}
        reuse_distance = max(model.buckets.reuse_distance for model in models)
        return Trace(list(self.events), sizes, buckets.nbytes, reuse_distance, prefetch_depth=self._depth.least)


_KINDS: dict[str, Kind] = {"start": "start", "wait": "use", "reduce": "gradient"}


def _sizes(weight: ShardedParam) -> Sizes:
    layout, local, model = weight.shard.layout, weight.shard.local, weight.model
    padded = layout.chunk * layout.world
    reduced = padded * weight.reduce_dtype.itemsize
    uploaded = layout.chunk * (weight.shard.on_host and model.options.offload == "parameters")
    return Sizes(
        weight.name,
        gathered=0 if weight.in_place else (padded + uploaded) * weight.wire_dtype.itemsize,
        reduced=reduced,
        accumulated=layout.numel * local.itemsize,
        rows=layout.chunk * local.itemsize,
        stage=model.options.stage,
        frugal=model.budget == "min",
        offloaded=weight.shard.on_host,
        copied=reduced * (padded > layout.numel or reduced < PACK_BELOW_BYTES),
        landing=reduced // layout.world * weight.comm.collectives.transport.landings * (not model.shares_memory),
    )
