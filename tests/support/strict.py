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
from zcompile.comm import choice, transport

_MOST_GROUPS = 32


class OrderError(AssertionError):
    pass


class StrictTransport(transport.Transport):
    """Checks that all ranks start the same collectives in the same order, and from one thread.

    NCCL's calls do not hold the host, so the order takes in the user's own collectives, on any NCCL group: ranks that
    share a group must have started equally many on it. Two other threads act for the one that trains, and are
    allowed: that of a CUDA backward pass, and the one that drains a replay.
    """

    max_delay, one_thread = 0.0, True

    def __init__(self, inner, store, rank, world):
        self.inner, self.copies, self.launches = inner, inner.copies, inner.launches
        self._group = dist.ProcessGroupGloo(dist.PrefixStore("strict", store), rank, world)
        self.rank, self.world, self._thread = rank, world, threading.current_thread()
        self._store, self._parts = store, itertools.count()

    def _among(self, ranks, purpose):
        """It belongs to the first thread that uses it."""
        store = dist.PrefixStore(f"{next(self._parts)} {list(ranks)}", self._store)
        part = StrictTransport(self.inner.among(ranks, purpose), store, list(ranks).index(self.rank), len(ranks))
        part._thread = None
        return part

    def usable(self):
        return self.inner.usable()

    def all_to_all(self, sent, received):
        return self._checked("all_to_all", sent, lambda: self.inner.all_to_all(sent, received))

    def all_to_all_rows(self, sent, received, *sizes):
        return self._checked("all_to_all_rows", [sent[:0]], lambda: self.inner.all_to_all_rows(sent, received, *sizes))

    def all_gather(self, buffers):
        return self._checked("all_gather", buffers, lambda: self.inner.all_gather(buffers))

    def reduce_scatter(self, buffers, sums):
        return self._checked("reduce_scatter", buffers, lambda: self.inner.reduce_scatter(buffers, sums))

    def _checked(self, kind, buffers, start):
        draining = threading.current_thread().name == "zcompile-drain"
        if self.one_thread and not draining and not (buffers[0].is_cuda and compat.autograd.in_backward()):
            self._thread = self._thread or threading.current_thread()
            if threading.current_thread() is not self._thread:
                raise OrderError(f"{kind} was started by a second thread")
        time.sleep(random.SystemRandom().random() * self.max_delay)
        call = f"{kind} {[(tuple(buffer.shape), buffer.dtype) for buffer in buffers]}"
        mine = torch.tensor([(_hash(call), 0), *_nccl_counts()], device="cpu")
        everyone = [torch.empty_like(mine) for _ in range(self.world)]
        with compat.distributed.unprofiled():
            compared = self._group.allgather([everyone], [mine])
        finish = start()

        def checked_finish(timeout):
            compared.wait(timedelta(seconds=timeout))
            (own, _), *counts = mine.tolist()
            for (other, _), *theirs in map(torch.Tensor.tolist, everyone):
                if other != own:
                    raise OrderError(f"another rank started something else in place of {call}")
                if any(dict(theirs).get(group, count) != count for group, count in counts):
                    raise OrderError(f"another rank started {call} on the other side of some NCCL collective")
            finish(timeout)

        return checked_finish


def _hash(text):
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "big")


def _nccl_counts():
    """Read here, and not through zcompile, whose reading is under test."""
    groups = [group for group, (backend, _) in dist.distributed_c10d._world.pg_map.items() if "nccl" in backend]
    counts = [(_hash(group.group_name), group._get_sequence_number_for_group()) for group in groups]
    assert len(counts) <= _MOST_GROUPS
    return counts + [(0, 0)] * (_MOST_GROUPS - len(counts)) * torch.cuda.is_available()


real_transport_for = choice.transport_for


def install():
    def transport_for(group, store, device, timeout):
        inner = real_transport_for(group, store, device, timeout)
        return inner if group.size() == 1 else StrictTransport(inner, store, group.rank(), group.size())

    choice.transport_for = transport_for
