"""Live tensor bytes, from every allocation and free that torch's profiler reports."""

import contextlib
import itertools

from torch.profiler import profile


@contextlib.contextmanager
def live_bytes():
    """Yields a list that ends up holding the bytes live after each allocation and free, counted from the start."""
    curve = []
    with profile(profile_memory=True) as profiler:
        yield curve
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    curve += itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
