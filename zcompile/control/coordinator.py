"""The one place, on the first rank, that decides whether ranks act together.

With one decider, a rank can never give up on its peers just as they start a collective with it.
"""

from __future__ import annotations

import threading
import time
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from zcompile.errors import ranks

TICK = 0.1
_HISTORY = 256
_GRACE = 0.05  # the share of its time that a rank on its own spends waiting for absent ones


@dataclass
class Proposal:
    """What a rank is about to do. Its `need` says what happens if the others are not about to do the same.

    - "try": it goes on alone, at once if they do something else, and after `patience` if they stay silent.
    - "ask": it goes on alone once all of them wait for something else.
    - "must": all of them get an error.
    - "exit": it keeps waiting, and serving.

    NCCL pairs collectives by their order alone, across groups too, and its calls do not hold the host. So ranks are
    about to do the same only if they have also `started` equally many on each group that they share.
    """

    key: str
    what: str
    need: Literal["try", "ask", "must", "exit"]
    patience: float = 0.0
    flags: int = 0
    started: dict[str, int] = field(default_factory=dict)  # collectives so far, by NCCL group
    straggling: float = 0.0  # the patience with a silent rank that is not held up in a collective, if that is longer


@dataclass
class Verdict:
    lockstep: bool
    flags: int = 0  # in lockstep, the union of all ranks' flags
    reason: str = ""
    error: Literal["", "mismatch", "order", "peer"] = ""


@dataclass
class _Member:
    name: int
    heard: float
    active: float
    answered: float
    compiling: bool = False
    absent: bool = False  # it kept a peer waiting in vain, and gets little patience until it speaks again
    passed: deque[str] = field(default_factory=lambda: deque(maxlen=_HISTORY))  # keys it did alone, latest first
    started: dict[str, int] = field(default_factory=dict)  # at its last heartbeat, on groups of any backend
    verdict: Verdict | None = None
    freed: list[int] = field(default_factory=list)


