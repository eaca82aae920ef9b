"""This module builds a Hugging Face model without weights, shards it, and reads each rank's shards from its files."""

from __future__ import annotations

import contextlib
import copy
import functools
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.utils import cached_file

from zcompile import compat
from zcompile.checkpoint import names
from zcompile.checkpoint.group import CheckpointGroup, runtime_of_model
from zcompile.checkpoint.safetensors import INDEX, SINGLE
from zcompile.deepspeed.reading import as_pattern
from zcompile.errors import CheckpointError, some
from zcompile.files import MIB, read_json, stays_inside
from zcompile.integrations.hf.four_bit import FourBit
from zcompile.options import Options, parse_dtype
from zcompile.sharding.shard import shard
from zcompile.tensor.dcp import local_part, note_loaded
from zcompile.tensor.subclass import covers_shard, shard_of
from zcompile.transforms.precision import listed_as_fp32

_MAX_INDEX_BYTES = 128 * MIB


def load(
    name: str, model_class: Any, config: Any, dtype: Any, revision: str | None, quantization: Any,
    options: dict[str, Any],
) -> Any:  # fmt: skip
    parsed = Options.parse(options)
    config = copy.deepcopy(config) or transformers.AutoConfig.from_pretrained(
        name, revision=revision, trust_remote_code=False
    )
    packs = (
        FourBit(name, config, quantization) if quantization or getattr(config, "quantization_config", None) else None
    )
    dtype = parse_dtype("dtype", dtype) or (None if parsed.param_dtype else config.dtype) or torch.float32
    paths = _weight_files(name, revision)
    with _parameters_on_meta():
        model = _builder(name, model_class, config)(config, dtype=dtype)
    model.config.name_or_path = model.name_or_path = name
    if model.can_generate() and _find(name, "generation_config.json", revision):
        model.generation_config = transformers.GenerationConfig.from_pretrained(name, revision=revision or "main")
    _widen(model, dtype)
    if packs:
        packs.replace_layers(model, dtype)
    with contextlib.ExitStack() as stack:
        slices = _open_slices(paths, stack)
        if packs:
            packs.take_scales(slices)
        sources, unused = _match(model, slices)
        _untie_what_differs(model, sources)
        runtime = runtime_of_model(shard(model.eval(), **options))
        assert runtime is not None
        group = CheckpointGroup(runtime, "loading pretrained weights")
        filled = set[int]()
        with runtime.writing("load", "loading pretrained weights"), compat.tensors.plain_ops():
            if packs:
                packs.take_sources(sources)
            group.each(lambda: _fill(model, sources, filled))
        if packs:
            filled |= packs.fill(model, group, functools.partial(_read, model))
    missing = _initialize_the_rest(model, filled)
    if missing and group.rank == 0:
        warnings.warn(
            f"{name} has no {some(missing)}, which {type(model).__name__} has initialized anew.", stacklevel=3
        )
    if unused and group.rank == 0:
        warnings.warn(f"{type(model).__name__} does not use {some(unused)} of {name}.", stacklevel=3)
    return model


def _initialize_the_rest(model: Any, filled: set[int]) -> list[str]:
    """Initialize the tensors that the files did not fill, and return their keys.

    transformers skips any tensor or module whose `_is_hf_initialized` flag is set, so the flags are updated first.
    """
    missing = []
    for key, value in model.state_dict(keep_vars=True).items():
        if id(value) in filled:
            value._is_hf_initialized = True
        elif isinstance(value, Tensor) and ".weight." not in key:  # Keys below a weight are a 4-bit weight's scales.
            value._is_hf_initialized = False  # type: ignore[attr-defined]
            missing.append(key)
            owner = key
            while owner:  # A parent module may be the one that initializes it.
                owner = owner.rpartition(".")[0]
                model.get_submodule(owner)._is_hf_initialized = False
    if missing:
        model.initialize_weights()
    return [key for key in missing if not key.endswith("num_batches_tracked")]


def _find(name: str, file: str, revision: str | None) -> str | None:
    return cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)


