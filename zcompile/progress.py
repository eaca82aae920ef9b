"""This module shows a bar on the terminal while a save, a load or an export takes long."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

DELAY = 2.0  # Work that takes fewer seconds shows nothing.
_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| [{elapsed}<{remaining}]"
Advance = Callable[[int], Any]


def unshown(amount: int) -> None:
    """Stand in for a bar that nobody sees."""


@contextlib.contextmanager
def bar(what: str, total: int) -> Iterator[Advance]:
    """Yield a function that adds to the work done, out of `total`.

    Only the first rank's main thread shows a bar. A background save would draw over the script's own output.
    """
    rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))
    if rank or threading.current_thread() is not threading.main_thread() or not sys.stderr.isatty():
        yield unshown
        return
    from tqdm import tqdm

    with tqdm(desc=what, total=total, delay=DELAY, leave=False, bar_format=_FORMAT) as shown:
        yield shown.update
