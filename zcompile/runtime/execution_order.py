"""This module guesses which weights are used next, from the order of past use.

A wrong guess costs a gather that nobody reads.
"""

from __future__ import annotations

import array
from collections import deque
from typing import NamedTuple

WRITE = 0  # In the order of uses, this number stands for a write, which no prefetched copy outlives.
_WRITES_REMEMBERED = 4
_USES_REMEMBERED = 2**14
_LOOKAHEAD = 64


class Use(NamedTuple):
    """A use is one read of some weights, by a module or by a graph's `wait` node."""

    weights: tuple[int, ...]  # These are their ids.
    backward: bool


class ExecutionOrder:
    """This class predicts uses by moving a cursor through the past uses, for as long as their order repeats.

    It identifies each use by the integer that `number` gives it.
    """

    def __init__(self) -> None:
        self._numbers: dict[Use, int] = {}
        self.uses = [Use((), False)]  # The index is the use's number.
        self.latest = WRITE
        self._past = array.array("I", [WRITE])
        self._cursor: int | None = None  # The uses from this place in `_past` on are expected next.
        self._dropped = 0  # The places in `_after` and `_writes` also count the uses that have left `_past`.
        self._writes = deque([0], maxlen=_WRITES_REMEMBERED + 1)
        # This maps two consecutive uses to the place in `_past` that followed them. A pair tells apart the uses of a
        # shared weight, and tells recomputation from the backward pass.
        self._after: dict[tuple[int, int], int] = {}

    def number(self, use: Use) -> int:
        if (number := self._numbers.get(use)) is None:
            number = self._numbers[use] = len(self.uses)
            self.uses.append(use)
        return number

    def note(self, use: int) -> None:
        past = self._past
        context = (self.latest, use)
        if context == (WRITE, WRITE):
            return
        # After a write, restart from the latest step that began with the same use, so that ranks with different
        # histories soon make the same guesses.
        if self._cursor and self.latest != WRITE and past[self._cursor] == use:
            self._cursor += 1
        else:
            found = self._after.get(context, 0) - self._dropped
            self._cursor = found if found > 0 else None
        past.append(use)
        self._after[context] = self._dropped + len(past)
        self.latest = use
        if use == WRITE:
            self._writes.append(self._dropped + len(past) - 1)
            self._drop(max(self._writes[0] - self._dropped, 0))
        elif len(past) > 2 * _USES_REMEMBERED:  # A loop that never writes must not grow the record without end.
            self._drop(_USES_REMEMBERED)

    def _drop(self, count: int) -> None:
        del self._past[:count]
        self._dropped += count
        self._cursor = None
        if len(self._after) > 4 * _USES_REMEMBERED:
            self._after = {context: place for context, place in self._after.items() if place > self._dropped}

    def outlook(self) -> bytes:
        """Return a key that stands for the expected uses, and is quick to hash. It is empty if there is no guess."""
        return self._past[self._cursor : self._cursor + _LOOKAHEAD].tobytes() if self._cursor else b""

    def upcoming(self) -> list[int]:
        """Return the uses that are expected before the next write."""
        uses = [*array.array("I", self.outlook()), WRITE]
        return uses[: uses.index(WRITE)]
