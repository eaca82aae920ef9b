"""What one run of a compiled graph moves, and when. It is worked out once for each state that the graph is met in."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from zcompile.control.ballots import Votes, digest
from zcompile.planning.schedule import gathers_due, parse_schedule, window_cost
from zcompile.runtime.prefetcher import Forecast, Ids, Prefetcher
from zcompile.runtime.state import ShardedParam

_SEND, _WIDEN = -1, -2


class Schedule:
    """A graph's collectives. It knows weights by their index among the graph's."""

    def __init__(self, text: str) -> None:
        self.text, self.ops = text, parse_schedule(text)
        self.uses = [op.indices for op in self.ops if op.kind == "wait"]
        self.last_use = dict(sorted({i: use for use, indices in enumerate(self.uses) for i in indices}.items()))
        self.read_dtypes = self._dtypes("wait")
        self.gradient_dtypes = self._dtypes("reduce")
        self.computed = sorted(self.gradient_dtypes)

    def _dtypes(self, kind: str) -> dict[int, torch.dtype]:
        return {index: dtype for op in self.ops if op.kind == kind for index, dtype in zip(op.indices, op.dtypes)}


schedule_of = functools.lru_cache(maxsize=1024)(Schedule)


class Situation(NamedTuple):
    """Each of these lists indices."""

    backward: bool
    resident: tuple[int, ...]  # kept whole, or read in place
    copied: tuple[int, ...]  # prefetched
    reduced: tuple[int, ...]  # their gradients go to the reducer
    sent: tuple[int, ...]  # and of those, these are not held back
    widened: tuple[int, ...]  # An earlier gradient is held for these, so what they send is wider than the graph's.


class Moves(NamedTuple):
    gathered: list[list[int]]  # at each use
    sent: set[int]
    widened: set[int]
    due: list[int]  # see `gathers_due`


class GraphPlan:
    """This rank's wishes. It holds no weight."""

    def __init__(
        self, schedule: Schedule, weights: Sequence[ShardedParam], situation: Situation, later: Forecast,
        prefetcher: Prefetcher,
    ) -> None:  # fmt: skip
        self._schedule, self._buckets = schedule, weights[0].model.buckets
        self.stays = {
            index
            for index in schedule.last_use
            if (weight := weights[index]).in_place or weight.pin_count or weight.is_retained_after(situation.backward)
        }
        self.costs: list[int] = []  # how much of the window each use takes, and then each group that follows
        lacking = self._find_lacking(weights, situation)
        self.soon = self._needed_soon(weights, later.wanted)
        self.beyond = self._look_ahead(weights, later, prefetcher)

        # Ranks run the graph in lockstep if their keys are equal, and look beyond it if their outlooks are too.
        extras = [prefetcher.weights(ids) for ids in self.beyond]
        self.key = (schedule.text, tuple(weight.shard.id for weight in weights), situation.reduced)
        ahead = [[(weight.shard.id, weight.wire_dtype) for weight in extra] for extra in extras]
        self.outlook = digest((ahead, sorted(self.soon), self.costs))
        self.is_near = any(weight.model.routes.near for weight in itertools.chain(weights, *extras))

        # There is a flag for each thing that a rank could want: a weight at the n-th use, or two things for a gradient.
        self._wishes = [(number, index) for number, indices in enumerate(schedule.uses) for index in indices]
        self._wishes += [(wish, index) for wish in (_SEND, _WIDEN) for index in situation.reduced]
        mine = lacking | {(_SEND, index) for index in situation.sent}
        self.moving = [index for _, index in sorted(mine)]
        mine |= {(_WIDEN, index) for index in situation.widened}
        self.votes = Votes.of(union={"wishes": (bit for bit, wish in enumerate(self._wishes) if wish in mine)})
        self._moves: dict[tuple[Votes, int], Moves] = {}

        # For the recorder: the graph's start, waits and reductions, each with the ids of its weights.
        reduced = set(situation.reduced)
        self.points = [("start", Ids())] + [
            (op.kind, tuple(weights[i].id for i in op.indices if op.kind == "wait" or i in reduced))
            for op in schedule.ops
            if op.kind != "gather"
        ]

    def moves(self, flags: Votes, window: int) -> Moves:
        """Given the union of the ranks' flags. A weight travels if any rank needs it to."""
        if (flags, window) not in self._moves:
            agreed = {self._wishes[bit] for bit in flags.union("wishes")}
            self._moves[flags, window] = Moves(
                [[i for i in indices if (number, i) in agreed] for number, indices in enumerate(self._schedule.uses)],
                {index for wish, index in agreed if wish == _SEND},
                {index for wish, index in agreed if wish == _WIDEN},
                gathers_due(self._schedule.ops, self.costs, window),
            )
        return self._moves[flags, window]

    def _find_lacking(self, weights: Sequence[ShardedParam], situation: Situation) -> set[tuple[int, int]]:
        """Which weights this rank lacks at which use."""
        lasting, present, lacking = set(situation.resident), {*situation.resident, *situation.copied}, set()
        for number, indices in enumerate(self._schedule.uses):
            lacking |= {(number, index) for index in indices if index not in present}
            self.costs.append(self._cost([weights[index] for index in indices if index not in lasting]))
            for known in (present, lasting):
                known.difference_update(indices)
                known.update(self.stays.intersection(indices))
        return lacking

    def _needed_soon(self, weights: Sequence[ShardedParam], wanted: Collection[int]) -> frozenset[int]:
        """Those of the graph's last weights that are."""
        soon, distance = set(), 0
        for indices, cost in reversed(list(zip(self._schedule.uses, self.costs))):
            if distance >= self._buckets.reuse_distance:
                break
            soon |= {index for index in indices if weights[index].id in wanted}
            distance += cost
        return frozenset(soon)

    def _look_ahead(self, weights: Sequence[ShardedParam], later: Forecast, prefetcher: Prefetcher) -> list[Ids]:
        """Buckets to gather for what follows the graph."""
        known, extras = {weights[index] for index in self._schedule.last_use}, []
        for group in map(prefetcher.weights, later.groups):
            extras.append(tuple(w.id for w in group if w not in known and w.id not in prefetcher.copies))
            self.costs.append(
                self._cost([w for w in group if w not in known or not w.is_retained_after(backward=False)])
            )
            known.update(group)
        return extras

    def _cost(self, weights: Sequence[ShardedParam]) -> int:
        return window_cost(sum(weight.nbytes for weight in weights), self._buckets.nbytes)
