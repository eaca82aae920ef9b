"""This module makes a process fail after its script has ended, when an exception no longer changes its exit status."""

from __future__ import annotations

import ctypes
import os
import sys

from zcompile.logs import log


def fail(reason: object) -> None:
    """Log `reason`, and have the process exit with status 1.

    The C library runs this handler after Python's own, so those still flush files and end process groups.
    """
    log.error("This process exits with status 1. %s", reason)
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def fail_now(reason: object) -> None:
    """Do as `fail` does, in a child of multiprocessing. Such a child ends by `os._exit`, which skips the C handler."""
    log.error("This process exits with status 1. %s", reason)
    sys.stdout.flush()
    os._exit(1)
