"""A shard as a block of its tensor, which is how files see it. It lets torch's own `dcp.save` and `dcp.load` work."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from zcompile import compat
from zcompile.compat import storage
from zcompile.compat.storage import Piece
from zcompile.errors import ShardingError
from zcompile.runtime import meta_init
from zcompile.runtime.state import Shard
from zcompile.tensor.subclass import ShardedTensor, holds_rows, is_whole, shard_of, tensor_parallel


def piece_of(tensor: Tensor) -> Piece:
    """What this rank holds of a whole sharded tensor; or all of any other. It is not a copy."""
    if compat.is_dtensor(tensor):
        return tensor_parallel().placed(tensor, piece_of(compat.local_of(tensor)))
    if not isinstance(tensor, ShardedTensor):
        return Piece(tensor.detach(), [0] * tensor.ndim, tensor.shape)
    if not is_whole(tensor):
        return piece_of(tensor.detach().full_tensor())  # type: ignore[attr-defined]
    rows, shard = tensor.to_local(), shard_of(tensor)
    rank = shard.team.rank
    if not (rows.numel() or rank == 0):
        return Piece(None, (), tensor.shape)
    if not tensor.ndim:
        return Piece(rows.view(()), (), ())
    return Piece(rows, [shard.layout.rows(rank).start, *[0] * (tensor.ndim - 1)], tensor.shape)


def is_first_copy(tensor: Tensor) -> bool:
    """Whether this is the first of the ranks that hold the same rows of `tensor`."""
    team = shard_of(tensor).team
    return not team.twins.rank and (not team.part or tensor_parallel().is_cut(tensor))


def note_loaded(shard: Shard) -> None:
    """In a section: the rows are being replaced."""
    shard.note_write(versioned=True)
    shard.edits = ()


def write_items(tensor: Tensor, key: str) -> list[Any]:
    if weight := shard_of(tensor).weight:
        meta_init.check(weight.model)
    return storage.write_items(key, piece_of(tensor))


def chunk_list(tensor: Tensor) -> list[Any]:
    """Only `dcp.load` asks for this, on all ranks. Its own collectives then fence the write from every read."""
    shard = shard_of(tensor)
    if not holds_rows(tensor):
        raise ShardingError(f"A checkpoint cannot be loaded into a view of {shard.name}. Load the whole tensor.")
    with shard.team.writing(("load", shard.id), f"loading {shard.name}", [shard]):
        note_loaded(shard)
    return storage.chunk_list(piece_of(tensor))
