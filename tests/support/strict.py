"""A transport that fails where NCCL would hang or corrupt. The pools' ranks use it by default."""

import hashlib
import itertools
import random
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from zcompile import compat
from zcompile.runtime import transport


class OrderError(AssertionError):
    pass


class StrictTransport(transport.Transport):
    """Checks that all ranks start the same collectives in the same order, and from one thread."""

    max_delay = 0.0

    def __init__(self, inner, store, rank, world):
        self.inner, self.landings = inner, inner.landings
        self._group = dist.ProcessGroupGloo(dist.PrefixStore("strict", store), rank, world)
        self.rank, self.world, self._thread = rank, world, threading.current_thread()
        self._store, self._parts = store, itertools.count()

    def _among(self, ranks):
        """It belongs to the first thread that uses it."""
        store = dist.PrefixStore(f"{next(self._parts)} {list(ranks)}", self._store)
        part = StrictTransport(self.inner.among(ranks), store, list(ranks).index(self.rank), len(ranks))
        part._thread = None
        return part

    def all_to_all(self, sent, received):
        return self._checked("all_to_all", [sent], lambda: self.inner.all_to_all(sent, received))

    def all_gather(self, buffers):
        return self._checked("all_gather", buffers, lambda: self.inner.all_gather(buffers))

    def reduce_scatter(self, buffers, sums):
        return self._checked("reduce_scatter", buffers, lambda: self.inner.reduce_scatter(buffers, sums))

    def _checked(self, kind, buffers, start):
        self._thread = self._thread or threading.current_thread()
        if threading.current_thread() is not self._thread:
            raise OrderError(f"{kind} was started by a second thread")
        time.sleep(random.SystemRandom().random() * self.max_delay)
        call = f"{kind} {[(tuple(buffer.shape), buffer.dtype) for buffer in buffers]}"
        mine = torch.tensor(list(hashlib.sha256(call.encode()).digest()))
        everyone = [torch.empty_like(mine) for _ in range(self.world)]
        with compat.unprofiled():
            compared = self._group.allgather([everyone], [mine])
        finish = start()

        def checked_finish(timeout):
            compared.wait(timedelta(seconds=timeout))
            if any(not torch.equal(mine, theirs) for theirs in everyone):
                raise OrderError(f"another rank started something else in place of {call}")
            finish(timeout)

        return checked_finish


real_transport_for = transport.transport_for


def install():
    def transport_for(group, store, device, timeout):
        inner = real_transport_for(group, store, device, timeout)
        if group.size() == 1 or device.type != "cpu":
            return inner
        return StrictTransport(inner, store, group.rank(), group.size())

    transport.transport_for = transport_for
