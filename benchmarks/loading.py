"""The memory that loading a model, and making a Trainer for it, add to a rank under `zcompile launch --trainer`.

Run `python benchmarks/loading.py`. It writes a model of 1 GB to a temporary folder for each row.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

MIB = 2**20
CONFIG = {"zero_optimization": {"stage": 3}, "train_batch_size": "auto"}
SIZES = {"vocab_size": 16000, "hidden_size": 1024, "num_attention_heads": 8}
MODELS = {
    "llama": {"intermediate_size": 4096, "num_hidden_layers": 28},
    "qwen3_moe": {"moe_intermediate_size": 512, "num_experts": 24, "num_hidden_layers": 12},
}


def status(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def rank(folder: str) -> None:
    """This is an ordinary script, which knows nothing of zcompile. The tiny model pays for imports and sockets."""
    args = transformers.TrainingArguments(folder, use_cpu=True, deepspeed=CONFIG)
    first = transformers.Trainer(transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/tiny"), args)
    Path("/proc/self/clear_refs").write_text("5")  # This starts a new peak.
    before = status("VmRSS")
    trainer = transformers.Trainer(transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/large"), first.args)
    dist.all_reduce(added := torch.tensor(status("VmHWM") - before), dist.ReduceOp.MAX)
    sizes = [param.nbytes for param in trainer.model.parameters()]
    bound = sum(sizes) / dist.get_world_size() + 2 * max(sizes)
    if dist.get_rank() == 0:
        cells = [
            trainer.model.config.model_type,
            dist.get_world_size(),
            *(round(n / MIB) for n in (sum(sizes), bound, int(added))),
        ]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    print("| Model | Ranks | Whole model, MiB | A share and two of the largest tensors | Added to the fullest rank |")
    for name, sizes in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            for size, changes in (
                ("tiny", {"vocab_size": 64, "num_hidden_layers": 1, "hidden_size": 32}),
                ("large", {}),
            ):
                config = transformers.AutoConfig.for_model(name, **SIZES | sizes | changes)
                transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
                    f"{folder}/{size}"
                )
            launch = [sys.executable, "-m", "zcompile.cli", "launch", "--quiet", "--num_gpus=3", "--trainer"]
            subprocess.run([*launch, __file__, folder], check=True)


if __name__ == "__main__":
    rank(sys.argv[1]) if sys.argv[1:] else main()
