"""This module reads unsharded master weights from a DeepSpeed or zcompile checkpoint, in one process."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zcompile.checkpoint.deepspeed.files import latest_tag
from zcompile.checkpoint.exporting import export_checkpoint
from zcompile.checkpoint.group import CheckpointGroup
from zcompile.checkpoint.index import Checkpoint
from zcompile.checkpoint.opening import open_any
from zcompile.sizes import parse_bytes
from zcompile.stores import places

_Folder = str | os.PathLike[str]


class _Lazy(NamedTuple):
    checkpoint: Checkpoint
    key: str

    def contiguous(self) -> Tensor:
        value = self.checkpoint.read(self.key)
        return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


def _place(folder: _Folder, tag: object) -> places.Place:
    place = places.locate(folder)
    return place / (latest_tag(place) or "" if tag is None else str(tag))


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: _Folder, tag: object = None, exclude_frozen_parameters: bool = False, lazy_mode: bool = False
) -> dict[str, Any]:
    """Return the float32 weights. In `lazy_mode`, each value is read when its `contiguous()` is called."""
    checkpoint = open_any(CheckpointGroup(None, "reading a checkpoint"), _place(checkpoint_dir, tag))
    keys = checkpoint.facts["trainable"] if exclude_frozen_parameters else checkpoint.keys("model.")
    weights = {key: _Lazy(checkpoint, f"model.{key}") for key in keys}
    if lazy_mode:
        return weights
    firsts = {key: checkpoint.facts["ties"].get(key, key) for key in weights}
    values = {key: weights[key].contiguous() for key in dict.fromkeys(firsts.values())}
    return {key: values[first] for key, first in firsts.items()}


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: _Folder, output_dir: _Folder, max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False, tag: object = None, exclude_frozen_parameters: bool = False,
) -> None:  # fmt: skip
    """Write the float32 weights: as safetensors in files of `max_shard_size`, or else as one `pytorch_model.bin`."""
    out = places.locate(output_dir)
    if not safe_serialization:
        state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag, exclude_frozen_parameters)
        out.mkdir(parents=True, exist_ok=True)
        with places.replacing(out / "pytorch_model.bin") as unfinished:
            return torch.save(state, unfinished)
    if (size := 2**63 if max_shard_size is None else parse_bytes(max_shard_size)) is None:
        raise ValueError(f'max_shard_size must be a size such as "5GB", not {max_shard_size!r}.')
    source = _place(checkpoint_dir, tag)
    export_checkpoint(source, out, torch.float32, exclude_frozen_parameters, size, as_adapters=False)


def load_state_dict_from_zero_checkpoint(model: nn.Module, checkpoint_dir: _Folder, tag: object = None) -> nn.Module:
    """Move an unsharded `model` to the CPU, and load the keys that it shares with the checkpoint."""
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
    model.cpu().load_state_dict(state, strict=False)
    return model
