"""Compare measured and predicted peak tensor memory, over five budgets from the smallest to an ample one.

Run it under torchrun: `torchrun --nproc-per-node=2 benchmarks/budgets.py [--workload W] [--eager]`.
"""

import argparse
import contextlib
import gc
import io
import itertools

import torch
import torch.distributed as dist
from systems import zcompile_with
from torch.profiler import profile
from workload import WORKLOADS

import zcompile
from zcompile.errors import BudgetError

MIB = 2**20


def measure(args: argparse.Namespace, budget: int) -> tuple[int, int, float]:
    """The measured and predicted peaks of a planned step, and its bytes moved."""
    workload = WORKLOADS[args.workload]
    model = workload.build_model()
    step = zcompile_with(model, workload, {"transport": "collective", "memory_budget": budget}, not args.eager)
    first, *batches = workload.batches(dist.get_rank(), 3)
    step(first)
    # The profiler sees only what is allocated while it runs. Until the second step, that leaves shards and moments.
    # It also misses what other threads free, so the figure can only be too high.
    dist.barrier()
    resident = 3 * sum(param.to_local().nbytes for param in model.parameters())
    with profile(profile_memory=True) as profiler:
        for tokens in batches:
            zcompile.comm_log.reset()
            step(tokens)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    curve = itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    with contextlib.redirect_stdout(io.StringIO()):
        predicted = zcompile.explain(model, picture=None).peak_bytes
    return resident + max(curve), predicted, sum(kind["bytes"] for kind in zcompile.comm_log.summary().values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="reference")
    parser.add_argument("--eager", action="store_true")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    try:
        measure(args, 1)
        raise SystemExit("A budget of one byte was accepted.")
    except BudgetError as error:
        smallest = error.needed
    workload = WORKLOADS[args.workload]
    whole = sum(param.nbytes for param in workload.build_model().parameters())
    spare = whole * (1 + (workload.micro_batches > 1))
    lines = [f"{'budget':>8}{'measured':>10}{'predicted':>11}{'error':>8}{'moved':>8}  (MiB)"]
    for share in (0, 0.2, 0.4, 0.6, 4):
        release_last_model()
        budget = smallest + int(share * spare)
        measured, predicted, moved = measure(args, budget)
        lines.append(
            f"{budget / MIB:8.0f}{measured / MIB:10.0f}{predicted / MIB:11.0f}{predicted / measured - 1:+8.1%}"
            f"{moved / MIB:8.0f}{'  OVER BUDGET' * (measured > budget)}"
        )
    if dist.get_rank() == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


def release_last_model() -> None:
    """Its shards count against the next one's budget until all ranks have dropped them."""
    torch._dynamo.reset()
    gc.collect()
    dist.barrier()


if __name__ == "__main__":
    main()
