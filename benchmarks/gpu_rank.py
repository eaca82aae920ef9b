"""One rank of one of `gpu_check.py`'s measurements."""

import json
import os
import statistics
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from modelled import log, replay, systems
from modelled.jobs import MODELS, Job
from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401  (They are loaded before forking.)

from zcompile import compat
from zcompile.comm import choice, transport

LAUNCHES = "launches"  # It stands in place of a system, and times single transfers.
_NVLINK = replay.CLUSTERS["nvlink"]
# The elements of each message of a block of Llama-3-8B. Its two norms are packed into one.
_BLOCK = [4096 * width for width in (2, 4096, 1024, 1024, 4096, 14336, 14336, 14336)]


def job_for(system: str, tiny: bool) -> Job:
    return Job(system, 8, model="tiny") if tiny else Job(system, 2048, model="llama-1b")


def describe(tiny: bool) -> str:
    job = job_for("", tiny)
    sizes = MODELS[job.model][1]
    return (
        f"A Llama of {job.layers} layers (hidden {sizes['hidden_size']}, MLP {sizes['intermediate_size']}, vocabulary "
        f"{sizes['vocab_size']}), with {job.tokens} tokens a rank, `param_dtype` bfloat16, float32 sums, clipping and "
        "fused AdamW. The systems are set up as for `make modelled`. A time is the median of one run's steps. "
        "*Modelled* is the log of one further step, played on modelled H100s. *Host* is the time until Python has "
        "issued the step. The peak is of allocated tensors. The first step includes sharding. Compile caches start "
        "empty in the first table only."
    )


def join(rank: int, world: int, arrangement: str, folder: Path) -> None:
    torch.cuda.set_device(rank if arrangement == "nccl" else 0)
    if arrangement == "fake":
        compat.distributed.register_fake_backend()
        dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=8)
    else:
        backend = "gloo" if arrangement == "gloo" else "nccl"
        dist.init_process_group(backend, (folder / "store").as_uri(), rank=rank, world_size=world)
    if arrangement in ("forced", "fake"):
        choice.transport_for = lambda group, *_: transport.NativeTransport(group)


def train(rank: int, arrangement: str, job: Job) -> dict:
    # The plan is made at the end of the first step, and the order of weights is known from the second.
    warm_up, timed = (2, 2) if job.model == "tiny" or arrangement == "gloo" else (4, 10)
    torch.manual_seed(0)
    model = systems.build(job)
    log.note_weights(model)
    # Tokens from a small part of the vocabulary make the loss fall fast, so that a wrong gradient shows in it.
    generator = torch.Generator().manual_seed(rank)
    batches = torch.randint(256, (warm_up + timed, 1, job.tokens), generator=generator).cuda()
    torch.cuda.synchronize()
    start = time.perf_counter()
    step = systems.training_step(model, job)
    steps, issued = [], []
    for number, batch in enumerate(batches):
        if number == warm_up:
            torch.cuda.reset_peak_memory_stats()
        loss = step(batch)
        issued.append(1000 * (time.perf_counter() - start))
        torch.cuda.synchronize()
        steps.append(1000 * (time.perf_counter() - start))
        start = time.perf_counter()
    result = {
        "step_ms": statistics.median(steps[warm_up:]),
        "steps_ms": steps[warm_up:],
        "host_ms": statistics.median(issued[warm_up:]),
        "first_s": steps[0] / 1000,
        "peak_mib": torch.cuda.max_memory_allocated() / 2**20,
        "loss": loss.item(),
    }
    if arrangement != "gloo":
        log.install()
        step(batches[-1], log.add_phase)
        torch.cuda.synchronize()
        entries = replay.with_host_times(log.ENTRIES, job.system, job.layers)
        result["modelled_ms"] = 1000 * replay.step_seconds(entries, _NVLINK if arrangement == "nccl" else None)
    return result


def time_launches(tiny: bool) -> dict:
    """zcompile sends each tensor of a block from where it lies, in one launch. FSDP2 copies them into one buffer."""
    world = dist.get_world_size()
    carrier = transport.NativeTransport(dist.group.WORLD)
    widths = [-(-count // (4096 if tiny else 1) // world) for count in _BLOCK]

    def buffers(row_widths: list[int], dtype: torch.dtype) -> list[torch.Tensor]:
        return [torch.randn(world, width, device="cuda").to(dtype) for width in row_widths]

    def compared(op: str, sent: list[torch.Tensor], start: Callable) -> tuple[float, float]:
        entry = {"op": op, "bytes": sum(rows.nbytes for rows in sent), "messages": len(sent), "ranks": range(world)}
        return _median_ms(lambda: start(sent)(60)), 1000 * max(replay.link_seconds(entry, _NVLINK).values())

    apart, received = buffers(widths, torch.bfloat16), buffers(widths, torch.bfloat16)
    flat, wide = buffers([sum(widths)], torch.bfloat16), buffers([sum(widths)], torch.float32)
    total = [torch.empty(sum(widths), device="cuda")]
    launches = {
        "Gather, coalesced": compared("all_gather", apart, carrier.all_gather),
        "Gather, flat": compared("all_gather", flat, carrier.all_gather),
        "All-to-all in bfloat16, coalesced": compared("all_to_all", apart, lambda x: carrier.all_to_all(x, received)),
        "Reduce-scatter in float32, flat": compared("reduce_scatter", wide, lambda x: carrier.reduce_scatter(x, total)),
    }
    return {"launches": launches}


def _median_ms(work: Callable[[], None], rounds: int = 5, repeats: int = 10) -> float:
    """The first round is not timed, since NCCL connects in it."""
    times = []
    for _ in range(1 + rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start) / repeats)
    return statistics.median(times[1:])


def main(rank: int, world: int, arrangement: str, system: str, tiny: bool, folder: Path, cache: Path) -> None:
    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TRITON_CACHE_DIR": str(cache / "triton")}
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    try:
        join(rank, world, arrangement, folder)
        result = time_launches(tiny) if system == LAUNCHES else train(rank, arrangement, job_for(system, tiny))
        (folder / f"{rank}.json").write_text(json.dumps(result))
        dist.barrier(device_ids=[torch.cuda.current_device()] if dist.get_backend() == "nccl" else None)
        dist.destroy_process_group()
    except BaseException:
        (folder / f"{rank}.fault").write_text(traceback.format_exc())
        raise
