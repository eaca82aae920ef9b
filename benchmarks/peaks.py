"""A rank's peak tensor memory."""

import gc
import itertools
import time
from collections.abc import Callable

import torch
from torch.profiler import profile

# The last step's gradients are freed once all ranks have dropped them. The profiler would miss that free.
_DROPPING_SECONDS = 3


def peak_bytes(step: Callable[[], object], device: str) -> int:
    """On a GPU the allocator's own. On the CPU, the tensors that live before `step` and all that it allocates."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated()
    time.sleep(_DROPPING_SECONDS)
    plain = [item for item in gc.get_objects() if type(item) is torch.Tensor and item.is_cpu]
    storages = [tensor.untyped_storage() for tensor in plain if not torch._is_functional_tensor(tensor)]
    resident = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    del plain, storages
    with profile(profile_memory=True) as profiler:
        step()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes, initial=resident))
