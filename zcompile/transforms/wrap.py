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
# This maps each wrapper to its *slot*, the attribute of the module that holds the method that it wraps.
_slots: weakref.WeakKeyDictionary[Callable[..., Any], str] = weakref.WeakKeyDictionary()


def wrap(module: nn.Module, slot: str, around: Around, name: str = "forward") -> None:
    """Wrap the method `name` of `module`, so that a call runs `around(module, inner method, args, kwargs)`.

    The inner method is stored in the attribute `slot`, not in a closure, so that a deep copy of the module calls its
    own inner method. A second call with the same `slot` does nothing, unless other code has replaced the method since.
    The method is then wrapped again, because the replacement may or may not call the first wrapper.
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
    # Accelerate removes its own wrapper by following `__wrapped__`, which would remove this wrapper too.
    vars(method)["__signature__"] = inspect.signature(vars(method).pop("__wrapped__"))
    _slots[method] = slot
    vars(module)[name] = types.MethodType(method, module)


@functools.cache
def _only_inlined(code: types.CodeType) -> types.CodeType:
    """Return a copy of `code` in which Dynamo never starts a graph.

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
