"""What timing each step for `zcompile.report` adds to the host's time, on the workload of `host.py`.

The code that times a step is run again by itself, with the calls that a real step made. Its cost is far smaller than
the noise between two real steps.
"""

import contextlib
import statistics
import time
from unittest import mock

import torch
import torch.distributed as dist
from host import build, prepare

from zcompile import compat, timing
from zcompile.runtime.context import live_runtimes


def measure(system: str) -> None:
    model, tokens = build("llama", 32), torch.arange(4)[None]
    run = prepare(system, model, narrow=False)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> float:
        start = time.process_time()
        run(input_ids=tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return time.process_time() - start

    whole = statistics.median([step() for _ in range(25)][5:])
    with contextlib.ExitStack() as stack:
        uses, entries = (
            stack.enter_context(mock.patch.object(timing.timer, name, wraps=getattr(timing.timer, name)))
            for name in ("note_use", "enter")
        )
        step()
    times = live_runtimes()[-1].step_times
    times._world = 8  # The fake group has no other ranks, so the votes would be left out.
    start = time.process_time()
    for _ in range(1000):
        for _ in range(uses.call_count):
            timing.timer.note_use(False)
        for _ in range(entries.call_count // 2):
            with timing.waiting(timing.TRANSFERS):
                pass
        timing.timer.has_run_backward = True
        times.end_step()
        times.compare(times.votes | times.votes)
    cost = (time.process_time() - start) / 1000
    print(f"{system}: {cost * 1000:.2f} ms of {whole * 1000:.0f} ms, {cost / whole:.2%}; {entries.call_count} stamps")


if __name__ == "__main__":
    torch.set_num_threads(1)
    compat.distributed.register_fake_backend()
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=8)
    for system in ("zcompile", "zcompile-eager"):
        measure(system)
