"""Clipping and an AdamW step on the reference model's sharded parameters, and on plain tensors of the rows' sizes.

Run it under torchrun: `torchrun --nproc-per-node=2 benchmarks/optimizers.py`.
"""

import statistics
import time

import torch
import torch.distributed as dist
from workload import llama

import zcompile


def seconds(params: list[torch.Tensor], optimizer: torch.optim.Optimizer) -> float:
    dist.barrier()
    start = time.perf_counter()
    torch.nn.utils.clip_grad_norm_(params, 1.0)
    optimizer.step()
    return time.perf_counter() - start


if __name__ == "__main__":
    model, tokens = zcompile.shard(llama(), transport="collective"), torch.arange(8)[None]
    model(input_ids=tokens, labels=tokens).loss.backward()
    sharded = list(model.parameters())
    plain = [param.to_local().clone().requires_grad_() for param in sharded]
    for rows, param in zip(plain, sharded):
        rows.grad = param.grad.to_local().clone()
    for kind in ("fused", "foreach", "default"):
        pairs = [
            (params, torch.optim.AdamW(params, **{kind: True} if kind != "default" else {}))
            for params in (sharded, plain)
        ]
        ours, theirs = (
            statistics.median(runs[2:]) for runs in zip(*([seconds(*pair) for pair in pairs] for _ in range(12)))
        )
        if dist.get_rank() == 0:
            print(f"{kind}: {ours * 1000:.0f} ms sharded, {theirs * 1000:.0f} ms plain: {ours / theirs:.2f}x")
