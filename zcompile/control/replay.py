"""Agreement on a whole pass at once, from the record of its earlier runs.

A *pass* is a run of agreements in lockstep, in one direction, with no barrier and no collective of the user's between
them. At its first agreement each rank votes for the *script* that it expects to follow. If all vote alike they hold a
*lease*: each promises to start every collective of the script, in order, and asks nobody until it has.

A rank may leave the script anywhere. It then *settles*: it starts the rest of the collectives anyway, lending its
shards and adding zeros, before it does anything else that involves its peers. So those who stay never notice, and NCCL
sees one order. A rank that neither goes on nor says so is settled by a thread.
"""

from __future__ import annotations

import itertools
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from zcompile import compat
from zcompile.comm.compute_stream import ComputeStream
from zcompile.comm.streams import Streams
from zcompile.control.ballots import Votes

_MOST_RECORDS, _MOST_REPEATS, _MOST_ENTRIES = 512, 64, 2**14
_NO_SCHEDULE = Votes.of(same={"schedule": None})


class Collective(NamedTuple):
    """`repeat(weights)` starts it again, for the peers' sake. The references are weak, or no model could be freed."""

    repeat: Callable[[list[Any]], None]
    weights: Sequence[weakref.ref[Any]]


@dataclass
class _Entry:
    """An agreement, and the collectives that followed. Those are the same whenever the key and the flags are."""

    key: Hashable
    flags: Votes
    collectives: list[Collective] = field(default_factory=list, compare=False)


class _Record(NamedTuple):
    latest: list[_Entry]
    script: list[_Entry]  # as far as the last two runs were alike
    vote: Votes


