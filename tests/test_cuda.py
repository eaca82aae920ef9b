"""Needs one GPU: one NCCL rank with collectives forced on, and two gloo ranks that share the device."""

import contextlib
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import Stack, language_loss, llama
from support.ranks import on_ranks
from support.reference import Trial, count, matches_unsharded
from torch import nn

import zcompile
from zcompile.runtime import streams, transport

pytestmark = pytest.mark.cuda
every_path = pytest.mark.parametrize("path", ["eager", "aot_eager", "inductor"])


class SlowStreams(streams.CudaStreams):
    """Stalls whichever stream has just waited, so that a missing wait elsewhere reads stale memory."""

    def wait(self, event):
        super().wait(event)
        torch.cuda._sleep(random.randrange(5_000_000))


@contextlib.contextmanager
def collectives(slow=True):
    with (
        mock.patch.object(transport, "transport_for", lambda group, *_: transport.NativeTransport(group)),
        mock.patch.object(streams, "streams_for", SlowStreams if slow else streams.CudaStreams),
    ):
        yield


def train(trial):
    model = Stack(depth=8, width=301)
    run = trial.prepare(model)
    trial.train(model, lambda _: run(trial.inputs(4, 301)).square().mean())
    model = llama()
    compiled = trial.prepare(model)
    trial.train(model, lambda _: language_loss(compiled, trial))


@every_path
@on_ranks(1, backend="nccl")
def test_one_nccl_rank(path):
    with collectives():
        matches_unsharded(train, path, 1e-4, in_step=True, device="cuda")
    assert count("allgather") and count("reduce_scatter")


@every_path
@on_ranks(2)
def test_two_gloo_ranks_on_one_gpu(path):
    with collectives():
        matches_unsharded(train, path, 1e-4, in_step=True, device="cuda")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_path
@on_ranks(2, backend="nccl")
def test_two_nccl_ranks(path):
    with collectives():
        matches_unsharded(train, path, 1e-4, in_step=True, device="cuda")


@pytest.mark.parametrize("offload", ["optimizer", "parameters"])
@pytest.mark.parametrize("kind", ["foreach", "fused"])
@every_path
@on_ranks(1, 2)
def test_offload(path, kind, offload):
    def script(trial):
        model = Stack(depth=8, width=301)
        run, optimizer = trial.prepare(model), torch.optim.AdamW(model.parameters(), eps=1e-3, **{kind: True})
        for _ in range(3):
            optimizer.zero_grad()
            run(trial.inputs(4, 301)).square().mean().backward()
            trial.sync(model)
            trial.see(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step()
        trial.see_model(model)
        for param in model.parameters() if trial.path != "whole" else ():
            assert param.is_cuda and param.to_local().is_pinned()
            assert param.grad.to_local().is_cpu and optimizer.state[param]["exp_avg"].to_local().is_cpu

    with mock.patch.object(streams, "streams_for", SlowStreams):
        matches_unsharded(script, path, 1e-4, in_step=True, device="cuda", offload=offload)
    assert count("upload") and count("download")


@on_ranks(1, backend="nccl")
def test_a_checkpoint_resumes_on_the_gpu(tmp_path):
    model = zcompile.shard(nn.Sequential(Stack(), nn.Dropout()))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        model(torch.ones(3, 11, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return zcompile.full_state_dict(model)

    step()
    zcompile.save_checkpoint(tmp_path, model, optimizer, background=True)
    expected = step()
    zcompile.load_checkpoint(tmp_path, model, optimizer)
    torch.testing.assert_close(step(), expected, rtol=0, atol=0)


@on_ranks(2)
def test_ranks_that_differ_go_through_host_memory():
    def script(trial):
        model = Stack()
        run = trial.prepare(model)
        trial.train(model, lambda step: trial.loss(run, [trial.rank, step]))

    with collectives():
        matches_unsharded(script, "eager", 1e-4, device="cuda")
    assert count("fetch") and count("push")


@on_ranks(1, backend="nccl")
def test_a_cpu_model_and_its_buffers_move_to_the_gpu():
    model = zcompile.shard(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
    assert {tensor.device for tensor in model.state_dict().values()} == {torch.device("cuda", dist.get_rank())}


@every_path
@on_ranks(1, backend="nccl")
def test_a_steady_step_never_waits_for_the_device(path):
    with collectives(slow=False):
        model = Stack(depth=8, width=301)
        run, x = Trial(path, "cuda").prepare(model), torch.ones(4, 301, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    try:
        for step in range(4):
            torch.cuda.set_sync_debug_mode("error" if step > 1 else "default")
            run(x).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert model.layers[0].weight.full_tensor().isfinite().all()
