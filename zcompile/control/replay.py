"""This module lets the ranks agree on a whole forward or backward pass at once, from the record of its earlier runs.

A *pass* is a run of agreements in lockstep, in one direction, with no barrier and no collective of the user's between
them. At the pass's first agreement, each rank votes for the *schedule* that it expects: the agreements and collectives
that its last two runs of that pass began with. If all ranks vote for the same schedule, they *replay* it. Each rank
promises to start every collective of the schedule, in order, and sends no ballot until it has done so.

A rank may leave the schedule anywhere. It then *drains* it: the rank starts the remaining collectives anyway, before it
does anything else that involves its peers. It contributes its shards to the gathers, and zeros to the reductions. So
the ranks that stay never notice, and NCCL sees one order. If a rank neither goes on nor says that it has left, a
background thread drains the schedule for it.

    IDLE      --> REPLAYING   The ranks are in lockstep at a pass's first agreement, and vote for the same schedule.
    any       --> RECORDING   The ranks are in lockstep at any other agreement that they had to ask for.
    REPLAYING --> DRAINED     This rank's next agreement is not the schedule's, or the rank has long been silent.
    RECORDING --> IDLE        The ranks are out of lockstep, or the user starts a collective.
    any       --> IDLE        The pass ends: its direction changes, or an agreement that is no part of it follows.
"""

from __future__ import annotations

import contextlib
import enum
import itertools
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from zcompile import compat
from zcompile.comm.communicator import Communicator
from zcompile.comm.work import Work
from zcompile.control.ballots import Verdict, Votes

# A `Repeat` starts a collective on some weights, only so that the peers can finish it, and calls `Replay.started`.
Repeat = Callable[[list[Any]], object]

_MOST_RECORDS = 512
_MOST_REPEATS = 64
_MOST_ENTRIES = 2**14
_NO_SCHEDULE = Votes.of(same={"schedule": None})


class ReplayState(enum.Enum):
    IDLE = enum.auto()
    RECORDING = enum.auto()
    REPLAYING = enum.auto()
    DRAINED = enum.auto()


class _Collective(NamedTuple):
    repeat: Repeat
    weights: Sequence[weakref.ref[Any]]  # The references are weak, or no model could be freed.


@dataclass
class _Entry:
    """An entry is an agreement and the collectives that followed it. Equal keys and votes give equal collectives."""

    key: Hashable
    votes: Votes
    collectives: list[_Collective] = field(default_factory=list, compare=False)


class _Record(NamedTuple):
    latest: list[_Entry]
    schedule: list[_Entry]  # This is the common prefix of the last two runs.
    vote: Votes


