"""`zcompile.from_pretrained`. It imports transformers only when it is called."""

from __future__ import annotations

import importlib.util
import os
from typing import Any

import torch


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
    from zcompile.integrations import pretrained

    return pretrained.load(os.fspath(name), model_class, config, dtype, revision, options)
