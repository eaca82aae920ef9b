"""The coordinator runs on the first rank, and is the one place that decides whether ranks act together.

With a single decider, a rank can never give up on its peers just as they start a collective with it. The coordinator
never blocks, and its work on an agreement is linear in the number of ranks.
"""

from __future__ import annotations

import functools
import operator
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from zcompile.control.ballots import HOOKED, NO_VOTES, Ballot, Report, Verdict
from zcompile.errors import ranks

TICK = 0.1
_HISTORY = 1024
_INQUIRE_AFTER = 0.4
# A stopped relay silences all ranks below it, and only its missing heartbeats show which rank has stopped. So a barrier
# times out this many seconds later than the heartbeats do.
_HEARTBEATS_LEAD = 1.0


@dataclass
class _Waiting:
    ballot: Ballot
    since: float
    patient_since: float  # This is later than `since` if the ballot has been waiting for a rank that compiles.


class Coordinator:
    """The coordinator collects ballots and decides on them.

    It calls `answer` with each verdict, or `fail` to end the job.
    """

    def __init__(
        self, names: Sequence[int], timeout: Callable[[], float], answer: Callable[[Collection[int], Verdict], None],
        fail: Callable[[str], None],
    ) -> None:  # fmt: skip
        self._names = names
        self._timeout = timeout
        self._send = answer
        self._fail = fail
        self._waiting: dict[object, _Waiting] = {}
        # These ranks kept their peers waiting in vain, and get little patience until they vote again.
        self._absent: set[int] = set()
        # This lists each key that some ranks passed out of lockstep, with those ranks. The latest comes first.
        self._passed: deque[tuple[str, set[int]]] = deque(maxlen=_HISTORY)
        self._active: dict[int, float] = {}
        self._compiling: set[int] = set()
        self._started: dict[int, dict[str, int]] = {}
        self.inquiring = False  # While this is set, ranks should send reports.

    def propose(self, ballots: Iterable[Ballot]) -> None:
        now = time.monotonic()
        for ballot in ballots:
            self._absent.difference_update(ballot.ranks)
            if known := self._waiting.get(ballot.kind):
                known.ballot.absorb(ballot)
            else:
                self._waiting[ballot.kind] = _Waiting(ballot, now, now)
        self._decide()

    def withdraw(self, rank: int) -> None:
        if rank in self._ranks():
            self._answer([rank], Verdict(False, NO_VOTES, f"{self._named([rank])} was interrupted", "withdrawn"))

    def hear(self, reports: Iterable[Report]) -> None:
        now = time.monotonic()
        for rank, idle, compiling, started in reports:
            self._active[rank] = max(now - idle, self._active.get(rank, 0))
            self._started[rank] = started
            (self._compiling.add if compiling else self._compiling.discard)(rank)

    @property
    def next_check(self) -> float | None:
        """Return in how many seconds `check` is due, or None if no rank is waiting."""
        hasty = (waiting.ballot.grace for waiting in self._waiting.values() if self._is_hasty(waiting.ballot))
        return min([TICK, *hasty]) if self._waiting else None

    def check(self) -> None:
        """Stop waiting for ranks that have been silent for too long."""
        now = time.monotonic()
        self.inquiring = bool(self._absent)
        for waiting in [] if self._is_complete() else list(self._waiting.values()):
            ballot = waiting.ballot
            soon = min(_INQUIRE_AFTER, ballot.patience / 3) if ballot.need == "try" else self._timeout() / 3
            if ballot.need == "exit":
                soon = min(soon, _INQUIRE_AFTER)
            self.inquiring |= now - waiting.since >= soon
            if self._compiling and self._compiling & self._missing():
                waiting.patient_since = now
            if ballot.need == "exit" and (abandoned := self._abandoned_by(ballot)):
                return self._fail(
                    f"the script ended on {self._named(ballot.ranks)}, perhaps by sys.exit, without the collective "
                    f"that {self._named(abandoned)} had started"
                )
            if ballot.need != "try":
                self._time_out(waiting, now)
            elif self._is_impatient(ballot, now - waiting.patient_since):
                missing = self._missing()
                self._absent |= {rank for rank in missing if self._active.get(rank, 0) < waiting.since}
                return self._answer(self._ranks("try"), Verdict(False, reason=f"{self._named(missing)} stayed silent"))

    def _abandoned_by(self, leaving: Ballot) -> list[int]:
        """Return the ranks that have started a collective that a leaving rank will never start.

        A rank must be ahead in both the backend's count and the `HOOKED` count, because either alone can mislead.
        Gloo's count includes some point-to-point messages, and the hook may have been installed late.
        """
        last = {name: int(count) for count, name in (text.split(" ", 1) for text in leaving.started)}

        def is_ahead(rank: int) -> bool:
            ahead = {name for name, count in self._started.get(rank, {}).items() if count > last.get(name, count)}
            return any(f"{name.rpartition(' ')[0]} {HOOKED}" in ahead for name in ahead if not name.endswith(HOOKED))

        return list(filter(is_ahead, self._missing()))

    def _is_hasty(self, ballot: Ballot) -> bool:
        return ballot.need == "try" and bool(self._absent) and not self._absent & self._compiling

    def _is_impatient(self, ballot: Ballot, waited: float) -> bool:
        """Say whether the ballot's ranks should stop waiting.

        Every rank that goes on alone pays for peer fetches, so the patience grows with the number of waiting ranks.
        """
        if self._is_hasty(ballot):
            return waited >= min(ballot.grace, ballot.patience)
        if waited < ballot.patience:
            return False
        missing = self._missing()
        # A missing rank that is in a collective which the ballot's ranks have yet to start is waiting for them.
        counts = (item for rank in missing for item in self._started.get(rank, {}).items())
        most = _most((name, count) for name, count in counts if not name.endswith(HOOKED))
        if any(count < most.get(g, 0) for rank in ballot.ranks for g, count in self._started.get(rank, {}).items()):
            return True
        patience = max(ballot.patience, ballot.straggling) * (len(self._names) - len(missing))
        return waited >= min(patience, self._timeout() / 2)

    def _time_out(self, waiting: _Waiting, now: float) -> None:
        timeout = self._timeout()
        if now - waiting.since < timeout + _HEARTBEATS_LEAD:
            return
        missing = self._missing()
        if any(now - self._active.get(rank, 0) < timeout for rank in missing):
            return
        if waiting.ballot.need == "exit":
            return self._answer(list(waiting.ballot.ranks), Verdict(False))
        self._fail(
            f"{self._named(missing)} did not arrive within {timeout:g} s ({self._doing()}, which all ranks must do "
            "together)"
        )

    def _decide(self) -> None:
        """Answer every waiting rank whose verdict follows from the ballots so far."""
        ballots = [waiting.ballot for waiting in self._waiting.values()]
        complete = self._is_complete()
        differ = len({ballot.key for ballot in ballots}) > 1
        if not (complete or differ):
            return
        late = _late([ballot for ballot in ballots if ballot.need != "exit"])
        if not differ and not late:
            votes = functools.reduce(operator.or_, [ballot.votes for ballot in ballots])
            self._waiting.clear()
            self._passed.clear()
            self.inquiring = False
            self._send(range(len(self._names)), Verdict(True, votes))
        elif trying := self._ranks("try"):
            behind = (late or self._behind(ballots)) if all(ballot.need == "try" for ballot in ballots) else []
            self._answer(behind or trying, Verdict(False, NO_VOTES, self._doing()))
            self._decide()
        elif complete:
            insisted = {ballot.key for ballot in ballots if ballot.need == "must"}
            asking = [rank for b in ballots if b.need == "ask" and b.key not in insisted for rank in b.ranks]
            if asking:
                self._answer(asking, Verdict(False, NO_VOTES, self._doing()))
            elif differ:
                self._answer(self._ranks("ask", "must"), Verdict(False, NO_VOTES, self._doing(), "mismatch"))
            else:
                reason = f"{self._named(late)} came to {ballots[0].what}"
                self._answer(self._ranks("ask", "must"), Verdict(False, NO_VOTES, reason, "order"))

    def _behind(self, ballots: list[Ballot]) -> list[int]:
        """Return the ranks that lag behind the others. If only these ranks go on, they catch up.

        Ranks lag if their ballot says so, or else if they are at the key that another waiting rank has passed most
        recently.
        """
        if not all(ballot.behind for ballot in ballots) and any(ballot.behind for ballot in ballots):
            return [rank for ballot in ballots if ballot.behind for rank in ballot.ranks]
        sides = {ballot.key: ballot.ranks[0] for ballot in ballots}
        lags = [
            (lag, key)
            for own, rank in sides.items()
            for lag, key in enumerate(key for key, passers in self._passed if rank in passers)
            if key != own and key in sides
        ]
        nearest = min(lags)[1] if lags else None
        return [rank for ballot in ballots if ballot.key == nearest for rank in ballot.ranks]

    def _answer(self, some: list[int], verdict: Verdict) -> None:
        """Send `some` ranks a verdict that is not lockstep, and take them off the waiting list."""
        answered = set(some)
        self._active.update(dict.fromkeys(some, time.monotonic()))
        for kind, waiting in list(self._waiting.items()):
            ballot = waiting.ballot
            if passers := answered.intersection(ballot.ranks):
                self._passed.appendleft((ballot.key, passers))
                ballot.ranks = [rank for rank in ballot.ranks if rank not in passers]
                counts = ((count, [r for r in had if r not in passers]) for count, had in ballot.started.items())
                ballot.started = {count: had for count, had in counts if had}
            if not ballot.ranks:
                del self._waiting[kind]
        self._send(some, verdict)

    def _ranks(self, *needs: str) -> list[int]:
        """Return the ranks that are waiting. If `needs` are given, return only the ranks whose need is among them."""
        ballots = (waiting.ballot for waiting in self._waiting.values())
        return [rank for ballot in ballots if not needs or ballot.need in needs for rank in ballot.ranks]

    def _is_complete(self) -> bool:
        return sum(len(waiting.ballot.ranks) for waiting in self._waiting.values()) == len(self._names)

    def _missing(self) -> set[int]:
        return set(range(len(self._names))).difference(self._ranks())

    def _named(self, some: Iterable[int]) -> str:
        return ranks(self._names[rank] for rank in sorted(some))

    def _doing(self) -> str:
        groups: dict[tuple[str, str], list[int]] = {}
        for ballot in sorted((waiting.ballot for waiting in self._waiting.values()), key=lambda b: min(b.ranks)):
            groups.setdefault((ballot.key, ballot.what), []).extend(ballot.ranks)
        return "; ".join(f"{self._named(some)}: {what}" for (_, what), some in groups.items())


def _late(ballots: list[Ballot]) -> list[int]:
    """Return the ranks that have yet to start a collective that another rank has started.

    The other rank's GPU is waiting for them.
    """
    counts = [(text.split(" ", 1), had) for ballot in ballots for text, had in ballot.started.items()]
    most = _most((group, int(count)) for (count, group), _ in counts)
    return list({rank for (count, group), had in counts if int(count) < most[group] for rank in had})


def _most(counts: Iterable[tuple[str, int]]) -> dict[str, int]:
    most: dict[str, int] = {}
    for group, count in counts:
        most[group] = max(count, most.get(group, 0))
    return most