def _weight_files(name: str, revision: str | None) -> list[str]:
    if single := _find(name, SINGLE, revision):
        return [single]
    if not (index := _find(name, INDEX, revision)):
        raise FileNotFoundError(f"{name} has no {SINGLE} or {INDEX}. Only safetensors can be read in shards.")
    try:
        files = sorted(set(read_json(index, _MAX_INDEX_BYTES)["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{index} is not an index of safetensors files: {error!r}") from error
    if outside := [str(file) for file in files if not stays_inside(file)]:
        raise CheckpointError(f"{index} names {some(outside)}, which is outside its folder.")
    paths = {file: _find(name, file, revision) for file in files}
    if lost := [file for file, path in paths.items() if not path]:
        raise FileNotFoundError(f"{name} lacks {some(lost)}, which its {INDEX} lists.")
    return list(filter(None, paths.values()))


def _builder(name: str, model_class: Any, config: Any) -> Callable[..., Any]:
    known = (getattr(transformers, architecture, None) for architecture in config.architectures or ())
    chosen: Any = model_class or next(filter(None, known), None)
    if chosen is None:
        raise ValueError(f"The config of {name} names no class that transformers has. Pass model_class.")
    return getattr(chosen, "from_config", None) or chosen._from_config


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Put new parameters on the meta device.

    Buffers are built normally, so a buffer that no file holds still has its value.
    """
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, param: nn.Parameter) -> nn.Parameter | None:
        if param.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(param.detach().to("meta"), param.requires_grad)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def _widen(model: Any, dtype: torch.dtype) -> None:
    """Convert to float32 the parts that the architecture wants kept in float32."""
    patterns = [as_pattern(text) for text in listed_as_fp32(model, dtype)]
    for key, value in model.state_dict(keep_vars=True).items():
        if value.is_floating_point() and any(pattern.search(key) for pattern in patterns):
            value.data = value.data.float()


def _open_slices(paths: list[str], stack: contextlib.ExitStack) -> dict[str, Any]:
    slices: dict[str, Any] = {}
    for path in paths:
        try:
            file = stack.enter_context(safe_open(path, "pt"))
        except SafetensorError as error:
            raise CheckpointError(f"{path} is damaged: {error}") from error
        slices |= {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
    return slices


def _match(model: Any, slices: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Find the source of each of the model's keys in the files, by transformers' renaming and conversion rules.

    A source is a safetensors slice, or a converter that builds tensors from one or more slices. Return the sources by
    the model's keys, and the stored keys that the model does not use.
    """
    state = model.state_dict()
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]
    sources: dict[str, Any] = {}
    unused = []
    for stored in sorted(slices, key=core_model_loading.dot_natural_key):
        key, pattern = core_model_loading.rename_source_key(
            stored, renamings, converters, model.base_model_prefix, state
        )
        if key not in state and stored in state:
            key = stored
            pattern = None
        if key not in state:
            unused.append(stored)
        elif pattern is None:
            sources[key] = slices[stored]
        else:
            rule = next(rule for rule in converters if pattern in rule.source_patterns)
            read: Any = functools.partial(slices[stored].__getitem__, ...)
            sources.setdefault(key, copy.deepcopy(rule)).add_tensor(key, stored, pattern, read)
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    buffers = {key.removeprefix(f"{model.base_model_prefix}.") for key, _ in model.named_buffers()}
    unused = [key for key in unused if key.removeprefix(f"{model.base_model_prefix}.") not in buffers]
    return sources, [key for key in unused if not any(re.search(pattern, key) for pattern in ignored)]


def _untie_what_differs(model: Any, sources: dict[str, Any]) -> None:
    """Untie two weights that the config ties, if the files hold different values for them, as transformers does."""
    for key, first in names.ties(model.state_dict(keep_vars=True)).items():
        both = [sources.get(key), sources.get(first)]
        if all(hasattr(source, "get_shape") for source in both) and not torch.equal(*(s[...] for s in both)):  # type: ignore[index]
            owner, _, attribute = key.rpartition(".")
            setattr(model.get_submodule(owner), attribute, copy.deepcopy(model.get_parameter(key)))
            model.all_tied_weights_keys.pop(key, None)


def _fill(model: Any, sources: dict[str, Any], filled: set[int]) -> None:
    state = model.state_dict(keep_vars=True)
    while sources:
        values = _read(model, *sources.popitem())
        while values:
            key, value = values.popitem()
            _copy_rows(key, value, state[key])
            filled.add(id(state[key]))
            del value


def _read(model: Any, key: str, source: Any) -> dict[str, Any]:
    """Return the values of `source` by key: the unread safetensors slice, or all tensors that the converter makes."""
    if hasattr(source, "get_shape"):
        return {key: source}
    values = source.convert(key, model=model, config=model.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in values.items()}


def _copy_rows(key: str, value: Any, target: Tensor) -> None:
    shape = list(value.shape if isinstance(value, Tensor) else value.get_shape())
    if shape != list(target.shape):
        raise CheckpointError(f"{key} has shape {shape} in the files, and {list(target.shape)} in the model")
    if covers_shard(target):
        note_loaded(shard_of(target))
    for offsets, block in local_part(target).blocks.items():
        if block.numel():
            block.copy_(value[tuple(slice(start, start + size) for start, size in zip(offsets, block.shape)) or ...])
