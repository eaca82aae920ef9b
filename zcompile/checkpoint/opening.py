"""This module opens a checkpoint, after finding out whether zcompile or DeepSpeed wrote it."""

from __future__ import annotations

from collections.abc import Mapping

from zcompile.checkpoint import folder
from zcompile.checkpoint.deepspeed import converting, files
from zcompile.checkpoint.group import CheckpointGroup
from zcompile.checkpoint.index import Checkpoint, open_newest
from zcompile.comm.communicator import Communicator
from zcompile.stores.places import Place


def open_any(
    group: CheckpointGroup, place: Place, by_shard: Communicator | None = None, ties: Mapping[str, str] | None = None
) -> Checkpoint:
    """Open a checkpoint of either kind. `place` may be an engine's folder, whose file `latest` names a checkpoint.

    If a folder has both kinds, the job has moved from DeepSpeed to zcompile, so zcompile's checkpoint is the newer.
    """

    def find() -> tuple[bool, str]:
        """Return whether the checkpoint is DeepSpeed's, and its path relative to `place`."""
        if folder.candidates(place):
            return False, ""
        if (tag := files.latest_tag(place)) and folder.candidates(place / tag):
            return False, tag
        found = files.find(place)
        return (False, "") if found is None else (True, found)

    is_theirs, inside = group.first(find)
    if is_theirs:
        return converting.open_checkpoint(group, place / inside, ties or {})
    return open_newest(group, place / inside, by_shard)
