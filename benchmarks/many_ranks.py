"""A step of one real rank among 8 and among 1,024 on torch's fake process group, where nothing is sent."""

import statistics
import time

import torch
import torch.distributed as dist
from workload import llama

import zcompile
from zcompile import compat


def step_seconds(ranks: int, compiled: bool) -> float:
    """The model and the batch are so small that nearly all of the time is the host's overhead."""
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
    model = zcompile.shard(llama(64, 128, 8), compiler="aot_eager")
    run = torch.compile(model, backend="zero3") if compiled else model
    optimizer, tokens, seconds = torch.optim.AdamW(model.parameters(), fused=True), torch.arange(4)[None], []
    for _ in range(15):
        start = time.perf_counter()
        run(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    dist.destroy_process_group()
    return statistics.median(seconds[3:])


if __name__ == "__main__":
    compat.register_fake_backend()
    for compiled in (False, True):
        few, many = (step_seconds(ranks, compiled) for ranks in (8, 1024))
        print(f"{compiled=}: {few * 1000:.0f} ms among 8, {many * 1000:.0f} ms among 1,024: {many / few:.2f}x")
