"""This module is `deepspeed.checkpointing`, built on torch's activation checkpointing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

from zcompile.deepspeed.initializing import refuse_mpu
from zcompile.deepspeed.reading import read_config
from zcompile.logs import log

__all__ = ["checkpoint", "configure", "is_configured", "non_reentrant_checkpoint", "reset"]

_configured = False


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function`, and keep none of its activations: the backward pass computes them again."""
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **kwargs)


non_reentrant_checkpoint = checkpoint


def configure(
    mpu_: None, deepspeed_config: Any = None, partition_activations: bool | None = None,
    contiguous_checkpointing: bool | None = None, num_checkpoints: int | None = None,
    checkpoint_in_cpu: bool | None = None, synchronize: bool | None = None, profile: bool | None = None,
) -> None:  # fmt: skip
    """Accept DeepSpeed's settings, none of which changes a result.

    `mpu_` must be None, so there is no model-parallel group to partition activations over.
    """
    global _configured
    refuse_mpu(mpu_)
    section = {} if deepspeed_config is None else read_config(deepspeed_config).get("activation_checkpointing") or {}
    asked = map(section.get, ("cpu_checkpointing", "synchronize_checkpoint_boundary", "profile"))
    if checkpoint_in_cpu or synchronize or profile or any(asked):
        log.warning(
            "checkpoint_in_cpu, synchronize and profile have no effect. To have activations fit the memory, "
            'set "activations": "auto" in the config\'s zcompile section.'
        )
    _configured = True


def is_configured() -> bool:
    return _configured


def reset() -> None:
    """Do nothing. DeepSpeed frees its checkpointing buffers here, and zcompile has none."""
