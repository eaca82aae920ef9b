"""Against the real DeepSpeed: one script gives the same weights under both, and DeepSpeed's checkpoints resume here."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from support.jobs import assert_same
from support.ranks import SECONDS, TESTS, environment_for, run_on, run_script

import zcompile
from zcompile.checkpoint.deepspeed.files import Files
from zcompile.checkpoint.deepspeed.layouts import Spread
from zcompile.deepspeed.utils import zero_to_fp32
from zcompile.errors import CheckpointError, ShardingError

PEERS, SCRIPT = Path(sys.prefix, "peers"), TESTS / "support/deepspeed_script.py"
REAL = {"PYTHONPATH": str(PEERS), "DS_ACCELERATOR": "cpu"}
BF16 = {"bf16": {"enabled": True}}
JOBS = {
    "1": {"stage": 1},
    "2": {"stage": 2},
    "3": {"stage": 3},
    "bf16-1": {"stage": 1, "data_types": {"grad_accum_dtype": "fp32"}} | BF16,  # it has an optimizer of its own
    "bf16-2": {"stage": 2} | BF16,
    "bf16-3": {"stage": 3} | BF16,
    "fp16-2": {"stage": 2, "fp16": {"enabled": True, "initial_scale_power": 8}},
}
TAG = "global_step3"
# The script, with only its imports changed.
MOVED = re.sub(r"(?m)^(import|from) deepspeed\.", r"\1 zcompile.deepspeed.", SCRIPT.read_text()).replace(
    "import deepspeed\n", "import zcompile.deepspeed as deepspeed\n"
)

pytestmark = pytest.mark.skipif(not (PEERS / "deepspeed").exists(), reason="`make test` installs DeepSpeed")


def moved_script():
    names = {"__name__": "moved"}
    exec(MOVED, names)
    return SimpleNamespace(**names)


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    runner = TESTS / "support/with_deepspeed.py"
    done = run_script(runner, str(SCRIPT), str(folder), json.dumps(JOBS), ranks=2, variables=REAL)
    assert done.returncode == 0, done.stderr
    return folder


def universal(theirs, job):
    if not (folder := theirs / f"universal-{job}").exists():
        places = ["--input_folder", theirs / job / TAG, "--output_folder", folder / f"{TAG}_universal"]
        workers = ["--num_extract_workers=1", "--num_merge_workers=1"]
        command = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", *places, *workers]
        subprocess.run(command, env=os.environ | REAL, check=True, capture_output=True, timeout=SECONDS)
    return folder


def digests(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.rotated(4)
def test_a_script_gives_deepspeeds_weights_with_only_its_imports_changed(theirs, tmp_path):
    (tmp_path / "train.py").write_text(MOVED)
    jobs = json.dumps({name: JOBS[name] for name in ("2", "3")})
    command = [
        Path(sys.executable).with_name("zcompile"),
        "launch",
        "--num_gpus=2",
        tmp_path / "train.py",
        tmp_path,
        jobs,
    ]
    done = subprocess.run(command, env=environment_for("cpu"), capture_output=True, text=True, timeout=SECONDS)
    assert done.returncode == 0, done.stderr
    for name in ("2", "3"):
        results = [torch.load(folder / name / "results.pt") for folder in (tmp_path, theirs)]
        torch.testing.assert_close(*results, rtol=0, atol=1e-5)
        ours = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(tmp_path / name)
        assert_same(ours["head.weight"], results[0]["saved"]["embed.weight"])


def resume(folder, results, job):
    script, expected = moved_script(), torch.load(results)
    settings = JOBS[job] | {"compile": {"disable": True}} | ({"fp16": {"enabled": True}} if "fp16" in JOBS[job] else {})
    engine, read = script.build(seed=1, **settings), []
    with mock.patch.object(Spread, "read", lambda *args, real=Spread.read: read.append(real(*args)) or read[-1]):
        _, client = engine.load_checkpoint(folder)
    assert (client["epoch"], client["args"], engine.global_steps) == (4, Namespace(rate=0.5), 3)
    assert client["own"] == {"rank": 0} and engine.global_samples == 36
    assert engine.loss_scale() == (256 if job == "fp16-2" else 1)
    assert engine._scale.calm == (3 if job == "fp16-2" else 0)
    assert_same(script.state(engine), expected["saved"])
    assert engine.module.head.weight is engine.module.embed.weight
    shares = sum(param.to_local().numel() * (3 if param.requires_grad else 1) for param in engine.parameters())
    assert sum(piece.numel() for piece in read) == shares + engine.module.shift.numel()

    script.train(engine, script.STEPS)
    # In 16 bits, 3 ranks round other sums than 2 do. The steps after resuming move a weight by up to 0.06.
    limit = 1e-5 if job.isdigit() else 2e-3
    torch.testing.assert_close(script.state(engine), expected["end"], rtol=0, atol=limit)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("job", [*JOBS, "universal-2", "universal-3"])
def test_a_checkpoint_of_2_ranks_resumes_on_3(theirs, job):
    source = job.removeprefix("universal-")
    folder = theirs / job if job in JOBS else universal(theirs, source)
    before = digests(folder)
    run_on(3, resume, folder=folder, results=theirs / source / "results.pt", job=source)
    assert digests(folder) == before


def go_on(source, scratch):
    script, settings = moved_script(), {"compile": {"disable": True}, "checkpoint": {"load_universal": True}}
    if not dist.get_rank():
        (scratch / TAG).symlink_to(source / TAG)
        (scratch / "latest_universal").write_text(TAG)
        (scratch / "latest").write_text("global_step1")
    dist.barrier()
    engine = script.build(3, **settings)
    assert engine.load_checkpoint(scratch)[1]["own"] == {"rank": dist.get_rank()}
    script.train(engine, 4)
    engine.save_checkpoint(scratch)
    assert script.build(3, **settings).load_checkpoint(scratch)[1]["global_steps"] == 4
    dist.barrier()
    (scratch / "latest").write_text("\n")
    dist.barrier()
    with pytest.raises(CheckpointError, match="latest is empty"):
        engine.load_checkpoint(scratch)


def test_the_same_ranks_get_their_own_state_and_later_our_checkpoint_comes_first(theirs, tmp_path):
    run_on(2, go_on, source=theirs / "3", scratch=tmp_path)


@pytest.mark.parametrize("job", ["1", "bf16-3"])
def test_the_weights_can_be_had_in_one_process(theirs, job, tmp_path):
    saved = torch.load(theirs / job / "results.pt")["saved"]
    weights = {name: value for name, value in saved.items() if " " not in name and name != "lr"}
    model = moved_script().Model()
    assert zcompile.load_checkpoint(theirs / job / TAG, model)["client"]["epoch"] == 4
    other = zero_to_fp32.load_state_dict_from_zero_checkpoint(moved_script().Model(), theirs / job)
    lazy = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(theirs / job, TAG, lazy_mode=True)
    zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(theirs / job, tmp_path / "bin")
    zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(theirs / job, tmp_path, "1KB", safe_serialization=True)
    files = list(tmp_path.glob("*.safetensors"))
    assert len(files) > 1
    for state in (
        model.state_dict(),
        other.state_dict(),
        {name: value.contiguous() for name, value in lazy.items()},
        torch.load(tmp_path / "bin/pytorch_model.bin"),
        {name: value for file in files for name, value in load_file(file).items()},
    ):
        assert_same({name: state[name] for name in weights}, weights)
    trained = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(theirs / job, exclude_frozen_parameters=True)
    assert "gain" in trained and "frozen.bias" not in trained


def rewrite(path, **changes):
    torch.save(torch.load(path, weights_only=False) | changes, path)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


MODEL, OPTIMIZER = "zero_pp_rank_{}_mp_rank_00_model_states.pt", "zero_pp_rank_{}_mp_rank_00_optim_states.pt"


def refuse(source, scratch):
    script = moved_script()
    engine = script.build(3, compile={"disable": True})
    before = zcompile.full_state_dict(engine.module)

    def spoiled(spoil):
        if not dist.get_rank():
            shutil.rmtree(scratch / TAG, ignore_errors=True)
            spoil(shutil.copytree(source / TAG, scratch / TAG))
        dist.barrier()
        return scratch

    def cut(path):
        os.truncate(path, path.stat().st_size // 2)

    def of_another_step(path):
        saved = Files(path.parent).map(path.name)["optimizer_state_dict"]
        for state in saved["optimizer_state_dict"]["state"].values():
            state["step"] = state["step"] + 1
        kept = {key: saved[key] for key in ("optimizer_state_dict", "fp32_flat_groups", "partition_count")}
        torch.save({"optimizer_state_dict": kept}, new := path.with_suffix(".new"))
        new.replace(path)

    for spoil, message in (
        (lambda at: of_another_step(at / OPTIMIZER.format(1)), f"{OPTIMIZER.format(1)} and .* not of the same save"),
        (lambda at: rewrite(at / MODEL.format(1), global_steps=2), f"{MODEL.format(1)} and .* not of the same save"),
        (lambda at: torch.save({}, at / OPTIMIZER.format(1)), f"{OPTIMIZER.format(1)} is laid out in an unknown way"),
        (lambda at: (at / OPTIMIZER.format(1)).unlink(), f"{OPTIMIZER.format(1)} is missing"),
        (lambda at: (at / MODEL.format(0)).unlink(), f"{MODEL.format(0)} is missing"),
        (lambda at: cut(at / OPTIMIZER.format(1)), f"{OPTIMIZER.format(1)} is cut short"),
        (lambda at: cut(at / MODEL.format(1)), f"{MODEL.format(1)} is cut short"),
        (lambda at: (at / OPTIMIZER.format(0)).write_bytes(b""), f"{OPTIMIZER.format(0)} is cut short"),
        (lambda at: (at / "zero_pp_rank_0_mp_rank_01_model_states.pt").touch(), "tensor or pipeline parallelism"),
        (lambda at: (at / "layer_01-model_00-model_states.pt").touch(), "with pipeline parallelism"),
        (lambda at: (at / "expp_rank_0_mp_rank_00_optim_states.pt").touch(), "MoE"),
        (lambda at: torch.save({}, at / OPTIMIZER.format(0)), "unknown way"),
        (lambda at: rewrite(at / MODEL.format(0), hook=os.getpid), "getpid that cannot be read without running code"),
        (lambda at: rewrite(at / MODEL.format(0), frozen_param_shapes=None), "it lacks frozen.weight"),
    ):
        with pytest.raises(CheckpointError, match=message):
            engine.load_checkpoint(spoiled(spoil), TAG)
        dist.barrier()
    trained = [param for param in engine.parameters() if param.requires_grad]
    groups = [{"params": group["params"]} for group in engine.optimizer.param_groups]
    for optimizer, message in ((torch.optim.Adam(trained), "differ in"), (torch.optim.SGD(groups), "that SGD can")):
        with pytest.raises(CheckpointError, match=message):
            zcompile.load_checkpoint(source, engine.module, optimizer)
    assert_same(zcompile.full_state_dict(engine.module), before)

    engine.load_checkpoint(scratch, TAG, load_module_strict=False)  # as if saved with exclude_frozen_parameters
    after, saved = script.state(engine), torch.load(source / "results.pt")["saved"]
    assert_same((after["frozen.bias"], after["last.weight"]), (before["frozen.bias"], saved["last.weight"]))
    dist.barrier()
    spoiled(lambda at: rewrite(at / MODEL.format(0), hook=[Touch(scratch / "ran")], seen=defaultdict(int, a=1)))
    with pytest.warns(UserWarning, match=r"client_state\['hook'\] is left out"):
        _, client = engine.load_checkpoint(scratch, TAG)
    assert client["seen"] == {"a": 1} and "hook" not in client and not (scratch / "ran").exists()


def test_what_cannot_be_read_is_named_and_no_code_runs(theirs, tmp_path):
    run_on(3, refuse, source=theirs / "3", scratch=tmp_path)


@pytest.mark.rotated(2)
def test_a_model_from_deepspeeds_own_init_is_refused(tmp_path):
    (script := tmp_path / "mixed.py").write_text(
        "import deepspeed, torch, zcompile\n"
        "with deepspeed.zero.Init():\n    model = torch.nn.Linear(3, 3)\n"
        "zcompile.initialize(model=model, config={'train_batch_size': 1})\n"
    )
    done = run_script(TESTS / "support/with_deepspeed.py", str(script), ranks=1, variables=REAL)
    assert f"{ShardingError.__name__}: weight was built in DeepSpeed's own deepspeed.zero.Init" in done.stderr
