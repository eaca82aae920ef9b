"""This module wraps the `forward` of one module, or another of its methods, leaving its class alone."""

from __future__ import annotations

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from zcompile import compat

Around = Callable[[Any, Callable[..., Any], Any, Any], Any]
# It has the slot of each wrapper.
_slots: weakref.WeakKeyDictionary[Callable[..., Any], str] = weakref.WeakKeyDictionary()


def wrap(module: nn.Module, slot: str, around: Around, name: str = "forward") -> None:
    """Wrap a method of `module`. `around` takes the module, the inner method, and the arguments.

    The inner method lies in the attribute `slot`, not in a closure, so that a deep copy calls its own.
    Asked again, it wraps again only if other code has replaced the method since, which may or may not call ours.
    """
    if _in_place(module, slot, name):
        return
    while slot in vars(module):
        slot += "_"
    own = name in vars(module) or not hasattr(type(module), name)
    vars(module)[slot] = getattr(module, name) if own else None

    @functools.wraps(getattr(type(module), name, None) or getattr(module, name))
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return around(self, inner(self, slot, name), args, kwargs)

    if not compat.dynamo.never_starts_a_graph(inner(module, slot, name) if own else getattr(type(module), name)):
        method.__code__ = _only_inlined(method.__code__)  # type: ignore[attr-defined]
    # Accelerate would take this wrapper off with its own, by following `__wrapped__`.
    vars(method)["__signature__"] = inspect.signature(vars(method).pop("__wrapped__"))
    _slots[method] = slot
    vars(module)[name] = types.MethodType(method, module)


@functools.cache
def _only_inlined(code: types.CodeType) -> types.CodeType:
    """Return a copy of `code` that starts no graph.

    The wrapper then runs as Python, and the graph starts in the inner method.
    """
    return compat.dynamo.only_inlined(code.replace())


def _in_place(module: nn.Module, slot: str, name: str) -> bool:
    method = vars(module).get(name)
    while isinstance(method, types.MethodType) and (found := _slots.get(method.__func__)):
        if found.rstrip("_") == slot:
            return True
        method = vars(module).get(found)
    return False


def inner(module: nn.Module, slot: str, name: str = "forward") -> Callable[..., Any]:
    found = getattr(module, slot)
    return functools.partial(getattr(type(module), name), module) if found is None else found


compat.dynamo.only_inlined(inner.__code__)
