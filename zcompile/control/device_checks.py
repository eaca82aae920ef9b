"""Checks whose verdict is computed on the device, and read once it has reached the host.

Reading a verdict at once would make the host wait for all queued work. So a steady step copies it to pinned memory, and
a later call looks at it. Saving, exporting and the end of the script wait for the verdicts that are still on their way.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zcompile.comm.streams import Streams


class _Pending(NamedTuple):
    verdict: Tensor  # It is in pinned host memory, and valid after the event `copied`.
    copied: Any
    respond: Callable[[], None]


class DeviceChecks:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._pending: deque[_Pending] = deque()

    def add(self, verdict: Tensor, respond: Callable[[], None], at_once: bool = False) -> None:
        """Call `respond` if the boolean scalar `verdict` is true: now on the CPU or if `at_once`, and else later."""
        if verdict.is_meta:
            return
        if at_once or verdict.is_cpu:
            if verdict.item():
                respond()
            return
        on_host = self._streams.pinned((), torch.bool).copy_(verdict, non_blocking=True)
        self._pending.append(_Pending(on_host, self._streams.record(), respond))
        self.poll()

    def poll(self) -> None:
        """Respond to the verdicts that have arrived. This never waits."""
        while self._pending and self._streams.is_done(self._pending[0].copied):
            check = self._pending.popleft()
            if check.verdict.item():
                check.respond()

    def finish(self) -> None:
        """Wait for all verdicts, and respond to them."""
        while self._pending:
            self._streams.hold_host(self._pending[0].copied)
            self.poll()
