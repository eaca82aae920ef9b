"""Models from and to Hugging Face's formats. Its libraries are imported only for a call that needs them."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zcompile import compiler
from zcompile.checkpoint.group import Crew, crew_team
from zcompile.integrations.hf import adapters
from zcompile.options import parse_dtype


def from_pretrained(
    name: str | os.PathLike[str], *, model_class: Any = None, config: Any = None,
    dtype: torch.dtype | str | None = None, revision: str | None = None, **options: Any,
) -> Any:  # fmt: skip
    """A sharded Hugging Face model, in evaluation mode, of which each rank has read only its own rows.

    `name` is a model on the Hub or a folder. `model_class` and `config` replace the stored ones. `dtype` is by default
    the stored one, or float32 under `param_dtype`. The other options are those of `zcompile.shard`.
    """
    if not importlib.util.find_spec("transformers"):
        raise ModuleNotFoundError("zcompile.from_pretrained needs transformers: pip install 'zcompile[hf]'")
    from zcompile.integrations.hf import pretrained

    return pretrained.load(os.fspath(name), model_class, config, dtype, revision, options)


@compiler.disable
def export(
    model: nn.Module, folder: str | os.PathLike[str], *, dtype: torch.dtype | str | None = None,
    trainable_only: bool = False,
) -> Path:  # fmt: skip
    """Write whole weights to `folder` as safetensors, one at a time, with a Hugging Face model's config.

    Of a PEFT model it writes the adapters alone. All ranks call this together, and the first one writes.
    `dtype` is what floating-point tensors are cast to.
    """
    cast, crew = parse_dtype("dtype", dtype), Crew(crew_team(model), "exporting a model")
    return adapters.export(crew, model, Path(folder), cast, trainable_only)
