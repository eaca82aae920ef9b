"""Saving and resuming."""

import contextlib
import threading
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.jobs import Awkward, Job, assert_same
from support.models import Stack
from support.ranks import TESTS, on_ranks, run_on
from support.reference import both_paths, count, patient
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import zcompile
from zcompile.checkpoint import writing
from zcompile.compat import storage
from zcompile.errors import CheckpointError
from zcompile.runtime import startup
from zcompile.tensor.subclass import ShardedTensor

FORMAT_1 = TESTS / "fixtures" / "format-1"


@pytest.mark.rotated(3)
@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        ("AdamW", {}),
        ("AdamW fused", {"path": "aot_eager", "transport": "collective"}),
        ("NAdam foreach", {"stage": 2, "transport": "collective"}),
        ("Adagrad", {}),
        ("Adafactor", {}),
    ],
    ids=str,
)
@on_ranks(3)
def test_resuming_is_bit_identical(optimizer, options, tmp_path):
    with patient():
        unbroken = Job(0, optimizer=optimizer, **options).train(2)
        assert unbroken.save(tmp_path) == tmp_path / "checkpoint-000001"
        expected = unbroken.train(3).state()
        assert_same(Job(1, optimizer=optimizer, **options).load(tmp_path).train(3).state(), expected)
        assert_same(unbroken.load(tmp_path).train(3).state(), expected)


