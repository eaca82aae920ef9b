"""What ranks tell the coordinator, and what it answers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Need = Literal["try", "ask", "must", "exit"]
HOOKED = "hooked"  # In a report, it names the counts of our own hook, beside those of each backend.


@dataclass
class Ballot:
    """What some `ranks` are about to do. Its `need` says what happens if the others are not about to do the same.

    - "try": they go on alone, at once if the others do something else, and after `patience` if those stay silent.
    - "ask": they go on alone once all the others wait for something else.
    - "must": all ranks get an error.
    - "exit": they keep waiting, and serving.

    NCCL pairs collectives by their order alone, across groups too, and its calls do not hold the host. So ranks are
    about to do the same only if they have also `started` equally many on each group that they share.
    """

    ranks: list[int]
    key: str
    what: str
    need: Need
    patience: float = 0.0
    flags: int = 0
    started: dict[str, list[int]] = field(default_factory=dict)  # "count group" -> the ranks with that count
    straggling: float = 0.0  # the patience with a silent rank that is not held up in a collective, if that is longer
    grace: float = 0.0  # the patience with a rank that has stayed silent before, if that is shorter
    behind: bool = False  # they are still in a pass that the others may have finished

    @property
    def kind(self) -> tuple[object, ...]:
        """Ballots of one kind travel as one."""
        return self.key, self.what, self.need, self.behind

    def absorb(self, other: Ballot) -> None:
        self.ranks += other.ranks
        self.flags |= other.flags
        self.straggling, self.grace = max(self.straggling, other.straggling), max(self.grace, other.grace)
        for count, ranks in other.started.items():
            self.started.setdefault(count, []).extend(ranks)


@dataclass
class Verdict:
    lockstep: bool
    flags: int = 0  # in lockstep, the union of all ranks' flags
    reason: str = ""
    error: Literal["", "mismatch", "order", "peer", "withdrawn"] = ""


class Report(NamedTuple):
    """A rank's news, which it sends only while others have long been waiting."""

    rank: int
    idle: float  # seconds since it used a model or compiled
    compiling: bool
    started: dict[str, int]  # collectives so far, by group of any backend


def encode(record: Ballot | Verdict) -> dict[str, Any]:
    """Flags can have a bit for each weight, which is more digits than Python writes in decimal."""
    return vars(record) | {"flags": hex(record.flags)}


def decode(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"flags": int(message["flags"], 16)}
