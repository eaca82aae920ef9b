"""Live tensor bytes, from every allocation and free that torch's profiler reports."""

import contextlib
import gc
import itertools
import threading
import time
from unittest import mock

import torch
from peaks import events_of, held_bytes
from torch.profiler import profile, record_function

from zcompile.control.shard_server import ShardServer
from zcompile.runtime import startup


@contextlib.contextmanager
def live_bytes():
    """Yields a list that ends up holding the bytes live after each allocation and free, counted from the start."""
    curve = []
    with profile(profile_memory=True) as profiler:
        yield curve
    curve += itertools.accumulate(event.nbytes() for event in events_of(profiler) if event.name() == "[memory]")


def peak_bytes(prepare, measured):
    """The most that is live in `measured(prepare())`, and what `prepare` returned.

    The profiler reports a free only if it saw the allocation, and both were on this thread. So it watches `prepare`
    too, and the shards that the heartbeat would free wait for this thread.
    """
    thread, free, waiting = threading.current_thread(), ShardServer.free, []

    def free_here(server, shards):
        waiting.append((server, shards))
        while waiting and threading.current_thread() is thread:
            free(*waiting.pop())

    with mock.patch.object(ShardServer, "free", free_here), profile(profile_memory=True) as profiler:
        before = held_bytes()
        prepared = prepare()
        resident = held_bytes() - before
        with record_function("measured"):
            measured(prepared)
    for arguments in waiting:
        free(*arguments)
    events = list(events_of(profiler))
    start = next(index for index, event in enumerate(events) if event.name() == "measured")
    return max(itertools.accumulate((event.nbytes() for event in events[start:]), initial=resident)), prepared


def forget_models():
    """Shards count against the budget until all ranks have dropped them."""
    runtimes = list(startup._runtimes_by_ranks.values())
    torch._dynamo.reset()
    gc.collect()
    deadline = time.monotonic() + 20
    while any(runtime.server.shards for runtime in runtimes):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    torch.distributed.barrier()
