"""This module makes a checkpoint appear, and disappear, in one step.

A *draft* is the folder that the ranks write to. There are two ways to commit it.

- *By renaming.* The draft has a hidden name, and gets its checkpoint's name once everything is on the disk.
- *In place*, where folders cannot be renamed: in a store, or on a mounted bucket. The draft has its checkpoint's name
  from the start, and writing the manifest commits it. A *mark*, an empty file beside the draft, says that the folder
  is zcompile's to delete if it has no manifest. A removal writes the mark and then deletes the manifest first.

A marked number is never used again, because a rank of a killed job may still be uploading to it.
"""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zcompile import files
from zcompile.checkpoint import folder as folders
from zcompile.checkpoint.folder import FORMAT, MANIFEST, MARK, NUMBERED
from zcompile.errors import CheckpointError
from zcompile.stores import places
from zcompile.stores.places import Place

_HIDDEN = re.compile(r"\.unfinished-[0-9a-f]{16}")


def begin(folder: Place, may_be_in_place: bool = True) -> str:
    """Return the name of a new draft in `folder`, and remove what a killed save has left there."""
    if folders.candidates(folder) == [folder] and any(folder.glob("*.distcp")):
        raise CheckpointError(f"{folder} is itself a checkpoint. Pass the folder that holds it.")
    folder.mkdir(parents=True, exist_ok=True)
    if may_be_in_place and not can_rename(folder):
        draft = _name(next_number(folder))
        places.write(folder / f"{MARK}{draft}", b"")
    else:
        draft = hidden_name()
    _clear_unfinished(folder, but=draft)
    return draft


def can_rename(folder: Place) -> bool:
    """Say whether the folders inside `folder` can be renamed, by trying it."""
    if not isinstance(folder, Path):
        return False
    probe = folder / hidden_name()
    probe.mkdir()
    is_renamed = _rename(probe, renamed := folder / hidden_name())
    with places.cleaning_up(probe):
        (renamed if is_renamed else probe).rmdir()
    return is_renamed


def hidden_name() -> str:
    return f"{MARK}{secrets.token_hex(8)}"


def next_number(folder: Place) -> int:
    found = (NUMBERED.fullmatch(path.name.removeprefix(MARK)) for path in folder.glob("*"))
    return max((int(match[1]) for match in found if match), default=0) + 1


def commit(folder: Place, draft: str, listed: Mapping[str, Any], number: int) -> str:
    """Turn `draft`, whose files are `listed`, into a checkpoint. Return its name, which has `number` if it is new."""
    manifest = {"format": FORMAT, "files": listed}
    places.write(
        folder / draft / MANIFEST, json.dumps(manifest | {"sha256": folders.seal(manifest)}, indent=1).encode()
    )
    places.sync(folder / draft)
    name = draft if NUMBERED.fullmatch(draft) else _name(number)
    if name != draft and not _rename(folder / draft, folder / name):  # Some mounts rename only small folders.
        places.write(folder / f"{MARK}{name}", b"")
        (folder / name).mkdir()
        for file in [*listed, MANIFEST]:
            if (folder / draft / file).exists():  # With a disk on each host, the other hosts have some of the files.
                places.move(folder / draft / file, folder / name / file)
    places.sync(folder)
    folders.damaged.discard((folder / name).resolve())
    return name


def discard(folder: Place, draft: str) -> None:
    """Remove the draft of a save that has failed. Its mark stays until the next save, to keep its number taken."""
    with places.cleaning_up(folder / draft):
        (folder / draft / MANIFEST).unlink(missing_ok=True)
        places.remove_tree(folder / draft)


def prune(folder: Place, keep: int | None) -> None:
    """Remove all but the newest `keep` intact checkpoints. A failure here never fails the save before it."""
    with places.cleaning_up(folder / "checkpoint-*"):
        for path in folders.finished(folder) if keep else ():
            if keep:
                keep -= (path / MANIFEST).is_file() and path.resolve() not in folders.damaged
            elif (path / MANIFEST).exists():  # A folder without a manifest is not a checkpoint, so it is left alone.
                with places.cleaning_up(path):
                    _withdraw(folder, path)
    _clear_unfinished(folder)


def _withdraw(folder: Place, checkpoint: Place) -> None:
    """Turn a checkpoint back into a draft, in one step."""
    if not _rename(checkpoint, folder / hidden_name()):
        if not (mark := folder / f"{MARK}{checkpoint.name}").exists():
            places.write(mark, b"")
        (checkpoint / MANIFEST).unlink()


def _clear_unfinished(folder: Place, but: str = "") -> None:
    with places.cleaning_up(folder / f"{MARK}*"):
        for path in places.inside(folder, f"{MARK}*"):
            marked = path.name.removeprefix(MARK)
            with places.cleaning_up(folder / marked if NUMBERED.fullmatch(marked) else path):
                if _HIDDEN.fullmatch(path.name):
                    places.remove_tree(path)
                elif NUMBERED.fullmatch(marked) and marked != but:
                    if not folders.is_committed(folder / marked):
                        places.remove_tree(folder / marked)
                    path.unlink()


def _rename(source: Place, target: Place) -> bool:
    """Rename a folder, or return False if its file system or store cannot."""
    if not (isinstance(source, Path) and isinstance(target, Path)):
        return False
    try:
        source.rename(target)
    except OSError as error:
        if error.errno not in files.CANNOT_RENAME:
            raise
        return False
    return True


def _name(number: int) -> str:
    return f"checkpoint-{number:06}"
