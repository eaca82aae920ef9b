"""This module is `deepspeed.accelerator`, which names the device that ranks train on."""

from __future__ import annotations

import os
from typing import Any

import torch


class Accelerator:
    """This stands for a GPU. Any name that it does not define comes from `torch.cuda`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cuda, name)

    def device_name(self, device_index: int | None = None) -> str:
        return "cuda" if device_index is None else f"cuda:{device_index}"

    def device(self, device_index: int | None = None) -> torch.device:
        return torch.device(self.device_name(device_index))

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def communication_backend_name(self) -> str:
        return "nccl"

    def is_fp16_supported(self) -> bool:
        return True

    def total_memory(self, device_index: int | None = None) -> int:
        return torch.cuda.mem_get_info(device_index)[1]

    def available_memory(self, device_index: int | None = None) -> int:
        return torch.cuda.mem_get_info(device_index)[0]

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self.device_name()


class _Cpu(Accelerator):
    """This stands for the CPU.

    Most names that it does not define come from `torch.cpu`. Allocated and reserved memory are reported as 0, as
    `torch.cuda` reports them when there is no GPU.
    """

    def __getattr__(self, name: str) -> Any:
        counts = name.endswith(("memory_allocated", "memory_reserved")) or name == "empty_cache"
        return getattr(torch.cuda if counts else torch if name.endswith(("seed", "rng_state")) else torch.cpu, name)

    def device_name(self, device_index: int | None = None) -> str:
        return "cpu"

    def communication_backend_name(self) -> str:
        return "gloo"

    def is_bf16_supported(self) -> bool:
        return True

    def manual_seed_all(self, seed: int) -> None:
        torch.manual_seed(seed)

    def reset_peak_memory_stats(self, device_index: int | None = None) -> None:
        """Do nothing, since no peak is kept on the CPU."""

    def total_memory(self, device_index: int | None = None) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def available_memory(self, device_index: int | None = None) -> int:
        return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def get_accelerator() -> Accelerator:
    return Accelerator() if torch.cuda.is_available() else _Cpu()
