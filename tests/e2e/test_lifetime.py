"""Nothing grows with time, and a deleted model leaves nothing behind."""

import gc
import threading
import time
import weakref

import psutil
import pytest
import torch
import torch.distributed as dist
from support import strict
from support.models import Stack
from support.ranks import Pool
from support.reference import Trial

from zcompile.comm import choice


def census():
    gc.collect()
    objects = gc.get_objects()
    return len(objects), sum(item.nbytes for item in objects if type(item) is torch.Tensor)


def resources():
    process = psutil.Process()
    return process.num_threads(), process.num_fds(), [thread.name for thread in threading.enumerate()]


def comes_true(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def a_thousand_steps():
    choice.transport_for = strict.real_transport_for
    trial, model = Trial("aot_eager"), Stack(depth=2)
    run, optimizer = trial.prepare(model), torch.optim.Adam(model.parameters())
    counts = []
    for step in range(1101):
        # In turn: compiled, eager, and out of step.
        trial.loss(*[(run,), (model,), (model, [trial.rank])][step % 3]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        if step in (99, 1098):
            run(trial.inputs())  # an exchange, by which the ranks learn that all have dropped their gradients
            counts.append((*census(), psutil.Process().memory_info().rss))
    (objects, tensors, rss), (later_objects, later_tensors, later_rss) = counts
    assert later_objects < objects + 200 and later_tensors <= tensors + 2000 and later_rss < rss + 2**22


def ten_models():
    choice.transport_for = strict.real_transport_for
    start, sizes = None, []
    for index in range(10):
        trial, model = Trial("aot_eager" if index % 2 else "eager"), Stack(depth=2, width=300)
        run = trial.prepare(model)
        trial.train(model, lambda step, run=run, trial=trial: run(torch.ones(300), [trial.rank * step]).sum(), steps=2)
        rows = weakref.ref(model.layers[0].weight.to_local().untyped_storage())
        del trial, model, run
        gc.collect()
        assert comes_true(lambda rows=rows: rows() is None)
        assert comes_true(lambda: not any(name.startswith("zcompile") for name in resources()[2]))
        sizes.append(census()[1])
        start = resources() if index == 1 else start
        dist.barrier()
    assert comes_true(lambda: resources() == start), (resources(), start)
    assert sizes[-1] <= sizes[1]


@pytest.mark.exhaustive
def test_memory_is_flat_over_1000_steps():
    pool = Pool(2)
    pool.run(a_thousand_steps)
    pool.close()


@pytest.mark.rotated(2)
def test_memory_threads_and_sockets_are_flat_over_10_models():
    pool = Pool(2)
    pool.run(ten_models)
    pool.close()
