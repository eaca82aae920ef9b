"""This module picks out the arguments of a block or a layer that have a value for each token."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from zcompile import compat


def by_token(
    take: Callable[[Tensor, int], Tensor], batch: int, tokens: int, names: tuple[str, ...], args: Any,
    kwargs: dict[str, Any],
) -> tuple[list[Any], dict[str, Any]]:  # fmt: skip
    """Replace each argument that is `tokens` long with `take(argument, dimension)`. Masks always keep all tokens.

    `names` are the names of `args`, as far as they are known.
    """

    def change(name: str, value: Any) -> Any:
        if type(value) is tuple or (name == "position_embeddings" and type(value) is dict):
            return compat.tensors.map_tensors(functools.partial(change, name), value)
        if not isinstance(value, Tensor) or not value.ndim or name.endswith(("mask", "bias")) or "seq_lens" in name:
            return value
        if value.ndim == 2 and len(value) not in (1, batch):  # This is a table, whose width may happen to be `tokens`.
            return value
        dim = value.ndim - (2 if value.ndim > 2 and name != "position_ids" else 1)
        return take(value, dim) if value.shape[dim] == tokens and (name or value.ndim == 3) else value

    changed = [change(names[place] if place < len(names) else "", value) for place, value in enumerate(args)]
    return changed, {name: change(name, value) for name, value in kwargs.items()}


@functools.cache
def positional_names(forward: Callable[..., Any]) -> tuple[str, ...]:
    """Return the names of the positional arguments that follow `self`."""
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return tuple(parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD)


@functools.cache
def takes_any_keyword(forward: Callable[..., Any]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in inspect.signature(forward).parameters.values())
