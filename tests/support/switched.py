"""Runs a trainer's own script under stock DDP, under the switch, and resumed, and compares what they save."""

import json
import os
import subprocess
from pathlib import Path

import torch
from safetensors.torch import load_file

from support.models import llama
from support.ranks import SECONDS
from support.trainers import texts, tokenizer

STEPS = 4
# The trainers share these names with transformers. A large epsilon keeps Adam from blowing up rounding errors.
COMMON = {
    **{"max_steps": STEPS, "save_steps": 2, "logging_steps": 1, "learning_rate": 0.01, "adam_epsilon": 1e-3},
    **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_grad_norm": 0.5},
    **{"use_cpu": True, "bf16": False, "report_to": "none", "ddp_backend": "gloo"},
}
_TEMPLATE = "{% for message in messages %}{{ message['content'] }} {{ eos_token }} {% endfor %}"


def prepare(folder, compiler=None, **sizes):
    """Write a model, a DeepSpeed config as people have them, and data of each kind."""
    torch.manual_seed(0)
    llama(**sizes).save_pretrained(folder / "model")
    words = tokenizer()
    words.chat_template = _TEMPLATE
    words.save_pretrained(folder / "model")
    auto = dict.fromkeys(["train_batch_size", "gradient_accumulation_steps", "gradient_clipping"], "auto")
    config = {"zero_optimization": {"stage": 3}, "bf16": {"enabled": "auto"}, "zcompile": {"compiler": compiler}}
    (folder / "zero3.json").write_text(json.dumps(auto | config))
    rows = list(zip(texts(48, 0), texts(48, 1), texts(48, 2)))
    for kind, keys in {
        "plain": ["text"],
        "pairs": ["prompt", "chosen", "rejected"],
        "answers": ["instruction", "output"],
    }.items():
        (folder / kind).mkdir()
        (folder / kind / "train.jsonl").write_text("".join(f"{json.dumps(dict(zip(keys, row)))}\n" for row in rows))


def flags(values):
    return [word for key, value in values.items() for word in (f"--{key}", str(value))]


def run(python, folder, target, arguments, switched):
    """Run `target`, which is a module's name or a script's path, on 2 ranks. Return the finished process."""
    launcher = ["zcompile.cli", "launch", "--num_gpus=2", "--trainer", *["--module"] * isinstance(target, str)]
    if not switched:
        launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        launcher.append(Path(__file__).with_name("stock_rank.py"))
    command = [python, "-m", *launcher, target, *arguments]
    private = {name: str(folder / "cache") for name in ("HF_HOME", "MODELSCOPE_CACHE")}
    quiet = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "DO_NOT_TRACK": "1", "AXOLOTL_DO_NOT_TRACK": "1"}
    on_cpu = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "ACCELERATE_USE_CPU": "true"}
    environment = os.environ | private | quiet | on_cpu | {"PATH": f"{Path(python).parent}:{os.environ['PATH']}"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=SECONDS)


def saved(folder):
    """Return the losses and the weights in a run's last checkpoint, and the weights that it saved at its end."""
    last = folder / f"checkpoint-{STEPS}"
    history = json.loads((last / "trainer_state.json").read_text())["log_history"]
    found = {key: torch.tensor([line[key] for line in history if key in line]) for key in ("loss", "grad_norm")}
    assert len(found["loss"]) == STEPS
    for place in (folder, last):
        found |= {f"{place == last} {path.name}": load_file(path) for path in place.glob("*.safetensors")}
    assert len(found) > 2
    return found


def matches_ddp_and_resumes(python, folder, target, arguments, sharding=None, tolerance=1e-4):
    """`arguments` makes a run's command line from its settings."""
    sharding = sharding or {"deepspeed": str(folder / "zero3.json")}
    resuming = {"resume_from_checkpoint": str(folder / "switched/checkpoint-2")}
    for name, settings in {"ddp": {}, "switched": sharding, "resumed": sharding | resuming}.items():
        ended = run(python, folder, target, arguments({"output_dir": str(folder / name)} | settings), name != "ddp")
        assert ended.returncode == 0, f"{name}: {ended.stdout[-2000:]}{ended.stderr[-9000:]}"
        assert "Each rank loads the whole model" not in ended.stdout + ended.stderr
    assert (folder / "switched/checkpoint-2/zcompile").is_dir() and not (folder / "resumed/checkpoint-2").exists()
    torch.testing.assert_close(saved(folder / "switched"), saved(folder / "ddp"), rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(saved(folder / "resumed"), saved(folder / "switched"), rtol=0, atol=0)
