"""This module manages a folder of checkpoints: their names, their manifests, and their atomic creation and removal."""

from __future__ import annotations

import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from zcompile.errors import CheckpointError
from zcompile.files import MIB, Unreadable, read_json

FORMAT = 1
MANIFEST = "manifest.json"
INDEX = "index.json"
METADATA = ".metadata"
_MAX_BYTES = {MANIFEST: 64 * MIB, INDEX: 4096 * MIB}
_FINISHED = re.compile(r"checkpoint-(\d{6,})")
_UNFINISHED = re.compile(r"\.unfinished-[0-9a-f]{16}")
damaged: set[Path] = set()  # A load has skipped these checkpoints.


class Damage(CheckpointError):
    """This error says that a checkpoint has changed since it was written. An older one may still be intact."""


def candidates(folder: Path) -> list[Path]:
    """Return `folder` itself if it is a checkpoint, or else the checkpoints in it, newest first."""
    if any((folder / name).exists() for name in (MANIFEST, INDEX)) and any(folder.glob("*.distcp")):
        return [folder]
    return _finished(folder) or ([folder] if _FINISHED.fullmatch(folder.name) and folder.is_dir() else [])


def _finished(folder: Path) -> list[Path]:
    found = [path for path in folder.glob("checkpoint-*") if _FINISHED.fullmatch(path.name) and path.is_dir()]
    return sorted(found, key=_number, reverse=True)


def _number(path: Path) -> int:
    return int(path.name.rpartition("-")[2])


# Writing


def begin(folder: Path) -> str:
    """Remove what a killed save has left in `folder`, and return the name of a new temporary folder to write in."""
    if candidates(folder) == [folder] and any(folder.glob("*.distcp")):
        raise CheckpointError(f"{folder} is itself a checkpoint. Pass the folder that holds it.")
    folder.mkdir(parents=True, exist_ok=True)
    _clear_unfinished(folder)
    return _unfinished_name()


def _clear_unfinished(folder: Path) -> None:
    for path in folder.iterdir():
        if _UNFINISHED.fullmatch(path.name):
            shutil.rmtree(path)


def _unfinished_name() -> str:
    return f".unfinished-{secrets.token_hex(8)}"


def write(path: Path, data: bytes) -> None:
    with open(path, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def describe(path: Path) -> dict[str, Any]:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(2**20):
            digest.update(block)
        return {"bytes": file.tell(), "sha256": digest.hexdigest()}


def next_number(folder: Path) -> int:
    return max(map(_number, _finished(folder)), default=0) + 1


def commit(unfinished: Path, files: Mapping[str, Any], number: int) -> str:
    """Turn `unfinished` into a checkpoint with one rename, after everything in it has reached the disk."""
    manifest = {"format": FORMAT, "files": files}
    write(unfinished / MANIFEST, json.dumps(manifest | {"sha256": seal(manifest)}, indent=1).encode())
    sync(unfinished)
    name = f"checkpoint-{number:06}"
    unfinished.rename(unfinished.with_name(name))
    sync(unfinished.parent)
    damaged.discard(unfinished.with_name(name).resolve())
    return name


def prune(folder: Path, keep: int | None) -> None:
    _clear_unfinished(folder)
    for path in _finished(folder) if keep else ():
        if keep:
            keep -= (path / MANIFEST).is_file() and path.resolve() not in damaged
        elif (path / MANIFEST).exists():  # A folder without a manifest is not a checkpoint, so it is left alone.
            doomed = path.rename(folder / _unfinished_name())
            doomed.unlink() if doomed.is_symlink() else shutil.rmtree(doomed)


# Reading


def read_manifest(checkpoint: Path) -> dict[str, Any]:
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
    return Path(name).name == name and isinstance(description, dict) and "bytes" in description


def read_document(path: Path) -> Any:
    """Parse a checkpoint's manifest or its index."""
    _require_file(path)
    try:
        return read_json(path, _MAX_BYTES[path.name])
    except Unreadable as error:
        raise Damage(str(error).removesuffix(".")) from error


def verify(checkpoint: Path, files: Iterable[tuple[str, Any]]) -> None:
    for name, expected in files:
        path = checkpoint / name
        _require_file(path)
        if (size := path.stat().st_size) != expected["bytes"]:
            raise Damage(f"{path} has {size} bytes, and was written with {expected['bytes']}")
        if size > _MAX_BYTES.get(name, size):
            raise Damage(f"{path} is larger than {_MAX_BYTES[name] // MIB:,} MiB, which is the limit")
        if describe(path) != expected:
            raise Damage(f"{path} is damaged: it does not match its checksum")


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise Damage(f"{path} is {'not a file' if os.path.lexists(path) else 'missing'}")


def seal(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
