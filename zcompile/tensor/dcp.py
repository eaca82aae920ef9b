"""A shard as a block of its tensor, which is how files see it. It lets torch's own `dcp.save` and `dcp.load` work."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from zcompile.compat import storage
from zcompile.compat.storage import LocalChunk
from zcompile.errors import ShardingError
from zcompile.runtime.context import runtime_of
from zcompile.runtime.state import Shard
from zcompile.tensor.extension import extension_of, inner_of
from zcompile.tensor.subclass import ShardedTensor, covers_shard, has_local_shard, shard_of


def local_chunk(tensor: Tensor) -> LocalChunk:
    """What this rank holds of a whole sharded tensor; or all of any other. It is not a copy."""
    if extension := extension_of(tensor):
        return extension.place_chunk(tensor, local_chunk(inner_of(tensor)))
    if not isinstance(tensor, ShardedTensor):
        return LocalChunk(tensor.detach(), [0] * tensor.ndim, tensor.shape)
    if not covers_shard(tensor):
        return local_chunk(tensor.detach().full_tensor())  # type: ignore[attr-defined]
    rows, shard = tensor.to_local(), shard_of(tensor)
    rank = shard.comm.shard_rank
    if not (rows.numel() or rank == 0):
        return LocalChunk(None, (), tensor.shape)
    if not tensor.ndim:
        return LocalChunk(rows.view(()), (), ())
    return LocalChunk(rows, [shard.layout.rows(rank).start, *[0] * (tensor.ndim - 1)], tensor.shape)


def is_first_copy(tensor: Tensor) -> bool:
    """Whether this is the first of the ranks that hold the same rows of `tensor`."""
    comm, extension = shard_of(tensor).comm, extension_of(tensor)
    return not comm.replicate_group.rank and (not comm.tp_rank or bool(extension and extension.is_tp_sharded(tensor)))


def note_loaded(shard: Shard) -> None:
    """In a write phase: the rows are being replaced."""
    shard.note_write(versioned=True)
    shard.edits = ()


def write_items(tensor: Tensor, key: str) -> list[Any]:
    if weight := shard_of(tensor).weight:
        weight.model.require_initialized()
    return storage.write_items(key, local_chunk(tensor))


def chunk_list(tensor: Tensor) -> list[Any]:
    """Only `dcp.load` asks for this, on all ranks. Its own collectives then fence the write from every read."""
    shard = shard_of(tensor)
    if not has_local_shard(tensor):
        raise ShardingError(f"A checkpoint cannot be loaded into a view of {shard.name}. Load the whole tensor.")
    with runtime_of(shard).writing(("load", shard.id), f"loading {shard.name}", [shard]):
        note_loaded(shard)
    return storage.chunk_list(local_chunk(tensor))
