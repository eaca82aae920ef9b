"""This package adds tensor parallelism, and in its folders `sequence/` and `experts/` two other kinds.

A rank's *tp rank* is its place along the mesh's "tp" dimension. Each tp rank shards its own part of the model, with a
runtime of its own.
"""

import functools

from zcompile import compat
from zcompile.tensor import extension


def register_extensions() -> None:
    extension.register(compat.distributed.is_dtensor, compat.distributed.local_of, _tensor_parallel)


@functools.cache
def _tensor_parallel() -> extension.Extension:
    from zcompile.parallel import tensor_parallel  # The import is slow, since it brings in DTensor.

    return tensor_parallel
