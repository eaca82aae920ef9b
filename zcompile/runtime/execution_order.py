"""Guesses which weights are used next, from the order of past use. A wrong guess costs a gather that nobody reads."""

from __future__ import annotations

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
        on_track = cursor and self.latest != WRITE and past[cursor] == use
        self._cursor = cursor + 1 if on_track and cursor else self._after.get(context)
        past.append(use)
        self._after[context], self.latest = len(past), use
        if use == WRITE:
            writes = [index for index, known in enumerate(past) if known == WRITE]
            self._drop(writes[-_WRITES_REMEMBERED - 1 :][0])
        elif len(past) > 2 * _USES_REMEMBERED:  # a loop that never writes
            self._drop(_USES_REMEMBERED)

    def _drop(self, count: int) -> None:
        del self._past[:count]
        self._after = {context: index - count for context, index in self._after.items() if index > count}
        self._cursor = None

    def upcoming(self) -> tuple[int, ...]:
        """Up to the next write."""
        uses = self._past[self._cursor : self._cursor + _LOOKAHEAD] if self._cursor else []
        return tuple(uses[: uses.index(WRITE)] if WRITE in uses else uses)
