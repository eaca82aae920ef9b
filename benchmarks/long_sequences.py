"""Find the longest sequence that trains under one cap on each rank's peak tensor memory.

`torchrun --nproc-per-node=4 benchmarks/long_sequences.py SYSTEM [--cap 384MiB]`, on the reference model.
"""

import argparse
import functools
import time

import torch
import torch.distributed as dist
from peaks import peak_bytes
from systems import apply_fsdp2
from workload import hybrid, llama

import zcompile
from zcompile.sizes import parse_bytes

STRIDE = 64  # lengths are multiples of this


def fsdp2(model: torch.nn.Module, compiler: str | None = None) -> torch.nn.Module:
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return apply_fsdp2(model.to("cuda" if torch.cuda.is_available() else "cpu"), compiler)


def ours(model: torch.nn.Module, split: bool = True) -> torch.nn.Module:
    options = {"transport": "collective", "memory_budget": "min", "activations": "auto", "tile_tokens": 256}
    return torch.compile(
        model, backend="zero3", options=options | {"sequence_parallel": dist.get_world_size() ** split}
    )


SYSTEMS = {
    "fsdp2": fsdp2,
    "fsdp2-compiled": functools.partial(fsdp2, compiler="inductor"),
    "zcompile": ours,
    "zcompile-unsplit": functools.partial(ours, split=False),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", choices=SYSTEMS)
    parser.add_argument("--cap", type=parse_bytes, default="384MiB")
    parser.add_argument("--hybrid", action="store_true", help="use LFM2, which mixes attention and convolutions")
    args, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    zcompile.init_distributed()
    torch.manual_seed(0)
    run = SYSTEMS[args.system](model := hybrid() if args.hybrid else llama())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(length: int) -> None:
        tokens = torch.randint(model.config.vocab_size, (1, length), generator=torch.Generator().manual_seed(length))
        loss = run(input_ids=tokens.to(device), labels=tokens.to(device), use_cache=False).loss
        loss.backward()
        assert loss.isfinite()
        optimizer.step()
        optimizer.zero_grad()

    @functools.cache
    def excess(length: int) -> int:
        """Of the rank that needs most."""
        start, peak = (
            time.perf_counter(),
            torch.tensor(peak_bytes(functools.partial(step, length), device), device=device),
        )
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        if not dist.get_rank():
            print(f"{length:8,} tokens: {peak / 2**20:.0f} MiB, {time.perf_counter() - start:.0f} s", flush=True)
        return int(peak) - args.cap

    for length in (4 * STRIDE, 8 * STRIDE):  # these make the optimizer's state, and graphs for any length
        step(length)
    short, long = 16 * STRIDE, 32 * STRIDE
    if excess(short) > 0:
        raise SystemExit(f"Not even {short} tokens fit.")
    # The peak is nearly a straight line in the length. Both ends of the last interval have really been run.
    while excess(long) <= 0 or long - short > max(STRIDE, short // 50):
        slope = max(excess(long) - excess(short), 1) / (long - short)
        guess = int(short - excess(short) / slope) // STRIDE * STRIDE
        nudge = max(STRIDE, short // 50 // STRIDE * STRIDE)
        if excess(long) <= 0:
            short, long = long, min(max(guess, long + nudge), 4 * long)
        elif excess(guess := min(max(guess, short + nudge), long - STRIDE)) <= 0:
            short = guess
        else:
            long = guess
    if not dist.get_rank():
        print(f"{args.system}: {short:,} tokens fit in {args.cap / 2**20:.0f} MiB, and {long:,} do not")


if __name__ == "__main__":
    main()
