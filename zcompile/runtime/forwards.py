"""Wraps the `forward` of one module, leaving its class alone."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

from torch import nn


def wrap(module: nn.Module, slot: str, around: Callable[[Any, Callable[..., Any], Any, Any], Any]) -> None:
    """`around` takes the module, the inner method, and the arguments.

    The inner method lies in the attribute `slot`, not in a closure, so that a deep copy calls its own.
    """
    if slot in vars(module):
        return
    vars(module)[slot] = module.forward if "forward" in vars(module) else None

    @functools.wraps(type(module).forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return around(self, inner(self, slot), args, kwargs)

    module.forward = types.MethodType(forward, module)  # type: ignore[method-assign]


def inner(module: nn.Module, slot: str) -> Callable[..., Any]:
    found = getattr(module, slot)
    return functools.partial(type(module).forward, module) if found is None else found