@on_ranks(3)
def test_resuming_keeps_the_plan_and_so_the_order_of_sums(tmp_path):
    def run(resume):
        startup._runtimes_by_ranks.clear()  # as in a new process
        model = zcompile.shard(Stack(), memory_budget="64MiB")
        optimizer = torch.optim.AdamW(model.parameters())
        torch.manual_seed(dist.get_rank())
        for step in range(zcompile.load_checkpoint(tmp_path, model, optimizer) if resume else 0, 4):
            if step == 2 and not resume:
                zcompile.save_checkpoint(tmp_path, model, optimizer, step)
            for left in (2, 1, 0):
                with zcompile.no_sync(model) if left else contextlib.nullcontext():
                    model(torch.randn(4, 11)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return zcompile.full_state_dict(model)

    with patient():
        assert_same(run(False), run(True))


def go_on(folder, first):
    job = Job(0 if first else 5, noisy=False)
    (job if first else job.load(folder)).train(2).save(folder, keep=1)
    assert all(type(state["exp_avg"]) is ShardedTensor for state in job.optimizer.state.values())
    assert job.model.unused.weight not in job.optimizer.state


def test_from_2_to_3_to_1_ranks_and_into_a_plain_model(tmp_path):
    for world in (2, 3, 1):
        run_on(world, go_on, folder=tmp_path, first=world == 2)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-000003"]
    resumed, unbroken = Job(9, noisy=False, path="whole").load(tmp_path), Job(0, noisy=False, path="whole").train(6)
    torch.testing.assert_close(resumed.train(1).state(), unbroken.train(1).state(), rtol=1e-4, atol=1e-5)


@on_ranks(1, 3)
def test_a_checkpoint_of_format_1_opens():
    """It was written by 2 ranks, after 2 steps."""
    job = Job(4, noisy=False).load(FORMAT_1)
    expected = Job(0, noisy=False, path="whole").train(3).state()
    torch.testing.assert_close(job.train(1).state(), expected, rtol=1e-4, atol=1e-5)


@on_ranks(2)
def test_training_goes_on_while_a_save_runs_in_the_background(tmp_path):
    job, go, write_file = Job().train(1), threading.Event(), storage.write_file
    expected = job.state()
    with mock.patch.object(storage, "write_file", lambda *args: go.wait(60) and write_file(*args)):
        future = job.save(tmp_path, background=True)
        job.train(2)
        assert not future.done() and not list(tmp_path.glob("checkpoint-*"))
        dist.barrier()
        go.set()
        assert job.save(tmp_path).name == "checkpoint-000002"
    assert_same(job.load(future.result()).state(), expected)


@on_ranks(2)
def test_each_rank_gets_its_own_extra_or_else_the_first_ranks(tmp_path):
    model, rank = zcompile.shard(Stack()), dist.get_rank()
    zcompile.save_checkpoint(tmp_path, model, extra={1: (rank, numpy.float64(2), numpy.arange(3), torch.ones(2))})
    own, number, array, tensor = zcompile.load_checkpoint(tmp_path, model)[1]
    assert (own, number, array.tolist(), tensor.tolist()) == (rank, 2, [0, 1, 2], [1, 1])
    zcompile.save_checkpoint(tmp_path, model, extra=None if rank else "first")
    assert zcompile.load_checkpoint(tmp_path, model) == "first"


class Counting(Stack):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


@on_ranks(2)
def test_wrapped_blocks_extra_state_several_optimizers_and_several_files(tmp_path):
    def build(wrapped):
        model = zcompile.shard(Counting())
        if wrapped:
            model.layers[1] = torch.compile(model.layers[1], backend="zero3", options={"compiler": "aot_eager"})
        params = list(model.parameters())[:: -1 if wrapped else 1]
        matrices, rest = ([param for param in params if param.ndim == ndim] for ndim in (2, 1))
        return model, [torch.optim.Muon(matrices), torch.optim.Adam(rest)]

    def step(model, optimizers):
        model(torch.ones(11)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        return {key: value for key, value in zcompile.full_state_dict(model).items() if "extra" not in key}

    first, second = build(True), build(False)
    step(*first)
    first[0].calls = 5
    with mock.patch.object(writing, "_FILE_BYTES", 500):
        assert len(list(zcompile.save_checkpoint(tmp_path, *first).glob("*.distcp"))) > 4
    zcompile.load_checkpoint(tmp_path, *second)
    assert second[0].calls == 5
    torch.testing.assert_close(step(*second), step(*first))


@on_ranks(2)
def test_what_does_not_suit_is_refused_and_nothing_changes(tmp_path):
    source = zcompile.shard(Stack())
    zcompile.save_checkpoint(tmp_path / "bare", source)
    zcompile.save_checkpoint(tmp_path, source, torch.optim.Adam(source.parameters()))
    tied, fresh = Stack(), Stack()
    tied.layers[1].weight = tied.layers[0].weight
    cases = [
        (Stack(4), None, tmp_path, r"it lacks layers\.3\.weight"),
        (Stack(2), None, tmp_path, r"the model has no layers\.2\."),
        (Stack(3, 12), None, tmp_path, r"has shape \[11(, 11)?\], and the model's \[12"),
        (tied, None, tmp_path, r"ties layers\.1\.weight to layers\.0\.weight"),
        (fresh, torch.optim.SGD(fresh.parameters()), tmp_path, "state of Adam, not SGD"),
        (fresh, torch.optim.Adam(fresh.layers[1:].parameters()), tmp_path, r"differ in layers\.0\.bias"),
        (fresh, torch.optim.Adam(fresh.parameters()), tmp_path / "bare", "holds no optimizer"),
    ]
    for model, optimizer, folder, message in cases:
        before = zcompile.full_state_dict(zcompile.shard(model))
        with pytest.raises(CheckpointError, match=message):
            zcompile.load_checkpoint(folder, model, optimizer)
        assert_same(zcompile.full_state_dict(model), before)
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        zcompile.load_checkpoint(tmp_path / "nowhere", source)


@on_ranks(2)
def test_what_cannot_be_saved_is_refused_on_all_ranks(tmp_path):
    model, rank = zcompile.shard(Stack()), dist.get_rank()
    outside = torch.optim.SGD([*model.parameters(), nn.Parameter(torch.ones(1))])
    with pytest.raises(CheckpointError, match=r"on rank 1: extra holds .*Path"):
        zcompile.save_checkpoint(tmp_path, model, extra=Path() if rank else 1)
    with pytest.raises(CheckpointError, match="has a parameter that Stack does not"):
        zcompile.save_checkpoint(tmp_path, model, outside)
    with pytest.raises(CheckpointError, match="must pass the same folder"):
        zcompile.save_checkpoint(tmp_path / str(rank), model)
    with pytest.raises(ValueError, match="keep must be"):
        zcompile.save_checkpoint(tmp_path, model, keep=0)
    dist.barrier()
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    with pytest.raises(CheckpointError, match="is itself a checkpoint"):
        zcompile.save_checkpoint(zcompile.save_checkpoint(tmp_path, model), model)


@both_paths
@on_ranks(3)
def test_torchs_own_save_and_load(path, tmp_path):
    options = {"noisy": False, "path": path, "transport": "collective", "stage": 2}
    job, other = Job(0, **options).train(2), Job(1, **options).train(1)
    model, optimizer = get_state_dict(job.model, job.optimizer)
    zcompile.comm_log.reset()
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path)
    assert not count("allgather") and not count("fetch")
    tokens = torch.arange(4)
    other.model(tokens)  # so that it has whole copies, which must not outlive the load
    model, optimizer = get_state_dict(other.model, other.optimizer)
    dcp.load({"model": model}, checkpoint_id=tmp_path)
    assert_same(other.model(tokens), job.model(tokens))
    dcp.load({"optimizer": optimizer}, checkpoint_id=tmp_path)
    set_state_dict(
        other.model,
        other.optimizer,
        model_state_dict=model,
        optim_state_dict=optimizer,
        options=StateDictOptions(strict=False),
    )
    assert_same(other.state(), job.state())


@pytest.mark.parametrize("writer", ["ours", "dcp.save", "torch.save"])
@on_ranks(3)
def test_plain_torch_reads_whole_weights(writer, tmp_path):
    job, plain = Job(noisy=False).train(1), Awkward(noisy=False)
    expected = zcompile.full_state_dict(job.model)
    if writer == "torch.save":
        torch.save(job.model.state_dict(), tmp_path / str(job.rank))
        plain.load_state_dict(torch.load(tmp_path / str(job.rank), weights_only=True))
    else:
        if writer == "dcp.save":
            dcp.save({"model": job.model.state_dict()}, checkpoint_id=tmp_path)
        dcp.load({"model": plain.state_dict()}, checkpoint_id=job.save(tmp_path) if writer == "ours" else tmp_path)
    assert_same(dict(plain.state_dict()), expected)
    assert expected["head.weight"] is expected["embed.weight"]


@on_ranks(2)
def test_torchs_async_save_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match=r"is sharded.*background=True"):
        dcp.async_save(zcompile.shard(Stack()).state_dict(), checkpoint_id=tmp_path).result()


@on_ranks(2)
def test_tied_buffers_stay_each_ranks_own_and_the_first_ranks_keep_counts(tmp_path):
    norm = nn.BatchNorm1d(3)
    model = zcompile.shard(nn.Sequential(norm, norm))
    norm.running_mean.fill_(dist.get_rank() + 1)
    zcompile.save_checkpoint(tmp_path, model, keep=None if dist.get_rank() else 1)
    norm.reset_running_stats()
    zcompile.load_checkpoint(tmp_path, model)
    assert norm.running_mean.eq(dist.get_rank() + 1).all()
    with torch.device("meta"), pytest.raises(CheckpointError, match="shard the model first"):
        zcompile.load_checkpoint(tmp_path, nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(3)))
    dcp.save(model.state_dict(), checkpoint_id=tmp_path / "stock")
    with pytest.raises(CheckpointError, match=r"read it with dcp\.load"):
        zcompile.load_checkpoint(tmp_path / "stock", model)
