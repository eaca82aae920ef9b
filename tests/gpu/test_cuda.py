"""Training on CUDA tensors. One GPU runs one NCCL rank with collectives forced on, and two gloo ranks that share it."""

import pytest
import torch
import torch.distributed as dist
from support.gpus import REAL, every_path, needs
from support.models import Blocks, Stack, language_loss, llama
from support.ranks import on_gpus
from support.reference import Trial, count, matches_unsharded
from support.stress import collectives
from torch import nn

import zcompile
from zcompile.runtime.context import runtime_of
from zcompile.tensor.subclass import weight_of


def train(trial):
    model = Stack(depth=8, width=301)
    run = trial.prepare(model)
    trial.train(model, lambda _: run(trial.inputs(4, 301)).square().mean())
    model = llama(num_key_value_heads=1, num_hidden_layers=1)
    compiled = trial.prepare(model)
    trial.train(model, lambda _: language_loss(compiled, trial))


@pytest.mark.rotated(4)
@pytest.mark.sampled(1 if REAL else 3)  # the stand-in interprets Inductor's kernels, slowly
@needs("transformers")
@every_path
@on_gpus(1, backend="nccl")
def test_one_nccl_rank(path):
    with collectives():
        matches_unsharded(train, path, 1e-4, lockstep=True, device="cuda")
    assert count("allgather") and count("reduce_scatter")


@pytest.mark.rotated(3)
@pytest.mark.sampled(2 if REAL else 3)
@needs("transformers")
@every_path
@on_gpus(2, backend="gloo")
def test_two_gloo_ranks_on_one_gpu(path):
    with collectives():
        matches_unsharded(train, path, 1e-4, lockstep=True, device="cuda")


@pytest.mark.rotated(3)
@pytest.mark.sampled(4)
@needs("transformers")
@every_path
@on_gpus(2, 3, backend="nccl")
def test_several_nccl_ranks(path):
    with collectives():
        matches_unsharded(train, path, 1e-4, lockstep=True, device="cuda")


@pytest.mark.parametrize("setup", ["hybrid", "quantized"])
@on_gpus(4)
def test_replicas_and_quantized_transfers(setup):
    def script(trial):
        model = Stack(depth=4, width=301)
        run = trial.prepare(model)
        trial.train(model, lambda _: run(trial.inputs(4, 301)).square().mean(), torch.optim.SGD(model.parameters()))

    if setup == "hybrid":
        mesh = dist.init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp_replicate", "dp_shard"))
        options, tolerance = {"mesh": mesh}, 1e-5
    else:
        options = {"secondary_shards": 2, "quantize_weights": True, "quantize_gradients": True, "compiler": "aot_eager"}
        tolerance = 5e-4  # a tenth of the largest gradients
    with collectives():
        matches_unsharded(script, "eager", tolerance, lockstep=True, device="cuda", **options)


@every_path
@on_gpus(1)
def test_compute_is_planned_at_the_speed_of_its_own_precision(path):
    for dtype in (torch.float32, torch.bfloat16):
        model = Stack(depth=2, width=64)
        run = Trial(path, "cuda").prepare(model)
        with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.bfloat16), torch.no_grad():
            run(torch.ones(4, 64, device="cuda"))
        runtime = runtime_of(weight_of(model.layers[0].weight))
        events, flops = runtime.recorder.finish().events, 2 * 2 * 4 * 64 * 64
        found = (sum(event.flops for event in events), sum(event.half_flops for event in events))
        assert found == ((flops, 0) if dtype == torch.float32 else (0, flops))
    assert runtime.comm.hardware.half_speed_up != 1


@on_gpus(1, 2)
def test_a_checkpoint_resumes_on_the_gpu(tmp_path):
    model = zcompile.shard(nn.Sequential(Stack(), nn.Dropout()).cuda())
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


@on_gpus(2)
def test_ranks_that_differ_go_through_host_memory():
    def script(trial):
        model = Stack()
        run = trial.prepare(model)
        trial.train(model, lambda step: trial.loss(run, [trial.rank, step]))

    with collectives():
        matches_unsharded(script, "eager", 1e-4, device="cuda")
    assert count("fetch") and count("push")


@on_gpus(1, backend="nccl")
def test_a_cpu_model_and_its_buffers_move_to_the_gpu():
    model = zcompile.shard(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
    assert {tensor.device for tensor in model.state_dict().values()} == {torch.device("cuda", dist.get_rank())}


@every_path
@on_gpus(1, backend="nccl")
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


@pytest.mark.parametrize("earlier_peak", [False, True])
@on_gpus(1)
def test_the_plan_reserves_a_foreign_tensor_whatever_the_earlier_peak(earlier_peak):
    if earlier_peak:
        torch.empty(2**28, dtype=torch.uint8, device="cuda")
    model = Trial("eager", "cuda").prepare(Blocks())
    foreign, optimizer = torch.empty(2**25, dtype=torch.uint8, device="cuda"), torch.optim.SGD(model.parameters())
    model(torch.ones(11, device="cuda")).sum().backward()
    optimizer.step()
    assert zcompile.explain(model, None).peak_bytes > foreign.nbytes
