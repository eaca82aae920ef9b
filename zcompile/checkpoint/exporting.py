"""This module exports unsharded weights, from a sharded model or from a checkpoint."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zcompile import compiler
from zcompile.checkpoint import library_keys, names, safetensors
from zcompile.checkpoint.group import CheckpointGroup, runtime_of_model
from zcompile.checkpoint.library_keys import Conversion, Read
from zcompile.checkpoint.opening import open_any
from zcompile.checkpoint.safetensors import Spec
from zcompile.encoded.tensor import Encoded
from zcompile.errors import CheckpointError
from zcompile.files import stays_inside
from zcompile.interrupts import uninterrupted
from zcompile.stores.places import Place
from zcompile.tensor import packed
from zcompile.tensor.extension import extension_of, inner_of
from zcompile.tensor.read import read_alone
from zcompile.tensor.subclass import ShardedTensor, is_wrapper_weight, weight_of

_CONFIGS = ("config.json", "generation_config.json")


class _Source(NamedTuple):
    """A `_Source` is a model's weights, in memory or in a checkpoint.

    A value that is not a tensor has the spec None.
    """

    specs: Mapping[str, Spec | None]
    read: Read
    facts: Mapping[str, Any]
    conversion: Conversion | None


class _Layout(NamedTuple):
    """A `_Layout` says what an export writes. `values` gives the tensors in the order of `files`."""

    files: dict[str, dict[str, Spec]]
    values: Iterator[Tensor]
    documents: dict[str, Any]


@compiler.disable
def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Return the state dict that the unsharded model would have.

    Any rank may call this alone, unless the model is tensor-parallel.

    Args:
        model: A sharded or plain module.

    Returns:
        Unsharded copies on the CPU. Tied weights share one tensor.

    Raises:
        ShardingError: A tensor was built on the meta device and never filled.
    """
    return unsharded_state(model)


def unsharded_state(model: nn.Module, dtype: torch.dtype | None = None, left_out: Iterable[str] = ()) -> dict[str, Any]:
    """Return the unsharded state dict.

    With a `dtype`, each weight is cast as it arrives, so the host never holds the entire uncast model.
    """
    runtime_of_model(model)
    names.require_filled(model)
    state = names.model_state(model)
    for key in left_out:
        state.pop(key, None)
    ties = names.ties(state)
    uncast_names = uncast_keys(model) if dtype else set()
    for key, value in state.items():
        if key in ties:
            state[key] = state[ties[key]]
        elif isinstance(value, Tensor):
            unsharded = _on_host(value)
            state[key] = (
                unsharded
                if key in uncast_names or not dtype
                else unsharded.to(safetensors.cast(unsharded.dtype, dtype))
            )
    return state


def uncast_keys(model: nn.Module) -> set[str]:
    """Return the keys that mixed precision does not cast: buffers, and weights that compute in their stored dtype."""
    return {key for key, value in names.model_state(model).items() if not (weight := weight_of(value)) or weight.exact}


def _on_host(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Encoded):
        return tensor.decode().to("cpu", memory_format=torch.contiguous_format, copy=True)
    if is_wrapper_weight(tensor):
        return packed.with_parts(tensor, {name: _on_host(part) for name, part in packed.parts(tensor).items()})
    tensor = tensor.detach()
    return tensor.full_tensor().cpu() if hasattr(tensor, "full_tensor") else tensor.to("cpu", copy=True)


@uninterrupted
def export_model(
    group: CheckpointGroup, model: nn.Module, folder: Place, dtype: torch.dtype | None, trainable_only: bool,
    uncast: Container[str] = (),
) -> Place:  # fmt: skip
    """Export `model`.

    The first rank of `group` writes. Without tensor parallelism, the group may be this rank alone.
    """
    group.each(lambda: names.require_filled(model))
    whole = names.model_state(model)
    encoded = {key: value for key, value in whole.items() if isinstance(value, Encoded)}
    state = names.in_parts({key: value for key, value in whole.items() if key not in encoded}) | encoded
    specs = {key: (value.dtype, value.shape) if isinstance(value, Tensor) else None for key, value in state.items()}

    def read(key: str) -> Tensor:
        if key in encoded:
            return encoded[key].decode(read_alone)
        local = inner_of(state[key])
        value = read_alone(local) if isinstance(local, ShardedTensor) else local.detach()
        return extension.full_tensor(state[key], value) if (extension := extension_of(state[key])) else value

    runtime = runtime_of_model(model)
    helps = runtime is not None and runtime.comm.tp_rank > 0 and runtime.client.rank == 0
    source = _Source(specs, read, library_keys.export_facts(model, state), library_keys.conversion_of_model(model))
    return _write_export(group, folder, source, dtype, trainable_only, helps, uncast=uncast)


