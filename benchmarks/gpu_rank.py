"""One rank of one of `gpu_check.py`'s measurements."""

import functools
import json
import os
import statistics
import time
import traceback
from pathlib import Path

import systems
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM  # noqa: F401  (loaded before forking)
from workload import Workload

from zcompile import compat
from zcompile.comm import choice, transport

# Hidden size, MLP, layers, heads, heads of keys and values, vocabulary, tokens in a step.
SIZES = {False: (2048, 8192, 16, 32, 8, 32000, 2048), True: (32, 64, 1, 2, 1, 256, 8)}
# Interpreted, as on the stand-in device, Inductor's kernels would take minutes.
_TINY = {
    "zcompile": {"options": systems.FRUGAL | {"compiler": "aot_eager"}},
    "fsdp2-compiled": {"compiler": "aot_eager"},
}


def describe(tiny: bool) -> str:
    hidden, mlp, layers, heads, kv_heads, vocabulary, tokens = SIZES[tiny]
    with torch.device("meta"):
        count = sum(param.numel() for param in build(tiny).parameters())
    return (
        f"A Llama of {count / 1e6:,.2f}M parameters in bfloat16 (hidden {hidden}, MLP {mlp}, {layers} layers, {heads} "
        f"heads, {kv_heads} for keys and values, vocabulary {vocabulary}), fused AdamW, {tokens} tokens a rank. "
        "zcompile has the least budget. A time is the median of one run's steps, and the peak is of allocated tensors "
        "in those steps. The first step includes sharding. Compile caches start empty in the first table only."
    )


def build(tiny: bool) -> torch.nn.Module:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    config = LlamaConfig(**dict(zip((*names, "vocab_size"), SIZES[tiny])), use_cache=False, tie_word_embeddings=False)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def join(rank: int, world: int, arrangement: str, job: Path) -> None:
    torch.cuda.set_device(rank if arrangement == "nccl" else 0)
    if arrangement == "fake":
        compat.register_fake_backend()
        dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=8)
    else:
        backend = "gloo" if arrangement == "gloo" else "nccl"
        dist.init_process_group(backend, (job / "store").as_uri(), rank=rank, world_size=world)
    if arrangement == "forced":
        choice.transport_for = lambda group, *_: transport.NativeTransport(group)


def run(rank: int, arrangement: str, system: str, tiny: bool) -> dict:
    # The plan is made at the end of the first step, and the order of weights is known from the second.
    warm_up, timed = (2, 2) if tiny or arrangement == "gloo" else (3, 10)
    workload = Workload(functools.partial(build, tiny), batch=(1, SIZES[tiny][-1]), lr=1e-4)
    with torch.device("cuda"):
        model = workload.build_model()
    batches = [tokens.cuda() for tokens in workload.batches(rank, warm_up + timed)]
    torch.cuda.synchronize()
    ends = [time.perf_counter()]
    step = systems.SYSTEMS[system](model, workload, **_TINY.get(system, {}) if tiny else {})
    for number, tokens in enumerate(batches):
        if number == warm_up:
            torch.cuda.reset_peak_memory_stats()
        loss = step(tokens)
        torch.cuda.synchronize()
        ends.append(time.perf_counter())
    steps = [1000 * (end - start) for start, end in zip(ends[warm_up:], ends[warm_up + 1 :])]
    return {
        "step_ms": statistics.median(steps),
        "steps_ms": steps,
        "first_s": ends[1] - ends[0],
        "peak_mib": torch.cuda.max_memory_allocated() / 2**20,
        "loss": loss.item(),
    }


def main(rank: int, world: int, arrangement: str, system: str, tiny: bool, job: Path, cache: Path) -> None:
    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TRITON_CACHE_DIR": str(cache / "triton")}
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    try:
        join(rank, world, arrangement, job)
        (job / f"{rank}.json").write_text(json.dumps(run(rank, arrangement, system, tiny)))
        dist.barrier(device_ids=[torch.cuda.current_device()] if dist.get_backend() == "nccl" else None)
        dist.destroy_process_group()
    except BaseException:
        (job / f"{rank}.fault").write_text(traceback.format_exc())
        raise
