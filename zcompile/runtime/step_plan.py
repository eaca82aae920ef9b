"""This module makes a step's prefetch plan: at each use of some weights, which copies to drop, start and keep.

Eager modules and compiled graphs share this plan and one forecast of the next uses, so a module can prefetch for a
graph, and a graph for a module. The plan only decides. `prefetcher.py` and `executor.py` carry its decisions out.

A decision depends only on its *position*: the use itself, the uses that should follow, and which weights are already
here. Each decision is worked out when its position is first met, and a steady step then only looks it up. A rank that
looks a decision up therefore makes the same one as a rank that works it out.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from zcompile.control.ballots import Votes, digest
from zcompile.planning.buckets import Cutter
from zcompile.planning.schedule import gather_starts, gathers_due, parse_schedule, window_bytes, window_cost
from zcompile.runtime.execution_order import ExecutionOrder, Use
from zcompile.runtime.registry import ShardRegistry
from zcompile.runtime.state import ModelState, PrefetchDepth, ShardedParam

Ids = tuple[int, ...]  # These are ids of weights.
Indices = tuple[int, ...]  # These are places among one graph's weights.
_Decision = TypeVar("_Decision")


class Schedule:
    """A schedule lists a graph's collectives. It identifies a weight by its index among the graph's weights."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.ops = parse_schedule(text)
        self.uses = [op.indices for op in self.ops if op.kind == "wait"]
        self.last_use = dict(sorted({i: use for use, indices in enumerate(self.uses) for i in indices}.items()))
        self.read_dtypes = {i: d for op in self.ops if op.kind == "wait" for i, d in zip(op.indices, op.dtypes)}
        self.gradient_dtypes = {i: d for op in self.ops if op.kind == "reduce" for i, d in zip(op.indices, op.dtypes)}
        self.computed = sorted(self.gradient_dtypes)
        # A vote names "this weight at this use" by its place in this list.
        self.reads = [(use, index) for use, indices in enumerate(self.uses) for index in indices]


schedule_of = functools.lru_cache(maxsize=1024)(Schedule)


class ModulePlan(NamedTuple):
    """This says which prefetched copies to `drop` as a module begins, and which buckets to `start` gathering."""

    drop: Ids
    start: list[Ids]


class Moves(NamedTuple):
    """These are the transfers of one run of a graph, once the ranks have voted."""

    gathered: list[list[int]]  # For each use, this lists the indices of the weights that are gathered.
    sent: set[int]  # These gradients are sent, and not deferred.
    widened: set[int]  # Some rank adds a deferred gradient to these gradients, so they travel in `grad_dtype`.
    due: list[int]  # For each of the graph's collective nodes, this many gathers have started by then.


@dataclass(eq=False)
class GraphPlan:
    """This is what one rank would do in one run of a graph. It has only ids and indices, and keeps no weight alive."""

    schedule: Schedule
    key: tuple[object, ...]  # Ranks can run the graph in lockstep if their keys are equal.
    drop: Ids  # These prefetched copies are dropped before the graph.
    start: list[Ids]  # These buckets are gathered for what follows the graph.
    keep: frozenset[int]  # These weights are needed again just after the graph, so they stay in the window.
    stays: set[int]  # These weights are here for all of the graph's later uses, once they have arrived.
    lacking: tuple[int, ...]  # This rank needs a gather for these places in `schedule.reads`.
    # These are the bytes of window taken by each of the graph's uses, and then by each bucket of `start`.
    costs: list[int]
    outlook: str  # Ranks follow `start` and `keep` only if their outlooks are equal.
    has_secondaries: bool
    # These are the graph's start, waits and reductions with their weights, for the recorder.
    points: list[tuple[str, Ids]]
    _moves: dict[tuple[Votes, int], Moves] = field(default_factory=dict)

    def moves(self, votes: Votes, window: int) -> Moves:
        """Work out the transfers from all ranks' `votes`. A weight is gathered if any rank needs it."""
        if (moves := self._moves.get((votes, window))) is None:
            wanted = {self.schedule.reads[place] for place in votes.union("gather")}
            gathered = [[i for i in indices if (use, i) in wanted] for use, indices in enumerate(self.schedule.uses)]
            due = gathers_due(self.schedule.ops, self.costs, window)
            moves = Moves(gathered, set(votes.union("send")), set(votes.union("widen")), due)
            self._moves[votes, window] = moves
        return moves


