"""This module runs a library's own saving code on one rank, and streams the weights to it one tensor at a time."""

from __future__ import annotations

import contextlib
import inspect
import json
import shutil
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from zcompile import compat, files
from zcompile.checkpoint import folder as folders
from zcompile.checkpoint import names, safetensors
from zcompile.checkpoint.exporting import export_model, refuse_cast
from zcompile.checkpoint.group import CheckpointGroup, checkpoint_runtime, runtime_of_model
from zcompile.checkpoint.library_keys import has_adapters
from zcompile.errors import CheckpointError
from zcompile.tensor import packed
from zcompile.tensor.deferred import Deferring

_LIBRARIES = ("diffusers", "huggingface_hub", "peft", "sentence_transformers", "transformers")
# Each of these modules holds safetensors' writer under the given name. Other libraries look the writer up in
# `safetensors.torch`.
_WRITERS = {
    "safetensors.torch": "save_file",
    "accelerate.utils.other": "safe_save_file",
    "peft.peft_model": "safe_save_file",
    "transformers.modeling_utils": "safe_save_file",
}


def export(
    group: CheckpointGroup, model: nn.Module, folder: Path, dtype: torch.dtype | None, trainable_only: bool
) -> Path:
    split = checkpoint_runtime(model) is not runtime_of_model(model)
    own = compat.dynamo.unwrap_compiled(model)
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


def _save_pretrained(model: Any, folder: Path, dtype: torch.dtype | None) -> None:
    taken = inspect.signature(model.save_pretrained).parameters
    arguments: dict[str, Any] = {"max_shard_size": safetensors.FILE_BYTES} if "max_shard_size" in taken else {}
    with safetensors.replacing(folder) as staging:
        if (folder / "README.md").is_file():  # PEFT adds to the README that it finds.
            shutil.copy(folder / "README.md", staging)
        with streaming(model, dtype):
            model.save_pretrained(str(staging), **arguments)
        for path in staging.rglob("*.json") if dtype else ():
            _note_cast(path, str(dtype).removeprefix("torch."))


@contextlib.contextmanager
def streaming(model: nn.Module, dtype: torch.dtype | None = None) -> Iterator[None]:
    """Replace safetensors' writer, on this thread, with a writer that fetches and writes one tensor at a time.

    The original writer needs all of a file's tensors in memory at once.
    """
    from safetensors.torch import save_file

    mode = Deferring()
    thread = threading.get_ident()
    is_exporting = True

    def write(tensors: Mapping[str, Tensor], filename: Any, metadata: dict[str, str] | None = None) -> None:
        # Code that is first imported during the export may keep a reference to this function afterwards.
        if threading.get_ident() != thread or not is_exporting:
            return save_file(dict(tensors), filename, metadata)
        specs = safetensors.widest_first({k: (safetensors.cast(t.dtype, dtype), t.shape) for k, t in tensors.items()})
        with files.replacing(filename) as unfinished:
            safetensors.write_file(unfinished, specs, (mode.value(tensors[key]).detach() for key in specs), metadata)

    def end() -> None:
        nonlocal is_exporting
        is_exporting = False
        _rebind_writer(write, save_file)

    with contextlib.ExitStack() as stack:
        stack.callback(end)
        _rebind_writer(save_file, write)
        for module in [
            module for module in model.modules() if module is model or hasattr(type(module), "save_pretrained")
        ]:
            stack.enter_context(module.register_state_dict_post_hook(_drop_wrappers_from_keys))  # type: ignore[arg-type]
            # transformers would let only the job's first rank save.
            if hasattr(type(module), "should_save_on_this_rank"):
                vars(module)["should_save_on_this_rank"] = bool
                stack.callback(vars(module).pop, "should_save_on_this_rank")
        stack.enter_context(mode)
        yield


def _rebind_writer(old: object, new: object) -> None:
    for module, name in _WRITERS.items():
        if getattr(sys.modules.get(module), name, None) is old:
            setattr(sys.modules[module], name, new)


def _drop_wrappers_from_keys(module: nn.Module, state: dict[str, Any], *args: Any) -> None:
    for key in list(state):
        state[compat.dynamo.plain_key(key)] = state.pop(key)


def _note_cast(path: Path, dtype: str) -> None:
    """Correct the dtype in `config.json`, or the total size in a safetensors index, after a cast to `dtype`.

    The library described the weights as they are in memory, and not as they were written.
    """
    if path.name == "config.json" and "dtype" in (config := json.loads(path.read_bytes())):
        folders.write(path, json.dumps(config | {"dtype": dtype}, indent=2).encode())
    elif path.name.endswith(".safetensors.index.json"):
        index = json.loads(path.read_bytes())
        listed = [path.with_name(name) for name in set(index["weight_map"].values())]
        index["metadata"]["total_size"] = sum(map(safetensors.data_bytes, listed))
        folders.write(path, json.dumps(index, indent=2).encode())
