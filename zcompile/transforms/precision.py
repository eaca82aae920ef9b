"""`param_dtype` is autocast over weights that travel in that dtype, so parameters keep their true one."""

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


def run_under_autocast(root: nn.Module, device_type: str, dtype: torch.dtype | None) -> None:
    def forward(module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with torch.autocast(device_type, dtype):
            return inner(*args, **kwargs)

    compat.only_inlined(forward.__code__)
    if dtype in _LOW:
        wrap.wrap(root, "_forward_inside_autocast", forward)


def narrow_experts(root: nn.Module, prefix: str, options: Options, device_type: str) -> None:
    """transformers multiplies stacked experts in their own dtype, which autocast does not cover. Show it casts."""

    def forward(module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not torch.is_autocast_enabled(device_type):
            return inner(*args, **kwargs)
        dtype = torch.get_autocast_dtype(device_type)
        casts = [
            param.to(dtype) if param.ndim == 3 and param.dtype == torch.float32 else param
            for param in module.parameters()
        ]
        with compat.with_parameters(module, casts):
            return inner(*args, **kwargs)

    compat.only_inlined(forward.__code__)
    for name, module in root.named_modules(prefix=prefix) if options.param_dtype in _LOW else ():
        stacked = any(weight_of(param) and param.ndim == 3 for param in module.parameters(recurse=False))
        if (
            stacked
            and selection.holds_experts(name, module)
            and hasattr(getattr(module, "config", None), "_experts_implementation")
        ):
            wrap.wrap(module, "_forward_with_casts", forward)


def listed_as_fp32(root: nn.Module, dtype: torch.dtype | None) -> set[str]:
    """The name patterns that a Hugging Face model wants kept in float32 when the rest is in `dtype`."""
    lists = ["_keep_in_fp32_modules_strict", *["_keep_in_fp32_modules"] * (dtype == torch.float16)]
    return {item for module in root.modules() for key in lists for item in getattr(module, key, None) or ()}


def keep_in_fp32(root: nn.Module, prefix: str, options: Options, device_type: str) -> None:
    """The weights of `fp32_modules` are not rounded, and their inputs are widened."""

    def forward(module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        args, kwargs = compat.map_tensors(_widened, (args, kwargs))
        with torch.autocast(device_type, enabled=False):
            return inner(*args, **kwargs)

    compat.only_inlined(forward.__code__)
    for name, module in root.named_modules(prefix=prefix):
        if any(selection.matches(pattern, name, module) for pattern in options.fp32_modules or ()):
            for weight in filter(None, map(weight_of, module.parameters())):
                weight.exact = True
            for callable_part in _callable_parts(module):
                wrap.wrap(callable_part, "_forward_inside_fp32", forward)


def _callable_parts(module: nn.Module) -> list[nn.Module]:
    """A container is never called, so its members stand for it."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return [part for child in module.children() for part in _callable_parts(child)]
    return [module]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _LOW else tensor
