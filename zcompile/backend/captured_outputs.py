"""This module keeps a block in one graph while transformers captures its router's logits, for the balancing loss.

transformers captures such outputs with forward hooks that read a `ContextVar`, at which Dynamo breaks the graph. Here
each of those hooks is replaced. During a block's compiled call, the replacement only appends its tensor to a list, and
so makes it a result of the graph. The original hooks get the tensors after the call.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from typing import Any

from torch import nn

from zcompile import compat

_ROUTER_LOGITS = "router_logits"
_HIDDEN_STATES = "hidden_states"


class _Thread(threading.local):
    def __init__(self) -> None:
        self.keys: tuple[str, ...] = ()  # The running block captures these kinds of output. It is empty outside one.
        self.captured: list[tuple[str, tuple[Any, ...], Any]] = []
        self.extra_results = 0  # The running block's graph may return this many tensors besides the block's result.


thread = _Thread()


class _Hook:
    def __init__(self, original: Callable[..., None]) -> None:
        closure = inspect.getclosurevars(original).nonlocals
        self.original = original
        self.key = closure["key"]
        self.index = closure["index"]

    def __call__(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if not thread.keys:
            self.original(module, args, output)
        elif self.key in thread.keys and (value := output[self.index] if type(output) is tuple else output) is not None:
            thread.captured.append((self.key, args[:1] if self.key == _HIDDEN_STATES else (), value))


def has_router(root: nn.Module) -> bool:
    return any(_ROUTER_LOGITS in (getattr(type(part), "_can_record_outputs", None) or ()) for part in root.modules())


class Captures:
    """This class holds one block's hooks, which transformers adds only when an output is first asked for."""

    def __init__(self, block: nn.Module) -> None:
        self._tables = [compat.modules.forward_hooks(module) for module in block.modules()]
        self._hooks: list[_Hook] = []
        self._keys: tuple[str, ...] = ()

    def replacing_hooks(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Replace any new hooks, and then run `call`. Recomputation must find the hooks replaced already."""
        for table in self._tables:
            for number, hook in table.items():
                if getattr(hook, "__name__", "") == "output_capturing_hook":
                    table[number] = _Hook(hook)
        self._hooks = [hook for table in self._tables for hook in table.values() if type(hook) is _Hook]
        return call(*args, **kwargs)

    def capturing(self, compiled: Callable[..., Any], block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self._hooks:
            return compiled(block, *args, **kwargs)
        # A checkpoint's second run must find the graph of its first, although nothing is asked for by then. The
        # router's logits are small, so they are captured always, and calls with and without them share a graph.
        if not compat.autograd.in_backward():
            asked = self._hooks[0].original.__globals__["_active_collector"].get() or ()
            self._keys = tuple(sorted({_ROUTER_LOGITS, *asked}))
        outer = dict(vars(thread))
        thread.keys = self._keys
        thread.captured = []
        captured = thread.captured
        thread.extra_results = sum(hook.key in self._keys and hook.key != _HIDDEN_STATES for hook in self._hooks)
        try:
            with compat.dynamo.side_effects_under_checkpoint():
                result = compiled(block, *args, **kwargs)
        finally:
            vars(thread).update(outer)
        originals = {hook.key: hook.original for hook in self._hooks}
        for key, inputs, value in captured:
            originals[key](block, inputs, value)
        return result
