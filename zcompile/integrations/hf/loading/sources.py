"""This module defines *sources*: stored tensors of which a rank can read a part without reading the rest.

A source has a `shape` and a `dtype`, and is indexed with a tuple of slices or with `...`. A plain tensor is one too.
"""

from __future__ import annotations

import dataclasses
import json
import math
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from zcompile.checkpoint.safetensors import CODES
from zcompile.control.wire import raw_bytes
from zcompile.errors import CheckpointError
from zcompile.stores.urls import Url

_DTYPES = {code: dtype for dtype, code in CODES.items()}
_LENGTH_BYTES = 8  # A safetensors file starts with the length of its header.
_MOST_HEADER_BYTES = 10**8  # This is the library's own limit.


@dataclasses.dataclass(frozen=True)
class Rows:
    """This source reads a range of its first dimension, and cuts the other dimensions afterwards."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[int, int], Tensor]

    def __getitem__(self, box: Any) -> Tensor:
        if not self.shape:
            return self.read(0, 1).view(())
        first, *others = (slice(None),) if box is ... else box
        start, stop, _ = first.indices(self.shape[0])
        return self.read(start, stop)[(slice(None), *others)]


Source = Rows | Tensor


@dataclasses.dataclass(frozen=True)
class Stack(Rows):
    """This source stacks experts. Each expert is the concatenation of some matrices, which are stored apart."""

    experts: Sequence[Sequence[Source]]

    @classmethod
    def of(cls, key: str, experts: Sequence[Sequence[Source]]) -> Stack:
        sizes = {tuple(tuple(matrix.shape) for matrix in expert) for expert in experts}
        if len(sizes) > 1 or len({size[1:] for size in next(iter(sizes))}) > 1:
            raise CheckpointError(f"The experts that make up {key} have different shapes in the files.")
        first = experts[0]
        shape = (sum(matrix.shape[0] for matrix in first), *first[0].shape[1:])

        def read(start: int, stop: int) -> Tensor:
            result = torch.empty((stop - start, *shape), dtype=first[0].dtype, device="cpu")
            for place, expert in zip(result, experts[start:stop]):
                for part, matrix in zip(place.split([matrix.shape[0] for matrix in expert]), expert):
                    part.copy_(matrix[...])
            return result

        return cls((len(experts), *shape), first[0].dtype, read, experts)


def reshaped(source: Source, shape: Sequence[int], dtype: torch.dtype) -> Rows:
    """Return a source with the same bytes. Unless it has one element, its first dimension must stay as it is."""

    def read(start: int, stop: int) -> Tensor:
        value = source[(slice(start, stop),)] if source.shape else source[...]
        return value.reshape(stop - start, *shape[1:]).view(dtype)

    return Rows(tuple(shape), dtype, read)


def open_file(path: Path, remote: Url | None = None) -> dict[str, Source]:
    """Return a file's tensors by key. With `remote`, the local file has only the header, and that has the values."""
    if path.suffix != ".safetensors":
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    try:
        with safe_open(path, "pt"):  # The library checks the header against the file.
            pass
    except SafetensorError as error:
        raise CheckpointError(f"{remote or path} is damaged: {error}") from error
    with open(path, "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
        data_start = file.tell()
    header.pop("__metadata__", None)
    return {key: _stored(key, entry, data_start, remote or path) for key, entry in header.items()}


def _stored(key: str, entry: dict[str, Any], data_start: int, file: Path | Url) -> Rows:
    """Return a source that reads from the file at each use. Mapped pages would count as the rank's memory."""
    if entry["dtype"] not in _DTYPES or entry["dtype"] == "F4":
        raise CheckpointError(f"{key} is stored as {entry['dtype']}, which cannot be loaded sharded.")
    dtype = _DTYPES[entry["dtype"]]
    row_shape = entry["shape"][1:]

    def read(start: int, stop: int) -> Tensor:
        result = torch.empty((stop - start, *row_shape), dtype=dtype, device="cpu")
        offset = data_start + entry["data_offsets"][0] + start * math.prod(row_shape) * dtype.itemsize
        if not result.numel():
            return result
        if isinstance(file, Url):
            raw_bytes(result)[:] = file.read_range(offset, offset + result.nbytes)
            return result
        with open(file, "rb") as opened:
            opened.seek(offset)
            if opened.readinto(raw_bytes(result)) != result.nbytes:
                raise CheckpointError(f"{file} has become shorter while {key} was read.")
        return result

    return Rows(tuple(entry["shape"]), dtype, read)


def copy_without_values(folder: Url, copy: Path) -> None:
    """Copy the files that transformers needs to build a model. A safetensors file becomes its header and a hole."""
    for file in folder.glob("*"):
        if file.suffix == ".safetensors":
            length = int.from_bytes(file.read_range(0, _LENGTH_BYTES), "little")
            with open(copy / file.name, "wb") as local:
                local.write(file.read_range(0, _LENGTH_BYTES + min(length, _MOST_HEADER_BYTES)))
                local.truncate(file.size())
        elif file.suffix in (".json", ".py"):
            file.download(copy / file.name)
