"""Tells our checkpoints from DeepSpeed's."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from zcompile.checkpoint import folder
from zcompile.checkpoint.deepspeed import converting, files
from zcompile.checkpoint.group import CheckpointGroup
from zcompile.checkpoint.index import Checkpoint, open_newest
from zcompile.comm.communicator import Communicator


def open_any(
    group: CheckpointGroup, place: Path, by_shard: Communicator | None = None, ties: Mapping[str, str] | None = None
) -> Checkpoint:
    """`place` may be an engine's folder, whose file `latest` names a checkpoint.

    If a folder has both kinds, the job has moved over, so ours is the newer.
    """

    def find_tag() -> str:
        tag = None if folder.candidates(place) else files.latest_tag(place)
        return tag if tag and folder.candidates(place / tag) else ""

    place /= group.first(find_tag)

    def find() -> str | None:
        found = None if folder.candidates(place) else files.find(place)
        return os.path.relpath(found, place) if found else None

    if theirs := group.first(find):
        return converting.open_checkpoint(group, place / theirs, ties or {})
    return open_newest(group, place, by_shard)
