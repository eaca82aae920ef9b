"""This module holds zcompile's logger.

Lines that a user should see are warnings, because Python shows nothing below that level by default.
"""

from __future__ import annotations

import functools
import logging

import torch.distributed as dist

log = logging.getLogger("zcompile")


def log_on_first_rank(message: str, *values: object) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        log.warning(message, *values)


# This logs each distinct message only once, and only on the first rank.
announce = functools.cache(log_on_first_rank)
