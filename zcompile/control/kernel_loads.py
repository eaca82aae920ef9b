"""This module keeps CUDA's lazy loading of kernels from stalling a rank that works alone.

A rank in one of the user's collectives may be waiting for a peer that is still fetching weights from this rank. NCCL
lets the host go on meanwhile. If the host then launches a kernel for the first time, CUDA loads that kernel. The load
can wait for all pending work, and hold up the copies that serve the peer. The two ranks would deadlock.

Only code that has not run before launches new kernels. So the host waits for a collective to finish, unless this step
or the previous step ran the same collective from the same line. A steady step therefore never waits.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Hashable

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.streams import Streams
from zcompile.control.fallbacks import LIBRARY_FOLDERS

_MOST_REMEMBERED = 4096  # A loop that never steps must not grow without end.


class KernelLoads:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._this_step: set[Hashable] = set()
        self._last_step: set[Hashable] = set()

    def after_collective(self, name: str, tensor: Tensor) -> None:
        """Wait for a blocking NCCL collective that the user has just started, unless a recent step also ran it."""
        place = (name, tensor.dtype, tensor.ndim, compat.frames.first_place_outside(LIBRARY_FOLDERS))
        is_steady = place in self._this_step or place in self._last_step
        if len(self._this_step) < _MOST_REMEMBERED:
            self._this_step.add(place)
        if not is_steady and not torch.cuda.is_current_stream_capturing():
            self._streams.hold_host(self._streams.record())

    def next_step(self) -> None:
        self._last_step = self._this_step
        self._this_step = set()


def warn_of_one_queue() -> None:
    if os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1":
        warnings.warn(
            "CUDA_DEVICE_MAX_CONNECTIONS=1 puts all streams into one hardware queue. A rank that waits in an NCCL "
            "collective may then be unable to serve its weights, so a rank that evaluates or logs alone would hang. "
            "Unset the variable.",
            stacklevel=2,
        )
