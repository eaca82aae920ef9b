"""Whole weights, from a sharded model or from a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from zcompile import compiler
from zcompile.checkpoint import names, safetensors
from zcompile.checkpoint.group import CheckpointGroup, runtime_of_model
from zcompile.checkpoint.opening import open_any
from zcompile.checkpoint.safetensors import Spec
from zcompile.errors import CheckpointError
from zcompile.tensor import packed
from zcompile.tensor.extension import extension_of, inner_of
from zcompile.tensor.read import read_alone
from zcompile.tensor.subclass import ShardedTensor, is_wrapper_weight, weight_of


@compiler.disable
def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """The state dict that the plain model would have. Any rank may call this alone, unless it is tensor-parallel.

    Args:
        model: A sharded or plain module.

    Returns:
        Unsharded copies on the CPU. Tied weights share one tensor.

    Raises:
        ShardingError: A tensor was built on the meta device and never filled.
    """
    return whole_state(model)


def whole_state(model: nn.Module, dtype: torch.dtype | None = None, left_out: Iterable[str] = ()) -> dict[str, Any]:
    """Each tensor is narrowed as it comes, so that the host never holds a wide model."""
    runtime_of_model(model)
    names.require_filled(model)
    state = names.model_state(model)
    for key in left_out:
        state.pop(key, None)
    ties, kept = names.ties(state), kept_wide(model) if dtype else set()
    for key, value in state.items():
        if key in ties:
            state[key] = state[ties[key]]
        elif isinstance(value, Tensor):
            whole = _on_host(value)
            state[key] = whole if key in kept or not dtype else whole.to(safetensors.cast(whole.dtype, dtype))
    return state


def kept_wide(model: nn.Module) -> set[str]:
    """The keys that mixed precision does not narrow: buffers, and weights that compute in their own dtype."""
    return {key for key, value in names.model_state(model).items() if not (weight := weight_of(value)) or weight.exact}


def _on_host(tensor: Tensor) -> Tensor:
    if is_wrapper_weight(tensor):
        return packed.with_parts(tensor, {name: _on_host(part) for name, part in packed.parts(tensor).items()})
    tensor = tensor.detach()
    return tensor.full_tensor().cpu() if hasattr(tensor, "full_tensor") else tensor.to("cpu", copy=True)


def export_model(
    group: CheckpointGroup, model: nn.Module, folder: Path, dtype: torch.dtype | None, trainable_only: bool,
    uncast: Container[str] = (),
) -> Path:  # fmt: skip
    """The first of the `group` writes. Unless the model is split, that may be a group of this rank alone."""
    group.each(lambda: names.require_filled(model))
    state = names.stored_state(model)
    specs = {key: (value.dtype, value.shape) if isinstance(value, Tensor) else None for key, value in state.items()}

    def read(key: str) -> Tensor:
        local = inner_of(state[key])
        value = read_alone(local) if isinstance(local, ShardedTensor) else local.detach()
        return extension.full_tensor(state[key], value) if (extension := extension_of(state[key])) else value

    runtime = runtime_of_model(model)
    helps = runtime is not None and runtime.comm.tp_rank > 0 and runtime.client.rank == 0
    facts = names.export_facts(model, state)
    return write_export(group, folder, specs, read, facts, dtype, trainable_only, helps, uncast=uncast)


def export_checkpoint(
    source: Path, folder: Path, dtype: torch.dtype | None, trainable_only: bool, file_bytes: int | None = None
) -> Path:
    """In one process. It returns the checkpoint that it read."""
    group = CheckpointGroup(None, "exporting a checkpoint")
    checkpoint = open_any(group, source)
    stored = {key: checkpoint.entries[f"model.{key}"] for key in checkpoint.keys("model.")}
    specs = {key: (entry.dtype, entry.shape) if entry.dtype else None for key, entry in stored.items()}
    write_export(
        group,
        folder,
        specs,
        lambda key: checkpoint.read(f"model.{key}"),
        checkpoint.facts,
        dtype,
        trainable_only,
        file_bytes=file_bytes,
    )
    return checkpoint.path


def write_export(
    group: CheckpointGroup, folder: Path, specs: Mapping[str, Spec | None], read: Callable[[str], Tensor],
    facts: Mapping[str, Any], dtype: torch.dtype | None, trainable_only: bool, helps: bool = False,
    file_bytes: int | None = None, uncast: Container[str] = (),
) -> Path:  # fmt: skip
    """A rank that `helps` holds other parts of split weights than the first, and so must read along with it."""
    if facts.get("quantized") and not trainable_only:
        refuse_cast(dtype)
    chosen: dict[str, Spec] = {}
    for key in facts["trainable"] if trainable_only else specs:
        if (spec := specs[key]) is None:
            raise CheckpointError(
                f"{key} is not a tensor, so safetensors cannot hold it. Use zcompile.full_state_dict."
            )
        if key not in facts["retied"]:
            chosen[key] = (safetensors.cast(spec[0], None if key in uncast else dtype), spec[1])
    if trainable_only and group.first((folder / "config.json").exists):
        raise CheckpointError(f"{folder} holds a whole model, which a part must not replace. Use another folder.")
    if not chosen:
        raise CheckpointError(f"The model has no {'trainable ' * trainable_only}weights to export.")
    files = safetensors.deal(chosen, file_bytes)
    values: Iterator[Tensor] = (read(key) for file in files.values() for key in file)
    floats = [kind for kind, _ in chosen.values() if kind.is_floating_point]
    configs = {} if trainable_only else dict(facts["configs"])
    if "config.json" in configs and floats:
        configs["config.json"] = configs["config.json"] | {"dtype": str(dtype or floats[0]).removeprefix("torch.")}

    def write() -> None:
        try:
            if group.rank == 0:
                safetensors.write_folder(folder, files, values, configs)
        finally:
            while (helps or group.rank == 0) and next(values, None) is not None:
                pass

    group.each(write)
    return folder


def refuse_cast(dtype: torch.dtype | None) -> None:
    if dtype:
        raise CheckpointError("A quantized model cannot be exported in another dtype, which would spoil its scales.")
