"""This module makes a process fail after its script has ended, when an exception no longer changes its exit status."""

from __future__ import annotations

import ctypes
import os
import sys

from zcompile.logs import log


def fail(reason: object) -> None:
    """Log `reason`, and have the process exit with status 1.

    This registers a C exit handler, which runs after Python's exit handlers. So Python still flushes files and ends
    process groups.
    """
    log.error("This process exits with status 1. %s", reason)
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def fail_now(reason: object) -> None:
    """Log `reason`, and exit with status 1 at once.

    This is for a child of multiprocessing, which ends by `os._exit` and so would skip the C handler of `fail`.
    """
    log.error("This process exits with status 1. %s", reason)
    sys.stdout.flush()
    os._exit(1)
