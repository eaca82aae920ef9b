"""One rank of one measurement. `run.py` starts it under torchrun."""

import itertools
import json
import os
import resource
import statistics
import sys
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from systems import ACROSS_HOSTS, SYSTEMS, TRAINER, through_trainer
from workload import WORKLOADS

WARM_UP = 3


def wire_bytes() -> int:
    """Both ways. Loopback counts each byte as sent and as received."""
    name = os.environ["GLOO_SOCKET_IFNAME"]
    counts = psutil.net_io_counters(pernic=True)[name]
    return counts.bytes_sent + counts.bytes_recv * (name != "lo")


def main(system: str, workload_name: str, steps: int, device_type: str, out: Path) -> None:
    device = torch.device(device_type, int(os.environ["LOCAL_RANK"])) if device_type == "cuda" else torch.device("cpu")
    if device_type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device_type == "cuda" else "gloo")
    workload = WORKLOADS[workload_name]
    model = workload.build_model().to(device)
    dist.barrier()
    losses, ends, sent = [], [time.perf_counter()], []

    def finished(loss: float) -> None:
        dist.barrier()
        losses.append(loss)
        ends.append(time.perf_counter())
        sent.append(wire_bytes())

    if system == TRAINER:
        through_trainer(model, workload, WARM_UP + steps, finished)
    else:
        step = (SYSTEMS | ACROSS_HOSTS)[system](model, workload)
        for tokens in workload.batches(dist.get_rank(), WARM_UP + steps):
            finished(step(tokens.to(device)).item())

    times = [end - start for start, end in itertools.pairwise(ends)]
    rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    mine = {"losses": losses, "peak": torch.cuda.max_memory_allocated() if device_type == "cuda" else rss}
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    if dist.get_rank() == 0:
        result = {
            "step_ms": statistics.median(times[WARM_UP:]) * 1000,
            "first_s": times[0],
            "peak_mib": max(rank["peak"] for rank in everyone) / 2**20,
            "wire_mib": (sent[-1] - sent[-2]) / 2**20,
            "losses": [statistics.mean(step) for step in zip(*(rank["losses"] for rank in everyone))],
        }
        out.write_text(json.dumps(result))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4], Path(sys.argv[5]))