class Replay:
    """Its methods belong to the thread that trains, but for `overdue` and `drain_if_idle`."""

    def __init__(self, streams: Streams, compute: ComputeStream) -> None:
        self._streams, self._compute = streams, compute
        self.unfinished: Callable[[], None] | None = None  # starts what an interrupted graph still owes its peers
        self.behind = False  # it has left a script, and is still in that pass
        self._records: dict[tuple[Hashable, int], _Record] = {}
        self._repeats: Counter[Hashable] = Counter()  # passes since the last barrier, by their first key
        self._run: list[_Entry] = []  # of the open pass
        self._backward = self._spoiled = self._recording = False
        self._offered: _Record | None = None
        self._schedule: deque[_Entry] = deque()  # promised, and not yet reached
        self._owed: deque[Collective] = deque()  # by the entry that was reached last
        self._weights: list[Any] = []  # those of the script, kept alive
        self._progress = 0.0
        self._lock = threading.RLock()

    @property
    def owes(self) -> bool:
        return bool(self._schedule or self._owed)

    # In a pass

    def take(self, key: Hashable, flags: Votes) -> Votes | None:
        """The union of all ranks' flags, if the script has this agreement next, and it covers `flags`."""
        if self.unfinished:
            self._compute.run(self.unfinished)
        with self._lock:
            if (compat.autograd.in_backward()) != self._backward:
                self.end_pass()
                self._backward = not self._backward
            elif (
                self._schedule
                and not self._owed
                and (entry := self._schedule[0]).key == key
                and entry.flags.covers(flags)
            ):
                self._reach_next()
                return entry.flags
            elif self.owes:
                self._drain()
                self.behind = True
            elif self._run and (self._run[0].key == key or len(self._run) > _MOST_ENTRIES):
                self.end_pass()
        return None

    def offer(self, key: Hashable) -> Votes:
        """This rank's vote, for an agreement that `take` did not have."""
        self._offered = record = None if self._run else self._record_for(key)
        if record is None or len(record.script) < 2:
            return _NO_SCHEDULE
        self._weights = [ref() for entry in record.script for item in entry.collectives for ref in item.weights]
        if None in self._weights:
            self._offered, self._weights = None, []
            return _NO_SCHEDULE
        return record.vote

    def note(self, key: Hashable, flags: Votes | None, unanimous: bool) -> None:
        """The verdict on that agreement. `flags` is None if the ranks were not in lockstep."""
        record, self._offered = self._offered, None
        with self._lock:
            if flags is None:
                self._close_run()
            elif record and unanimous and self._weights and record.script[0].flags == flags:
                self._schedule, self.behind = deque(record.script), False
                return self._reach_next()
            else:
                self._run.append(_Entry(key, flags))
                self._recording, self.behind = True, False
            self._weights = []

    def started(self, repeat: Callable[[list[Any]], None], weights: Iterable[Any]) -> None:
        """Call this after starting a collective in lockstep."""
        if self._owed:
            self._owed.popleft()
            self._progress = time.monotonic()
            if not self.owes:
                self._weights = []
        elif self._recording:
            self._run[-1].collectives.append(Collective(repeat, [weakref.ref(weight) for weight in weights]))

    def spoil(self) -> None:
        """The open pass will not run like this again, so it is not worth recording."""
        self._spoiled = True

    def leave_out_last(self) -> None:
        """End the pass before its last agreement, which the ranks must make anew each time."""
        with self._lock:
            del self._run[-1:]
            self._close_run()

    def forget(self) -> None:
        """The passes on record will not run like that again."""
        self._records.clear()

    def _reach_next(self) -> None:
        self._run.append(entry := self._schedule.popleft())
        self._owed, self._recording, self._progress = deque(entry.collectives), False, time.monotonic()

    # Leaving it

    def end_pass(self, barrier: bool = False) -> None:
        """Before anything that involves the peers, other than the agreements of a pass."""
        with self._lock:
            if self.unfinished:
                self._compute.run(self.unfinished)
            self._drain()
            self._close_run()
            self.behind = False
            if barrier:
                self._repeats.clear()

    def before_foreign_collective(self) -> None:
        """One in a graph that was agreed on by itself is at the same place on all ranks, so the graph may go on."""
        with self._lock:
            if self.owes:
                self.end_pass()
            elif self._run:
                del self._run[len(self._run) - bool(self.unfinished) :]  # no script may span a collective of the user's
                self._close_run()

    def overdue(self, seconds: float) -> bool:
        """Whether peers may have been waiting that long for this rank's next collective."""
        return bool(self._schedule) and not self._owed and time.monotonic() - self._progress > seconds

    def drain_if_idle(self, seconds: float) -> None:
        """On another thread. The one that trains is between collectives, and cannot start its next until this ends."""
        with self._lock:
            if self.overdue(seconds):
                self._streams.claim_thread()
                self._drain()
                self.behind = True

    def _drain(self) -> None:
        """A collective stays owed until it has started, so this can go on after running out of memory."""
        if not self.owes:
            return
        if self._compute.has_guest():
            return self._compute.run(self._drain)
        with compat.tensors.plain_ops():
            while self.owes:
                if not self._owed:
                    self._owed = deque(self._schedule.popleft().collectives)
                    continue
                repeat, weights = self._owed[0]
                repeat([weight() for weight in weights])
                self._owed.popleft()
        self._weights = []

    # The record

    def _record_for(self, key: Hashable) -> _Record | None:
        """The n-th pass of a step is like the n-th of the last step, or else like the one before it."""
        repeats = min(self._repeats[key], _MOST_REPEATS)
        return self._records.get((key, repeats)) or self._records.get((key, repeats - 1))

    def _close_run(self) -> None:
        run, spoiled, self._run, self._recording = self._run, self._spoiled, [], False
        if not run:
            return
        self._spoiled, key = False, run[0].key
        known, place = self._record_for(key), (key, min(self._repeats[key], _MOST_REPEATS))
        self._repeats[key] += 1
        if spoiled:
            return
        if known is None or not known.latest == known.script == run:
            # With no run on record at this place, the one before it says nothing about what comes next time.
            before = self._records[place].latest if place in self._records else run
            script = [new for new, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(run, before))]
            known = _Record(
                run, script, Votes.of(same={"schedule": [(entry.key, entry.flags.encode()) for entry in script]})
            )
        self._records.pop(place, None)
        self._records[place] = known
        if len(self._records) > _MOST_RECORDS:
            del self._records[next(iter(self._records))]
