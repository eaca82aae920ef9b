"""This module does to a place, whether it is local or in a store, what `Path` and `Url` have no common method for."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from zcompile import files
from zcompile.logs import log
from zcompile.progress import Advance, unshown
from zcompile.stores.urls import Url, without_credentials

Place = Path | Url
Given = str | os.PathLike[str]
_URL = re.compile(r"([a-z][a-z0-9+.-]*::)*[a-z][a-z0-9+._-]*://", re.IGNORECASE)
_COLLAPSED_URL = re.compile(r"([a-z][a-z0-9+.-]+):/(?!/)")


def is_url(given: Given) -> bool:
    return bool(_URL.match(os.fspath(given)))


def locate(given: Given | Url) -> Place:
    """Return the place that a user's path or URL names."""
    if isinstance(given, Url):
        return given
    text = os.fspath(given)
    if text.startswith("file://"):
        return Path(text.removeprefix("file://"))
    if is_url(text):
        return Url(text)
    if found := _COLLAPSED_URL.match(text):
        shown = without_credentials(text.replace(":/", "://", 1))
        raise ValueError(
            f"{shown} has lost a slash, as a URL does in a pathlib.Path. Pass it as a str. "
            f"For a local folder named {found[1]}:, pass an absolute path."
        )
    return Path(text)


def require_local(given: Given, what: str) -> None:
    """Refuse a URL that another library would take for the name of a local folder."""
    if is_url(given) or _COLLAPSED_URL.match(os.fspath(given)):
        raise ValueError(
            f"{what} must be a local folder, and not a URL. Mount the bucket, or save with zcompile.save_checkpoint."
        )


def for_user(place: Place) -> Path | str:
    """Return a place in the form that a public function returns, and that others take."""
    return place.full if isinstance(place, Url) else place


def inside(folder: Place, pattern: str = "*") -> list[Place]:
    """Return the places in `folder` whose names match `pattern`. A folder that does not exist has none."""
    return [*folder.glob(pattern)]


def size(path: Place) -> int:
    return path.size() if isinstance(path, Url) else path.stat().st_size


def write(path: Place, data: bytes) -> None:
    """Write a new file, and return once it is on the disk or in the store."""
    if isinstance(path, Url):
        return path.write_bytes(data)
    with open(path, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def sync(folder: Place) -> None:
    """Flush a folder's list of files to the disk, on a file system that can."""
    if isinstance(folder, Url):
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EBADF, errno.ENOSYS, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def move(source: Place, target: Place) -> None:
    """Move a file within one store or one file system."""
    if isinstance(source, Path) and isinstance(target, Path):
        return files.move(source, target)
    assert isinstance(source, Url) and isinstance(target, Url)
    source.replace(target)


def remove_tree(folder: Place) -> None:
    if isinstance(folder, Url):
        folder.remove_tree()
    elif folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        shutil.rmtree(folder, onerror=_raise_unless_gone)


def _raise_unless_gone(function: object, path: str, failure: tuple[Any, BaseException, Any]) -> None:
    """Let several ranks remove the same folder at once."""
    if not isinstance(failure[1], FileNotFoundError):
        raise failure[1]


@contextlib.contextmanager
def cleaning_up(place: Place) -> Iterator[None]:
    """Log an `OSError` from the block instead of raising it, since leftover files are no reason to lose a job."""
    try:
        yield
    except OSError as error:
        log.warning("zcompile could not remove %s, and goes on without doing so: %s", place, error)


@contextlib.contextmanager
def replacing(path: Place) -> Iterator[Path]:
    """Yield a local path to write to. If the block succeeds, that file replaces `path` in one step."""
    if isinstance(path, Path):
        with files.replacing(path) as unfinished:
            yield unfinished
        return
    with tempfile.TemporaryDirectory(prefix="zcompile-") as scratch:
        yield Path(scratch, path.name)
        path.upload(Path(scratch, path.name))


class LocalCopy:
    """A `LocalCopy` is a folder whose files can be opened and mapped into memory.

    A local folder is its own copy. A store's files are downloaded when first asked for, and deleted with this object.
    """

    def __init__(self, place: Place) -> None:
        self.place = place
        if isinstance(place, Path):
            self.folder = place
        else:
            self.folder = Path(tempfile.mkdtemp(prefix="zcompile-"))
            weakref.finalize(self, shutil.rmtree, self.folder)

    def has(self, name: str) -> bool:
        """Say whether the file `name` needs no download."""
        return self.folder is self.place or (self.folder / name).exists()

    def file(self, name: str, advance: Advance = unshown) -> Path:
        path = self.folder / name
        if isinstance(self.place, Url) and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with files.replacing(path) as unfinished:
                (self.place / name).download(unfinished, advance)
        return path
