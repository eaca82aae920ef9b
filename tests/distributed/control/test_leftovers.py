"""A failure or a long run leaves nothing behind that harms later steps."""

import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import WIDTH, Blocks, Stack
from support.ranks import on_ranks, run_script
from support.reference import Trial, both_paths, matches_unsharded

import zcompile
from zcompile import compat
from zcompile.comm.work import Work


@pytest.mark.rotated(2)
@pytest.mark.parametrize("failing", [1, 3])
@both_paths
@on_ranks(2)
def test_a_bucket_whose_wait_ran_out_of_memory_is_gathered_again(path, failing):
    real, waits = Work.__init__, []

    def init(self, finish):
        def fail_once():
            result = finish()
            waits.append(None)
            if len(waits) == failing:
                raise torch.OutOfMemoryError("out of memory")
            return result

        real(self, fail_once)

    def script(trial):
        model = Stack(8, 400)
        run = trial.prepare(model)

        def loss(step):
            inputs = trial.inputs(2, 400)
            if step == 2 and trial.path != "whole":
                with mock.patch.object(Work, "__init__", init), pytest.raises(torch.OutOfMemoryError):
                    run(inputs)
            return run(inputs).square().mean()

        trial.train(model, loss, steps=4)

    matches_unsharded(script, path, memory_budget="min")


@on_ranks(3)
def test_a_save_leaves_no_key_in_the_store(tmp_path):
    model, counts = zcompile.shard(Stack()), []
    for _ in range(3):
        zcompile.save_checkpoint(tmp_path, model, keep=1)
        dist.barrier()
        counts.append(compat.distributed.default_store().num_keys())
        dist.barrier()
    assert counts[1] == counts[2]


@pytest.mark.rotated(3)
@both_paths
@on_ranks(2)
def test_steps_with_ever_new_shapes_leave_no_objects(path):
    trial, model, counts = Trial(path), Blocks(2), []
    run, optimizer = trial.prepare(model), torch.optim.SGD(model.parameters())
    for step in range(1, 241):
        run(trial.inputs(1 + step, WIDTH)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 120 == 0:
            gc.collect()
            counts.append(len(gc.get_objects()))
    assert counts[1] - counts[0] < 100


SCRIPT = """
import atexit, resource, signal, sys, torch
atexit.register(print, "ended", flush=True)
import zcompile

def main():
    model = zcompile.shard(torch.nn.Linear(512, 512), transport="collective")
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
    saving = zcompile.save_checkpoint("run", model, background=True)
    if sys.argv[1] == "handled":
        saving.exception()

if sys.argv[1] == "forked":
    (child := torch.multiprocessing.get_context("fork").Process(target=main)).start()
    child.join()
    sys.exit(child.exitcode)
main()
"""


@pytest.mark.rotated(4)
@pytest.mark.parametrize(("error", "status"), [("ignored", 1), ("handled", 0), ("forked", 1)])
def test_a_background_save_that_failed_unseen_fails_the_job(error, status, tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    done = run_script(tmp_path / "job.py", error, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (status, "ended\n"), done.stderr
