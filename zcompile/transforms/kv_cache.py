"""This module turns off the KV cache that a Hugging Face model makes by default, even in training.

A block that is given a cache cannot share a graph with other blocks, be recomputed, or run on a slice of the tokens.
Where any of these is needed, a call makes no cache unless the caller asks for one. Caches are recognized by the names
of their classes and arguments.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from zcompile import compiler
from zcompile.errors import ShardingError

_NAMES = ("cache", "past_key_values", "cache_params")
_BUILTINS = (tuple, list, dict, set, str, int, float, slice, type(None))


class NoCacheError(ShardingError, AttributeError):
    """This error reports a use of a `NoCache`. It is also an AttributeError, so that `hasattr` does not raise it."""


class NoCache:
    """This class takes the cache's place among the outputs, and raises when it is used.

    If the output were None, a later call would accept it as an empty cache, and silently compute a different result.
    """

    def __getattr__(self, name: str) -> Any:
        raise NoCacheError(
            "This call made no KV cache, since it was not asked to. Pass use_cache=True to the call whose cache you "
            "need."
        )


def has_cache(values: Iterable[Any]) -> bool:
    if compiler.is_compiling():  # Dynamo cannot walk the bases of a builtin, nor in torch 2.11 read its name.
        return any(type(value).__name__.endswith("Cache") for value in values if not isinstance(value, _BUILTINS))
    return any(map(_is_cache, map(type, values)))


@functools.cache
def _is_cache(kind: type) -> bool:
    return any(base.__name__.endswith("Cache") for base in kind.__mro__)


def is_library_model(module: nn.Module) -> bool:
    return hasattr(type(module), "loss_function")


def argument_names(module: nn.Module) -> list[str]:
    return list(inspect.signature(module.forward).parameters)


def makes_cache(model: nn.Module, blocks: Collection[nn.Module]) -> bool:
    """Say whether to turn this model's default cache off.

    The answer is yes for a model that loops over the blocks, and for any model whose `forward` is transformers' own. A
    user's model around those is left alone: it may use its inner model's cache, and must then find a `NoCache`.
    """
    loops = any(block in blocks for part in model.children() for block in part.children())
    ours = type(model).forward.__module__.startswith("transformers.")
    return is_library_model(model) and "use_cache" in argument_names(model) and (loops or ours)


def is_asked_for(given: Mapping[str, Any]) -> bool:
    return bool(given.get("use_cache")) or any(given.get(name) is not None for name in _NAMES)


def without_default(
    names: list[str], model: Any, call: Callable[..., Any], args: Any, kwargs: dict[str, Any], insist: bool = True
) -> Any:
    """Run `call(*args, **kwargs)` with no KV cache, unless the caller asks for one.

    `names` are the names of the model's arguments. Without `insist`, the cache stays on if turning it off takes more
    than `use_cache=False`, which is so for a call that returns a tuple or has `position_ids` but no mask.
    """
    given = dict(zip(names, args)) | kwargs
    default = getattr(model.config, "use_cache", False) and given.get("use_cache") is None
    as_tuple = given.get("return_dict", getattr(model.config, "return_dict", True)) is False
    changes: dict[str, Any] = {"use_cache": False} | ({"return_dict": True} if as_tuple else {})
    # With neither a cache nor a mask, transformers would read `position_ids` as marking packed sequences, and would
    # stop attention between those sequences.
    may_be_packed = given.get("position_ids") is not None and given.get("attention_mask") is None
    # With gradient checkpointing the model makes no cache anyway.
    checkpoints = model.training and getattr(model.base_model, "gradient_checkpointing", False)
    if not default or is_asked_for(given) or ((as_tuple or may_be_packed) and not insist):
        return call(*args, **kwargs)
    if may_be_packed and not (checkpoints and torch.is_grad_enabled()):
        tokens = given["inputs_embeds"] if given.get("input_ids") is None else given["input_ids"]
        changes["attention_mask"] = torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
    args = [changes.pop(name, value) for name, value in zip(names, args)] + list(args[len(names) :])
    output = call(*args, **kwargs | changes)
    fields = getattr(output, "__dataclass_fields__", {})
    if name := next((name for name in _NAMES if name in fields), None):
        output = type(output)(**dict(output) | {name: NoCache()})
    return output.to_tuple() if as_tuple else output