@dataclass(eq=False)
class StepPlan:
    _registry: ShardRegistry
    _depth: PrefetchDepth
    order: ExecutionOrder = field(default_factory=ExecutionOrder)
    _decisions: dict[tuple[object, ...], Any] = field(default_factory=dict)  # The key is the position.
    _generation: int = 0

    def for_module(self, model: ModelState, before: int, outlook: bytes, prefetched: Ids) -> ModulePlan:
        """Return the plan for the module that is starting. `before` is the number of the previous use."""
        position = (self.order.latest, before, outlook, prefetched, self._registry.sets.key)
        return self._decisions.get(position) or self._remember(position, self._plan_module(model, before, prefetched))

    def uses_of(self, schedule: Schedule, weights: Sequence[ShardedParam], serials: Ids, backward: bool) -> list[int]:
        """Return the number that `ExecutionOrder` gives to each of a graph's uses."""
        if (known := self._decisions.get((schedule, serials, backward))) is not None:
            return known
        uses = [Use(tuple(weights[index].id for index in indices), backward) for indices in schedule.uses]
        return self._remember((schedule, serials, backward), [self.order.number(use) for use in uses])

    def for_graph(
        self, schedule: Schedule, weights: Sequence[ShardedParam], serials: Ids, backward: bool, resident: Indices,
        reduced: Indices, outlook: bytes, prefetched: Ids,
    ) -> GraphPlan:  # fmt: skip
        """Return the plan for a graph, whose `resident` weights need no gather and `reduced` weights get gradients."""
        position = (schedule, serials, backward, resident, reduced, outlook, prefetched, self._registry.sets.key)
        return self._decisions.get(position) or self._remember(
            position, self._plan_graph(schedule, weights, backward, resident, reduced, bool(outlook), prefetched)
        )

    def window(self, model: ModelState) -> int:
        """Return how many bytes of a graph's gathers may be in flight."""
        return window_bytes(self._depth.buckets, model.buckets.nbytes)

    def _remember(self, position: tuple[object, ...], decision: _Decision) -> _Decision:
        is_full = len(self._decisions) > 1024 + 16 * len(self.order.uses)
        if is_full or self._generation != self._registry.sets.generation:
            self._decisions.clear()
            self._generation = self._registry.sets.generation
        self._decisions[position] = decision
        return decision

    # What comes next

    def _travelling(self, use: int) -> list[ShardedParam]:
        """Return the weights of `use` that need a gather, and so take a place in the window."""
        weights = self._registry.weights(self.order.uses[use].weights)
        return [w for w in weights if not (w.in_place or w.pin_count or w.shard.retained(w.wire_dtype) is not None)]

    def _forecast(self, model: ModelState, backward: bool) -> list[list[ShardedParam]]:
        """Return the weights that must travel for each of the next uses, as far as the window reaches.

        A backward pass looks at least a block ahead, so that recomputation and differentiation share a gather.
        """
        horizon = max(self.window(model), model.buckets.reuse_distance * backward)
        groups = []
        seen: set[ShardedParam] = set()
        for group in map(self._travelling, self.order.upcoming()):
            new = [weight for weight in group if weight not in seen]
            if horizon <= 0 and new:
                break
            horizon -= window_cost(_nbytes(new), model.buckets.nbytes)
            seen.update(new)
            groups.append(group)
        return groups

    # Eager modules cut their buckets as they go.

    def _plan_module(self, model: ModelState, before: int, prefetched: Ids) -> ModulePlan:
        use = self.order.uses[self.order.latest]
        groups = [self._travelling(self.order.latest), *self._forecast(model, use.backward)]
        wanted = {*use.weights, *(weight.id for weight in itertools.chain(self._travelling(before), *groups))}
        present = wanted.intersection(prefetched)
        window = window_bytes(self._depth.buckets, model.buckets.nbytes, eager=True)
        buckets: list[Ids] = []
        cutter = None  # It belongs to the bucket that is being filled.
        for group, start in zip(groups, gather_starts([*map(_nbytes, groups)], window)):
            # Each pass starts a new bucket, so ranks whose bucket boundaries have drifted apart line up again.
            if cutter and (cutter.full or (group and group[0].id == group[0].model.first_used)):
                cutter = None
            if not cutter and start > 1:
                break
            if lacking := [weight for weight in group if weight.id not in present]:
                if not cutter:
                    cutter = Cutter(model.buckets.nbytes)
                    buckets.append(())
                buckets[-1] += tuple(weight.id for weight in lacking)
                present.update(buckets[-1])
                cutter.add(_nbytes(lacking))
        return ModulePlan(tuple(number for number in prefetched if number not in wanted), buckets)

    # A graph's own buckets were cut when it was compiled.

    def _plan_graph(
        self, schedule: Schedule, weights: Sequence[ShardedParam], backward: bool, resident: Indices, reduced: Indices,
        looks_ahead: bool, prefetched: Ids,
    ) -> GraphPlan:  # fmt: skip
        model = weights[0].model
        cost_of = functools.partial(_cost, model)
        read = {index: weights[index] for index in schedule.last_use}
        stays = {i for i, w in read.items() if w.in_place or w.pin_count or w.is_retained_after(backward)}
        copied = {index for index, weight in read.items() if weight.id in prefetched}
        lacking = _absent(schedule, {*resident, *copied}, stays)
        # A prefetched weight needs no gather, but it has its place in the window all the same.
        in_window = {schedule.reads[place] for place in _absent(schedule, resident, stays)}
        costs = [cost_of([read[i] for i in use if (n, i) in in_window]) for n, use in enumerate(schedule.uses)]

        later = self._forecast(model, backward) if looks_ahead else []
        wanted = {weight.id for group in later for weight in group}
        keep = _needed_soon(schedule, costs, model, lambda index: weights[index].id in wanted)
        known = set(read.values())
        start = []
        for group in later:
            start.append([weight for weight in group if weight not in known and weight.id not in prefetched])
            costs.append(cost_of([w for w in group if w not in known or not w.is_retained_after(backward=False)]))
            known.update(group)

        points = [
            (op.kind, tuple(weights[i].id for i in op.indices if op.kind == "wait" or i in reduced))
            for op in schedule.ops
            if op.kind != "gather"
        ]
        return GraphPlan(
            schedule,
            key=(schedule.text, tuple(weight.shard.id for weight in weights), reduced),
            drop=tuple(set(prefetched) - wanted - {weight.id for weight in read.values()}),
            start=[tuple(weight.id for weight in bucket) for bucket in start],
            keep=keep,
            stays=stays,
            lacking=lacking,
            costs=costs,
            outlook=digest(([[(w.shard.id, w.wire_dtype) for w in bucket] for bucket in start], sorted(keep), costs)),
            has_secondaries=any(weight.model.routes.near for weight in itertools.chain(weights, *start)),
            points=[("start", ()), *points],
        )


def _absent(schedule: Schedule, at_first: Collection[int], stays: Collection[int]) -> tuple[int, ...]:
    """Return the places in `schedule.reads` at which a weight needs a gather.

    The weights in `at_first` are here when the graph starts. A weight is freed after each use unless it is in `stays`.
    """
    is_here = dict.fromkeys(at_first, True)
    absent = []
    for place, (_, index) in enumerate(schedule.reads):
        if not is_here.get(index):
            absent.append(place)
        is_here[index] = index in stays
    return tuple(absent)


def _needed_soon(
    schedule: Schedule, costs: list[int], model: ModelState, is_wanted: Callable[[int], bool]
) -> frozenset[int]:
    """Return the weights of the graph's last uses that are needed again just after it."""
    distances = itertools.accumulate(reversed(costs), initial=0)
    last_uses = [use for use, away in zip(reversed(schedule.uses), distances) if away < model.buckets.reuse_distance]
    return frozenset(filter(is_wanted, itertools.chain(*last_uses)))


def _nbytes(weights: Sequence[ShardedParam]) -> int:
    return sum(weight.nbytes for weight in weights)


def _cost(model: ModelState, weights: Sequence[ShardedParam]) -> int:
    return window_cost(_nbytes(weights), model.buckets.nbytes)
