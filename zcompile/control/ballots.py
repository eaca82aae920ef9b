"""This module defines an agreement's messages: a rank sends a ballot, and the coordinator answers with a verdict."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Need = Literal["try", "ask", "must", "exit"]
# In a report, this word takes the place of a backend's name for the counts from `compat.collective_hook`.
HOOKED = "hooked"
_DIGEST_VALUES = 2**64
_MERGES: dict[str, Callable[[Any, Any], Any]] = {
    "minimum": lambda first, second: [*map(min, first, second)],
    "total": lambda first, second: [*map(operator.add, first, second)],
    "highest": max,
}


def digest(value: object) -> str:
    """Return a short text that is equal on two ranks if their values have the same `repr`."""
    return hashlib.blake2b(repr(value).encode(), digest_size=12).hexdigest()


@dataclass(frozen=True)
class Votes:
    """Votes are named values that ride on a ballot, and that relays merge over the ranks.

    Build them with `Votes.of`, merge two with `|`, and read the result with the method that has the name of the
    keyword. Only this class knows the encoding: every vote except a list is a bitmap, merged by a bitwise or.
    """

    _bitmaps: Mapping[str, int]
    _lists: Mapping[str, Sequence[Any]]  # A key is a word of `_MERGES`, a space, and the vote's name.

    @classmethod
    def of(
        cls,
        any: Mapping[str, bool] = {},
        union: Mapping[str, Iterable[int]] = {},
        same: Mapping[str, object] = {},
        **lists: Mapping[str, Sequence[float]],
    ) -> Votes:
        """Build one rank's votes, from flags, sets of ids and values to compare.

        The keywords `minimum`, `total` and `highest` take lists of numbers.
        """
        bitmaps = {name: 1 for name, is_set in any.items() if is_set}
        bitmaps |= {name: bitmap for name, ids in union.items() if (bitmap := _as_bitmap(ids))}
        for name, value in same.items():
            # Store the digest beside its complement. Merging two different digests then sets some bit in both halves.
            bits = int(digest(value), 16) % _DIGEST_VALUES
            bitmaps[name] = bits * _DIGEST_VALUES + ~bits % _DIGEST_VALUES
        return cls(bitmaps, {f"{how} {name}": values for how, votes in lists.items() for name, values in votes.items()})

    def any(self, name: str) -> bool:
        """Say whether any rank set the flag `name`, or put an id into the set `name`."""
        return name in self._bitmaps

    def union(self, name: str) -> list[int]:
        """Return the ids that any rank gave, in rising order."""
        return [number for number, digit in enumerate(reversed(f"{self._bitmaps.get(name, 0):b}")) if digit == "1"]

    def same(self, name: str) -> bool:
        """Say whether all the ranks that voted on `name` gave the same value."""
        ones, zeros = divmod(self._bitmaps.get(name, 0), _DIGEST_VALUES)
        return not ones & zeros

    def minimum(self, name: str) -> Sequence[int]:
        """Return the lowest number that any rank gave at each position, as far as the shortest list goes."""
        return self._lists[f"minimum {name}"]

    def total(self, name: str) -> Sequence[float]:
        """Return the sum at each position, over the ranks that voted on `name`. It is empty if none did."""
        return self._lists.get(f"total {name}", ())

    def highest(self, name: str) -> Sequence[float]:
        """Return the one rank's list that sorts last."""
        return self._lists[f"highest {name}"]

    def covers(self, other: Votes) -> bool:
        """Say whether merging `other` would change none of these votes. Votes with lists are never replayed."""
        return not any([bitmap & ~self._bitmaps.get(name, 0) for name, bitmap in other._bitmaps.items()])

    def without(self, name: str) -> Votes:
        return Votes({key: bitmap for key, bitmap in self._bitmaps.items() if key != name}, self._lists)

    def __or__(self, other: Votes) -> Votes:
        bitmaps = {name: bitmap | self._bitmaps.get(name, 0) for name, bitmap in other._bitmaps.items()}
        lists = {**self._lists, **other._lists}
        for key in self._lists.keys() & other._lists.keys():
            lists[key] = _MERGES[key.partition(" ")[0]](self._lists[key], other._lists[key])
        return Votes({**self._bitmaps, **bitmaps}, lists)

    def __hash__(self) -> int:
        return hash(frozenset(self._bitmaps.items()))

    def encode(self) -> list[Any]:
        """Return the votes as JSON values. A bitmap can have more digits than Python will write in decimal."""
        return [{name: hex(bitmap) for name, bitmap in sorted(self._bitmaps.items())}, dict(self._lists)]

    @classmethod
    def decode(cls, bitmaps: Mapping[str, str], lists: Mapping[str, Sequence[Any]]) -> Votes:
        return cls({name: int(text, 16) for name, text in bitmaps.items()}, lists)


def _as_bitmap(ids: Iterable[int]) -> int:
    """Set one bit for each id. This takes linear time, whereas summing `1 << id` takes quadratic time."""
    listed = list(ids)
    digits = bytearray(b"0") * (max(listed, default=0) + 1)
    for number in listed:
        digits[~number] = ord("1")
    return int(digits, 2)


NO_VOTES = Votes.of()


@dataclass
class Ballot:
    """A ballot says what some `ranks` are about to do. `key` identifies the operation, and `what` describes it.

    `need` says what happens if the other ranks are not about to do the same:

    - "try": These ranks go on alone: at once if the others do something else, or after `patience` if they are silent.
    - "ask": These ranks go on alone once all the others are waiting for something else.
    - "must": All ranks get an error.
    - "exit": These ranks keep waiting, and keep serving their shards.

    NCCL pairs collectives by their order alone, across groups too, and its calls do not block the host. So ranks are
    about to do the same only if they have also `started` equally many collectives on each group that they share.
    """

    ranks: list[int]
    key: str
    what: str
    need: Need
    patience: float = 0.0
    votes: Votes = NO_VOTES
    started: dict[str, list[int]] = field(default_factory=dict)  # It maps "count group" to the ranks with that count.
    straggling: float = 0.0  # This longer patience applies to a silent rank that is not blocked in a collective.
    grace: float = 0.0  # This shorter patience applies to a rank that has stayed silent before.
    behind: bool = False  # These ranks are still in a pass that the others may have finished.

    @property
    def kind(self) -> tuple[object, ...]:
        """Ballots of one kind are merged, and travel as one."""
        return self.key, self.what, self.need, self.behind

    def absorb(self, other: Ballot) -> None:
        self.ranks += other.ranks
        self.votes |= other.votes
        self.straggling = max(self.straggling, other.straggling)
        self.grace = max(self.grace, other.grace)
        for count, ranks in other.started.items():
            self.started.setdefault(count, []).extend(ranks)


@dataclass
class Verdict:
    """A verdict says whether all ranks are in lockstep. If they are, it carries their merged votes."""

    lockstep: bool
    votes: Votes = NO_VOTES
    reason: str = ""
    error: Literal["", "mismatch", "order", "peer", "withdrawn"] = ""


class Report(NamedTuple):
    """A rank reports what it is doing only while other ranks have been waiting for a long time."""

    rank: int
    idle: float  # The rank last used a model or compiled this many seconds ago.
    compiling: bool
    started: dict[str, int]  # This counts the collectives that the rank has started, by group and backend.


def encode(record: Ballot | Verdict) -> dict[str, Any]:
    return vars(record) | {"votes": record.votes.encode()}


def decode(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"votes": Votes.decode(*message["votes"])}