def export_checkpoint(
    source: Place, folder: Place, dtype: torch.dtype | None, trainable_only: bool, file_bytes: int | None = None,
    as_adapters: bool = True,
) -> Place:  # fmt: skip
    """Export a checkpoint in this one process, and return the checkpoint's path.

    Without `as_adapters`, a PEFT model is written with its base weights.
    """
    group = CheckpointGroup(None, "exporting a checkpoint")
    checkpoint = open_any(group, source)
    stored = {key: checkpoint.entries[f"model.{key}"] for key in checkpoint.keys("model.")}
    specs = {key: (entry.dtype, entry.shape) if entry.dtype else None for key, entry in stored.items()}
    if not as_adapters and checkpoint.facts.pop("adapters", None):
        checkpoint.facts["conversions"] = []
    if checkpoint.facts.get("encoded") and not (trainable_only or checkpoint.facts.get("adapters")):
        raise CheckpointError(
            f"{checkpoint.path} holds weights in fp8 or MXFP4, which only a model can decode. Load the checkpoint into "
            "its model and call zcompile.export, or export only the trainable weights."
        )
    conversion = library_keys.conversion_of_checkpoint(checkpoint.facts, specs)
    weights = _Source(specs, lambda key: checkpoint.read(f"model.{key}"), checkpoint.facts, conversion)
    _write_export(group, folder, weights, dtype, trainable_only, file_bytes=file_bytes)
    return checkpoint.path


def _write_export(
    group: CheckpointGroup, folder: Place, source: _Source, dtype: torch.dtype | None, trainable_only: bool,
    helps: bool = False, file_bytes: int | None = None, uncast: Container[str] = (),
) -> Place:  # fmt: skip
    """Write the export's files on the first rank.

    `helps` is set on a rank that holds other parts of the first rank's tensor-parallel weights. Reading such a weight
    is a collective, so that rank reads the same weights in the same order, and discards them.
    """
    adapters = source.facts.get("adapters")
    if source.facts.get("quantized") and not (trainable_only or adapters):
        refuse_cast(dtype)
    if trainable_only and not adapters and group.first((folder / "config.json").exists):
        raise CheckpointError(f"{folder} holds a complete model, which a part must not replace. Use another folder.")
    cast = {
        key: (safetensors.cast(spec[0], None if key in uncast else dtype), spec[1])
        for key, spec in source.specs.items()
        if spec is not None
    }

    def write() -> None:
        if group.rank and not helps:
            return
        layout = _adapter_layout(source, cast) if adapters else _layout(source, cast, dtype, trainable_only, file_bytes)
        try:
            if group.rank == 0:
                safetensors.write_folder(folder, *layout)
        finally:
            while group.world > 1 and next(layout.values, None) is not None:
                pass

    group.each(write)
    return folder


def _layout(
    source: _Source, specs: dict[str, Spec], dtype: torch.dtype | None, trainable_only: bool, file_bytes: int | None
) -> _Layout:
    facts = source.facts
    unsaved = {*facts["retied"], *facts.get("unsaved", ())}
    wanted = set(facts["trainable"] if trainable_only else source.specs) - unsaved
    if others := wanted - specs.keys():
        raise CheckpointError(
            f"{min(others)} is not a tensor, so safetensors cannot hold it. Use zcompile.full_state_dict."
        )
    if not wanted:
        raise CheckpointError(f"The model has no {'trainable ' * trainable_only}weights to export.")
    if source.conversion:
        saved = {key: spec for key, spec in specs.items() if key not in unsaved}
        chosen, read = library_keys.converted(saved, source.read, source.conversion, wanted)
    else:
        chosen = {key: spec for key, spec in specs.items() if key in wanted}
        read = source.read
    files = safetensors.deal(chosen, file_bytes)
    documents = {} if trainable_only else dict(facts["configs"])
    if unknown := documents.keys() - _CONFIGS:
        raise CheckpointError(f"The checkpoint names the config file {min(unknown)}, which zcompile never writes.")
    floats = [kind for kind, _ in chosen.values() if kind.is_floating_point]
    if "config.json" in documents and floats:
        documents["config.json"] = documents["config.json"] | {"dtype": str(dtype or floats[0]).removeprefix("torch.")}
    values = (read(key) for file in files.values() for key in file)
    return _Layout(files, values, documents | safetensors.index_of(files))


def _adapter_layout(source: _Source, specs: dict[str, Spec]) -> _Layout:
    """Lay out the files of PEFT adapters. As in PEFT, each adapter but the default one has a separate folder."""
    files = {}
    documents = {}
    order = []
    for name, adapter in source.facts["adapters"].items():
        if not stays_inside(name):
            raise CheckpointError(f"The adapter {name} would be written outside the folder.")
        place = "" if name == "default" else f"./{name}/"
        file_specs = safetensors.widest_first({key: specs[in_model] for key, in_model in adapter["keys"].items()})
        files[f"{place}adapter_model.safetensors"] = file_specs
        documents[f"{place}adapter_config.json"] = adapter["config"]
        order += [adapter["keys"][key] for key in file_specs]
    return _Layout(files, map(source.read, order), documents)


def refuse_cast(dtype: torch.dtype | None) -> None:
    if dtype:
        raise CheckpointError("A quantized model cannot be exported in another dtype, which would spoil its scales.")
