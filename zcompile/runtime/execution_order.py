"""Guesses which weights are used next, from the order of past use. A wrong guess costs a gather that nobody reads."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

WRITE = 0
_WRITES_REMEMBERED, _USES_REMEMBERED, _LOOKAHEAD = 4, 2**14, 64


class Use(NamedTuple):
    weights: tuple[int, ...]  # by id
    backward: bool


class ExecutionOrder:
    """Follows the past for as long as it repeats. It knows a use by its `number`.

    `WRITE` stands for a write, which no copy of a weight outlives.
    """

    def __init__(self) -> None:
        self._numbers: dict[Use, int] = {}
        self.uses = [Use((), False)]  # by number
        self._past = [WRITE]
        self._dropped = 0  # The places in `_after` and `_writes` also count the uses that have left `_past`.
        self._writes = deque([0], maxlen=_WRITES_REMEMBERED + 1)
        self.latest = WRITE
        # Two uses of context tell the uses of a shared weight apart, and recomputation from the backward pass.
        self._after: dict[tuple[int, int], int] = {}
        self._cursor: int | None = None

    def number(self, use: Use) -> int:
        if (number := self._numbers.get(use)) is None:
            number = self._numbers[use] = len(self.uses)
            self.uses.append(use)
        return number

    @property
    def is_new(self) -> bool:
        """Whether it has no guess at what follows."""
        return self._cursor is None

    def note(self, use: int) -> None:
        past, cursor, context = self._past, self._cursor, (self.latest, use)
        if context == (WRITE, WRITE):
            return
        # After a write, start from the latest like step, so that ranks with different pasts soon guess alike.
        if cursor and self.latest != WRITE and past[cursor] == use:
            self._cursor = cursor + 1
        else:
            found = self._after.get(context, 0) - self._dropped
            self._cursor = found if found > 0 else None
        past.append(use)
        self._after[context] = self._dropped + len(past)
        self.latest = use
        if use == WRITE:
            self._writes.append(self._dropped + len(past) - 1)
            self._drop(max(self._writes[0] - self._dropped, 0))
        elif len(past) > 2 * _USES_REMEMBERED:  # a loop that never writes
            self._drop(_USES_REMEMBERED)

    def _drop(self, count: int) -> None:
        del self._past[:count]
        self._dropped += count
        self._cursor = None
        if len(self._after) > 4 * _USES_REMEMBERED:
            self._after = {context: place for context, place in self._after.items() if place > self._dropped}

    def upcoming(self) -> tuple[int, ...]:
        """Up to the next write."""
        if not (cursor := self._cursor):
            return ()
        uses = self._past[cursor : cursor + _LOOKAHEAD]
        return tuple(uses[: uses.index(WRITE)] if WRITE in uses else uses)
