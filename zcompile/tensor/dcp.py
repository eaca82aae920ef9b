"""This module makes torch's `dcp.save` and `dcp.load` work on sharded tensors.

It presents a local shard as rectangular blocks of the unsharded tensor, which is how a checkpoint stores tensors.
"""

from __future__ import annotations

import math
import warnings
from typing import Any

from torch import Tensor

from zcompile import compat
from zcompile.compat import storage
from zcompile.compat.storage import LocalPart
from zcompile.errors import ShardingError
from zcompile.runtime.context import runtime_of
from zcompile.runtime.state import Consistency, Shard
from zcompile.tensor.extension import extension_of, inner_of
from zcompile.tensor.subclass import ShardedTensor, covers_shard, has_local_shard, shard_of


def local_part(tensor: Tensor) -> LocalPart:
    """Return the blocks of `tensor` that this rank holds.

    If `tensor` covers its shard, the blocks are views of the local shard. A plain tensor is a single block. So is a
    view of a sharded tensor, but that block is a gathered copy.
    """
    if extension := extension_of(tensor):
        return extension.place_part(tensor, local_part(inner_of(tensor)))
    if not isinstance(tensor, ShardedTensor):
        return LocalPart({(0,) * tensor.ndim: tensor.detach()}, tensor.shape)
    if not covers_shard(tensor):
        return local_part(tensor.detach().full_tensor())  # type: ignore[attr-defined]
    local = tensor.to_local()
    shard = shard_of(tensor)
    if shard.reads_rank_local:
        warnings.warn(f"{shard.name} differs by rank. Each row is saved as its owner has it.", stacklevel=2)
    if not tensor.numel():  # Only the first rank lists an empty tensor.
        return LocalPart(
            {} if shard.comm.shard_rank else {(0,) * tensor.ndim: local.new_empty(tensor.shape)}, tensor.shape
        )
    blocks = {}
    row = local.shape[1:]
    for box in shard.layout.boxes(shard.comm.shard_rank):
        sizes = [span.stop - span.start for span in box]
        block, local = local.tensor_split([math.prod(sizes)])
        blocks[(*(span.start for span in box), *[0] * len(row))] = block.view((*sizes, *row))
    return LocalPart(blocks, tensor.shape)


def chunk_at(tensor: Tensor, index: Any) -> Tensor:
    return local_part(tensor).blocks[tuple(index.offset)]


def is_first_copy(tensor: Tensor) -> bool:
    """Say whether this is the first of the ranks that hold the same shard of `tensor`."""
    comm = shard_of(tensor).comm
    extension = extension_of(tensor)
    return not comm.replicate_group.rank and (not comm.tp_rank or bool(extension and extension.is_tp_sharded(tensor)))


def note_loaded(shard: Shard) -> None:
    """Note, in a write phase, that the local shard is being replaced."""
    shard.note_write(versioned=True)
    shard.set_consistency(Consistency.SAME)


def write_local_shard(tensor: Tensor, values: Tensor) -> None:
    """Replace the local shard of `tensor` with `values`. All ranks call this together."""
    shard = shard_of(tensor)
    local = inner_of(tensor).to_local()
    with (
        runtime_of(shard).writing(("set", shard.id), f"setting the local shard of {shard.name}", [shard]),
        compat.tensors.plain_ops(),
    ):
        note_loaded(shard)
        local.copy_(values)


def write_items(tensor: Tensor, key: str) -> list[Any]:
    if weight := shard_of(tensor).weight:
        weight.model.require_initialized()
    return storage.write_items(key, local_part(tensor))


def chunk_list(tensor: Tensor) -> list[Any]:
    """List this rank's blocks for `dcp.load`, which calls this function on all ranks.

    `dcp.load` fills the blocks after the write phase here has ended. Its own collectives keep the other ranks from
    reading the shard in the meantime.
    """
    shard = shard_of(tensor)
    if not has_local_shard(tensor):
        raise ShardingError(f"A checkpoint cannot be loaded into a view of {shard.name}. Load the whole tensor.")
    with runtime_of(shard).writing(("load", shard.id), f"loading {shard.name}", [shard]):
        note_loaded(shard)
    return storage.chunk_list(local_part(tensor))
