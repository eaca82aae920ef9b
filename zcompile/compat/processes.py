"""This module wraps private parts of `multiprocessing`, `subprocess` and `threading`."""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401  (It must register its exit handler before `before_pools_close` does.)
import contextlib
import functools
import multiprocessing.util
import subprocess
import threading
from collections.abc import Callable
from typing import Any


@functools.cache
def in_each_child(prepare: Callable[[], None]) -> None:
    """Have `prepare` reach every later child of `multiprocessing`, before the child's own work starts.

    A forked child calls it. A spawned child unpickles it, because each process inherits its parent's `_config`.
    """
    multiprocessing.util.register_after_fork(prepare, lambda registered: registered())
    multiprocessing.current_process()._config["zcompile"] = prepare  # type: ignore[attr-defined]


@functools.cache
def before_pools_close(task: Callable[[], None]) -> None:
    """Run `task` when the script ends, while thread pools still take work. They refuse it before `atexit` runs."""
    threading._register_atexit(task)  # type: ignore[attr-defined]


def around_each_popen(context: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """Have this process start each program of `subprocess` inside `context()`."""
    start = subprocess.Popen._execute_child  # type: ignore[attr-defined]

    def start_inside(*args: Any, **kwargs: Any) -> None:
        with context():
            start(*args, **kwargs)

    subprocess.Popen._execute_child = start_inside  # type: ignore[attr-defined]
