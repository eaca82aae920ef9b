"""A step of `zcompile.optim.Muon` and of torch's, in turns, on the sharded matrices of a Llama's blocks.

Run it under torchrun: `torchrun --nproc-per-node=2 benchmarks/muon.py`. The model is smaller than the reference one,
because most CPUs are slow in bfloat16.
"""

import statistics
import time

import torch
import torch.distributed as dist
from turns import ratio
from workload import llama

import zcompile

ROUNDS, STEPS = 3, 3


def seconds(optimizer: torch.optim.Optimizer) -> float:
    dist.barrier()
    start = time.perf_counter()
    optimizer.step()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    dist.barrier()
    return time.perf_counter() - start


if __name__ == "__main__":
    model = zcompile.shard(llama(256, 704, 4), transport="collective")
    tokens = torch.arange(8, device=model.device)[None]
    model(input_ids=tokens, labels=tokens).loss.backward()
    matrices = [param for param in model.model.layers.parameters() if param.ndim == 2]
    optimizers = [zcompile.optim.Muon(matrices), torch.optim.Muon(matrices)]
    times = zip(*([seconds(optimizer) for optimizer in optimizers] for _ in range(1 + ROUNDS * STEPS)))
    ours, theirs = ([statistics.median(own[at : at + STEPS]) for at in range(1, len(own), STEPS)] for own in times)
    if not dist.get_rank():
        print(f"ours {statistics.median(ours):.2f} s, torch's {statistics.median(theirs):.2f} s: {ratio(theirs, ours)}")
