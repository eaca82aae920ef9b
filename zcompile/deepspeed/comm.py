"""This module is `deepspeed.comm`: all of `torch.distributed`, and the few names that DeepSpeed adds or renames."""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist

from zcompile.comm import launchers
from zcompile.deepspeed.initializing import init_distributed
from zcompile.profiling import comm_log, describe_totals

__all__ = ["get_local_rank", "get_world_group", "init_distributed", "log_summary"]


def __getattr__(name: str) -> Any:
    if name.startswith("__"):  # With a `__path__`, this module would pass for a package.
        raise AttributeError(name)
    return getattr(dist, name)


def get_local_rank() -> int:
    uses_gpu = "LOCAL_RANK" not in os.environ and torch.cuda.is_available()
    return launchers.local_rank(launchers.own_gpu() if uses_gpu else None)


def get_world_group() -> dist.ProcessGroup | None:
    return dist.group.WORLD


def log_summary() -> None:
    """On the first rank, print the totals of zcompile's own collectives."""
    for kind, totals in comm_log.summary().items() if not dist.get_rank() else ():
        print(f"{kind}: {describe_totals(totals)}", flush=True)
