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


# Each task has its stage, and the process that added it. A forked child must not run its parent's tasks.
tasks: dict[Callable[[], None], tuple[Stage, int]] = {}


def at_exit(stage: Stage, task: Callable[[], None]) -> None:
    """Run `task` when the script ends, unless it has been taken out of `tasks` by then."""
    tasks[task] = (stage, os.getpid())
    _register()


@functools.cache
def _register() -> None:
    """Register with `atexit` late, because later handlers run first, and ours must precede the process group's end."""
    atexit.register(_run)


def _run() -> None:
    with contextlib.ExitStack() as stack:  # It runs the last callback first, and goes on if one raises.
        for task, (_, process) in sorted(tasks.copy().items(), key=lambda item: -item[1][0]):
            if process == os.getpid():
                stack.callback(task)
