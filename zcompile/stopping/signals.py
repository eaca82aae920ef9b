"""This module implements `zcompile.stop_requested`. A signal passes through three states on each rank.

    received   This rank's handler has noted the signal. The handler does nothing else, so any moment is safe.
    heard      A barrier's verdict has carried the signal. Every rank at that barrier hears it together.
    agreed     A step has ended since. Only now does the script learn of the signal.

A rank adds the signals that it knows of to the ballot of each barrier, so they need no message of their own.
"""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from zcompile import compiler
from zcompile.stopping import workers

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)

known: set[int] = set()  # This rank has received or heard these signals.
heard: set[int] = set()
agreed: set[int] = set()
_replaced: dict[int, Any] = {}  # For each signal that this rank listens to, this is the handler that it had before.


@compiler.disable
def stop_requested() -> bool:
    """Say whether the job has been asked to stop. All ranks call this, and get the same answer after the same step.

    The first call installs handlers for SIGTERM and SIGUSR1, so make it before the training loop. Those signals then
    no longer end the process. The script must save and exit by itself.

    Returns:
        True once SIGTERM or SIGUSR1 has reached any rank and an optimizer's step has followed. It then stays True.

    Raises:
        ValueError: The first call is not made from the main thread, which alone can install a handler.
    """
    if not _replaced:
        _listen(STOP_SIGNALS)
    return bool(agreed)


def is_listening() -> bool:
    return bool(_replaced)


def end_step() -> None:
    """Let the script see the signals that all ranks have heard."""
    agreed.update(heard)


@contextlib.contextmanager
def listening(numbers: Sequence[int] = STOP_SIGNALS) -> Iterator[None]:
    """Listen to signals while a framework's training loop runs, and then put the earlier handlers back.

    Off the main thread, where Python allows no handlers, this does nothing. After the loop, `stop_requested` still
    says whether a signal has stopped it.
    """
    before = set(_replaced)
    if not before:
        agreed.clear()
    if threading.current_thread() is threading.main_thread():
        _listen(numbers)
    try:
        yield
    finally:
        for number in _replaced.keys() - before:
            signal.signal(number, _replaced.pop(number) or signal.SIG_DFL)
        if not before:
            known.clear()
            heard.clear()


def _listen(numbers: Sequence[int]) -> None:
    for number in set(numbers) - _replaced.keys():
        _replaced[number] = signal.signal(number, _receive)
    if numbers:
        workers.protect(_replaced)


def _receive(number: int, frame: Any) -> None:
    known.add(number)
    if callable(earlier := _replaced.get(number)):
        earlier(number, frame)
