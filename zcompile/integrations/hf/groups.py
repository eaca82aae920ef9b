"""This module adapts Accelerate to sequence parallelism, where a group of ranks takes the place of one process."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import accelerate
import torch
from accelerate.utils import recursively_apply


class GroupAccelerator(accelerate.Accelerator):
    """This accelerator gives one batch to each group, and gathers one result from each, so each sample counts once."""

    _group_size = 1

    @property
    def num_processes(self) -> int:
        return self.state.num_processes // self._group_size

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        if self._group_size == 1:
            return super().prepare_data_loader(data_loader, *args, **kwargs)
        index = self.state.process_index // self._group_size
        seed = getattr(data_loader, "worker_init_fn", None)
        # Trainer seeds its data workers by rank, but the collators of one group must draw the same random numbers.
        if isinstance(seed, functools.partial) and "rank" in seed.keywords:
            data_loader.worker_init_fn = functools.partial(seed, rank=index)
        if self.dataloader_config.dispatch_batches:
            raise ValueError("dispatch_batches gives each rank its own batch, so sequence_parallel needs it off.")
        with (
            replaced(self.state, process_index=index),
            replaced(self.dataloader_config, dispatch_batches=False),
        ):
            return super().prepare_data_loader(data_loader, *args, **kwargs)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        """Prepare a scheduler so that it steps once for each group's batch, and not once for each rank."""
        prepared = super().prepare_scheduler(scheduler)
        if (
            self._group_size > 1
            and prepared is not scheduler
            and prepared.step_with_optimizer
            and not self.split_batches
        ):
            prepared.split_batches = True
            prepared.step = functools.partial(_step_for_each, prepared, self.num_processes)
        return prepared

    def gather(self, tensor: Any) -> Any:
        def once(gathered: torch.Tensor) -> torch.Tensor:
            return gathered.unflatten(0, (self.num_processes, self._group_size, -1))[:, 0].flatten(0, 1)

        result = super().gather(tensor)
        return result if self._group_size == 1 else recursively_apply(once, result)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if self.state.process_index % self._group_size and (use_gather_object or not _all_tensors(input_data)):
            input_data = []
            use_gather_object = True
        return super().gather_for_metrics(input_data, use_gather_object)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        if reduction == "sum" and self.state.process_index % self._group_size:
            tensor = recursively_apply(torch.zeros_like, tensor)
        return super().reduce(tensor, reduction, scale)


def _step_for_each(prepared: Any, groups: int, *args: Any, **kwargs: Any) -> None:
    for _ in range(groups if prepared.gradient_state.sync_gradients else 1):
        if prepared.scheduler.last_epoch < getattr(prepared.scheduler, "total_steps", float("inf")):
            type(prepared).step(prepared, *args, **kwargs)


def _all_tensors(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return all(map(_all_tensors, value.values() if isinstance(value, Mapping) else value))
    return torch.is_tensor(value)


@contextlib.contextmanager
def replaced(owner: object, **values: Any) -> Iterator[None]:
    before = {name: vars(owner)[name] for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)
