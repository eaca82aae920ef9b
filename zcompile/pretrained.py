"""This module loads models from Hugging Face's formats, and exports them.

Hugging Face's libraries are imported only when a call needs them.
"""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zcompile import compiler
from zcompile.checkpoint.group import CheckpointGroup, checkpoint_runtime
from zcompile.integrations.hf import saving
from zcompile.options import parse_dtype
from zcompile.stores import places


def from_pretrained(
    name: str | os.PathLike[str], *, model_class: Any = None, config: Any = None,
    dtype: torch.dtype | str | None = None, revision: str | None = None, quantization_config: Any = None,
    **options: Any,
) -> Any:  # fmt: skip
    """Load a Hugging Face model sharded, so that each rank reads only its own shards. All ranks call this together.

    Args:
        name: A model on the Hub, or a folder.
        model_class: The class to build in place of the stored class, such as `AutoModelForCausalLM`.
        config: Replaces the stored config.
        dtype: The weights' dtype. By default it is the stored dtype, or float32 if `param_dtype` is given.
        revision: A branch, tag or commit on the Hub.
        quantization_config: A `BitsAndBytesConfig` with `load_in_4bit`. The first rank quantizes a tensor at a time.
        **options: The options of `zcompile.shard`.

    Returns:
        The sharded model, in evaluation mode.

    Raises:
        ModuleNotFoundError: transformers is not installed.
        OSError: There is no such model.
        CheckpointError: The stored weights are damaged, do not suit the model, or are quantized in an unsupported way.
    """
    if not importlib.util.find_spec("transformers"):
        raise ModuleNotFoundError("zcompile.from_pretrained needs transformers: pip install 'zcompile[hf]'")
    from zcompile.integrations.hf import pretrained

    return pretrained.load(os.fspath(name), model_class, config, dtype, revision, quantization_config, options)


@compiler.disable
def export(
    model: nn.Module, folder: str | os.PathLike[str], *, dtype: torch.dtype | str | None = None,
    trainable_only: bool = False,
) -> Path | str:  # fmt: skip
    """Write unsharded weights as safetensors, one at a time. All ranks call this together, and the first rank writes.

    Args:
        model: A sharded model. For a Hugging Face model, `export` calls its `save_pretrained`, except under tensor
            parallelism, or with `trainable_only` and no adapters.
        folder: Where to write. It may be an fsspec URL.
        dtype: The dtype to cast floating-point tensors to.
        trainable_only: Leave out frozen parameters and buffers.

    Returns:
        The folder's `Path`, or its URL as a `str`.

    Raises:
        CheckpointError: On all ranks, if the files cannot be written or there is nothing to write.
        RankMismatchError: Other ranks are doing something else.
    """
    cast = parse_dtype("dtype", dtype)
    place = places.locate(folder)
    group = CheckpointGroup(checkpoint_runtime(model), "exporting a model")
    return places.for_user(saving.export(group, model, place, cast, trainable_only))
