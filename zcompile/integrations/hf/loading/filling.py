"""This module shards a Hugging Face model that has no weights yet, and fills each rank's shards from its files."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from zcompile import compat
from zcompile.checkpoint import names
from zcompile.checkpoint.group import CheckpointGroup
from zcompile.deepspeed.reading import as_pattern
from zcompile.encoded import training
from zcompile.encoded.tensor import Encoded
from zcompile.errors import CheckpointError
from zcompile.integrations.hf.loading import matching, scales
from zcompile.integrations.hf.loading.four_bit import FourBit
from zcompile.integrations.hf.loading.matching import Conversion
from zcompile.integrations.hf.loading.sources import Source
from zcompile.runtime.context import Runtime
from zcompile.tensor.dcp import local_part, note_loaded
from zcompile.tensor.subclass import covers_shard, shard_of
from zcompile.transforms.precision import listed_as_fp32

_VALUES_AT_ONCE = 2**24  # A rank reads its part of a tensor in pieces of about this size.


@dataclasses.dataclass
class Request:
    """A request says how to load one model."""

    shard: Callable[[nn.Module], Runtime]  # This gives the model's parameters their empty shards.
    compute_dtype: torch.dtype | None = None  # If set, encoded weights are decoded to this dtype.
    four_bit: FourBit | None = None
    encoding: Mapping[str, Any] | None = None  # This is the quantization config of files in fp8 or MXFP4.


def fill(model: Any, stored: dict[str, Source], request: Request, settings: Any) -> tuple[list[str], list[str]]:
    """Shard and fill `model`. Return the keys that the files lack, and the stored keys that the model does not use.

    `settings` is transformers' `LoadStateDictConfig`.
    """
    four_bit = request.four_bit
    model.tie_weights()
    _widen(model, settings.dtype)
    if four_bit:
        four_bit.replace_layers(model, settings.dtype)
        four_bit.take_scales(stored)
    if request.encoding:
        scales.pair(stored, request.encoding)
    sources, unused = matching.match(model, stored, settings.weight_mapping or [])
    scales.refuse_unused(unused)
    if four_bit:
        four_bit.take_sources(sources)
    if settings.ignore_mismatched_sizes:
        state = model.state_dict()
        sources = {k: s for k, s in sources.items() if isinstance(s, Conversion) or tuple(s.shape) == state[k].shape}
    _untie_what_differs(model, sources)
    if request.encoding and not request.encoding.get("dequantize"):
        _keep_encoded(model, sources, request.compute_dtype)
    runtime = request.shard(model.eval())
    group = CheckpointGroup(runtime, "loading pretrained weights")
    filled = set[int]()
    with runtime.writing("load", "loading pretrained weights"), compat.tensors.plain_ops():
        group.each(lambda: _fill(model, sources, filled))
    if four_bit:
        filled |= four_bit.fill(model, group, functools.partial(matching.values_of, model))
    return _initialize_the_rest(model, filled), unused


def _keep_encoded(model: Any, sources: dict[str, Any], dtype: torch.dtype | None) -> None:
    """Put an encoded weight in the place of each parameter that is stored as one, unless that is tied to another."""
    state = model.state_dict(keep_vars=True)
    ties = names.ties(state)
    for key in sources.keys() - ties.keys() - set(ties.values()):
        scaled = scales.as_scaled(key, sources[key])
        if scaled and isinstance(state[key], nn.Parameter) and scaled.shape == state[key].shape:
            owner, _, attribute = key.rpartition(".")
            setattr(model.get_submodule(owner), attribute, scaled.empty_parameter(dtype or state[key].dtype))
            sources[key] = scaled
    training.check_at_first_step(model)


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


def _widen(model: Any, dtype: torch.dtype) -> None:
    """Convert to float32 the parts that the architecture wants kept in float32."""
    patterns = [as_pattern(text) for text in listed_as_fp32(model, dtype)]
    for key, value in model.state_dict(keep_vars=True).items():
        if value.is_floating_point() and any(pattern.search(key) for pattern in patterns):
            value.data = value.data.float()


def _untie_what_differs(model: Any, sources: dict[str, Any]) -> None:
    """Untie two weights that the config ties, if the files hold different values for them, as transformers does."""
    for key, first in names.ties(model.state_dict(keep_vars=True)).items():
        both = [sources.get(key), sources.get(first)]
        if all(isinstance(source, Source) for source in both) and not torch.equal(*(s[...] for s in both)):  # type: ignore[index]
            owner, _, attribute = key.rpartition(".")
            setattr(model.get_submodule(owner), attribute, copy.deepcopy(model.get_parameter(key)))
            model.all_tied_weights_keys.pop(key, None)


def _fill(model: Any, sources: dict[str, Any], filled: set[int]) -> None:
    state = model.state_dict(keep_vars=True)
    while sources:
        values = matching.values_of(model, *sources.popitem())
        while values:
            key, value = values.popitem()
            if isinstance(target := state[key], Encoded):
                _copy_rows(key, value.codes, target.codes)
                _copy_rows(key, value.scales, target.scales)
            else:
                _copy_rows(key, value, target)
            filled.add(id(state[key]))
            del value


def _copy_rows(key: str, source: Source, target: Tensor) -> None:
    if tuple(source.shape) != target.shape:
        raise CheckpointError(
            f"{key} has shape {list(source.shape)} in the files, and {list(target.shape)} in the model. "
            "To initialize it anew, pass ignore_mismatched_sizes=True."
        )
    if covers_shard(target):
        note_loaded(shard_of(target))
    for offsets, block in local_part(target).blocks.items():
        if not block.ndim:
            block.copy_(source[...])
        elif block.numel():
            others = [slice(start, start + size) for start, size in zip(offsets[1:], block.shape[1:])]
            start = offsets[0]
            for piece in block.split(max(_VALUES_AT_ONCE // math.prod(source.shape[1:]), 1)):
                piece.copy_(source[(slice(start, start + len(piece)), *others)])
                start += len(piece)
