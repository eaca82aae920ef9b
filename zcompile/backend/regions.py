"""Runs a compiled model as plain Python around its compiled regions.

A region is compiled only when it is called through the wrapper that `torch.compile` returned, so the model itself stays
eager. A checkpoint's recomputation comes later, from the backward pass, and must run as its forward pass did: compiled
code draws other random numbers, and saves other tensors.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from zcompile import compat, compiler
from zcompile.backend import hugging_face
from zcompile.backend.blocks import find_regions

Compile = Callable[..., Callable[..., Any]]


class _Calls(threading.local):
    inside: dict[_Entry, Callable[..., Any]] | None = None  # the wrapper's call of each module that it changes


_calls = _Calls()
_spans: deque[range] = deque(maxlen=4096)  # the autograd nodes that were made inside wrappers, by number


class _Entry:
    """Stands in for a module's call. Copies and pickles of the module leave it out."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)
        self._latest: Callable[..., Any] | None = None
        self._trained_eagerly = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = None if compiler.is_compiling() else self._choose()
        return (call or compat.call_module)(self._module(), *args, **kwargs)

    def _choose(self) -> Callable[..., Any] | None:
        if _calls.inside and (call := _calls.inside.get(self)):
            self._latest = call
            return call
        if (node := compat.running_node_number()) is not None:
            return self._latest if not self._trained_eagerly or any(node in span for span in _spans) else None
        self._trained_eagerly |= torch.is_grad_enabled() or self._module().training  # type: ignore[union-attr]
        return None


def split(root: nn.Module, compile: Compile) -> Callable[..., Any] | None:
    """The forward of the wrapper, or None if `root` has no regions. `compile` has the user's arguments."""
    regions = find_regions(root)
    if not regions:
        return None
    counts = Counter(regions.values())
    compiled = {kind: hugging_face.unless_cached(compile(_frame(kind), count)) for kind, count in counts.items()}
    calls = {module: compiled[kind] for module, kind in regions.items()} | hugging_face.calls(root, regions, compile)
    entries = {_entry_of(module): call for module, call in calls.items()}

    @functools.wraps(type(root).forward)
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if compiler.is_compiling():
            return module(*args, **kwargs)
        outer, first = _calls.inside, compat.next_node_number()
        _calls.inside = outer | entries if outer else entries
        try:
            return module(*args, **kwargs)
        finally:
            _calls.inside = outer
            if span := range(first, compat.next_node_number()):
                _spans.append(span)

    return functools.partial(forward, root)


def _entry_of(module: nn.Module) -> _Entry:
    entry = compat.replaced_call(module)
    if not isinstance(entry, _Entry):
        compat.replace_call(module, entry := _Entry(module))
    return entry


@functools.cache
def _frame(kind: Any) -> Callable[..., Any]:
    """Dynamo keeps graphs, their limit and what it has learned of shapes by code object. So each kind has its own."""
    return compat.own_copy(compat.call_module, kind[0][0].rpartition(".")[2], _frame.cache_info().currsize)
