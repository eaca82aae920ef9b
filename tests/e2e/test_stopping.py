"""A signal to any rank stops all of them at one step, with a checkpoint from which the job goes on exactly."""

import contextlib
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import time
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import SLURMEnvironment
from support import preempted
from support.jobs import assert_same
from support.models import WIDTH, Stack
from support.ranks import Pool, on_ranks
from support.reference import count
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.data import DataLoader

import zcompile
from zcompile import compat
from zcompile.checkpoint import folder as folders
from zcompile.errors import CheckpointError
from zcompile.stopping import signals

FOR_EVER = 10**4


def stop_and_resume(loop, folder):
    run = preempted.LOOPS[loop]
    step, _ = run(folder, FOR_EVER, False)
    steps = [None] * dist.get_world_size()
    dist.all_gather_object(steps, step)
    assert set(steps) == {step} and step < FOR_EVER
    resumed = run(folder, step + 4, True)
    assert_same(resumed, run(folder / "unbroken", step + 4, False))


@pytest.mark.parametrize("trials", [2, pytest.param(50, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("loop", preempted.LOOPS)
def test_signals_at_random_moments(loop, trials, tmp_path):
    rng, pool = random.Random(trials), Pool(2)
    try:
        for trial in range(trials):
            (folder := tmp_path / str(trial)).mkdir()
            pool.start(stop_and_resume, loop=loop, folder=folder)
            while len(list(folder.glob("training-*"))) < 2:
                assert (fault := pool.outcome(0, 0.01)).startswith("no answer"), fault
            time.sleep(rng.random() / 3)
            number = rng.choice(signals.STOP_SIGNALS)
            ranks = pool.processes if trial % 2 else [rng.choice(pool.processes)]
            # As Slurm does, signal each rank's workers too.
            for rank in [psutil.Process(rank.pid) for rank in ranks]:
                for process in [*rank.children(), rank]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.send_signal(number)
            pool.finish()
            shutil.rmtree(folder)
    finally:
        pool.close()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("loop", preempted.LOOPS)
@on_ranks(2)
def test_a_stop_at_each_step_of_two_epochs(loop, tmp_path):
    run = preempted.LOOPS[loop]
    expected = run(tmp_path / "unbroken", 8, False)
    for step in range(1, 7):
        calls = itertools.count(1)
        signalled_call = step if loop == "trainer" else 2 * step

        def announce(folder, calls=calls, signalled_call=signalled_call):
            if next(calls) == signalled_call and dist.get_rank():
                signal.raise_signal(signal.SIGTERM)

        with mock.patch.object(preempted, "announce", announce):
            assert run(tmp_path / str(step), 8, False)[0] == step
        assert_same(run(tmp_path / str(step), 8, True), expected)


def steps_until_stopped(model, update, signalled_rank):
    with signals.listening([]):
        for step in range(1, 9):
            assert not zcompile.stop_requested()
            loss = model(torch.ones(WIDTH)).sum()
            if (step, dist.get_rank()) == (5, signalled_rank):
                signal.raise_signal(signal.SIGUSR1)
            loss.backward()
            assert not zcompile.stop_requested()
            update()
            if zcompile.stop_requested():
                return step


@on_ranks(3)
def test_stopping_costs_no_message_and_works_with_a_hand_written_update():
    model = zcompile.shard(Stack())
    optimizer, agreements = torch.optim.SGD(model.parameters()), []

    def step():
        optimizer.step()
        agreements.append(count("agreement"))
        zcompile.comm_log.reset()

    def by_hand():
        with torch.no_grad():
            for param in model.parameters():
                param -= 0.1 * param.grad

    assert steps_until_stopped(model, step, 2) == 5
    model(torch.ones(WIDTH)).sum().backward()
    step()
    assert agreements[-1] == agreements[-2]
    assert steps_until_stopped(model, by_hand, 1) == 5
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.skipif(not compat.distributed.DTENSOR_SUBCLASSES, reason="needs a later torch")
@on_ranks(4)
def test_a_signal_reaches_the_whole_mesh_under_tensor_parallelism():
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_shard", "tp"))
    model = parallelize_module(Stack(1, 12), mesh["tp"], {"layers.0": ColwiseParallel()})
    optimizer = torch.optim.SGD(zcompile.shard(model, mesh=mesh).parameters())
    assert steps_until_stopped(lambda _: model(torch.ones(1, 12)), optimizer.step, 3) == 5


@on_ranks(2)
def test_slurms_signal_makes_lightning_save_and_requeue(tmp_path):
    class Slurm(preempted.Started, SLURMEnvironment):
        def __init__(self):
            preempted.LightningEnvironment.__init__(self)
            self.auto_requeue, self.requeue_signal = True, signal.SIGUSR1

    (own := tmp_path / str(dist.get_rank())).mkdir()
    (own / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/asked')
    (own / "scontrol").chmod(0o755)
    signal_second = lambda _: dist.get_rank() and signal.raise_signal(signal.SIGUSR1)  # noqa: E731
    with (
        mock.patch.dict(os.environ, SLURM_JOB_ID="77", PATH=f"{own}:{os.environ['PATH']}"),
        mock.patch.object(preempted, "announce", signal_second),
    ):
        assert preempted.lightning_fit(tmp_path, FOR_EVER, False, Slurm)[0] == 1
    dist.barrier()
    assert (tmp_path / "asked").read_text() == "requeue 77\n"
    assert_same(preempted.lightning_fit(tmp_path, 3, True), preempted.lightning_fit(own, 3, False))


@on_ranks(2)
def test_a_stopped_trainer_keeps_its_last_checkpoint_beside_the_best(tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "save_total_limit": 1}
    steps = iter(range(99))
    with mock.patch.object(preempted, "announce", lambda _: next(steps) == 3 and signal.raise_signal(signal.SIGTERM)):
        assert preempted.hugging_face(tmp_path, FOR_EVER, False, True, save_strategy="epoch", **best)[0] == 4
    assert signals.agreed
    dist.barrier()
    assert sorted(path.parent.name for path in tmp_path.glob("*/trainer_state.json")) == [
        "checkpoint-3",
        "checkpoint-4",
    ]


@on_ranks(1)
def test_a_save_from_a_signal_handler_inside_another_is_refused(tmp_path):
    model = zcompile.shard(Stack())
    before = signal.signal(signal.SIGUSR2, lambda *_: zcompile.save_checkpoint(tmp_path, model))
    try:
        with (
            mock.patch.object(folders, "describe", lambda *_: signal.raise_signal(signal.SIGUSR2)),
            pytest.raises(CheckpointError, match=r"from a signal handler.*stop_requested"),
        ):
            zcompile.save_checkpoint(tmp_path, model)
    finally:
        signal.signal(signal.SIGUSR2, before)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("method", ["fork", "spawn"])
@on_ranks(1)
def test_a_worker_outlives_a_strangers_signal_and_obeys_its_rank(method):
    with signals.listening():
        batches = iter(DataLoader(range(50), num_workers=1, multiprocessing_context=method))
        next(batches)
        (worker,) = multiprocessing.active_children()
        assert not os.system(f"kill -TERM {worker.pid}; kill -USR1 {worker.pid}")
        assert [int(next(batches)) for _ in range(9)] == list(range(1, 10))
        worker.terminate()
        worker.join(60)
        assert worker.exitcode == 0
        (other := multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])).start()
        while other.is_alive():  # A signal that comes as the child starts is lost, as it is with any handler.
            other.terminate()
            other.join(0.1)
        assert other.exitcode == -signal.SIGTERM


def terminate_a_program(_):
    with subprocess.Popen(["sleep", "20"]) as program:
        program.terminate()
    return program.returncode


@on_ranks(1)
def test_a_worker_can_terminate_a_program_that_it_starts():
    with signals.listening():
        loader = DataLoader([0], num_workers=1, multiprocessing_context="fork", collate_fn=terminate_a_program)
        assert list(loader) == [-signal.SIGTERM]
