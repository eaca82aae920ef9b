"""This module lists what the engine's `offload_states` can be asked to move, and where to."""

from __future__ import annotations

import enum
from collections.abc import Iterable

from zcompile.errors import ConfigError


class OffloadDeviceEnum(str, enum.Enum):
    none = "none"
    cpu = "cpu"
    nvme = "nvme"


class OffloadStateTypeEnum(str, enum.Enum):
    optim_states = "optim_states"
    hp_params = "hp_params"
    lp_params = "lp_params"
    lp_grads = "lp_grads"
    contiguous_grad_buffer = "contiguous_grad_buffer"


# A rank holds one copy of its weights and one of its gradients, so several of DeepSpeed's names mean the same part.
_PARTS = {
    "optim_states": "optimizer",
    "hp_params": "weights",
    "lp_params": "weights",
    "lp_grads": "gradients",
    "contiguous_grad_buffer": "gradients",
}


def parts_to_offload(include: Iterable[str] | None, device: str) -> set[str]:
    if OffloadDeviceEnum(device) is OffloadDeviceEnum.nvme:
        raise ConfigError('Nothing is offloaded to NVMe. Pass device="cpu".')
    kinds = OffloadStateTypeEnum if include is None else map(OffloadStateTypeEnum, include)
    return set() if device == "none" else {_PARTS[kind.value] for kind in kinds}
