"""Whole jobs on CUDA tensors: the main job, Trainer, the engine, and ranks that srun starts."""

import contextlib
import io
import os
import re
import runpy
import socket
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import gpus
from support.gpus import needs, needs_gpus
from support.models import Stack, llama
from support.ranks import TESTS, on_gpus, run_on, run_script
from support.reference import count, matches_unsharded, patient
from support.sequences import train_on_every_style
from support.simulator import Simulator
from support.stress import SlowStreams

import zcompile
from zcompile.comm import streams
from zcompile.comm.hierarchical import WideningReduceScatter
from zcompile.runtime import startup
from zcompile.sharding import shared


@needs_gpus()
@needs("transformers", "tqdm")
@(pytest.mark.sampled(1) if gpus.REAL else pytest.mark.exhaustive)  # in Triton's interpreter it is slow
def test_the_main_job_has_the_losses_of_the_cpu_run(tmp_path):
    script, ranks, losses = TESTS.parent / "examples/train.py", min(gpus.COUNT, 2), {}
    for device in ("cuda", "cpu"):
        small = ("--compiler=aot_eager", "--length=32", "--steps=12", f"--save={tmp_path / device}")
        done = run_script(script, *small, ranks=ranks, device=device)
        assert done.returncode == 0, done.stderr
        peak = float(done.stdout.split("peak memory ")[1].split()[0].replace(",", ""))
        assert (peak < 300) == (device == "cuda")  # the device's own tensors, or else the whole process
        model, _ = runpy.run_path(str(script))["load"](None, "")
        losses[device] = torch.tensor(zcompile.load_checkpoint(tmp_path / device, model)["losses"])
    assert losses["cuda"][-1] < losses["cuda"][0] - 1
    torch.testing.assert_close(losses["cuda"], losses["cpu"], rtol=0, atol=1e-3 if gpus.REAL else 1e-5)


@pytest.mark.rotated(3)
@needs("transformers", "tqdm")
@pytest.mark.parametrize("where", ["cuda", "simulator"])
def test_the_main_job_in_bfloat16_learns_through_the_16_bit_exchange(where):
    if where == "cuda" and not gpus.COUNT:
        pytest.skip("needs a GPU or the stand-in")
    run_on(2, _main_job_in_bfloat16, *((None, "cuda") if where == "cuda" else ("gloo", "cpu")), where=where)


def _main_job_in_bfloat16(where):
    arguments = ["train.py", "--param-dtype=bfloat16", "--compiler=aot_eager", "--length=16", "--batch=2", "--steps=10"]
    exchange = WideningReduceScatter.reduce_scatter
    # On one GPU the ranks use gloo, under which a model stays where it was built.
    device = torch.device("cuda", torch.cuda.current_device()) if where == "cuda" else torch.device("cpu")
    with (
        Simulator().installed() if where == "simulator" else contextlib.nullcontext() as simulator,
        mock.patch.object(startup, "device_for", lambda *_: device),
        mock.patch.object(WideningReduceScatter, "reduce_scatter", autospec=True, side_effect=exchange) as exchanges,
        mock.patch.object(shared, "is_wanted", lambda *_: False),
        mock.patch("sys.argv", arguments),
        contextlib.redirect_stdout(printed := io.StringIO()),
        patient(),
    ):
        runpy.run_path(str(TESTS.parent / "examples/train.py"), run_name="__main__")
        assert exchanges.called and (where == "cuda" or not simulator.races)
    if dist.get_rank() == 0:
        first, last = map(float, re.match(r"loss (\S+) -> (\S+)", printed.getvalue()).groups())
        assert last < first - 1


@needs("transformers", "accelerate")
@on_gpus(2)
def test_trainer_matches_its_stock_self(tmp_path):
    import transformers
    from support.trainers import arguments, assert_alike, launched, outcome, padded, sequences

    from zcompile.integrations.transformers import Trainer

    def train(kind, **options):
        # Accelerate would give DDP the local rank as its device, also where ranks share a GPU.
        with launched(), mock.patch.dict(os.environ, ACCELERATE_BYPASS_DEVICE_MAP="true"):
            torch.manual_seed(0)
            args = arguments(
                tmp_path, use_cpu=False, ddp_backend=dist.get_backend(), eval_strategy="steps", eval_steps=2
            )
            trainer = kind(llama(), args, padded, sequences(32), sequences(7, 1), **options)
            trainer.train()
            assert trainer.model.device.type == "cuda"
            return {name: value.cpu() for name, value in outcome(trainer).items()}

    assert_alike(train(Trainer, zcompile={"compiler": None}), train(transformers.Trainer), 1e-4)


@on_gpus(2)
def test_the_engine_matches_the_unsharded_model():
    config = {
        "train_micro_batch_size_per_gpu": 5,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.1,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.01}},
        "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}},
        "compile": {"backend": "aot_eager"},
    }

    def script(trial):
        model = Stack().cuda()
        if trial.path == "whole":
            optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
            for _ in range(3):
                (trial.loss(model) / 2 + trial.loss(model) / 2).backward()
                trial.sync(model)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        else:
            engine, *_ = zcompile.initialize(model=model, config=config)
            for _ in range(6):
                engine.backward(trial.loss(engine))
                engine.step()
            assert engine.device.type == "cuda" and model.layers[0].weight.to_local().is_cpu
        trial.see_model(model)

    matches_unsharded(script, "eager", 1e-4, lockstep=True, device="cuda")


UNDER_SRUN = """
import torch, torch.distributed as dist, zcompile
model = zcompile.shard(torch.nn.Linear(3, 4), timeout=7200)
backend = dist.group.WORLD._get_backend(torch.device("cuda"))
print("found", model.weight.device, len(model.weight.to_local()), backend.options._timeout)
"""


@pytest.mark.rotated(3)
@needs_gpus(2)
def test_ranks_that_srun_starts_find_each_other_take_a_gpu_each_and_pass_on_the_timeout(tmp_path):
    (tmp_path / "job.py").write_text(UNDER_SRUN)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"SLURM_STEP_NUM_TASKS": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}

    def task(rank):
        variables = job | {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(1 - rank)}
        return run_script(tmp_path / "job.py", device="cuda", variables=variables)

    with ThreadPoolExecutor() as pool:
        for rank, done in enumerate(pool.map(task, range(2))):
            assert f"found cuda:{1 - rank} 2 2:00:00" in done.stdout, done.stderr


@pytest.mark.rotated(3)
@needs("transformers")
@pytest.mark.sampled(7)
@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen3_moe"])
@pytest.mark.parametrize("path", ["eager", "aot_eager"])
@on_gpus(2, 3, 4)
def test_split_sequences_with_offloaded_inputs(path, kind):
    size = dist.get_world_size()
    options = {"sequence_parallel": size, "activations": "auto", "memory_budget": "min"}
    with mock.patch.object(streams, "streams_for", SlowStreams):
        matches_unsharded(lambda trial: train_on_every_style(trial, kind, size), path, 2e-4, True, "cuda", **options)
    assert count("sequence") and count("download") == count("upload") == 8
