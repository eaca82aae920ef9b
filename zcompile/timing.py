"""This module splits a rank's steps into phases, by stamping each moment at which the phase changes.

A step runs from the end of one update to the end of the next. On the CPU a stamp is the time. On a GPU it is an event
on the current stream, so that a phase lasts as long as it does on the device, however far ahead the host runs. Events
are read only once the device has passed them, so timing never makes the host wait.

    any       --> FORWARD     A model is called, or a weight is used outside a backward pass.
    any       --> BACKWARD    A backward pass uses a weight.
    any       --> OPTIMIZER   The gradients are synced, as for clipping, or an optimizer's step begins.
    any       --> OUTSIDE     The model returns, the backward pass ends, or the optimizer's step ends.
    any       --> TRANSFERS   The rank waits for a gather or a reduction, and then returns to the phase before.
    any       --> RANKS       The same, for an agreement or a blocking collective of the user's.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from zcompile import compat

FORWARD = "forward"
BACKWARD = "backward"
OPTIMIZER = "optimizer"
OUTSIDE = "outside"
TRANSFERS = "waiting_for_transfers"
RANKS = "waiting_for_ranks"
WORKING = (FORWARD, BACKWARD, OPTIMIZER, OUTSIDE)
PHASES = (FORWARD, BACKWARD, OPTIMIZER, TRANSFERS, RANKS, OUTSIDE)

_MOST_MARKS = 20_000  # A loop that never steps must not grow without end.
_Marks = list[tuple[str, Any]]


class Clock(Protocol):
    def stamp(self) -> Any: ...
    def is_done(self, stamp: Any) -> bool: ...
    def seconds_between(self, first: Any, second: Any) -> float: ...


class StepTimer:
    """One timer serves the whole process, because a step may use several models and runtimes.

    It stamps nothing until an optimizer has stepped, so inference costs nothing.
    """

    def __init__(self) -> None:
        self.phase = OUTSIDE
        self._marks: _Marks | None = None  # It is None during a step that is not timed.
        self._clock: Clock | None = None
        self._stamp: Callable[[], Any] = time.perf_counter
        self._unread: deque[_Marks] = deque(maxlen=4)  # The device has yet to finish these steps.
        self._thread = 0
        self._open_calls = 0
        self._compiles = 0
        self.has_run_backward = False

    @property
    def is_timing(self) -> bool:
        return self._marks is not None

    def enter(self, phase: str) -> str:
        """Switch to `phase`, and return the phase before. Only the training thread's calls count."""
        before = self.phase
        if phase is not before and (threading.get_ident() == self._thread or compat.autograd.in_backward()):
            self.phase = phase
            if (marks := self._marks) is not None:
                marks.append((phase, self._stamp()))
                if len(marks) > _MOST_MARKS:
                    self._marks = None
        return before

    def note_use(self, backward: bool) -> None:
        """Note that a weight is used, which shows a pass even if the model's own hooks do not run."""
        if not backward:
            if self.phase is not FORWARD:
                self.enter(FORWARD)
        elif self.phase is not BACKWARD:
            self.has_run_backward = True
            self.enter(BACKWARD)
            compat.autograd.when_backward_ends(lambda: self.enter(OUTSIDE))  # type: ignore[arg-type]

    def count_calls(self, change: int) -> None:
        """Count the start or the end of a model's call. Calls can nest."""
        if threading.get_ident() == self._thread and not compat.autograd.in_backward():
            self._open_calls = max(self._open_calls + change, 0)
            self.enter(FORWARD if self._open_calls else OUTSIDE)

    def end_step(self, clock: Clock, times_next: bool) -> list[dict[str, float]]:
        """End a step, and return the seconds in each phase of every step that has become readable.

        A step that compiled is left out, since later steps will not be like it.
        """
        compiles = compat.dynamo.frames_compiled()
        if clock is not self._clock:
            self._unread.clear()
        elif self._marks and compiles == self._compiles:
            self._unread.append([*self._marks, (OUTSIDE, clock.stamp())])
        self._clock = clock
        self._stamp = clock.stamp
        self._compiles = compiles
        self._thread = threading.get_ident()
        self._open_calls = 0
        self.has_run_backward = False
        self.phase = OUTSIDE
        self._marks = [(OUTSIDE, clock.stamp())] if times_next else None
        steps = []
        while self._unread and all([clock.is_done(stamp) for _, stamp in reversed(self._unread[0])]):
            steps.append(_seconds_by_phase(self._unread.popleft(), clock))
        return steps


def _seconds_by_phase(marks: _Marks, clock: Clock) -> dict[str, float]:
    seconds = dict.fromkeys(PHASES, 0.0)
    for (phase, start), (_, end) in itertools.pairwise(marks):
        seconds[phase] += clock.seconds_between(start, end)
    return seconds


timer = StepTimer()


class waiting:
    """This context manager counts its block as the waiting `phase`."""

    def __init__(self, phase: str) -> None:
        self._phase = phase

    def __enter__(self) -> None:
        self._before = timer.enter(self._phase)

    def __exit__(self, *error: object) -> None:
        timer.enter(self._before)
