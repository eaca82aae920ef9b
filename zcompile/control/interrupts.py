"""Ctrl-C. It is held back while zcompile or an optimizer's step runs, so that a script can catch it and still save.

Ranks then stop at different places, but never with a collective half started, or with only some rows updated.
"""

from __future__ import annotations

import os
import signal
import threading
import time
import weakref
from pathlib import Path
from types import FrameType
from typing import Protocol

from zcompile import compat
from zcompile.control.ballots import Verdict

_LONGEST_DELAY = 10.0  # after that it is raised wherever the rank is
_SKEW = 5.0  # how much later than one rank another may get it
_RECENT = 60.0
_REMARK = ", after an interrupt"
_UNSAFE = tuple(
    f"{Path(__file__).parents[1] / folder}{os.sep}"
    for folder in ("checkpoint", "comm", "control", "optim", "runtime", "tensor")
)


class Watcher(Protocol):
    def on_interrupt(self) -> bool: ...


class _Handler:
    def __init__(self) -> None:
        self.watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()
        self.pending: float | None = None  # since when
        self.raised: float | None = None
        self._echo = False  # the next signal is this one's own reminder

    def __call__(self, number: int, frame: FrameType | None) -> None:
        echo, self._echo = self._echo, False
        if echo and self.pending is None:
            return
        first, self.pending = self.pending is None, self.pending or time.monotonic()
        writing = any([watcher.on_interrupt() for watcher in list(self.watchers)])
        if (
            not (writing or compat.frames.passes_through(frame, _UNSAFE))
            or time.monotonic() - self.pending > _LONGEST_DELAY
        ):
            self.deliver()
        if first or echo:
            timer = threading.Timer(0.005, self._remind)
            timer.daemon = True
            timer.start()

    def _remind(self) -> None:
        if self.pending is not None:
            self._echo = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def deliver(self) -> None:
        self.pending, self.raised = None, time.monotonic()
        raise KeyboardInterrupt


_handler = _Handler()


def watch(watcher: Watcher) -> None:
    """A handler of the script's own is left alone."""
    _handler.watchers.add(watcher)
    if _on_main_thread() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _handler)


def remark() -> str:
    """For what a rank tells the others that it is doing. It is empty unless the rank was interrupted lately."""
    return _REMARK if _handler.raised and time.monotonic() - _handler.raised < _RECENT else ""


def forget() -> None:
    """All ranks have reached an optimizer's step, so they are together again."""
    _handler.raised = None


def calls_for_retry(verdict: Verdict, since: float, writing: bool) -> bool:
    """After a barrier has failed. If this rank has an interrupt to raise, here is a safe place."""
    if _handler.pending and not writing and _on_main_thread():
        _handler.deliver()
    if verdict.error != "withdrawn" and not (_REMARK in verdict.reason and time.monotonic() - since < _SKEW):
        return False
    time.sleep(0.02)
    return True


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
