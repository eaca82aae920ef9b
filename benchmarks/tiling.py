"""Peak activation memory and step time, with and without tiling, at 4,096 tokens and a vocabulary of 32,000.

Run it alone or under torchrun: `python benchmarks/tiling.py [--eager]`.
"""

import itertools
import statistics
import sys
import time

import torch
import transformers
from torch.profiler import profile

import zcompile

SIZES = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4, "num_attention_heads": 4}


def measure(tile_tokens: int | None) -> tuple[float, float, float]:
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32000, use_cache=False, **SIZES))
    run = zcompile.shard(model, tile_tokens=tile_tokens)
    run = run if "--eager" in sys.argv else torch.compile(model, backend="zero3")
    optimizer, tokens = torch.optim.AdamW(model.parameters(), fused=True), torch.randint(32000, (1, 4096))

    def step() -> float:
        loss = run(input_ids=tokens.to(model.device), labels=tokens.to(model.device)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    step()
    with profile(profile_memory=True) as profiler:
        step()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    seconds = []
    for _ in range(3):
        start, loss = time.perf_counter(), step()
        seconds.append(time.perf_counter() - start)
    return max(itertools.accumulate(event.nbytes() for event in events)) / 2**20, statistics.median(seconds), loss


if __name__ == "__main__":
    for tile in (None, 512):
        peak, seconds, loss = measure(tile)
        print(f"tile_tokens={tile}: {peak:.0f} MiB above the training state, {seconds:.2f} s a step, loss {loss:.4f}")
