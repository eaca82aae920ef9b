"""Compare the peak that `zcompile plan` predicts with that of the real job, for each of its flags.

`python benchmarks/plans.py [JOB ...]`. The command predicts a job on GPUs, so CPU ranks are made to cut their buckets
as they would on NCCL. They leave out the offload jobs, which would free nothing there.
"""

import argparse
import importlib
import os
import re
import subprocess
import sys
import tempfile

import torch
import torch.distributed as dist
import transformers
from peaks import peak_bytes
from torch.distributed.device_mesh import init_device_mesh

import zcompile
from zcompile.comm.transport import PairwiseTransport
from zcompile.sizes import parse_bytes

TEXT = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 8, "num_attention_heads": 4}
TEXT |= {"vocab_size": 4096, "num_key_value_heads": 2}
VISION = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 6, "num_attention_heads": 4}
LONG, SHORT = "--length 2048", "--length 64"
JOBS = {
    "plain": LONG,
    "bfloat16": f"{LONG} --dtype bfloat16",
    "autocast": f"{LONG} --dtype bfloat16 --autocast",
    "lora": f"{LONG} --lora 8",
    "freeze": f"{SHORT} --freeze mlp,embed_tokens",
    "tiling": f"{LONG} --tile-tokens 256",
    "recompute": f"{LONG} --activations recompute",
    "auto": f"{LONG} --activations auto --memory 300MiB",
    "sequence-parallel": f"{LONG} --sequence-parallel 2",
    "all-for-length": "--length 8192 --sequence-parallel 2 --activations recompute --tile-tokens 256",
    "replicas": f"{SHORT} --ranks 4 --replicas 2",
    "sgd": f"{SHORT} --optimizer sgd",
    "fused": f"{SHORT} --optimizer adamw-fused",
    "8bit": f"{SHORT} --optimizer adamw-8bit",
    "muon": f"{SHORT} --optimizer muon",
    "qlora": f"{SHORT} --lora 8 --quantize 4bit",
    "reference": "--length 256 --reference",
    "vision": f"{SHORT} --freeze vision_tower",
    "offload-optimizer": f"{SHORT} --offload optimizer",
    "offload-parameters": f"{SHORT} --offload parameters",
}
OPTIMIZERS = {
    "adamw": lambda params: torch.optim.AdamW(params, foreach=True),
    "adamw-fused": lambda params: torch.optim.AdamW(params, fused=True),
    "adamw-8bit": lambda params: importlib.import_module("bitsandbytes").optim.AdamW8bit(params),
    "muon": lambda params: zcompile.optim.Muon([param for param in params if param.ndim == 2]),
    "sgd": lambda params: torch.optim.SGD(params, 1e-3),
}


def flags_of(job: str) -> dict[str, str]:
    """A budget of one byte stands for the least memory."""
    words = f"--ranks 2 --dtype float32 --memory 1 --optimizer adamw {JOBS[job]}"
    return dict(re.findall(r"--([\w-]+)(?: ([^-\s]\S*))?", words))


def config_of(job: str) -> transformers.PretrainedConfig:
    if job != "vision":
        return transformers.LlamaConfig(**TEXT)
    vision = transformers.CLIPVisionConfig(**VISION)
    return transformers.LlavaConfig(vision_config=vision, text_config=transformers.LlamaConfig(**TEXT))


def train(job: str, compiler: str) -> None:
    flags, device = flags_of(job), "cuda" if torch.cuda.is_available() else "cpu"
    PairwiseTransport.launches = True
    zcompile.init_distributed()
    options = {"compiler": compiler, "transport": "collective"}
    options |= {} if "autocast" in flags else {"param_dtype": flags["dtype"]}
    options["memory_budget"] = "min" if flags["memory"] == "1" else flags["memory"]
    options |= {name: flags[name] for name in ("activations", "offload") if name in flags}
    options |= {
        name.replace("-", "_"): int(flags[name]) for name in ("tile-tokens", "sequence-parallel") if name in flags
    }
    if "replicas" in flags:
        shape = (int(flags["replicas"]), dist.get_world_size() // int(flags["replicas"]))
        options["mesh"] = init_device_mesh(device, shape, mesh_dim_names=("dp_replicate", "dp_shard"))

    def build() -> torch.nn.Module:
        kind = transformers.AutoModelForImageTextToText if job == "vision" else transformers.AutoModelForCausalLM
        return kind.from_config(config_of(job))

    model = build()
    if "quantize" in flags:
        given = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True), "device_map": {"": device}}
        model = type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict(), **given)
    if "lora" in flags:
        import peft

        model = peft.inject_adapter_in_model(peft.LoraConfig(r=int(flags["lora"]), target_modules="all-linear"), model)
    for name, param in model.named_parameters():
        param.requires_grad &= not set(flags.get("freeze", "").split(",")) & set(name.split("."))
    models = [model, *([build().requires_grad_(False)] if "reference" in flags else [])]
    run, *references = (torch.compile(part, backend="zero3", options=options) for part in models)
    optimizer = OPTIMIZERS[flags["optimizer"]]([param for param in model.parameters() if param.requires_grad])
    tokens = torch.randint(4096, (1, int(flags["length"])), generator=torch.Generator().manual_seed(0)).to(device)

    def step() -> None:
        for reference in references:
            with torch.no_grad():
                reference(input_ids=tokens, labels=tokens, use_cache=False)
        with torch.autocast(device, torch.bfloat16, enabled="autocast" in flags):
            loss = run(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    peak = peak_bytes(lambda: [step(), step()], device)
    if not dist.get_rank():
        print(f"peak {peak}")


def compare(job: str, compiler: str) -> str:
    flags = flags_of(job)
    with tempfile.TemporaryDirectory() as folder:
        config_of(job).save_pretrained(folder)
        words = [word for name, value in flags.items() for word in (f"--{name}", value) if word]
        plan = subprocess.run(
            [sys.executable, "-m", "zcompile.cli", "plan", folder, *words], capture_output=True, text=True
        )
    found = re.search(r"Predicted peak memory: +(.*)", plan.stdout) or sys.exit(plan.stderr)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={flags['ranks']}"]
    real = subprocess.run([*torchrun, __file__, job, f"--compiler={compiler}"], capture_output=True, text=True)
    measured = int((re.search(r"peak (\d+)", real.stdout) or sys.exit(real.stderr))[1])
    predicted = parse_bytes(found[1].replace(",", ""))
    return f"{job:20}{measured / 2**20:10.1f}{predicted / 2**20:11.1f}{predicted / measured - 1:+8.1%}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--compiler", choices=["inductor", "aot_eager"], default="inductor")
    args = parser.parse_args()
    if "RANK" in os.environ:
        train(args.jobs[0], args.compiler)
    else:
        print(f"{'job':20}{'measured':>10}{'predicted':>11}{'error':>8}  (MiB)")
        for name in args.jobs or [job for job in JOBS if torch.cuda.is_available() or "offload" not in job]:
            print(compare(name, args.compiler), flush=True)
