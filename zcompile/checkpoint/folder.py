"""This module finds the checkpoints in a folder, and checks a checkpoint's files against its manifest."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from zcompile.errors import CheckpointError
from zcompile.files import MIB, Unreadable, read_json
from zcompile.progress import Advance, unshown
from zcompile.stores import places
from zcompile.stores.places import LocalCopy, Place

FORMAT = 1
MANIFEST = "manifest.json"
INDEX = "index.json"
METADATA = ".metadata"
NUMBERED = re.compile(r"checkpoint-(\d{6,})")
MARK = ".unfinished-"  # Followed by a checkpoint's name, this is the file that marks the checkpoint as in the making.
_MAX_BYTES = {MANIFEST: 64 * MIB, INDEX: 4096 * MIB}
damaged: set[Place] = set()  # A load has skipped these checkpoints.


class Damage(CheckpointError):
    """This error says that a checkpoint has changed since it was written. An older one may still be intact."""


def candidates(folder: Place) -> list[Place]:
    """Return `folder` itself if it is a checkpoint, or else the checkpoints in it, newest first."""
    if any(folder.glob("*.distcp")) and any((folder / name).exists() for name in (MANIFEST, INDEX)):
        return [folder]
    return finished(folder) or ([folder] if NUMBERED.fullmatch(folder.name) and folder.is_dir() else [])


def finished(folder: Place) -> list[Place]:
    """Return the checkpoints in `folder`, newest first, without those that a save or a removal has left half done."""
    inside = places.inside(folder)
    names = {path.name for path in inside}
    found = [path for path in inside if NUMBERED.fullmatch(path.name) and path.is_dir()]
    found = [path for path in found if MARK + path.name not in names or is_committed(path)]
    return sorted(found, key=lambda path: int(path.name.rpartition("-")[2]), reverse=True)


def is_committed(checkpoint: Place) -> bool:
    try:
        read_manifest(checkpoint)
    except Damage:
        return False
    return True


def describe(path: Path, advance: Advance = unshown) -> dict[str, Any]:
    """Return a file's entry in a manifest."""
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(2**20):
            digest.update(block)
            advance(len(block))
        return {"bytes": file.tell(), "sha256": digest.hexdigest()}


def read_manifest(checkpoint: Place) -> dict[str, Any]:
    """Return the files of a checkpoint, each with its size and digest."""
    path = checkpoint / MANIFEST
    manifest = read_document(path)
    if not isinstance(manifest, dict) or manifest.pop("sha256", None) != seal(manifest):
        raise Damage(f"{path} is damaged: it does not match its own checksum")
    if (version := manifest.get("format")) != FORMAT:
        raise CheckpointError(f"{path} has format {version}, which needs a later release of zcompile")
    files = manifest.get("files")
    if not isinstance(files, dict) or INDEX not in files or not all(map(_is_listed_file, files, files.values())):
        raise Damage(f"{path} does not list a checkpoint's files")
    return files


def _is_listed_file(name: str, description: Any) -> bool:
    return Path(name).name == name and isinstance(description, dict) and type(description.get("bytes")) is int


def read_document(path: Place) -> Any:
    """Parse a checkpoint's manifest or its index."""
    _require_file(path)
    try:
        return read_json(path, _MAX_BYTES[path.name])
    except Unreadable as error:
        raise Damage(str(error).removesuffix(".")) from error


def verify(copy: LocalCopy, files: Iterable[tuple[str, Any]], advance: Advance = unshown) -> None:
    """Check files against their entries in the manifest. `advance` gets the bytes that are downloaded or hashed."""
    for name, expected in files:
        path = copy.place / name
        _require_file(path)
        if (size := places.size(path)) != expected["bytes"]:
            raise Damage(f"{path} has {size} bytes, and was written with {expected['bytes']}")
        if size > _MAX_BYTES.get(name, size):
            raise Damage(f"{path} is larger than {_MAX_BYTES[name] // MIB:,} MiB, which is the limit")
        if describe(copy.file(name, advance), advance) != expected:
            raise Damage(f"{path} is damaged: it does not match its checksum")


def _require_file(path: Place) -> None:
    if not path.is_file():
        is_there = os.path.lexists(path) if isinstance(path, Path) else path.exists()
        raise Damage(f"{path} is {'not a file' if is_there else 'missing'}")


def seal(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
