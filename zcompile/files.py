"""This module reads small files within stated limits, and replaces a file only when the new one is complete."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any, Protocol

MIB = 2**20
MAX_DEPTH = 32
# Mounted buckets refuse to rename with these errors. gcsfuse gives EMFILE for a folder of too many files.
CANNOT_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV, errno.EINVAL, errno.EMFILE)


class InStore(Protocol):
    """This is a file in an object store."""

    def size(self) -> int: ...
    def read_bytes(self) -> bytes: ...


Readable = str | os.PathLike[str] | InStore


class Unreadable(ValueError):
    """A file is past a limit or is malformed. The message names the file."""


def read_lines(path: Readable) -> list[str]:
    """Return the lines of a file that a person has typed. It must be UTF-8, with or without a byte order mark."""
    data = _read(path, MIB)
    try:
        lines = re.split(r"\r\n?|\n", data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Unreadable(f"Cannot read line {line} of {path} as UTF-8 text. Save the file as UTF-8.") from error
    for number, text in enumerate(lines, 1):
        if "\0" in text:
            raise Unreadable(f"Line {number} of {path} has a zero byte, as UTF-16 does. Save the file as UTF-8 text.")
    return lines


def read_json(path: Readable, max_bytes: int) -> Any:
    """Return the value in a file that a program has written."""
    data = _read(path, max_bytes)
    try:
        value = json.loads(data)
    except RecursionError:
        raise too_deep(path) from None
    except ValueError as error:
        raise Unreadable(f"{path} is damaged: {error}.") from error
    require_shallow(value, path)
    return value


def _read(path: Readable, max_bytes: int) -> bytes:
    """Return the file's contents, or raise `Unreadable` if there are more than `max_bytes`.

    A pipe or a device reports no size, so the read itself is bounded too.
    """
    if isinstance(path, str | os.PathLike):
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size <= max_bytes and len(data := file.read((size or max_bytes) + 1)) <= max_bytes:
                return data
    elif path.size() <= max_bytes:
        return path.read_bytes()
    raise Unreadable(f"{path} is larger than {max_bytes // MIB:,} MiB, which is the limit.")


def require_shallow(value: Any, name: object) -> None:
    """Raise `Unreadable` if `value` is nested more than `MAX_DEPTH` deep.

    The search visits a container only once at each depth, so even a value with cycles takes linear time.
    """
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        inside = (item for outer in level for item in (outer.values() if isinstance(outer, Mapping) else outer))
        containers = (item for item in inside if type(item) is not int and isinstance(item, (list, tuple, Mapping)))
        level = list({id(item): item for item in containers}.values())
    if level:
        raise too_deep(name)


def too_deep(name: object) -> Unreadable:
    return Unreadable(f"{name} is nested more than {MAX_DEPTH} deep, which is the limit.")


def stays_inside(name: object) -> bool:
    """Say whether `name`, which came from a file, leads to a place inside the folder that it is joined to."""
    if not isinstance(name, str) or "\0" in name:
        return False
    return not PurePath(name).is_absolute() and ".." not in PurePath(name).parts


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write to, and then atomically replace `path` with the written file.

    The file is flushed to the disk first. If the block raises, the file is deleted and `path` is unchanged.
    """
    unfinished = Path(path).with_name(f".{Path(path).name[:50]}.{secrets.token_hex(4)}.unfinished")
    try:
        yield unfinished
        with open(unfinished, "rb") as file:
            os.fsync(file.fileno())
        move(unfinished, Path(path))
    finally:
        unfinished.unlink(missing_ok=True)


def move(source: Path, target: Path) -> None:
    """Replace the file `target` with `source`. A mount that cannot rename shows a copy only once it is complete."""
    try:
        source.replace(target)
    except OSError as error:
        if error.errno not in CANNOT_RENAME:
            raise
        shutil.copyfile(source, target)
        source.unlink()


def move_folder(source: Path, target: Path, commit: str) -> None:
    """Rename a folder that is complete only while it has a file named `commit`.

    On a mount that cannot rename it, that file is copied last and deleted first, so a kill leaves one complete folder.
    """
    try:
        source.rename(target)
    except OSError as error:
        if error.errno not in CANNOT_RENAME:
            raise
        inside = [path for path in source.rglob("*") if not path.is_dir()]
        for path in sorted(inside, key=lambda path: path.name == commit):
            copy = target / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
        for path in source.rglob(commit):
            path.unlink()
        shutil.rmtree(source)
