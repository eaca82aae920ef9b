"""How large a model's buckets are, and how many are in flight."""

from __future__ import annotations

import math
from typing import NamedTuple

from zcompile.planning.trace import MIN_AHEAD, Machine

_MIN_BYTES, _MAX_BYTES, _MAX_BLOCK_BYTES = 2**18, 2**28, 2**30


class Buckets(NamedTuple):
    nbytes: int
    gradient_bytes: int  # a compiled graph sends its gradients once it has this many
    ahead: int  # the fewest in flight beside the one in use
    reach: int  # a weight stays gathered for a later use that is at most this many bytes away


def choose_buckets(model_bytes: int, block_bytes: int, machine: Machine, limit: int | None, launches: bool) -> Buckets:
    """Where each collective `launches` a kernel, a bucket is one repeated block, and fewer of them are in flight.

    The reach covers a block, so that its recomputation and its backward pass share a gather.
    """
    nbytes, ahead = bucket_bytes(model_bytes, machine, limit), MIN_AHEAD
    if launches:
        nbytes, ahead = max(nbytes, min(block_bytes, model_bytes // 8, _MAX_BLOCK_BYTES)), least_ahead(launches)
    return Buckets(nbytes, nbytes if launches else -(-nbytes // 2), ahead, max((ahead + 1) * nbytes, block_bytes))


def least_ahead(launches: bool) -> int:
    return MIN_AHEAD - launches


def bucket_bytes(model_bytes: int, machine: Machine, limit: int | None) -> int:
    """A small part of the model; or larger, if the link's latency calls for it and the budget hardly notices.

    The link's figure is rounded far, because a new bucket size means compiling again.
    """
    efficient = 4 ** round(math.log(max(1, 8 * machine.latency * machine.bandwidth), 4))
    affordable = 4 ** int(math.log(max((limit or 0) / 800, 1), 4))
    return min(max(model_bytes // 32, min(efficient, affordable), _MIN_BYTES), _MAX_BYTES)
