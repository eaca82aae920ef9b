"""This module reads and writes the index, which says what a checkpoint holds and where.

The index is JSON. torch's pickled `.metadata` is written too, but never read.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zcompile import progress
from zcompile.checkpoint import folder, objects
from zcompile.checkpoint.group import CheckpointGroup
from zcompile.comm.communicator import Communicator
from zcompile.comm.layout import Box, Layout
from zcompile.compat import storage
from zcompile.compat.storage import Chunk, Stored
from zcompile.errors import CheckpointError
from zcompile.stores.places import LocalCopy, Place
from zcompile.tensor.dcp import local_part


def encode(entries: Mapping[str, Stored]) -> dict[str, Any]:
    return {
        key: {"dtype": dtype and str(dtype).removeprefix("torch."), "shape": list(shape), "chunks": chunks}
        for key, (dtype, shape, chunks) in entries.items()
    }


def decode(parts: Iterable[Mapping[str, Any]]) -> dict[str, Stored]:
    """Merge the indexes of several files into one."""
    entries: dict[str, Stored] = {}
    for part in parts:
        for key, entry in part.items():
            dtype = entry["dtype"] and getattr(torch, entry["dtype"])
            stored = entries.setdefault(key, Stored(dtype, entry["shape"], []))
            stored.chunks.extend(Chunk(*chunk) for chunk in entry["chunks"])
    return entries


@dataclass
class Checkpoint:
    copy: LocalCopy
    facts: dict[str, Any]
    entries: dict[str, Stored]
    files: Mapping[str, Any] = field(default_factory=dict)  # These are the manifest's entries.

    @property
    def path(self) -> Place:
        return self.copy.place

    def _folder_with(self, names: set[str]) -> Path:
        """Return a local folder with these files. Opening a checkpoint in a store may not have downloaded them all."""
        folder.verify(self.copy, [(name, self.files[name]) for name in sorted(names) if not self.copy.has(name)])
        return self.copy.folder

    def read(self, key: str) -> Any:
        """Read one complete entry onto the CPU."""
        stored = self.entries[key]
        if stored.dtype is None:
            return objects.from_bytes(key, storage.read_entries(self._folder_with, self.entries, {key: None})[key])
        value = torch.empty(list(stored.shape), dtype=stored.dtype, device="cpu")
        self.fill({key: value})
        return value

    def fill(self, targets: Mapping[str, Tensor]) -> None:
        parts = {key: local_part(value) for key, value in targets.items()}
        total = sum(block.nbytes for part in parts.values() for block in part.blocks.values())
        with progress.bar("Loading a checkpoint", total) as advance:
            storage.read_entries(self._folder_with, self.entries, parts, advance)

    def outline(self, key: str, optimizer: Optimizer, groups: list[dict[str, Tensor]]) -> dict[str, Any]:
        """Return an optimizer's *outline*, which is its state dict without the state of its parameters.

        `groups` maps names to parameters for each of the optimizer's parameter groups. Only the subclass for
        DeepSpeed's checkpoints uses `optimizer` and `groups`.
        """
        return self.read(key)

    def keys(self, prefix: str) -> list[str]:
        return [key.removeprefix(prefix) for key in self.entries if key.startswith(prefix)]


def open_newest(group: CheckpointGroup, place: Place, by_shard: Communicator | None = None) -> Checkpoint:
    """Open the newest checkpoint that is intact. Each rank checks the files that it will read."""
    names = group.first(lambda: ["" if path is place else path.name for path in folder.candidates(place)])
    if not names:
        if group.first(lambda: any(place.glob("*.distcp"))):
            raise CheckpointError(f"{place} has no {folder.MANIFEST}. If dcp.save wrote it, read it with dcp.load.")
        raise FileNotFoundError(f"There is no checkpoint in {place}.")
    faults: list[str] = []
    for name in names:
        opened: list[Checkpoint] = []

        def inspect(path: Place = place / name, opened: list[Checkpoint] = opened) -> list[str]:
            try:
                opened.append(open_unchecked(path))
                _check(opened[0], _files_to_check(group, opened[0], by_shard))
            except folder.Damage as damage:
                return [str(damage), ""]
            return ["", folder.seal(opened[0].files)]

        found, seals = zip(*group.each(inspect))
        if any(found):
            faults += filter(None, dict.fromkeys(found))
            folder.damaged.add((place / name).resolve())
            continue
        if len(set(seals)) > 1:
            raise CheckpointError(f"The ranks see different checkpoints as {place / name}.")
        if faults:
            warnings.warn(f"Using the older {opened[0].path}, because {'; '.join(faults)}.", stacklevel=6)
        return opened[0]
    raise CheckpointError(f"No intact checkpoint was found, and nothing was changed: {'; '.join(faults)}.")


def _check(checkpoint: Checkpoint, names: list[str]) -> None:
    listed = [(name, checkpoint.files[name]) for name in names]
    total = sum(entry["bytes"] * (1 if checkpoint.copy.has(name) else 2) for name, entry in listed)
    with progress.bar("Checking a checkpoint", total) as advance:
        folder.verify(checkpoint.copy, listed, advance)


def _files_to_check(group: CheckpointGroup, checkpoint: Checkpoint, by_shard: Communicator | None) -> list[str]:
    """Return the files that this rank checks.

    Ranks may have separate copies of the folder, so each rank checks the files that it will read. The files that no
    rank reads are divided among the ranks.
    """
    mine = set()
    anyones = set()
    for key, (_, shape, chunks) in checkpoint.entries.items():
        owner = re.match(r"rank(\d+)\.", key)
        if owner and int(owner[1]) >= group.world:
            continue
        anyones |= {chunk.file for chunk in chunks}
        if by_shard and len(chunks) > 1:
            boxes = Layout(tuple(shape), by_shard.world).boxes(by_shard.shard_rank)
            chunks = [chunk for chunk in chunks if any(_overlap(box, chunk) for box in boxes)]
        if not owner or int(owner[1]) == group.rank:
            mine |= {chunk.file for chunk in chunks}
    return sorted(mine) + sorted(set(checkpoint.files) - anyones - {folder.INDEX})[group.rank :: group.world]


def _overlap(box: Box, chunk: Chunk) -> bool:
    spans = zip(box, chunk.offsets or (), chunk.sizes or ())
    return all(span.start - size < offset < span.stop for span, offset, size in spans)


def open_unchecked(path: Place) -> Checkpoint:
    """Open one checkpoint, and check only its manifest and its index."""
    files = folder.read_manifest(path)
    copy = LocalCopy(path)
    folder.verify(copy, [(folder.INDEX, files[folder.INDEX])])
    facts = folder.read_document(copy.file(folder.INDEX))
    try:
        entries = decode([facts.pop("entries")])
    except (AttributeError, KeyError, TypeError) as error:
        raise folder.Damage(f"{path / folder.INDEX} is not a checkpoint's index: {error!r}") from error
    for file in {chunk.file for stored in entries.values() for chunk in stored.chunks} - set(files):
        raise folder.Damage(f"{path / folder.INDEX} refers to {file}, which the manifest does not list")
    return Checkpoint(copy, facts, entries, files)
