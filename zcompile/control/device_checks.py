"""This module handles checks whose verdict is computed on the device, and read once it has reached the host.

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
    verdict: Tensor  # It is on the host, and valid after the event `copied`, if there is one.
    copied: Any
    respond: Callable[[], None]


class DeviceChecks:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self.pending: deque[_Pending] = deque()

    def add(self, verdict: Tensor, respond: Callable[[], None], at_once: bool = False) -> None:
        """Call `respond` if the boolean scalar `verdict` is true.

        The call happens now if `verdict` is on the CPU or `at_once` is set. Otherwise it happens once the verdict has
        reached the host.
        """
        if at_once and not verdict.is_meta:
            verdict = verdict.cpu()
        self.postpone(verdict, respond)
        self.poll()

    def postpone(self, verdict: Tensor, respond: Callable[[], None]) -> None:
        """Queue a check like `add`, but always leave the response to a later `poll`."""
        if verdict.is_cpu:
            if verdict.item():
                self.pending.appendleft(_Pending(verdict, None, respond))
        elif not verdict.is_meta:
            on_host = self._streams.pinned((), torch.bool).copy_(verdict, non_blocking=True)
            self.pending.append(_Pending(on_host, self._streams.record(), respond))

    def poll(self) -> None:
        """Respond to the verdicts that have arrived. This never waits."""
        while self.pending and (self.pending[0].copied is None or self._streams.is_done(self.pending[0].copied)):
            check = self.pending.popleft()
            if check.verdict.item():
                check.respond()

    def finish(self) -> None:
        """Wait for all verdicts, and respond to them."""
        self.poll()
        while self.pending:
            self._streams.hold_host(self.pending[0].copied)
            self.poll()
