"""This module writes the ranks' entries into a new checkpoint.

Each rank writes its data files and a *receipt*, a JSON file that lists them. The first rank then merges the receipts
into the index and the manifest, and commits. With a disk on each host, the first rank of each disk does so.
"""

from __future__ import annotations

import hashlib
import json
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from zcompile import progress
from zcompile.checkpoint import commits, disks, index
from zcompile.checkpoint import folder as folders
from zcompile.checkpoint.group import CheckpointGroup
from zcompile.compat import storage
from zcompile.compat.storage import LocalPart, Stored
from zcompile.errors import CheckpointError
from zcompile.stores import places
from zcompile.stores.places import Place
from zcompile.stores.urls import Url

Entries = dict[str, LocalPart | bytes]
_FILE_BYTES = 2**30  # torch's writer keeps host copies of a file's device tensors until the file is complete.
_RECEIPTS_AT_ONCE = 32  # A store takes tens of milliseconds over each request, and a job may have thousands of ranks.


def write(
    group: CheckpointGroup, folder: Place, entries: Entries, facts: dict[str, Any], keep: int | None, node_local: bool
) -> Place:
    """Add a checkpoint to `folder`, and return its place. This empties `entries`."""
    node_local = node_local and isinstance(folder, Path)
    leads = not group.rank
    draft = ""
    try:
        draft = group.first(lambda: commits.begin(folder, may_be_in_place=not node_local))
        group.each(lambda: _write_own(folder / draft, group.rank, entries, node_local))
        if isinstance(folder, Path) and node_local:
            leads, facts = disks.spread(group, folder / draft, facts)
        number = max(group.each(lambda: commits.next_number(folder) if leads else 0))
        name = group.each(lambda: _commit(folder, draft, group.world, facts, number) if leads else None)[0]
    except CheckpointError:
        if draft:
            _discard(group, folder, draft, leads)
        raise
    finally:
        entries.clear()
    group.each(lambda: commits.prune(folder, keep) if leads else None)
    return folder / name


def _discard(group: CheckpointGroup, folder: Place, draft: str, leads: bool) -> None:
    """Remove the draft of a failed save.

    The leading ranks go first, so that hundreds of ranks do not delete the same files. A rank that still finds the
    draft afterwards has a disk or a folder that no leading rank sees.
    """
    group.each(lambda: commits.discard(folder, draft) if leads else None)
    if not leads and isinstance(folder, Path):
        commits.discard(folder, draft)


def _write_own(draft: Place, rank: int, entries: Entries, node_local: bool) -> None:
    draft.mkdir(parents=True, exist_ok=True)
    in_store = isinstance(draft, Url)
    stored: dict[str, Stored] = {}
    files: dict[str, Any] = {}
    passes = 2 + in_store  # Each byte is written, hashed, and perhaps uploaded.
    with progress.bar("Saving a checkpoint", passes * sum(map(_nbytes, entries.values()))) as advance:
        # What every rank will read goes into separate files, so that no rank needs the first rank's shards.
        common = disks.take_common(entries) if (node_local or in_store) and not rank else {}
        for owner, own in ((disks.COMMON, common), (f"__{rank}_", entries)):
            for number, batch in enumerate(_batches(own)):
                stored |= _write_file(draft, f"{owner}{number}_", batch, files, advance)
    entries.clear()
    places.write(draft / f"{rank}.json", json.dumps({"entries": index.encode(stored), "files": files}).encode())


def _write_file(
    draft: Place, prefix: str, batch: Entries, files: dict[str, Any], advance: progress.Advance
) -> dict[str, Stored]:
    """Write one data file, and describe it in `files`. A store's file is on the local disk only meanwhile."""

    def write_in(folder: Path) -> dict[str, Stored]:
        stored = storage.write_file(folder, prefix, batch, advance)
        for name in {chunk.file for entry in stored.values() for chunk in entry.chunks}:
            files[name] = folders.describe(folder / name, advance)
            if isinstance(draft, Url):
                (draft / name).upload(folder / name, advance)
        return stored

    if isinstance(draft, Path):
        return write_in(draft)
    with tempfile.TemporaryDirectory(prefix="zcompile-") as scratch:
        return write_in(Path(scratch))


def _commit(folder: Place, draft: str, world: int, facts: dict[str, Any], number: int) -> str:
    with ThreadPoolExecutor(_RECEIPTS_AT_ONCE if isinstance(folder, Url) else 1) as pool:
        receipts = list(pool.map(lambda rank: _take_receipt(folder, draft, rank), range(world)))
    stored = index.decode(receipt["entries"] for receipt in receipts)
    stored |= {f"model.{key}": stored[f"model.{source}"] for key, source in facts["ties"].items()}
    documents = {
        folders.INDEX: json.dumps(facts | {"entries": index.encode(stored)}).encode(),
        folders.METADATA: storage.pickled_metadata(stored),
    }
    files = {}
    for name, data in documents.items():
        places.write(folder / draft / name, data)
        files[name] = {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    files |= {name: file for receipt in receipts for name, file in receipt["files"].items()}
    return commits.commit(folder, draft, files, number)


def _take_receipt(folder: Place, draft: str, rank: int) -> Any:
    path = folder / draft / f"{rank}.json"
    if not path.exists():
        raise CheckpointError(
            f"the first rank cannot see what rank {rank} wrote. All ranks must pass the same folder, "
            f"on a file system that they share, which {folder} is not."
        )
    receipt = json.loads(path.read_bytes())
    with places.cleaning_up(path):
        path.unlink()
    return receipt


def _nbytes(entry: LocalPart | bytes) -> int:
    return len(entry) if isinstance(entry, bytes) else sum(block.nbytes for block in entry.blocks.values())


def _batches(entries: Entries) -> Iterator[Entries]:
    batch: Entries = {}
    nbytes = 0
    for key, entry in entries.items():
        if isinstance(entry, bytes) or entry.blocks:
            batch[key] = entry
            nbytes += _nbytes(entry)
        if nbytes >= _FILE_BYTES:
            yield batch
            batch = {}
            nbytes = 0
    if batch:
        yield batch