class Coordinator:
    def __init__(self, names: Sequence[int], timeout: float) -> None:
        now = time.monotonic()
        self.timeout = timeout
        self.failure = ""
        self._members = [_Member(name, now, now, now) for name in names]
        self._pending: dict[int, Proposal] = {}
        self._dropped: Counter[int] = Counter()
        self._changed = threading.Condition()

    def propose(self, rank: int, proposal: Proposal) -> Verdict:
        """Block until there is a verdict for `rank`."""
        me = self._members[rank]
        with self._changed:
            start = patient_since = me.active = time.monotonic()
            grace = _GRACE * (start - me.answered)
            me.absent, me.verdict = False, None
            self._pending[rank] = proposal
            self._decide()
            while me.verdict is None and not self.failure:
                hasty = proposal.need == "try" and any(member.absent for member in self._members)
                patience = min(grace, proposal.patience) if hasty else proposal.patience
                if self._changed.wait(min(TICK, patience) if hasty else TICK) or me.verdict is not None:
                    continue
                now = time.monotonic()
                missing = [member for index, member in enumerate(self._members) if index not in self._pending]
                if hasty and not any(member.absent for member in missing):
                    continue
                if any(member.compiling for member in missing):
                    patient_since = now
                if proposal.need == "try" and now - patient_since >= (
                    patience if hasty else self._patience(rank, missing)
                ):
                    self._give_up_on(missing, start)
                elif proposal.need != "try":
                    self._time_out(rank, missing, start)
            me.answered = time.monotonic()
            return me.verdict or Verdict(False, reason=self.failure, error="peer")

    def _patience(self, rank: int, missing: list[_Member]) -> float:
        """Going alone costs every rank that waits, so the more of them there are, the longer they wait."""
        proposal, mine = self._pending[rank], self._members[rank].started
        # A rank in a collective that this one has yet to start is waiting for this one.
        if any(_lacks(mine, member.started) for member in missing):
            return proposal.patience
        waiting = len(self._members) - len(missing)
        return min(max(proposal.patience, proposal.straggling) * waiting, self.timeout / 2)

    def beat(self, rank: int, active: bool, compiling: bool, started: dict[str, int]) -> None:
        with self._changed:
            me, now = self._members[rank], time.monotonic()
            me.heard, me.compiling, me.started = now, compiling, started
            if active or compiling:
                me.active = now
            silent = [member.name for member in self._members if now - member.heard > self.timeout] if not rank else []
            if silent:
                self.fail(f"{ranks(silent)} stopped answering for {self.timeout:g} s")

    def drop(self, rank: int, dropped: Iterable[int]) -> list[int]:
        """Note the shards that `rank` no longer uses, and return those that no rank does."""
        with self._changed:
            for shard in dropped:
                self._dropped[shard] += 1
                if self._dropped[shard] == len(self._members):
                    del self._dropped[shard]
                    for member in self._members:
                        member.freed.append(shard)
            freed, self._members[rank].freed = self._members[rank].freed, []
            return freed

    def fail(self, reason: str) -> None:
        with self._changed:
            self.failure = self.failure or reason
            self._changed.notify_all()

    def _decide(self) -> None:
        pending = self._pending
        complete = len(pending) == len(self._members)
        differ = len({proposal.key for proposal in pending.values()}) > 1
        trying = [rank for rank, proposal in pending.items() if proposal.need == "try"]
        late = self._late() if complete or differ else []
        if complete and not differ and not late:
            flags = 0
            for proposal in pending.values():
                flags |= proposal.flags
            for member in self._members:
                member.passed.clear()
            self._answer(list(pending), Verdict(True, flags))
        elif trying and (differ or late):
            behind = (late or self._behind()) if len(trying) == len(pending) else []
            self._answer(behind or trying, Verdict(False, 0, self._doing()))
            self._decide()
        elif complete:
            insisted = {proposal.key for proposal in pending.values() if proposal.need == "must"}
            asking = [rank for rank, asked in pending.items() if asked.need == "ask" and asked.key not in insisted]
            staying = [rank for rank, proposal in pending.items() if proposal.need != "exit"]
            if asking:
                self._answer(asking, Verdict(False, 0, self._doing()))
            elif differ:
                self._answer(staying, Verdict(False, 0, self._doing(), "mismatch"))
            else:
                reason = f"{ranks(self._members[rank].name for rank in late)} came to {pending[late[0]].what}"
                self._answer(staying, Verdict(False, 0, reason, "order"))

    def _late(self) -> list[int]:
        """The ranks that have yet to start a collective that another has. That one's GPU is waiting for them."""
        most: dict[str, int] = {}
        for proposal in self._pending.values():
            for group, count in proposal.started.items():
                most[group] = max(count, most.get(group, 0))
        return sorted(rank for rank, proposal in self._pending.items() if _lacks(proposal.started, most))

    def _behind(self) -> list[int]:
        """The ranks at the point that another has passed most recently. If only they go on, they catch up."""
        sides = {proposal.key: self._members[rank].passed for rank, proposal in self._pending.items()}
        lags = [
            (passed.index(key), key) for key in sides for own, passed in sides.items() if own != key and key in passed
        ]
        return [rank for rank, proposal in self._pending.items() if lags and proposal.key == min(lags)[1]]

    def _give_up_on(self, missing: list[_Member], since: float) -> None:
        for member in missing:
            member.absent = member.active < since
        trying = [rank for rank, proposal in self._pending.items() if proposal.need == "try"]
        self._answer(trying, Verdict(False, reason=f"{ranks(member.name for member in missing)} stayed silent"))

    def _time_out(self, rank: int, missing: list[_Member], since: float) -> None:
        proposal, now = self._pending[rank], time.monotonic()
        if now - max([since, *(member.active for member in missing)]) < self.timeout or not missing:
            return
        if proposal.need == "exit":
            self._answer([rank], Verdict(False))
        else:
            late = ranks(member.name for member in missing)
            self.fail(
                f"{late} did not arrive within {self.timeout:g} s ({self._doing()}, which all ranks must do together)"
            )

    def _answer(self, waiting: list[int], verdict: Verdict) -> None:
        for rank in waiting:
            key = self._pending.pop(rank).key
            if not verdict.lockstep:
                self._members[rank].passed.appendleft(key)
            self._members[rank].verdict = verdict
        self._changed.notify_all()

    def _doing(self) -> str:
        groups: dict[tuple[str, str], list[int]] = {}
        for rank, proposal in sorted(self._pending.items()):
            groups.setdefault((proposal.key, proposal.what), []).append(self._members[rank].name)
        return "; ".join(f"{ranks(names)}: {what}" for (_, what), names in groups.items())


def _lacks(mine: dict[str, int], theirs: dict[str, int]) -> bool:
    return any(count < theirs.get(group, 0) for group, count in mine.items())
