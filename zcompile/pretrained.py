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


def from_pretrained(name: str | os.PathLike[str], *, model_class: Any = None, **arguments: Any) -> Any:
    """Load a Hugging Face model sharded, so that each rank reads only its own shards. All ranks call this together.

    Args:
        name: A model on the Hub, a folder, or the fsspec URL of a folder.
        model_class: The class to build in place of the stored class, such as `AutoModelForCausalLM`.
        **arguments: The options of `zcompile.shard`, and the arguments of transformers' `from_pretrained` other than
            those that place the model, such as `device_map`. `dtype` is by default the stored dtype, or float32 if
            `param_dtype` is given. `quantization_config` may ask for bitsandbytes' 4-bit weights, or with
            `dequantize=True` for dense weights from files in fp8 or MXFP4, which otherwise stay packed.

    Returns:
        The sharded model, in evaluation mode.

    Raises:
        ModuleNotFoundError: transformers is not installed.
        OSError: There is no such model.
        ValueError: An argument is unknown, or would place the model.
        CheckpointError: The stored weights are damaged, do not suit the model, or are quantized in an unsupported way.
    """
    if not importlib.util.find_spec("transformers"):
        raise ModuleNotFoundError("zcompile.from_pretrained needs transformers: pip install 'zcompile[hf]'")
    from zcompile.integrations.hf.loading import by_name

    return by_name.load(os.fspath(name), model_class, arguments)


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
