"""One rank of one measurement. `run.py` starts it under torchrun."""

import os
import resource
import sys
import time

import psutil
import torch
import torch.distributed as dist
from systems import ACROSS_HOSTS, SYSTEMS, TRAINER, through_trainer
from turns import hand_over
from workload import WORKLOADS

WARM_UP = 3


def wire_bytes() -> int:
    """Both ways. Loopback counts each byte as sent and as received."""
    name = os.environ["GLOO_SOCKET_IFNAME"]
    counts = psutil.net_io_counters(pernic=True)[name]
    return counts.bytes_sent + counts.bytes_recv * (name != "lo")


def main(system: str, workload_name: str, steps: int, device_type: str) -> None:
    device = torch.device(device_type, int(os.environ["LOCAL_RANK"])) if device_type == "cuda" else torch.device("cpu")
    if device_type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device_type == "cuda" else "gloo")
    workload = WORKLOADS[workload_name]
    model = workload.build_model().to(device)
    dist.barrier()
    began, sent = time.perf_counter(), wire_bytes()

    def finished(loss: float) -> None:
        nonlocal began, sent
        dist.barrier()
        step = {"ms": (time.perf_counter() - began) * 1000, "wire_mib": (wire_bytes() - sent) / 2**20}
        rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, (loss, torch.cuda.max_memory_allocated() if device_type == "cuda" else rss))
        losses, peaks = zip(*everyone)
        if dist.get_rank() == 0:
            hand_over(step | {"loss": sum(losses) / len(losses), "peak_mib": max(peaks) / 2**20})
        dist.barrier()
        began, sent = time.perf_counter(), wire_bytes()

    if system == TRAINER:
        through_trainer(model, workload, WARM_UP + steps, finished)
    else:
        step = (SYSTEMS | ACROSS_HOSTS)[system](model, workload)
        for tokens in workload.batches(dist.get_rank(), WARM_UP + steps):
            finished(step(tokens.to(device)).item())
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4])
