"""This module measures the link and the device at start-up, so that no rank communicates while it compiles."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable

import torch

from zcompile.comm.communicator import Communicator
from zcompile.planning.trace import HardwareProfile

_REPEATS = 3


def measure(comm: Communicator, model_bytes: int) -> HardwareProfile:
    """Measure the hardware, and return the slowest rank's figures. The probes are never much larger than the model."""
    device = comm.device
    gpu = comm.device.type == "cuda"
    if device.type == "meta":
        return HardwareProfile(0.0, math.inf, math.inf, math.inf)
    nbytes = min(max(model_bytes // 4, 2**18), 2**26 if gpu else 2**23)

    def gather(buffer: torch.Tensor) -> None:
        comm.complete(comm.collectives.transport.all_gather([buffer]), "the measurement of the link")

    def fastest(work: Callable[[], object]) -> float:
        seconds = []
        for _ in range(_REPEATS):
            comm.streams.synchronize()
            start = time.perf_counter()
            work()
            comm.streams.synchronize()
            seconds.append(time.perf_counter() - start)
        return min(seconds)

    small, large = (
        torch.zeros(comm.world, width, dtype=torch.uint8, device=device) for width in (8, nbytes // comm.world)
    )
    side = min(int((nbytes / 8) ** 0.5) // 64 * 64, 2048 if gpu else 384)
    # A GPU multiplies many times faster in 16 bits. On most CPUs, a 16-bit product is too slow to time here.
    squares = [
        torch.ones(side, side, dtype=dtype, device=device) for dtype in (torch.float32, torch.float16)[: 1 + gpu]
    ]
    works: list[Callable[[], object]] = [lambda: gather(small), lambda: gather(large), large.clone]
    works += [functools.partial(torch.mm, square, square) for square in squares]
    figures = torch.tensor([fastest(work) for work in works], dtype=torch.float64, device=device)
    slowest = comm.exchange(figures, "the figures of the link", replicas=True).amax(0)
    latency, transfer, copy, *products = slowest.tolist()
    bandwidth = nbytes / max(transfer - latency, transfer / 2)
    return HardwareProfile(latency, bandwidth, 2 * side**3 / products[0], 2 * nbytes / copy, products[0] / products[-1])
