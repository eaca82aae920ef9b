"""This module ends a host's ranks if their agent is killed.

Nothing else would end them, because torchrun gives each rank a separate session.

The watchdog is this file, run as a program. It imports no torch, and waits on a pipe that only the agent holds open.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Iterator

import psutil

_MARK = "ZCOMPILE_LAUNCH_ID"  # Every process that the agent starts inherits this variable.
_GRACE_SECONDS = 30


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """End the processes that are started inside the block, if this process dies before the block ends."""
    mark = secrets.token_hex(16)
    command = [sys.executable, __file__, mark]
    starter = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
    assert starter.stdin
    if starter.wait():
        raise OSError("The process that watches over the ranks did not start.")
    os.environ[_MARK] = mark
    try:
        yield
    finally:
        del os.environ[_MARK]
        with starter.stdin, contextlib.suppress(BrokenPipeError):  # Someone may have ended the watchdog.
            starter.stdin.write(b"done")


def _end_marked(mark: str) -> None:
    for ending in (signal.SIGTERM, signal.SIGKILL):
        marked = [each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get(_MARK) == mark]
        for process in marked:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(ending)
        psutil.wait_procs(marked, _GRACE_SECONDS)


# The fork leaves the watchdog an orphan, so that the agent's only children are its ranks.
if __name__ == "__main__" and not os.fork() and not sys.stdin.read():
    _end_marked(sys.argv[1])
