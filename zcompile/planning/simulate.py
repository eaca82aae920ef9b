"""This module plays a recorded step under a plan, and predicts its memory and its time."""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from zcompile.planning.buckets import Cutter
from zcompile.planning.schedule import gather_starts, window_bytes, window_cost
from zcompile.planning.trace import Decisions, HardwareProfile, ReshardPolicy, Trace

Stretch = tuple[int, int]  # A stretch is the events from one index up to another.


@dataclass
class Move:
    """A `Move` is one bucket's transfer. Its `issued`, `needed` and `released` are indices of events."""

    kind: Literal["gather", "reduce"]
    weights: tuple[int, ...]
    nbytes: int
    issued: int
    needed: int
    released: int = 0
    start: float = 0.0
    end: float = 0.0


@dataclass
class Timeline:
    memory: list[int]  # This is the live memory during each event.
    compute: list[tuple[float, float]]  # These are the start and end times of each event's compute.
    moves: list[Move]
    gradients: list[int]  # This is the part of `memory` that is reduced or deferred gradients.

    @property
    def peak(self) -> int:
        return max(self.memory, default=0)

    @property
    def seconds(self) -> float:
        return self.compute[-1][1] if self.compute else 0.0

    @property
    def exposed(self) -> float:
        return max(0.0, self.seconds - sum(end - start for start, end in self.compute))


