"""This module is `deepspeed.utils.logging`."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import torch.distributed as dist

logger = logging.getLogger("zcompile")


def log_dist(message: str, ranks: Sequence[int] | None = None, level: int = logging.INFO) -> None:
    """Log on the given `ranks`, or on all ranks if `ranks[0]` is -1 or no process group has been started."""
    rank = dist.get_rank() if dist.is_initialized() else -1
    if rank < 0 or (ranks and (ranks[0] == -1 or rank in ranks)):
        logger.log(level, "[Rank %d] %s", rank, message)
