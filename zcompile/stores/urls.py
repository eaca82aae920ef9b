"""This module gives an fsspec URL the interface of a `Path`, and keeps its credentials out of all text."""

from __future__ import annotations

import dataclasses
import fnmatch
import os
import re
import urllib.parse
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from zcompile.progress import Advance, unshown

# A password may hold a slash, so anything from a colon to the last @ counts. So does a lone token before the host.
_USER = re.compile(r"://([^/?]*:[^?]*|[^/?]*)@")
_QUERY = re.compile(r"\?(.*)")
_END_OF_PATH = re.compile(r"://(?:[^/?]*:[^?]*@)?.*?(?=/*(?:\?|::[a-z]|$))")
# If an @ follows the ?, the ? may be part of a password, so the text between a colon and the ? is hidden too.
_MAYBE_PASSWORD = re.compile(r"(://[^/?:@]*:)(?!\d+[/?])([^?@]*)(?=\?.*@)")
_REQUESTS_AT_ONCE = 32


def without_credentials(url: str) -> str:
    return _QUERY.sub("?***", _USER.sub("://***@", _MAYBE_PASSWORD.sub(r"\1***", url)))


@dataclasses.dataclass(frozen=True)
class Url:
    """A `Url` is a file or a folder in a store. Each method raises only `OSError`, and asks the store anew.

    fsspec's own `exists` and `isdir` take any failure for "no", which would make an outage look like an empty folder.
    """

    _given: str = dataclasses.field(repr=False)
    _inside: tuple[str, ...] = ()  # These names lead from the given URL to this place.
    _listed_as: str | None = dataclasses.field(default=None, compare=False)

    @property
    def full(self) -> str:
        """The URL with its credentials, which is for the user's own code alone."""
        found = _END_OF_PATH.search(self._given)
        assert found is not None
        return "/".join([self._given[: found.end()], *self._inside]) + self._given[found.end() :].lstrip("/")

    def __str__(self) -> str:
        return without_credentials(self.full)

    __repr__ = __str__

    def __truediv__(self, name: str | os.PathLike[str]) -> Url:
        return Url(self._given, (*self._inside, *Path(name).parts))

    @property
    def name(self) -> str:
        return self._inside[-1] if self._inside else str(self).partition("?")[0].rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return Path(self.name).suffix

    def resolve(self) -> Url:
        return Url(self.full)

    def _call(self, work: Callable[[Any, str], Any]) -> Any:
        """Return `work(file system, path)`. The error that it raises has no cause, since that may quote the URL."""
        import fsspec

        try:
            system, root = fsspec.url_to_fs(self._given)
            system.invalidate_cache()
            return work(system, "/".join([root.rstrip("/"), *self._inside]))
        except Exception as error:  # Each store's library has errors of its own.
            kind = FileNotFoundError if isinstance(error, FileNotFoundError) else OSError
            text = f"{type(error).__name__}: {error}"
        for secret in self._secrets():
            text = text.replace(secret, "***")
        raise kind(f"{self}: {text}")

    def _secrets(self) -> list[str]:
        users = _USER.findall(self._given)
        queries = _QUERY.findall(self._given)
        parts = [user.partition(":")[2] for user in users]
        parts += [pair.partition("=")[2] for query in queries for pair in query.split("&")]
        parts += [password for _, password in _MAYBE_PASSWORD.findall(self._given)]
        found = {*users, *queries, *(part for part in parts if len(part) > 3)} - {""}
        forms = {
            form for text in found for form in (text, urllib.parse.unquote(text), *text.split("/")) if len(form) > 3
        }
        return sorted(forms | found, key=len, reverse=True)

    # Looking

    def _kind(self) -> str | None:
        try:
            return self._listed_as or self._call(lambda system, path: system.info(path))["type"]
        except FileNotFoundError:
            return None

    def exists(self) -> bool:
        return self._kind() is not None

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def is_file(self) -> bool:
        return self._kind() == "file"

    def size(self) -> int:
        return self._call(lambda system, path: system.size(path))

    def glob(self, pattern: str) -> list[Url]:
        """Return the places directly inside this folder whose names match `pattern`."""

        def listing(system: Any, path: str) -> dict[str, str]:
            entries = {entry["name"].strip("/"): entry["type"] for entry in system.ls(path, detail=True)}
            return {name.rpartition("/")[2]: kind for name, kind in entries.items() if name != path.strip("/")}

        try:
            kinds = self._call(listing)
        except FileNotFoundError:
            return []
        return [Url(self._given, (*self._inside, name), kinds[name]) for name in fnmatch.filter(kinds, pattern)]

    # Reading and writing

    def read_bytes(self) -> bytes:
        return self._call(lambda system, path: system.cat_file(path))

    def read_range(self, start: int, end: int) -> bytes:
        return self._call(lambda system, path: system.cat_file(path, start, end))

    def write_bytes(self, data: bytes) -> None:
        self._call(lambda system, path: system.pipe_file(path, data))

    def upload(self, source: Path, advance: Advance = unshown) -> None:
        self._call(lambda system, path: system.put_file(str(source), path, callback=_callback(advance)))

    def download(self, target: Path, advance: Advance = unshown) -> None:
        self._call(lambda system, path: system.get_file(path, str(target), callback=_callback(advance)))

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        """Make this folder in a store that has folders.

        fsspec's asynchronous stores, such as S3, have none. There `makedirs` would create a mistyped bucket.
        """
        self._call(lambda system, path: system.async_impl or system.makedirs(path, exist_ok=True))

    def replace(self, target: Url) -> None:
        """Move this file within its store, by a copy there. fsspec's `mv` would take the path as a pattern."""
        self._call(lambda system, path: system.cp_file(path, target._call(lambda _, other: other)))
        self.unlink()

    def unlink(self, missing_ok: bool = True) -> None:
        if self.exists():
            self._call(lambda system, path: system.rm_file(path))

    def remove_tree(self) -> None:
        """Remove this folder. Files go by their exact names, since fsspec's `rm` takes a path as a pattern."""

        def remove(system: Any, path: str) -> None:
            with ThreadPoolExecutor(_REQUESTS_AT_ONCE if system.async_impl else 1) as pool:
                list(pool.map(system.rm_file, system.find(path)))
            if not system.async_impl:
                for folder, _, _ in reversed(list(system.walk(path))):
                    if system.exists(folder):
                        system.rmdir(folder)

        self._call(remove)


def _callback(advance: Advance) -> Any:
    from fsspec.callbacks import Callback

    callback = Callback()
    callback.relative_update = lambda inc=1: advance(inc)
    return callback
