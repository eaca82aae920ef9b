"""This module finds a DeepSpeed checkpoint's files, and maps them into memory without running code from them."""

from __future__ import annotations

import pickle
import re
from pathlib import Path
from typing import Any

import torch

from zcompile.checkpoint.folder import candidates
from zcompile.checkpoint.objects import allowing, plain_classes, refused_in
from zcompile.errors import CheckpointError
from zcompile.files import Unreadable, read_lines, stays_inside
from zcompile.stores.places import LocalCopy, Place

_MAX_TAG = 255
_OTHER_KINDS = {
    r"layer_\d+-model_.*": "pipeline parallelism",
    r".*expp_rank_.*|layer_\d+_expert_.*": "DeepSpeed's MoE layer",
    r".*mp_rank_(?!00)\d+_.*": "tensor or pipeline parallelism",
    r"offloaded_tensors": "NVMe offloading",
}


def latest_tag(place: Place, universal: bool = False) -> str | None:
    """Return the tag of the newest checkpoint in `place`.

    The file `latest` normally holds the tag. A universal checkpoint has a separate file, `latest_universal`, which is
    used if `universal` is set or if `latest` is missing. The exception is a `latest` that names a zcompile checkpoint:
    the job saved that checkpoint after the conversion, so it is the newest.
    """
    latest = _pointed_to(place / "latest")
    if latest is None or (universal and not candidates(place / latest)):
        return _pointed_to(place / "latest_universal") or latest
    return latest


def _pointed_to(pointer: Place) -> str | None:
    if not pointer.is_file():
        return None
    try:
        tag = "\n".join(read_lines(pointer)).strip()
    except Unreadable as error:
        raise CheckpointError(str(error)) from error
    if not tag or not tag.isprintable() or len(tag) > _MAX_TAG:
        raise CheckpointError(f"{pointer} is empty or damaged. Write a checkpoint's tag into it, as UTF-8 text.")
    if not stays_inside(tag):
        raise CheckpointError(f"{pointer} names {tag}, which is outside its folder. Pass that checkpoint's own path.")
    return tag


def find(place: Place) -> str | None:
    """Return where in `place` DeepSpeed's files are: "" for `place` itself, or the tag that its `latest` file names."""
    return next((tag for tag in ("", latest_tag(place) or "") if any((place / tag).glob("*_states.pt"))), None)


class Inert:
    """An `Inert` replaces a class or function that a pickle names. It keeps attributes, and calling it does nothing."""

    def __init__(self, *args: Any) -> None:
        pass


class Files:
    def __init__(self, folder: Place) -> None:
        self.folder = folder
        self.copy = LocalCopy(folder)
        self._mapped = dict[str, Any]()
        self.names = {path.name for path in folder.glob("*")}
        for pattern, kind in _OTHER_KINDS.items():
            if found := sorted(name for name in self.names if re.fullmatch(pattern, name)):
                raise self.unreadable(f"it was written with {kind}, as {found[0]} shows")

    def unreadable(self, cause: str) -> CheckpointError:
        return CheckpointError(
            f"{self.folder} cannot be read, because {cause}. Save unsharded weights with DeepSpeed, and load those."
        )

    def require(self, name: str) -> Path:
        if not stays_inside(name):
            raise CheckpointError(f"{self.folder} refers to {name}, which is outside it.")
        if name not in self.names and not (self.folder / name).is_file():
            raise CheckpointError(f"{self.folder / name} is missing.")
        return self.copy.file(name)

    def __getitem__(self, name: str) -> Any:
        """Return a file's contents. Its tensors stay on the disk until their elements are used."""
        if name not in self._mapped:
            self._mapped[name] = self.map(name)
        return self._mapped[name]

    def map(self, name: str) -> Any:
        path = self.require(name)
        try:
            with allowing([*plain_classes(), (lambda *_: {}, "collections.defaultdict")]):
                unknown = torch.serialization.get_unsafe_globals_in_checkpoint(path)
                with allowing([(type(known_as, (Inert,), {}), known_as) for known_as in unknown]):
                    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError as error:
            raise CheckpointError(
                f"{self.folder / name} holds {refused_in(error)} that cannot be read without running code."
            ) from error
        except (RuntimeError, ValueError, EOFError, OSError) as error:
            raise CheckpointError(f"{self.folder / name} is cut short, damaged or unreadable: {error}") from None
