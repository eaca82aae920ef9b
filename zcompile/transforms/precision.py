"""This module decides which modules mixed precision leaves in float32, as for the option `fp32_modules`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from zcompile import compat
from zcompile.options import Options
from zcompile.tensor.subclass import weight_of
from zcompile.transforms import selection, wrap

_LOW = (torch.bfloat16, torch.float16)
FLOATS = (*_LOW, torch.float32)
_PRODUCTS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def _is_transformers_linear(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def needs_one_dtype(module: nn.Module) -> bool:
    """Say whether `module` is a layer that raises if its input and its parameters differ in dtype."""
    return isinstance(module, (*_PRODUCTS, nn.LayerNorm, nn.GroupNorm)) or _is_transformers_linear(module)


def mark_cast_by_autocast(root: nn.Module) -> None:
    """Mark the weights that autocast will cast to 16 bits.

    On the eager path, a weight is gathered before its module runs, so only the module's class can predict the cast. All
    ranks make the same prediction. A wrong prediction costs a second gather, and changes no result.
    """
    forwards = {layer.forward for layer in _PRODUCTS}
    verdicts: dict[Any, bool] = {}
    for module in root.modules():
        is_product = type(module).forward in forwards or _is_transformers_linear(module)
        for weight in filter(None, map(weight_of, compat.modules.own_parameters(module).values())):
            verdicts[weight] = is_product and verdicts.get(weight, True)
    for weight, verdict in verdicts.items():
        weight.cast_by_autocast = verdict


def run_under_autocast(root: nn.Module, device_type: str, dtype: torch.dtype) -> None:
    def forward(module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with torch.autocast(device_type, dtype):
            return inner(*args, **kwargs)

    compat.dynamo.only_inlined(forward.__code__)
    wrap.wrap(root, "_forward_inside_autocast", forward)


def listed_as_fp32(root: nn.Module, dtype: torch.dtype | None) -> set[str]:
    """Return the name patterns that a Hugging Face model wants kept in float32 when the rest is in `dtype`."""
    lists = ["_keep_in_fp32_modules_strict", *["_keep_in_fp32_modules"] * (dtype == torch.float16)]
    return {item for module in root.modules() for key in lists for item in getattr(module, key, None) or ()}


def keep_in_fp32(root: nn.Module, prefix: str, options: Options, device_type: str) -> None:
    """Keep the weights of `fp32_modules` from being rounded, and run those modules in float32 without autocast."""

    def forward(module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        args, kwargs = compat.tensors.map_tensors(_widened, (args, kwargs))
        with torch.autocast(device_type, enabled=False):
            return inner(*args, **kwargs)

    compat.dynamo.only_inlined(forward.__code__)
    for name, module in root.named_modules(prefix=prefix):
        if any(selection.matches(pattern, name, module) for pattern in options.fp32_modules or ()):
            for weight in filter(None, map(weight_of, module.parameters())):
                weight.configure(exact=True)
            for callable_part in _callable_parts(module):
                wrap.wrap(callable_part, "_forward_inside_fp32", forward)


def _callable_parts(module: nn.Module) -> list[nn.Module]:
    """Return `module`, or the members that stand for it if it is a container that is never called."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return [part for child in module.children() for part in _callable_parts(child)]
    return [module]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _LOW else tensor
