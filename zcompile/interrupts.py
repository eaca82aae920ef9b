"""This module delays Ctrl-C during collectives and writes, so that a script can catch it and still save.

Ranks then stop at different places, but never with a collective half started or with only some shards updated.

An interrupt is *pending* from the signal until KeyboardInterrupt is raised. It is raised at once if the main thread is
outside all `uninterrupted` calls and write phases. Otherwise it is raised when an outermost `uninterrupted` call
returns with no write phase open. Outside a write phase, a rank with a pending interrupt stops waiting for its peers.
After `_LONGEST_DELAY` seconds, the interrupt is raised wherever the rank is.
"""

from __future__ import annotations

import functools
import math
import signal
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast

from zcompile import compat

REMARK = ", after an interrupt"
_LONGEST_DELAY = 10.0
_RECENT = 60.0
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Watcher(Protocol):
    def on_interrupt(self) -> bool:
        """Stop waiting for the other ranks. Return True instead if a write phase is open, which must finish."""


class _Thread(threading.local):
    depth = 0  # This counts the `uninterrupted` calls that the thread is in.


class _Handler:
    def __init__(self) -> None:
        self.watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()
        self.pending_since: float | None = None
        self.raised_at = -math.inf

    def __call__(self, number: int, frame: object) -> None:
        if self.pending_since is None:
            self.pending_since = time.monotonic()
            timer = threading.Timer(_LONGEST_DELAY, self._insist, [self.pending_since])
            timer.daemon = True
            timer.start()
        is_overdue = time.monotonic() - self.pending_since >= _LONGEST_DELAY
        if is_overdue or not (stop_waiting() or _thread.depth):
            raise_pending()

    def _insist(self, since: float) -> None:
        if self.pending_since == since:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


_thread = _Thread()
_handler = _Handler()


def watch(watcher: Watcher) -> None:
    """Have `watcher` told of interrupts, and install the SIGINT handler unless the script has its own."""
    _handler.watchers.add(watcher)
    if _on_main_thread() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _handler)


def uninterrupted(function: _Function) -> _Function:
    """Decorate a function so that Ctrl-C is delayed until it returns. Dynamo never traces such a function."""

    @compat.dynamo.never_traced
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        _thread.depth += 1
        try:
            return function(*args, **kwargs)
        finally:
            _thread.depth -= 1
            if _handler.pending_since and not _thread.depth and not stop_waiting():
                raise_pending()

    return cast(_Function, call)


def is_nested() -> bool:
    """Say whether the running `uninterrupted` call began inside another, as a signal handler's call may."""
    return _thread.depth > 1


def stop_waiting() -> bool:
    """If an interrupt is pending, tell the watchers to stop waiting for other ranks.

    Return True if the interrupt must stay pending because a write phase is open.
    """
    is_pending = _handler.pending_since is not None and _on_main_thread()
    return is_pending and any([watcher.on_interrupt() for watcher in list(_handler.watchers)])


def raise_pending() -> None:
    """Raise KeyboardInterrupt if an interrupt is pending. The caller must be at a safe place."""
    if _handler.pending_since is not None and _on_main_thread():
        _handler.pending_since = None
        _handler.raised_at = time.monotonic()
        raise KeyboardInterrupt


def was_recent() -> bool:
    """Say whether this rank was interrupted recently, in which case its peers may have stopped somewhere else."""
    return time.monotonic() - _handler.raised_at < _RECENT


def forget() -> None:
    """Forget the last interrupt, because all ranks have reached an optimizer's step and so are together again."""
    _handler.raised_at = -math.inf


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
