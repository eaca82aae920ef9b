"""This module writes the line that is logged when a model has been sharded."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import nn

from zcompile.runtime.state import ModelState


def summary(root: nn.Module, model: ModelState) -> str:
    """Say how many parameters `root` has, how many ranks share them, and in which dtypes they are used."""
    params = list(root.parameters())
    total = sum(_count(param) for param in params if not nn.parameter.is_lazy(param))
    replicas = model.comm.replicate_group.world
    ranks = f"{model.comm.world} rank{'s' if model.comm.world > 1 else ''}"
    if replicas > 1:
        ranks += f" in each of {replicas} replicas"
    precision = f"stored in {_names(param.dtype for param in params)}" if params else "with nothing to store"
    if model.options.param_dtype:
        precision += f" and computed in {_names([model.options.param_dtype])}"
    return f"zcompile sharded {type(root).__name__}: {total:,} parameters over {ranks}, {precision}."


def _count(param: nn.Parameter) -> int:
    """Return the number of values in `param`. A 4-bit weight of bitsandbytes packs two into each byte."""
    return math.prod(getattr(getattr(param, "quant_state", None), "shape", None) or param.shape)


def _names(dtypes: Iterable[torch.dtype]) -> str:
    return ", ".join(sorted({str(dtype).removeprefix("torch.") for dtype in dtypes}))
