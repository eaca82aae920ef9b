"""This module runs a library's own saving code on one rank, and streams the weights to it one tensor at a time."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from zcompile import compat, files
from zcompile.checkpoint import names, safetensors
from zcompile.checkpoint.exporting import export_model, refuse_cast
from zcompile.checkpoint.group import CheckpointGroup, checkpoint_runtime, runtime_of_model
from zcompile.checkpoint.library_keys import has_adapters, is_exported_packed
from zcompile.encoded.tensor import Encoded
from zcompile.errors import CheckpointError
from zcompile.runtime.state import Shard, restride
from zcompile.stores import places
from zcompile.stores.places import Place
from zcompile.tensor.call import sharded_in
from zcompile.tensor.deferred import Deferring
from zcompile.tensor.read import read_alone
from zcompile.tensor.subclass import ShardedTensor, shard_of

SUBFOLDER = "zcompile"  # Our part of a library's checkpoint goes into this subfolder.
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
    group: CheckpointGroup, model: nn.Module, folder: Place, dtype: torch.dtype | None, trainable_only: bool
) -> Place:
    split = checkpoint_runtime(model) is not runtime_of_model(model)
    own = compat.dynamo.unwrap_compiled(model)
    if not (has_adapters(own) or trainable_only) and is_exported_packed(own):
        refuse_cast(dtype)
    if has_adapters(own) and split:
        raise CheckpointError("Adapters cannot be exported under tensor parallelism. Use zcompile.full_state_dict.")
    savers = {kind.__module__.partition(".")[0] for kind in type(own).__mro__ if "save_pretrained" in vars(kind)}
    if not has_adapters(own) and (split or trainable_only or savers.isdisjoint(_LIBRARIES)):
        return export_model(group, model, folder, dtype, trainable_only)
    group.each(lambda: names.require_filled(model))
    group.first(lambda: _save_pretrained(own, folder, dtype))
    return folder


def _save_pretrained(model: Any, folder: Place, dtype: torch.dtype | None) -> None:
    taken = inspect.signature(model.save_pretrained).parameters
    arguments: dict[str, Any] = {"max_shard_size": safetensors.FILE_BYTES} if "max_shard_size" in taken else {}
    sizes: dict[Path, int] = {}
    with safetensors.replacing(folder) as staging:

        def finish(file: Path, nbytes: int) -> None:
            sizes[file] = nbytes
            staging.finish(file)

        if (folder / "README.md").is_file():  # PEFT adds to the README that it finds.
            (staging.path / "README.md").write_bytes((folder / "README.md").read_bytes())
        with streaming(model, dtype, finish):
            model.save_pretrained(str(staging.path), **arguments)
        for path in staging.path.rglob("*.json") if dtype else ():
            _note_cast(path, str(dtype).removeprefix("torch."), sizes)


class FromShards(Deferring):
    """In this mode, `streaming` postpones each file until the weights can be read from a sharded checkpoint.

    `state` is what that checkpoint will hold. A file that needs any other sharded tensor is written at once.
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        super().__init__()
        self._keys = {shard_of(value): key for key, value in state.items() if isinstance(value, ShardedTensor)}
        self._has_met_others = False
        self._read: Callable[[str], Tensor] | None = None
        self._postponed: list[Callable[[], None]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        self._has_met_others |= any(shard_of(tensor) not in self._keys for tensor in sharded_in(args))
        return super().__torch_dispatch__(op, types, args, kwargs)

    def postpone(self, write: Callable[[Mapping[str, Tensor]], None], tensors: Mapping[str, Tensor]) -> None:
        # Training goes on meanwhile, and may change a buffer.
        frozen = {
            key: t.detach() if compat.tensors.is_wrapper(t) else t.to("cpu", copy=True) for key, t in tensors.items()
        }
        if self._has_met_others or any(getattr(tensor, "origins", None) for tensor in tensors.values()):
            return write(tensors)
        self._postponed.append(functools.partial(write, frozen))

    def fetch(self, shard: Shard) -> Tensor:
        return restride(self._read(self._keys[shard]), shard) if self._read else super().fetch(shard)

    def write_files(self, read: Callable[[str], Tensor]) -> None:
        """Write the postponed files. `read` returns an unsharded weight by its key."""
        self._read = read
        while self._postponed:
            self._postponed.pop(0)()
        self._recent.clear()


@contextlib.contextmanager
def streaming(
    model: nn.Module, dtype: torch.dtype | None = None, on_written: Callable[[Path, int], None] | None = None,
    later: FromShards | None = None,
) -> Iterator[None]:  # fmt: skip
    """Replace safetensors' writer, on this thread, with a writer that fetches and writes one tensor at a time.

    The original writer needs all of a file's tensors in memory at once. `on_written` gets each finished file, and the
    bytes of its tensors. With `later`, the files are written only when its `write_files` is called.
    """
    from safetensors.torch import save_file

    mode = later or Deferring()
    thread = threading.get_ident()
    is_exporting = True

    def write_now(path: Path, metadata: dict[str, str] | None, tensors: Mapping[str, Tensor]) -> None:
        specs = safetensors.widest_first({k: (safetensors.cast(t.dtype, dtype), t.shape) for k, t in tensors.items()})
        with files.replacing(path) as unfinished:
            safetensors.write_file(unfinished, specs, (mode.value(tensors[key]).detach() for key in specs), metadata)
        if on_written:
            on_written(path, safetensors.data_bytes(specs))

    def write(tensors: Mapping[str, Tensor], filename: Any, metadata: dict[str, str] | None = None) -> None:
        # Code that is first imported during the export may keep a reference to this function afterwards.
        if threading.get_ident() != thread or not is_exporting:
            return save_file(dict(tensors), filename, metadata)
        job = functools.partial(write_now, Path(filename).absolute(), metadata)
        return later.postpone(job, tensors) if later else job(tensors)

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
            stack.enter_context(module.register_state_dict_post_hook(functools.partial(_decode_later, mode)))  # type: ignore[arg-type]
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


def _decode_later(mode: Deferring, module: nn.Module, state: dict[str, Any], *args: Any) -> None:
    def on_host(weight: Encoded) -> Tensor:
        return weight.decode(read_alone).cpu()

    for key, value in state.items():
        if isinstance(value, Encoded):
            state[key] = mode.source(key, value.dtype, value.shape, functools.partial(on_host, value))


def _note_cast(path: Path, dtype: str, sizes: Mapping[Path, int]) -> None:
    """Correct the dtype in `config.json`, or the total size in a safetensors index, after a cast to `dtype`.

    The library described the weights as they are in memory, and not as they were written.
    """
    if path.name == "config.json" and "dtype" in (config := json.loads(path.read_bytes())):
        places.write(path, json.dumps(config | {"dtype": dtype}, indent=2).encode())
    elif path.name.endswith(".safetensors.index.json"):
        index = json.loads(path.read_bytes())
        listed = [path.absolute().with_name(name) for name in set(index["weight_map"].values())]
        index["metadata"]["total_size"] = sum(sizes[file] for file in listed)
        places.write(path, json.dumps(index, indent=2).encode())
