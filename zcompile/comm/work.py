"""This module tracks transfers that are still in flight."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from zcompile import compat
from zcompile.errors import ShardingError
from zcompile.interrupts import uninterrupted
from zcompile.timing import TRANSFERS, waiting

_TAKEN = torch.empty(0, device="cpu")


class Work:
    """A `Work` is a bucket in flight. It holds the transfer's buffers until `wait` is called.

    If `wait` raises, as it does when memory runs out, the bucket is lost. Code that stores a `Work` sets `on_failure`
    to a callback that discards the `Work`.
    """

    on_failure: Callable[[Work], None] | None = None

    def __init__(self, finish: Callable[[], list[Tensor]]) -> None:
        self._finish: Callable[[], list[Tensor]] | None = finish
        self._result: list[Tensor] = []
        self._done = False
        self._lock = threading.Lock()  # The thread that drains a replayed schedule may call `wait` too.

    def wait(self) -> list[Tensor]:
        """Return the bucket's tensors, which are then safe to use on the current stream."""
        if not self._done:
            self._complete()
        return self._result

    @uninterrupted
    def _complete(self) -> None:
        with self._lock, compat.tensors.plain_ops(), waiting(TRANSFERS):
            if self._done:
                return
            finish = self._finish
            self._finish = None
            if finish is None:
                raise ShardingError(
                    "An earlier error lost a transfer that this pass needs. Run the forward pass again."
                )
            try:
                self._result = finish()
            except BaseException:
                if self.on_failure:
                    self.on_failure(self)
                raise
            self._done = True

    def take(self, index: int) -> Tensor:
        """Hand over one of the bucket's tensors. The `Work` then no longer holds it."""
        result = self._result if self._done else self.wait()
        tensor = result[index]
        result[index] = _TAKEN
        return tensor


class WorkQueue(deque[Callable[[], None]]):
    """A `WorkQueue` lets its user bound the memory in flight.

    Each item is a function that waits for one transfer, and holds the transfer's buffers until it is called.
    """

    def finish(self, keep: int = 0) -> None:
        """Wait for all but the newest `keep` transfers, in the order in which they started."""
        while len(self) > keep:
            self.popleft()()
