"""This module completes a save when each host has a separate disk.

A *disk* is a set of ranks that see each other's files. Each disk gets the files of its ranks, the complete index, and a
copy of the *common* files, which hold the entries that all ranks read. The same ranks can therefore resume from their
own disks, and copying the folders of all disks into one folder gives an ordinary checkpoint.
"""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch.distributed as dist

from zcompile.checkpoint.group import CheckpointGroup
from zcompile.compat.storage import LocalPart
from zcompile.errors import CheckpointError
from zcompile.stores import places

COMMON = "__common_"


def take_common(entries: dict[str, LocalPart | bytes]) -> dict[str, LocalPart | bytes]:
    """Remove and return the entries that this rank holds completely."""

    def is_whole(entry: LocalPart | bytes) -> bool:
        return isinstance(entry, bytes) or sum(map(math.prod, (b.shape for b in entry.blocks.values()))) == math.prod(
            entry.shape
        )

    return {key: entries.pop(key) for key in list(entries) if is_whole(entries[key])}


def spread(group: CheckpointGroup, unfinished: Path, facts: dict[str, Any]) -> tuple[bool, dict[str, Any]]:
    """Copy the common file and every rank's part of the index to every disk, once all ranks have written.

    Return whether this rank is the first of its disk, and the first rank's `facts`.
    """
    assert group.runtime is not None
    comm = group.runtime.comm
    receipts = list[Path]()
    firsts = group.each(lambda: receipts.extend(unfinished.glob("*.json")) or min(int(path.stem) for path in receipts))  # type: ignore[func-returns-value]
    leads = firsts[group.rank] == group.rank
    if not any(firsts):
        return leads, facts
    # Under tensor parallelism, this runtime spans the whole mesh. It then has no weights and no process group.
    if comm.replicate_group.world > 1 or not group.runtime.registry.params:
        raise CheckpointError("With replicas or tensor parallelism, all ranks must share the checkpoints' folder.")
    mine: dict[str, bytes] = {}
    small = [*receipts, *unfinished.glob(f"{COMMON}*")] if leads else []
    group.each(lambda: mine.update({path.name: path.read_bytes() for path in small}))
    common: list[Any] = [({name: mine.pop(name) for name in list(mine) if name.startswith(COMMON)}, facts)]
    # The common file is sent separately, because an all-gather pads every rank's value to the largest.
    dist.broadcast_object_list(common, group=comm.group, group_src=0)
    everyones: list[Any] = [None] * group.world
    dist.all_gather_object(everyones, mine, comm.group)

    def write() -> None:
        for files in [common[0][0], *everyones] if leads else ():
            for name in [name for name in files if not (unfinished / name).exists()]:
                places.write(unfinished / name, files[name])

    group.each(write)
    return leads, common[0][1]
