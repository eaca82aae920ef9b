"""This module drives torch.distributed.checkpoint without its collectives.

Here a *block* is a rectangular part of a tensor. Imports are inside the functions, since they are slow.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zcompile.progress import Advance, unshown


class LocalPart(NamedTuple):
    """A `LocalPart` has the blocks that a rank holds of a tensor of `shape`, keyed by their offsets."""

    blocks: dict[tuple[int, ...], Tensor]
    shape: Sequence[int]


class Chunk(NamedTuple):
    """A `Chunk` says where a block of a tensor, or an entry of bytes, is stored."""

    file: str
    start: int
    length: int
    offsets: Sequence[int] | None = None
    sizes: Sequence[int] | None = None


class Stored(NamedTuple):
    """`Stored` describes one entry of a checkpoint. An entry of bytes has no dtype."""

    dtype: torch.dtype | None
    shape: Sequence[int]
    chunks: list[Chunk]


def chunk_list(local: LocalPart) -> list[Any]:
    from torch.distributed.checkpoint import ChunkStorageMetadata

    return [ChunkStorageMetadata(torch.Size(offsets), block.shape) for offsets, block in local.blocks.items()]


def write_items(key: str, value: LocalPart | bytes) -> list[Any]:
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    if isinstance(value, bytes):
        return [WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO)]
    items = []
    for chunk, block in zip(chunk_list(value), value.blocks.values()):
        data = TensorWriteData(chunk, TensorProperties(block.dtype), torch.Size(value.shape))
        items.append(WriteItem(MetadataIndex(key, chunk.offsets), WriteItemType.SHARD, tensor_data=data))
    return items


def write_file(
    folder: Path, prefix: str, entries: Mapping[str, LocalPart | bytes], advance: Advance = unshown
) -> dict[str, Stored]:
    """Write `entries` to one file, flush it to disk, and return where each entry is stored."""
    from torch.distributed.checkpoint import FileSystemWriter, SavePlan
    from torch.distributed.checkpoint.filesystem import _StoragePrefix

    def resolve_data(item: Any) -> Any:
        value = entries[item.index.fqn]
        if isinstance(value, bytes):
            return io.BytesIO(value)
        block = value.blocks[tuple(item.index.offset)]
        advance(block.nbytes)
        return block.detach().contiguous()

    items = [item for key, value in entries.items() for item in write_items(key, value)]
    planner: Any = SimpleNamespace(resolve_data=resolve_data)
    writer = FileSystemWriter(folder, per_thread_copy_ahead=0)
    stored = {}
    for result in writer.write_data(SavePlan(items, storage_data=_StoragePrefix(prefix)), planner).wait():
        key = result.index.fqn
        info = result.storage_data
        chunk = Chunk(info.relative_path, info.offset, info.length)
        if isinstance(value := entries[key], bytes):
            stored[key] = Stored(None, (), [chunk])
        else:
            block = value.blocks[offsets := tuple(result.index.offset or ())]
            chunk = chunk._replace(offsets=list(offsets), sizes=list(block.shape))
            stored.setdefault(key, Stored(block.dtype, list(value.shape), [])).chunks.append(chunk)
    return stored


def pickled_metadata(index: Mapping[str, Stored]) -> bytes:
    """Return the contents of the `.metadata` file, which torch's functions need to read a checkpoint."""
    return pickle.dumps(_metadata(index), protocol=4)


def read_entries(
    folder_with: Callable[[set[str]], Path],
    index: Mapping[str, Stored],
    targets: Mapping[str, LocalPart | None],
    advance: Advance = unshown,
) -> dict[str, bytes]:
    """Fill each target, one stored chunk at a time, and return the entries of bytes whose target is None.

    `folder_with` takes the names of the files that are needed, and returns a local folder that has them.
    """
    from torch.distributed.checkpoint import FileSystemReader, LoadPlan
    from torch.distributed.checkpoint.planner_helpers import _create_read_items, create_read_items_for_chunk_list

    metadata = _metadata({key: index[key] for key in targets})
    items = []
    for key, local in targets.items():
        known = metadata.state_dict_metadata[key]
        if local is None:
            items += _create_read_items(key, known, None)
        elif wanted := sum(block.numel() for block in local.blocks.values()):
            found = create_read_items_for_chunk_list(key, known, chunk_list(local))
            if sum(item.lengths.numel() for item in found) != wanted:
                raise ValueError(f"the stored chunks of {key} do not cover it")
            items += found

    def resolve_tensor(item: Any) -> Tensor:
        local = targets[item.dest_index.fqn]
        assert local is not None
        block = local.blocks[tuple(item.dest_index.offset)]
        return block[tuple(slice(start, start + size) for start, size in zip(item.dest_offsets, item.lengths))]

    blobs: dict[str, bytes] = {}
    planner: Any = SimpleNamespace(
        resolve_tensor=resolve_tensor,
        commit_tensor=lambda item, tensor: advance(tensor.nbytes),
        load_bytes=lambda item, stream: blobs.update({item.dest_index.fqn: stream.getvalue()}),
    )
    reader = FileSystemReader(folder_with({metadata.storage_data[item.storage_index].relative_path for item in items}))
    reader.set_up_storage_reader(metadata, False)
    reader.read_data(LoadPlan(items), planner).wait()
    return blobs


def _metadata(index: Mapping[str, Stored]) -> Any:
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    entries: dict[str, Any] = {}
    places: dict[Any, Any] = {}
    for key, (dtype, shape, chunks) in index.items():
        places |= {dcp.MetadataIndex(key, c.offsets): _StorageInfo(c.file, c.start, c.length) for c in chunks}
        if dtype is None:
            entries[key] = dcp.BytesStorageMetadata()
        else:
            blocks = [dcp.ChunkStorageMetadata(torch.Size(c.offsets or ()), torch.Size(c.sizes or ())) for c in chunks]
            entries[key] = dcp.TensorStorageMetadata(dcp.TensorProperties(dtype), torch.Size(shape), blocks)
    return dcp.Metadata(entries, {key: tuple(key.split(".", 1)) for key in index}, places, dcp.StorageMeta(), "1.0.0")
