"""Exports a PEFT model as PEFT does: its adapters alone. peft is imported only for a model that has some."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import nn

from zcompile import compat
from zcompile.checkpoint import names
from zcompile.checkpoint.exporting import export_model
from zcompile.checkpoint.group import CheckpointGroup, checkpoint_runtime, runtime_of_model
from zcompile.errors import CheckpointError
from zcompile.tensor.read import read_alone
from zcompile.tensor.subclass import ShardedTensor


def has_adapters(model: nn.Module) -> bool:
    """Whether it is a PeftModel, or a transformers model after `add_adapter`."""
    model = compat.unwrap_compiled(model)
    return names.is_a(model, "PeftModel") or (
        names.is_a(model, "PreTrainedModel") and getattr(model, "_hf_peft_config_loaded", False)
    )


def export(
    group: CheckpointGroup, model: nn.Module, folder: Path, dtype: torch.dtype | None, trainable_only: bool
) -> Path:
    if not has_adapters(model):
        return export_model(group, model, folder, dtype, trainable_only)
    if checkpoint_runtime(model) is not runtime_of_model(model):
        raise CheckpointError("Adapters cannot be exported under tensor parallelism. Use zcompile.full_state_dict.")
    group.each(lambda: names.require_filled(model))
    group.first(lambda: _save(compat.unwrap_compiled(model), folder, dtype))
    return folder


def _save(model: Any, folder: Path, dtype: torch.dtype | None) -> None:
    """PEFT picks from the state dict twice: to say what must be whole, and then to write it."""
    from peft import get_peft_model_state_dict

    state = model.state_dict()
    picked = [value for name in model.peft_config for value in get_peft_model_state_dict(model, state, name).values()]
    wanted = set(map(id, picked))
    for key, value in state.items():
        if id(value) in wanted:
            whole = (read_alone(value) if isinstance(value, ShardedTensor) else value).cpu()
            state[key] = whole.to(dtype) if dtype and whole.is_floating_point() else whole
    model.save_pretrained(str(folder), state_dict=state)
