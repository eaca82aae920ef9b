"""Transfers that are still in flight, which bounds the memory that they hold."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable


class Backlog(deque[Callable[[], None]]):
    """Each item waits for one transfer, and holds its buffers until then."""

    def finish(self, keep: int = 0) -> None:
        """Wait for all but the newest `keep`, in the order in which they started."""
        while len(self) > keep:
            self.popleft()()
