"""Wraps the `forward` of one module, or another of its methods, leaving its class alone."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

from torch import nn

Around = Callable[[Any, Callable[..., Any], Any, Any], Any]


def wrap(module: nn.Module, slot: str, around: Around, name: str = "forward") -> None:
    """`around` takes the module, the inner method, and the arguments.

    The inner method lies in the attribute `slot`, not in a closure, so that a deep copy calls its own.
    """
    if slot in vars(module):
        return
    own = name in vars(module) or not hasattr(type(module), name)
    vars(module)[slot] = getattr(module, name) if own else None

    @functools.wraps(getattr(type(module), name, None) or getattr(module, name))
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return around(self, inner(self, slot, name), args, kwargs)

    vars(module)[name] = types.MethodType(method, module)


def inner(module: nn.Module, slot: str, name: str = "forward") -> Callable[..., Any]:
    found = getattr(module, slot)
    return functools.partial(getattr(type(module), name), module) if found is None else found
