"""Lets a library's own saving run on one rank, with the weights passing through a tensor at a time."""

from __future__ import annotations

import contextlib
import inspect
import json
import os
import shutil
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from zcompile import compat
from zcompile.checkpoint import folder as folders
from zcompile.checkpoint import names, safetensors
from zcompile.checkpoint.exporting import export_model, refuse_cast
from zcompile.checkpoint.group import CheckpointGroup, checkpoint_runtime, runtime_of_model
from zcompile.errors import CheckpointError
from zcompile.tensor import packed
from zcompile.tensor.deferred import Deferring

_LIBRARIES = ("diffusers", "huggingface_hub", "peft", "sentence_transformers", "transformers")
_WRITER_NAMES = ("save_file", "safe_save_file")  # under which libraries import safetensors' writer


def export(
    group: CheckpointGroup, model: nn.Module, folder: Path, dtype: torch.dtype | None, trainable_only: bool
) -> Path:
    split, own = checkpoint_runtime(model) is not runtime_of_model(model), compat.unwrap_compiled(model)
    if not (has_adapters(own) or trainable_only) and any(map(packed.is_packed, own.parameters())):
        refuse_cast(dtype)
    if has_adapters(own) and split:
        raise CheckpointError("Adapters cannot be exported under tensor parallelism. Use zcompile.full_state_dict.")
    savers = {kind.__module__.partition(".")[0] for kind in type(own).__mro__ if "save_pretrained" in vars(kind)}
    if not has_adapters(own) and (split or trainable_only or savers.isdisjoint(_LIBRARIES)):
        return export_model(group, model, folder, dtype, trainable_only)
    group.each(lambda: names.require_filled(model))
    group.first(lambda: _save_pretrained(own, folder, dtype))
    return folder


def has_adapters(model: nn.Module) -> bool:
    """Whether it is a PeftModel, or a transformers model after `add_adapter`."""
    model = compat.unwrap_compiled(model)
    return names.is_a(model, "PeftModel") or (
        names.is_a(model, "PreTrainedModel") and getattr(model, "_hf_peft_config_loaded", False)
    )


def _save_pretrained(model: Any, folder: Path, dtype: torch.dtype | None) -> None:
    taken = inspect.signature(model.save_pretrained).parameters
    arguments: dict[str, Any] = {"max_shard_size": safetensors.FILE_BYTES} if "max_shard_size" in taken else {}
    with safetensors.replacing(folder) as staging:
        if (folder / "README.md").is_file():  # PEFT adds to the one that it finds
            shutil.copy(folder / "README.md", staging)
        with streaming(model, dtype):
            model.save_pretrained(str(staging), **arguments)
        for path in staging.rglob("*.json") if dtype else ():
            _note_cast(path, str(dtype).removeprefix("torch."))


@contextlib.contextmanager
def streaming(model: nn.Module, dtype: torch.dtype | None = None) -> Iterator[None]:
    """safetensors' writer needs all of a file's tensors at once, so on this thread ours stands in for it."""
    from safetensors.torch import save_file

    mode, thread = Deferring(), threading.get_ident()

    def write(tensors: Mapping[str, Tensor], filename: Any, metadata: dict[str, str] | None = None) -> None:
        if threading.get_ident() != thread:
            return save_file(dict(tensors), filename, metadata)
        specs = safetensors.widest_first({k: (safetensors.cast(t.dtype, dtype), t.shape) for k, t in tensors.items()})
        unfinished = Path(f"{os.fspath(filename)}.unfinished")
        try:
            safetensors.write_file(unfinished, specs, (mode.value(tensors[key]).detach() for key in specs), metadata)
            unfinished.replace(filename)
        finally:
            unfinished.unlink(missing_ok=True)

    with contextlib.ExitStack() as stack:
        for space in [
            getattr(module, "__dict__", {}) for module in list(sys.modules.values()) if inspect.ismodule(module)
        ]:
            for name in [name for name in _WRITER_NAMES if space.get(name) is save_file]:
                space[name] = write
                stack.callback(space.update, {name: save_file})
        for module in [
            module for module in model.modules() if module is model or hasattr(type(module), "save_pretrained")
        ]:
            stack.enter_context(module.register_state_dict_post_hook(_drop_wrappers_from_keys))  # type: ignore[arg-type]
            if hasattr(type(module), "should_save_on_this_rank"):  # transformers would allow only the job's first
                vars(module)["should_save_on_this_rank"] = bool
                stack.callback(vars(module).pop, "should_save_on_this_rank")
        stack.enter_context(mode)
        yield


def _drop_wrappers_from_keys(module: nn.Module, state: dict[str, Any], *args: Any) -> None:
    for key in list(state):
        state[compat.plain_key(key)] = state.pop(key)


def _note_cast(path: Path, dtype: str) -> None:
    """The library has described the weights as they are in memory."""
    if path.name == "config.json" and "dtype" in (config := json.loads(path.read_bytes())):
        folders.write(path, json.dumps(config | {"dtype": dtype}, indent=2).encode())
    elif path.name.endswith(".safetensors.index.json"):
        index = json.loads(path.read_bytes())
        files = [path.with_name(name) for name in set(index["weight_map"].values())]
        index["metadata"]["total_size"] = sum(map(safetensors.data_bytes, files))
        folders.write(path, json.dumps(index, indent=2).encode())