class Simulation:
    def __init__(self, trace: Trace, hardware: HardwareProfile) -> None:
        self.trace = trace
        self._hardware = hardware
        events = trace.events
        self.uses: dict[int, list[int]] = defaultdict(list)
        self.gradients: dict[int, list[int]] = defaultdict(list)
        for index, event in enumerate(events):
            for weight in event.weights:
                if event.kind == "gradient":
                    self.gradients[weight].append(index)
                elif trace.sizes[weight].gathered:
                    self.uses[weight].append(index)
        self._update = next((index for index, event in enumerate(events) if event.kind == "update"), len(events))
        all_uses = [index for index, event in enumerate(events) if event.kind == "use"]
        self._second_use_after = dict(zip(all_uses, all_uses[2:]))
        used = (sum(trace.sizes[w].gathered for w in event.weights) * (event.kind == "use") for event in events)
        self._distance = [0, *itertools.accumulate(window_cost(nbytes, trace.bucket_bytes) for nbytes in used)]

    def retained(self, weight: int, keep: ReshardPolicy) -> Iterator[Stretch]:
        """Yield the stretches between uses in which the policy retains an unsharded weight.

        A frozen weight is never written, so it can stay retained from one step to the next.
        """
        events = self.trace.events
        uses = self.uses[weight]
        if keep.keeps(events[uses[-1]].backward) and weight not in self.gradients:
            yield 0, uses[0]
        end = self._update if weight in self.gradients else len(events)
        for use, following in itertools.pairwise([*uses, end]):
            if keep.keeps(events[use].backward):
                yield min(use + events[use].span + 1, following), following

    def deferred(self, weight: int) -> Iterator[Stretch]:
        """Yield the stretches in which a weight's gradient would be deferred."""
        for made, following in itertools.pairwise([*self.gradients[weight], self._update - 1]):
            if self.trace.events[made].deferrable:
                yield made + 1, following + 1

    def run(self, decisions: Decisions) -> Timeline:
        events = self.trace.events
        changes = [0] * (len(events) + 1)
        gradients = [0] * (len(events) + 1)
        gathers = self._gathers(decisions, changes)
        additions = [0] * len(events)
        reductions = self._reductions(decisions, changes, gradients, additions)
        extras = itertools.accumulate(map(operator.add, changes, gradients))
        memory = [self.trace.reserve + e.memory + extra for e, extra in zip(events, extras)]
        moves = sorted([*reductions, *gathers], key=lambda move: move.issued)
        return Timeline(memory, self._play(moves, additions), moves, list(itertools.accumulate(gradients)))

    def _gathers(self, decisions: Decisions, changes: list[int]) -> list[Move]:
        trace = self.trace
        events = self.trace.events
        # For each use that gathers, this maps each weight to the event that releases it.
        stays: dict[int, dict[int, int]] = defaultdict(dict)
        for weight, uses in self.uses.items():
            policy = decisions.reshard.get(weight, ReshardPolicy.AFTER_USE)
            retained = {stop: start for start, stop in self.retained(weight, policy)}
            runs: list[list[int]] = []
            for before, use in itertools.pairwise([-1, *uses]):
                if not runs or not (use in retained or self._near(before, use, decisions)):
                    runs.append([use, 0])
                runs[-1][1] = use + events[use].span + 1
            runs[-1][1] = max([runs[-1][1], *retained])
            if uses[0] in retained:  # The weight is retained from the previous step.
                _add(changes, 0, runs.pop(0)[1], trace.sizes[weight].gathered)
            for use, stop in runs:
                stays[use][weight] = stop
        uses = sorted(stays)
        sizes = [sum(trace.sizes[weight].gathered for weight in stays[use]) for use in uses]
        moves: list[Move] = []
        for number, (issued, opens) in enumerate(self._issue(uses, sizes, decisions.prefetch_depth)):
            use = uses[number]
            stops = stays[uses[number]]
            if not events[use].graph:  # An eager module's weights stay gathered until the next module is done too.
                deferred = min(self._second_use_after.get(use, self._update), self._update)
                stops = {weight: max(stop, deferred) for weight, stop in stops.items()}
            if opens:
                moves.append(Move("gather", (), 0, issued, use))
            move = moves[-1]
            move.weights = (*move.weights, *stops)
            move.nbytes = move.nbytes + sizes[number]
            move.released = max(move.released, max(stops.values()) - 1)
            for weight, stop in stops.items():
                _add(changes, move.issued, stop, trace.sizes[weight].gathered)
        return moves

    def _issue(self, uses: list[int], sizes: list[int], depth: int) -> Iterator[tuple[int, bool]]:
        """Yield, for each use, the event at which its gather may start and whether it opens a bucket.

        A graph's uses are already buckets. The eager path forms buckets from the uses of single modules.
        """
        size = self.trace.bucket_bytes
        events = self.trace.events
        compiled = gather_starts([window_cost(nbytes, size) for nbytes in sizes], window_bytes(depth, size))
        eager = gather_starts(sizes, window_bytes(depth, size, eager=True))
        cutter = Cutter(size)
        for number, use in enumerate(uses):
            in_graph = events[use].graph is not None
            start = (compiled if in_graph else eager)[number]
            apart = in_graph or events[uses[number - 1]].graph is not None
            yield uses[start - 1] if start else 0, cutter.add(sizes[number], apart)

    def _near(self, before: int, use: int, decisions: Decisions) -> bool:
        """Say whether a weight stays gathered between two uses, because they are close together.

        The distance is halved, on the assumption that each weight between the two uses is counted twice.
        """
        first = self.trace.events[before]
        second = self.trace.events[use]
        starts = (event.kind == "start" for event in map(self.trace.events.__getitem__, range(before, use)))
        window = window_bytes(decisions.prefetch_depth, self.trace.bucket_bytes)
        horizon = max(window, self.trace.reuse_distance * first.backward)
        near = (self._distance[use] - self._distance[before + 1]) / 2 < horizon
        return near and (not first.graph or not second.graph or any(starts))

    def _reductions(
        self, decisions: Decisions, changes: list[int], gradients: list[int], additions: list[int]
    ) -> list[Move]:
        """Return the reductions, and put in `additions` the bytes that each event moves to sum gradients."""
        trace = self.trace
        moves = []
        for weight in decisions.defer_reduce.intersection(self.gradients):
            for start, stop in self.deferred(weight):
                _add(gradients, start, stop, trace.sizes[weight].accumulated)
        deferring: set[int] = set()
        for index, event in enumerate(trace.events):
            if event.kind != "gradient":
                continue
            deferred = decisions.defer_reduce.intersection(event.weights) if event.deferrable else set()
            nbytes = 0
            for weight in event.weights:
                size = trace.sizes[weight]
                if weight in deferring:  # The new gradient is read, and the deferred one is read and written.
                    additions[index] += size.reduced + 2 * size.accumulated
                elif weight in deferred and size.reduced < size.accumulated:  # The gradient is cast to a wider dtype.
                    additions[index] += size.reduced + size.accumulated
                if weight not in deferred:
                    nbytes += max(size.reduced, size.reduced_after_deferring * (weight in deferring))
            deferring.difference_update(event.weights)
            deferring.update(deferred)
            if sent := tuple(weight for weight in event.weights if weight not in deferred):
                moves.append(Move("reduce", sent, nbytes, index, self._update))
        summed: set[int] = set()
        for move, later in itertools.zip_longest(moves, moves[decisions.prefetch_depth :]):
            move.needed = move.released = later.issued if later else self._update
            sizes = [trace.sizes[weight] for weight in move.weights]
            _add(changes, move.issued, move.needed, move.nbytes + sum(size.landing for size in sizes))
            _add(changes, move.issued, move.issued + 1, sum(size.copied for size in sizes))
            for weight in move.weights:  # A weight's first sum becomes its gradient, which the update counts.
                passing = weight in summed or trace.sizes[weight].offloaded
                total, stop = (changes, move.needed + 1) if passing else (gradients, self._update)
                _add(total, move.issued, stop, trace.sizes[weight].local_grad)
            additions[move.issued] += sum(
                3 * trace.sizes[weight].local_grad for weight in summed.intersection(move.weights)
            )
            summed.update(move.weights)
        return moves

    def _play(self, moves: list[Move], additions: list[int]) -> list[tuple[float, float]]:
        """Time the step. The link carries one bucket at a time, in the order that they are issued."""
        pending = deque(moves)
        arrives = defaultdict[int, float](float)
        now = link = 0.0
        compute = []
        for index, event in enumerate(self.trace.events):
            if event.kind != "use":
                now = max(now, arrives[index])
            while pending and pending[0].issued == index:
                move = pending.popleft()
                move.start = max(now, link)
                move.end = link = move.start + self._hardware.transfer_seconds(move.nbytes)
                arrives[move.needed] = max(arrives[move.needed], link)
            now = max(now, arrives[index])
            if event.exchanged:  # Tokens do not queue behind buckets, but they do take their bandwidth.
                seconds = self._hardware.transfer_seconds(event.exchanged)
                link += seconds * (link > now)
                now += seconds
            adding = additions[index] / self._hardware.memory_bandwidth
            compute.append((now, now + self._hardware.compute_seconds(event) + adding))
            now = compute[-1][1]
        return compute


def _add(changes: list[int], start: int, stop: int, nbytes: int) -> None:
    stop = min(stop, len(changes) - 1)
    if start < stop:
        changes[start] += nbytes
        changes[stop] -= nbytes
