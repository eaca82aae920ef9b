"""What regions need of a Hugging Face model, which is known by its attributes.

Each layer has its own place in a KV cache, so a block that is given one would have its own graph. Such a block runs
eagerly, and training makes no cache unless the caller asks for one.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from zcompile import compat
from zcompile.errors import ShardingError

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class NoCacheError(ShardingError, AttributeError):
    """An AttributeError too, so that code which only probes the outputs passes over it."""


class NoCache:
    """Takes the cache's place among the outputs. None would be accepted as an empty cache, and change the result."""

    def __getattr__(self, name: str) -> Any:
        raise NoCacheError(
            "A compiled model makes no KV cache while gradients are on, unless it is asked to. "
            "Pass use_cache=True to the call whose cache you need."
        )


def unless_cached(compiled: Callable[..., Any]) -> Callable[..., Any]:
    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        cached = any(map(_is_cache, map(type, (*args, *kwargs.values()))))
        return (compat.call_module if cached else compiled)(module, *args, **kwargs)

    return call


@functools.cache
def _is_cache(kind: type) -> bool:
    return any(base.__name__.endswith("Cache") for base in kind.__mro__)


def calls(root: nn.Module, regions: Collection[nn.Module], compile: Any) -> dict[nn.Module, Callable[..., Any]]:
    """For the library's models inside `root`: they make no cache by default, and compile their loss."""
    found: dict[nn.Module, Callable[..., Any]] = {}
    for module in root.modules():
        if module in regions or not hasattr(type(module), "loss_function") or compat.is_compiled(module):
            continue
        names, call = list(inspect.signature(module.forward).parameters), compat.call_module
        if "labels" in names:
            call = functools.partial(_with_compiled_loss, functools.cache(compile))
        # Another's model might use the cache of the one inside it, and must then find a `NoCache` there.
        loops = any(block in regions for part in module.children() for block in part.children())
        if "use_cache" in names and (loops or type(module).forward.__module__.startswith("transformers.")):
            call = functools.partial(_without_default_cache, names, call)
        found[module] = call
    return found


def _without_default_cache(names: list[str], call: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(names, args)) | kwargs
    asked = any(given.get(name) is not None for name in ("use_cache", *_CACHE_NAMES))
    default = getattr(model.config, "use_cache", False) and torch.is_grad_enabled()
    as_tuple = given.get("return_dict", getattr(model.config, "return_dict", True)) is False
    # Without a cache the library would take these for packed sequences, and mask them apart.
    may_be_packed = given.get("position_ids") is not None and given.get("attention_mask") is None
    if asked or as_tuple or may_be_packed or not default or "use_cache" in names[: len(args)]:
        return call(model, *args, **kwargs)
    output = call(model, *args, **kwargs | {"use_cache": False})
    fields = getattr(output, "__dataclass_fields__", {})
    if name := next((name for name in _CACHE_NAMES if name in fields), None):
        return type(output)(**dict(output) | {name: NoCache()})
    return output


def _with_compiled_loss(compile: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The library's own loss, which would otherwise hold the logits several times over, in float32."""
    if "_loss_function" in vars(model) or not getattr(model, "loss_type", None):
        return compat.call_module(model, *args, **kwargs)
    vars(model)["_loss_function"] = compile(model.loss_function, 1)
    try:
        return compat.call_module(model, *args, **kwargs)
    finally:
        vars(model).pop("_loss_function", None)
