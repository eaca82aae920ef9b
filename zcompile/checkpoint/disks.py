"""Saves where each host has a disk of its own. A *disk* is the ranks that see each other's files.

Each disk gets its own ranks' files, the whole index, and a copy of the *common* file, which has what all ranks read.
So the same ranks can resume from it, and copying all disks' folders into one gives an ordinary checkpoint.
"""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch.distributed as dist

from zcompile.checkpoint import folder as folders
from zcompile.checkpoint.group import CheckpointGroup
from zcompile.compat.storage import LocalPart
from zcompile.errors import CheckpointError

COMMON = "__common_"


def take_common(entries: dict[str, LocalPart | bytes]) -> dict[str, LocalPart | bytes]:
    """Those that this rank holds all of."""

    def is_whole(entry: LocalPart | bytes) -> bool:
        return isinstance(entry, bytes) or sum(map(math.prod, (b.shape for b in entry.blocks.values()))) == math.prod(
            entry.shape
        )

    return {key: entries.pop(key) for key in list(entries) if is_whole(entries[key])}


def spread(group: CheckpointGroup, unfinished: Path, facts: dict[str, Any]) -> tuple[bool, dict[str, Any]]:
    """Once all have written. Returns whether this rank is the first of its disk, and the first rank's `facts`."""
    assert group.runtime is not None
    comm = group.runtime.comm
    receipts = list[Path]()
    firsts = group.each(lambda: receipts.extend(unfinished.glob("*.json")) or min(int(path.stem) for path in receipts))  # type: ignore[func-returns-value]
    leads = firsts[group.rank] == group.rank
    if not any(firsts):
        return leads, facts
    if comm.replicate_group.world > 1 or not group.runtime.registry.params:  # the runtime of a whole mesh has none
        raise CheckpointError("With replicas or tensor parallelism, all ranks must share the checkpoints' folder.")
    mine: dict[str, bytes] = {}
    small = [*receipts, *unfinished.glob(f"{COMMON}*")] if leads else []
    group.each(lambda: mine.update({path.name: path.read_bytes() for path in small}))
    common: list[Any] = [({name: mine.pop(name) for name in list(mine) if name.startswith(COMMON)}, facts)]
    dist.broadcast_object_list(common, group=comm.group, group_src=0)  # apart, as an all-gather pads all to the largest
    everyones: list[Any] = [None] * group.world
    dist.all_gather_object(everyones, mine, comm.group)

    def write() -> None:
        for files in [common[0][0], *everyones] if leads else ():
            for name in [name for name in files if not (unfinished / name).exists()]:
                folders.write(unfinished / name, files[name])

    group.each(write)
    return leads, common[0][1]
