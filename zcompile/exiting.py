"""This module is zcompile's one exit handler. It runs its tasks by stage, regardless of when they were added."""

from __future__ import annotations

import atexit
import contextlib
import enum
import functools
import os
from collections.abc import Callable


class Stage(enum.IntEnum):
    CHECK_SAVES = 0  # A failed background save sets the exit status.
    LEAVE_RANKS = 1  # Each runtime serves its peers until they are done too, and then closes.
    DESTROY_GROUP = 2  # The process group ends, if zcompile started it.
    JOIN_THREADS = 3


# This maps each task to its stage and the id of the process that added it. The id keeps a forked child from running
# its parent's tasks.
tasks: dict[Callable[[], None], tuple[Stage, int]] = {}


def at_exit(stage: Stage, task: Callable[[], None]) -> None:
    """Run `task` when the script ends, unless it has been taken out of `tasks` by then."""
    tasks[task] = (stage, os.getpid())
    _register()


@functools.cache
def _register() -> None:
    """Register the handler with `atexit` when the first task is added, and not at import.

    `atexit` runs the latest handler first, and zcompile's handler must run before the process group ends.
    """
    atexit.register(_run)


def _run() -> None:
    with contextlib.ExitStack() as stack:  # The stack runs the last callback first, and goes on if a callback raises.
        for task, (_, process) in sorted(tasks.copy().items(), key=lambda item: -item[1][0]):
            if process == os.getpid():
                stack.callback(task)
