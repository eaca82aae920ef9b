"""This module prepares bitsandbytes' 4-bit layers for the sharding of their weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from zcompile import compat
from zcompile.errors import ShardingError
from zcompile.runtime.context import Runtime
from zcompile.sharding import broadcast
from zcompile.tensor import packed
from zcompile.tensor.subclass import weight_of
from zcompile.transforms import wrap


def prepare_layer(module: Any, weight: Any) -> None:
    """Do now what the layer's first forward pass would do: cast its bias and pack its weight.

    After sharding, these would be writes that need all ranks, but one rank may run that forward pass alone.
    """
    if weight is None or not packed.is_4bit(weight) or weight_of(weight):
        return
    if getattr(weight.quant_state, "packing_format_for_cpu", False):
        module.state_dict()  # This undoes the CPU packing.
    module.support_avx512bf16_for_cpu = False
    if not weight.bnb_quantized and not weight.is_meta:
        weight.to(weight.device)  # This quantizes the weight, as the move to a GPU would have.
    bias = getattr(module, "bias", None)
    dtype = getattr(module, "compute_dtype", None)
    if bias is not None and dtype not in (None, bias.dtype):
        bias.data = bias.data.to(dtype)
    wrap.wrap(module, "_load_inside_four_bit", _load_scales, compat.modules.LOAD_STATE)


def check(name: str, weight: Any) -> None:
    if weight.is_meta and not weight.bnb_quantized:
        raise ShardingError(
            f"{name} is a 4-bit weight with no values. Load it with zcompile.from_pretrained(quantization_config=...)."
        )


def share_constants(runtime: Runtime, weight: Any) -> None:
    """Give all ranks the first rank's small quantization constants, which stay unsharded."""
    for state in (state for state, _ in packed.places(weight).values()):
        for name in ("code", "offset"):
            if (value := getattr(state, name)) is not None:
                setattr(state, name, broadcast.from_first_rank(runtime, value))


def _load_scales(module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
    """Load the scales too, which the layer saves under keys that it cannot load itself."""
    state = args[0]
    weight = compat.modules.own_parameters(module)["weight"]
    prefix = f"{args[1]}weight."
    saved = {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}
    if saved:
        ours = weight.quant_state
        with torch.no_grad():
            for name, part in packed.parts(weight).items():
                part.copy_(saved[name])
        theirs = type(ours).from_dict(saved, weight.device)
        ours.code = theirs.code
        ours.offset = theirs.offset
        ours.quant_type = theirs.quant_type
    inner(*args, **kwargs)
