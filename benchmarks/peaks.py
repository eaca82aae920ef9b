"""This module measures a rank's tensor memory, from the allocations and frees that torch's profiler reports."""

import gc
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.profiler import profile

# The last step's gradients are freed once all ranks have dropped them. The profiler would miss that free.
_DROPPING_SECONDS = 3


def peak_bytes(step: Callable[[], object], device: str) -> int:
    """Return the allocator's peak on a GPU. On CPU, add what `step` allocates to the tensors alive before it."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated()
    time.sleep(_DROPPING_SECONDS)
    resident = held_bytes()
    with profile(profile_memory=True) as profiler:
        step()
    return max(itertools.accumulate((event.nbytes() for event in events_of(profiler)), initial=resident))


def held_bytes() -> int:
    """Return the bytes of all plain tensors on the CPU."""
    gc.collect()
    tensors = [item for item in gc.get_objects() if type(item) is torch.Tensor and item.is_cpu]
    storages = (tensor.untyped_storage() for tensor in tensors if not torch._is_functional_tensor(tensor))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def events_of(profiler: profile) -> Iterator[Any]:
    """Yield the events in order. The profiler also reports frees of what an earlier run saw, and those are left out."""
    live: Counter[int] = Counter()
    for event in sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        size = event.nbytes()
        if size >= 0 or live[-size]:
            live[abs(size)] += 1 if size >= 0 else -1
            yield event
