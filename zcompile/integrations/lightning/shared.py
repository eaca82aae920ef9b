"""This module holds what the two Lightning strategies have in common."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.init import _EmptyInit
from torch import nn
from torch.optim import Optimizer

from zcompile import files
from zcompile.backend.compile import compile_with
from zcompile.checkpoint import commits
from zcompile.checkpoint.folder import MANIFEST
from zcompile.checkpoint.group import CheckpointGroup, checkpoint_runtime
from zcompile.checkpoint.saving import save as save_folder
from zcompile.checkpoint.state_dicts import StateDicts
from zcompile.comm.topology import tp_ranks
from zcompile.errors import CheckpointError
from zcompile.options import Options, checked
from zcompile.sharding.building import Builder
from zcompile.sharding.masters import keep_master_weights
from zcompile.sharding.shard import shard_on
from zcompile.stores.places import Place

_LIGHTNINGS = ("accelerator", "parallel_devices", "cluster_environment", "process_group_backend")


class Sharder:
    """A sharder separates a strategy's arguments for Lightning from zcompile's options, and applies the options."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.lightnings = {key: value for key, value in arguments.items() if key in _LIGHTNINGS}
        self._options = checked({key: value for key, value in arguments.items() if key not in _LIGHTNINGS})
        self._parsed = parsed = Options.parse(self._options)
        if parsed.param_dtype:
            raise ValueError(
                'Lightning decides the precision. In place of param_dtype, give it precision="bf16-mixed".'
            )
        if parsed.sequence_parallel > 1 or tp_ranks(parsed.mesh):
            raise ValueError("Lightning gives each rank its own batch, which sequence and tensor parallelism forbid.")

    def building(self, device: torch.device) -> contextlib.AbstractContextManager[None]:
        """Return a context that shards modules as they are built. Before the process group starts, it does nothing."""
        if not dist.is_initialized():
            return contextlib.nullcontext()
        return Builder(self._parsed, on_host=bool(self._parsed.offload), device=device).watching()

    def shard(self, module: nn.Module, device: torch.device, precision: str) -> None:
        """Shard the module. Under a mixed `precision`, Lightning itself runs it under autocast."""
        shard_on(device, module, self._options)
        if precision.endswith("-mixed"):
            keep_master_weights(module)

    def compiled(self, module: nn.Module) -> nn.Module:
        return compile_with(module, self._options, {})


def empty(enabled: bool | None) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which `torch.nn.init` does nothing if `enabled`, as under Lightning's DDP strategy.

    Building on the meta device instead would also lose the buffers' values.
    """
    return _EmptyInit() if enabled else contextlib.nullcontext()


def save(
    path: Place, model: nn.Module, optimizers: Sequence[Optimizer], extra: Any, storage_options: Any,
    edited: StateDicts | None = None,
) -> None:  # fmt: skip
    """Save a checkpoint as a folder.

    Lightning takes any name that it finds for a checkpoint, so a new folder gets its name only once it is complete, if
    it can be renamed. A file that another strategy left at `path` is deleted only then.
    """
    if storage_options is not None:
        raise TypeError("A sharded checkpoint takes no storage_options.")
    group = CheckpointGroup(checkpoint_runtime(model), "saving a checkpoint")

    def is_renamed() -> bool:
        if path.is_dir() and not (isinstance(path, Path) and path.is_symlink()):
            return False
        if isinstance(path, Path):
            path.parent.mkdir(parents=True, exist_ok=True)
            if commits.can_rename(path.parent):
                return True
        if path.exists():
            raise CheckpointError(f"{path} is a file, which a folder cannot safely replace there. Move the file away.")
        return False

    if not (group.first(is_renamed) and isinstance(path, Path)):
        save_folder(path, model, list(optimizers), extra, keep=1, edited=edited)
        return
    hidden = path.with_name(f".unfinished-{zlib.crc32(os.fsencode(path.name)):x}")

    def rename(checkpoint: Place) -> None:
        path.unlink(missing_ok=True)
        files.move_folder(hidden, path, MANIFEST)

    save_folder(hidden, model, list(optimizers), extra, keep=1, edited=edited, then=rename)
