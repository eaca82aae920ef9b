"""Transfers that are still in flight."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from zcompile import compat

_TAKEN = torch.empty(0, device="cpu")


class Work:
    """A bucket on its way. It holds its buffers until `wait`."""

    def __init__(self, finish: Callable[[], list[Tensor]]) -> None:
        self._finish: Callable[[], list[Tensor]] | None = finish
        self._result: list[Tensor] = []
        self._done = False
        self._lock = threading.Lock()  # the thread that settles a lease may wait for it too

    def wait(self) -> list[Tensor]:
        """Its tensors, safe to use on the current stream."""
        if not self._done:
            with self._lock, compat.plain_ops():
                finish, self._finish = self._finish, None
                if finish is not None:
                    self._result = finish()
                self._done = True
        return self._result

    def take(self, index: int) -> Tensor:
        """One of its tensors, which it then no longer holds."""
        result = self._result if self._done else self.wait()
        tensor, result[index] = result[index], _TAKEN
        return tensor


class WorkQueue(deque[Callable[[], None]]):
    """Bounds the memory in flight. Each item waits for one transfer, and holds its buffers until then."""

    def finish(self, keep: int = 0) -> None:
        """Wait for all but the newest `keep`, in the order in which they started."""
        while len(self) > keep:
            self.popleft()()