class PassRecords:
    """This keeps the earlier runs of each pass. A pass is known by its first key, and by its place in the step."""

    def __init__(self) -> None:
        self.by_place: dict[tuple[Hashable, int], _Record] = {}
        # For each first key, this counts the passes since the last barrier.
        self.repeats: Counter[Hashable] = Counter()

    def find(self, key: Hashable) -> _Record | None:
        """Return the record of the same pass in the last step, or else of the previous pass with this first `key`."""
        repeats = min(self.repeats[key], _MOST_REPEATS)
        return self.by_place.get((key, repeats)) or self.by_place.get((key, repeats - 1))

    def add(self, run: list[_Entry], is_typical: bool) -> None:
        key = run[0].key
        record = self.find(key)
        place = (key, min(self.repeats[key], _MOST_REPEATS))
        self.repeats[key] += 1
        if not is_typical:
            return
        earlier = self.by_place.pop(place, None)
        if record is None or not record.latest == record.schedule == run:
            # Compare only with a run at the same place, since the previous pass of this step says nothing about the
            # next step. With no such run, the entire run becomes the schedule.
            pairs = zip(run, earlier.latest if earlier else run)
            schedule = [new for new, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
            described = [(entry.key, entry.votes.encode()) for entry in schedule]
            record = _Record(run, schedule, Votes.of(same={"schedule": described}))
        self.by_place[place] = record
        if len(self.by_place) > _MOST_RECORDS:
            del self.by_place[next(iter(self.by_place))]


@dataclass(eq=False)
class Replay:
    """This class records and replays one rank's passes.

    Only the training thread calls its methods, except for `is_overdue` and `drain_if_overdue`.
    """

    _comm: Communicator
    state: ReplayState = ReplayState.IDLE
    drains: int = 0  # A graph that sees this change knows that its remaining collectives have been started for it.
    _records: PassRecords = field(default_factory=PassRecords)
    _run: list[_Entry] = field(default_factory=list)  # These are the open pass's agreements so far.
    _is_backward: bool = False
    _is_typical: bool = True
    _is_inside_one: bool = False  # An `as_one` block is running.
    _schedule: deque[_Entry] = field(default_factory=deque)  # These agreements are promised, and not yet reached.
    _queue: deque[_Collective] = field(default_factory=deque)  # The latest agreement still owes these collectives.
    _gathers: dict[int, Work] = field(default_factory=dict)  # The running graph has yet to wait for these gathers.
    _weights: list[Any] = field(default_factory=list)  # This keeps the weights of all promised collectives alive.
    _progress_at: float = 0.0
    _lock: Any = field(default_factory=threading.RLock)

    @property
    def owes(self) -> bool:
        return bool(self._schedule or self._queue)

    # Inside a pass

    def take(self, key: Hashable, votes: Votes) -> Votes | None:
        """Replay the next agreement of the schedule, and return the merged votes that were recorded for it.

        Return None if that agreement does not have this `key`, or if its votes do not cover this rank's `votes`.
        """
        with self._lock:
            if compat.autograd.in_backward() != self._is_backward:
                self.end_pass()
                self._is_backward = not self._is_backward
            if self._queue or self._gathers:
                self._drain(to_the_end=False)
            if self._schedule and self._schedule[0].key == key and self._schedule[0].votes.covers(votes):
                return self._advance().votes
            if self._schedule:
                self._drain()
                self.state = ReplayState.DRAINED
            elif self._run and (self._run[0].key == key or len(self._run) > _MOST_ENTRIES):
                self.end_pass()
        return None

    def ask(self, key: Hashable, votes: Votes, propose: Callable[[Votes], Verdict]) -> Verdict:
        """Make an agreement that `take` could not replay. At the start of a pass, vote for a schedule too."""
        record = None if self._run else self._records.find(key)
        schedule = record.schedule if record and len(record.schedule) > 1 else []
        weights = [ref() for entry in schedule for collective in entry.collectives for ref in collective.weights]
        can_replay = bool(weights) and None not in weights
        verdict = propose(votes | (record.vote if record and can_replay else _NO_SCHEDULE))
        is_agreed = verdict.votes.same("schedule")
        verdict.votes = verdict.votes.without("schedule")
        with self._lock:
            if not verdict.lockstep:
                self._close_run()
            elif can_replay and is_agreed and schedule[0].votes == verdict.votes:
                self.state = ReplayState.REPLAYING
                self._schedule = deque(schedule)
                self._weights = weights
                self._advance()
            else:
                self.state = ReplayState.RECORDING
                self._run.append(_Entry(key, verdict.votes))
        return verdict

    def _advance(self) -> _Entry:
        self._run.append(entry := self._schedule.popleft())
        self._queue = deque(entry.collectives)
        self._progress_at = time.monotonic()
        return entry

    def promise(self, collectives: Iterable[tuple[Repeat, list[Any]]], gathers: dict[int, Work]) -> None:
        """Queue all the collectives of a graph, so that a drain starts them if the graph stops halfway.

        A replayed schedule has queued them already. `gathers` is the dict in which the graph keeps its unfinished
        gathers, which a drain must wait for.
        """
        self._gathers = gathers
        for repeat, weights in collectives if self.state is ReplayState.RECORDING else ():
            self._queue.append(_Collective(repeat, [*map(weakref.ref, weights)]))
            self._weights += weights

    def started(self, repeat: Repeat, weights: Iterable[Any]) -> None:
        """Note that a collective has started in lockstep. `repeat(weights)` would start it again."""
        if self._is_inside_one:
            return
        if self._queue:
            self._queue.popleft()
            self._progress_at = time.monotonic()
            if not self.owes:
                self._weights = []
        if self.state is ReplayState.RECORDING:
            self._run[-1].collectives.append(_Collective(repeat, [*map(weakref.ref, weights)]))

    @contextlib.contextmanager
    def as_one(self, repeat: Repeat, weights: Iterable[Any]) -> Iterator[None]:
        """Count all the collectives of the block as one, because `repeat(weights)` can only run them all again."""
        self._is_inside_one = True
        try:
            yield
        finally:
            self._is_inside_one = False
        self.started(repeat, weights)

    def skip_recording(self) -> None:
        """Leave the open pass off the record, because it will not run like this again."""
        self._is_typical = False

    def leave_out_last(self) -> None:
        """End the recorded pass before its last agreement, which the ranks must make anew each time."""
        with self._lock:
            del self._run[-1:]
            self._close_run()

    def forget(self) -> None:
        """Discard the recorded schedules."""
        self._records.by_place.clear()

    # Leaving a pass

    def end_pass(self, barrier: bool = False) -> None:
        """Drain and end the open pass.

        Call this before anything that involves the peers, other than the agreements of a pass.
        """
        with self._lock:
            self._drain()
            self._close_run()
            self.state = ReplayState.IDLE
            if barrier:
                self._records.repeats.clear()

    def before_user_collective(self) -> None:
        """Make sure that no schedule spans a collective of the user's, and that all ranks start it at the same point.

        A graph that is not being replayed has had its own agreement, so all ranks reach such a collective at the same
        point in the graph. That graph may go on without a drain.
        """
        with self._lock:
            is_in_graph = self.state is not ReplayState.REPLAYING and compat.autograd.in_backward() == self._is_backward
            if self.owes and not is_in_graph:
                self.end_pass()
            elif self._queue:
                self.leave_out_last()
            else:
                self._close_run()

    def is_overdue(self, seconds: float) -> bool:
        """Say whether the peers may have been waiting for more than `seconds` for this rank's next collective."""
        return bool(self._schedule) and not self._queue and time.monotonic() - self._progress_at > seconds

    def drain_if_overdue(self, seconds: float) -> None:
        """Drain an overdue schedule from a background thread.

        The training thread is between two collectives, and the lock keeps it from starting the next.
        """
        with self._lock:
            if self.is_overdue(seconds):
                self._comm.streams.claim_thread()
                self._gathers = {}  # The graph may still be running, and waits for its gathers itself.
                self._drain()
                self.state = ReplayState.DRAINED

    def _drain(self, to_the_end: bool = True) -> None:
        """Start the queued collectives, and with `to_the_end` the rest of the schedule too.

        A collective stays queued until it has started, so this can be called again after running out of memory.
        """
        if not (self.owes or self._gathers):
            return
        if self._comm.compute.is_on_other_stream():
            return self._comm.compute.run(self._drain, to_the_end)
        gathers = list(self._gathers.values())
        self._gathers = {}
        self.drains += bool(self._queue)
        with compat.tensors.plain_ops():
            for gather in gathers:  # A gather's buffers must outlive it, even if the graph has raised.
                gather.wait()
            while self._queue or (to_the_end and self._schedule):
                if self._queue:
                    repeat, weights = self._queue[0]
                    repeat([weight() for weight in weights])
                else:
                    self._queue = deque(self._schedule.popleft().collectives)
        self._weights = self._weights if self.owes else []

    def _close_run(self) -> None:
        if self._run:
            self._records.add(self._run, self._is_typical)
            self._run = []
            self._is_typical = True
        if self.state is not ReplayState.DRAINED:
            self.state = ReplayState.IDLE
