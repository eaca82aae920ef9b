"""This module implements the engine's `tput_timer`."""

from __future__ import annotations

import math
import time

_WARM_UP_STEPS = 2


class ThroughputTimer:
    """This times each micro-batch on the host, from the engine's forward pass to the end of its `step`."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.epoch_count = 0
        self.micro_step_count = 0  # It restarts with each epoch.
        self.global_step_count = 0
        self.total_elapsed_time = 0.0
        self._started: float | None = None

    def update_epoch_count(self) -> None:
        self.epoch_count += 1
        self.micro_step_count = 0

    def start(self) -> None:
        self._started = self._started or time.perf_counter()

    def stop(self, global_step: bool = False) -> None:
        if self._started and self.global_step_count >= _WARM_UP_STEPS:
            self.total_elapsed_time += time.perf_counter() - self._started
        self._started = None
        self.micro_step_count += 1
        self.global_step_count += global_step

    def avg_samples_per_sec(self) -> float:
        """Return the samples of all ranks in a second, or minus infinity until a step has been timed."""
        steps = self.global_step_count - _WARM_UP_STEPS
        return self.batch_size * steps / self.total_elapsed_time if steps > 0 and self.total_elapsed_time else -math.inf
