"""This module adapts regions to Hugging Face models, which it recognizes by their attributes.

Each layer has its own index in a KV cache, so each block that is given a cache would need a separate graph. Such a
block runs eagerly instead. To keep training compiled, a model makes no cache there unless the caller asks for one.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from zcompile import compat
from zcompile.backend import eager
from zcompile.runtime.context import runtime_of
from zcompile.tensor.subclass import weight_of
from zcompile.transforms import kv_cache


def unless_cached(compiled: Callable[..., Any]) -> Callable[..., Any]:
    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not kv_cache.has_cache((*args, *kwargs.values())):
            return compiled(module, *args, **kwargs)
        reason = "it is given a KV cache, with which each layer would need a separate graph"
        return eager.run(type(module).__name__, reason, compat.modules.call_module, module, *args, **kwargs)

    return call


def calls(root: nn.Module, regions: Collection[nn.Module], compile: Any) -> dict[nn.Module, Callable[..., Any]]:
    """Return a replacement for the call of each Hugging Face model in `root`.

    The replacement compiles the model's loss function, and makes no KV cache by default while gradients are enabled.
    """
    found: dict[nn.Module, Callable[..., Any]] = {}
    for module in root.modules():
        if module in regions or not kv_cache.is_library_model(module) or compat.dynamo.is_compiled(module):
            continue
        names = kv_cache.argument_names(module)
        call = compat.modules.call_module
        if "labels" in names:
            call = functools.partial(_with_compiled_loss, functools.cache(compile))
        if kv_cache.makes_cache(module, regions):
            call = functools.partial(_without_default_cache, names, call)
        found[module] = call
    return found


def _without_default_cache(names: list[str], call: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return call(model, *args, **kwargs)
    return kv_cache.without_default(names, model, functools.partial(call, model), args, kwargs, insist=False)


def _with_compiled_loss(compile: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call the model with its loss function compiled. An eager loss holds several float32 copies of the logits."""
    if "_loss_function" in vars(model) or not getattr(model, "loss_type", None):
        return compat.modules.call_module(model, *args, **kwargs)
    vars(model)["_loss_function"] = compile(model.loss_function, 1)
    weight = weight_of(next(model.parameters(), None))
    fused = runtime_of(weight).recorder.fused_loss if weight and weight.model.options.compiler == "inductor" else None
    try:
        with (fused or contextlib.nullcontext)():
            return compat.modules.call_module(model, *args, **kwargs)
    finally:
        vars(model).pop("_loss_function", None)
