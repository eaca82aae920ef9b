"""This module keeps a rank's data workers alive through a stop signal, so that the rank can finish its step.

torchrun signals a rank's whole process group, and Slurm signals every process of the job. A worker cannot just ignore
SIGTERM, because that is also how its own rank ends it. So a worker blocks the signals, and a thread takes each one and
looks at who sent it.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import get_worker_info

from zcompile import compat
from zcompile.logs import announce


class _Shield:
    """This runs in each new child of `multiprocessing`. `handlers` has the signals, with the rank's old handlers."""

    handlers: Mapping[int, Any] = {}

    def __call__(self) -> None:
        _shield(dict(self.handlers))

    def __reduce__(self) -> tuple[Any, ...]:
        """Shield a child that is spawned instead of forked, as it unpickles this object."""
        return _shield, (dict.fromkeys(self.handlers),)


_each_child = _Shield()


def protect(handlers: Mapping[int, Any]) -> None:
    """Protect this rank's workers from the signals in `handlers`, for as long as that mapping has them."""
    if _each_child.handlers is handlers:
        return
    _each_child.handlers = handlers
    compat.processes.in_each_child(_each_child)
    # A worker that is running already cannot be shielded. Outside the process group, it escapes torchrun's signal.
    for child in [child for child in multiprocessing.active_children() if child.daemon]:
        try:
            os.setpgid(child.pid or 0, 0)
        except ProcessLookupError:  # The worker has just ended.
            continue
        except PermissionError:  # It was spawned, and only a forked child can be moved.
            _warn_of_early_workers()
        if "SLURM_JOB_ID" in os.environ:
            _warn_of_early_workers()


def _warn_of_early_workers() -> None:
    announce(
        "A stop signal may kill this rank's data workers before it has saved, because they started before the first "
        "call of zcompile.stop_requested(). Call it once before iterating over the loader."
    )


def _shield(handlers: Mapping[int, Any]) -> None:
    can_shield = bool(handlers) and hasattr(signal, "sigwaitinfo")  # macOS does not say who sent a signal.
    if can_shield:
        signal.pthread_sigmask(signal.SIG_BLOCK, handlers)
    for number, handler in handlers.items():
        signal.signal(number, handler or signal.SIG_DFL)
    if can_shield:
        threading.Thread(target=_obey_only_the_rank, args=[set(handlers)], name="zcompile-shield", daemon=True).start()
        compat.processes.around_each_popen(functools.partial(_unblocked, set(handlers)))


@contextlib.contextmanager
def _unblocked(numbers: set[int]) -> Iterator[None]:
    """A program inherits the blocked signals of the thread that starts it, and could then not be terminated."""
    before = signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _obey_only_the_rank(numbers: set[int]) -> None:
    while True:
        received = signal.sigwaitinfo(numbers)  # type: ignore[attr-defined,unused-ignore]
        rank = multiprocessing.parent_process()
        if rank and received.si_pid not in (rank.pid, os.getpid()) and rank.is_alive():
            continue
        if get_worker_info():  # torch reports any other end of a data worker as an error.
            os._exit(0)
        with _unblocked(numbers):
            signal.pthread_kill(threading.get_ident(), received.si_signo)
