"""This module runs a compiled model as plain Python around its compiled regions.

The *wrapper* is the module that `torch.compile` returned. A region runs compiled only within a call of the wrapper, so
calling the model itself stays eager. The exception is an activation checkpoint's recomputation, which comes later, from
the backward pass. It must run compiled if its forward pass did, and eagerly if not, because compiled code draws
different random numbers and saves different tensors.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from zcompile import compat, compiler
from zcompile.backend import captured_outputs, eager, hugging_face
from zcompile.sharding.module_state import module_state_of
from zcompile.transforms import activations, param_dtype
from zcompile.transforms.blocks import find_regions

Compile = Callable[..., Callable[..., Any]]


@dataclass
class _Call:
    """This is one call of a wrapper."""

    entries: dict[_Entry, Callable[..., Any]]  # It maps a module's entry to the function to run in place of the module.
    kept_eager: set[_Entry] = field(default_factory=set)
    forked: bool = False


class _Thread(threading.local):
    call: _Call | None = None


_thread = _Thread()
# For each recent call of a wrapper, this holds the sequence numbers of the autograd nodes that the call made, and the
# regions that the user forced to run eagerly.
_spans: deque[tuple[range, tuple[_Entry, ...]]] = deque(maxlen=4096)


class _Entry:
    """This class replaces a module's call, and decides each time whether the module runs compiled or eagerly."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)
        self._latest: Callable[..., Any] | None = None
        self._trained_eagerly = False

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """Leave the entry out of a copy or a pickle of the module, where it would call the original module."""
        return type(None), ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = None if compiler.is_compiling() else self._choose()
        return (call or compat.modules.call_module)(self._module(), *args, **kwargs)

    def _choose(self) -> Callable[..., Any] | None:
        if (call := _thread.call) and self in call.entries:
            if not compat.dynamo.is_forced_eager():
                self._latest = call.entries[self]
                return self._latest
            call.kept_eager.add(self)
        elif compat.autograd.in_backward():
            if state := module_state_of(self._module()):  # type: ignore[arg-type]
                param_dtype.narrow_for_recomputation(state.model)
            return self._latest if not self._trained_eagerly or self._ran_compiled() else None
        self._trained_eagerly |= torch.is_grad_enabled() or self._module().training  # type: ignore[union-attr]
        return None

    def _ran_compiled(self) -> bool:
        node = compat.autograd.running_node_number()
        return any(node in nodes and self not in kept_eager for nodes, kept_eager in _spans)


def split(root: nn.Module, compile: Compile, one_graph: Callable[..., Any]) -> Callable[..., Any]:
    """Return the wrapper's `forward`, which runs `root` with each region compiled separately.

    `compile` compiles a function with the user's arguments to `torch.compile`. `one_graph` runs all of `root` compiled
    as a whole, and is used if `root` has no regions or a region turns out to be forked (see `is_forked`).
    """
    regions = find_regions(root)
    if not regions:
        return one_graph
    counts = Counter(regions.values())
    has_router = captured_outputs.has_router(root)
    compiled = {kind: _compile_region(compile, kind, count) for kind, count in counts.items()}
    calls = {module: compiled[kind] for module, kind in regions.items()} | hugging_face.calls(root, regions, compile)
    captures = {module: captured_outputs.Captures(module) for module in regions if has_router}
    calls |= {module: functools.partial(found.capturing, calls[module]) for module, found in captures.items()}
    calls |= {module: _with_activations(calls[module]) for module in regions if activations.is_managed(module)}
    calls |= {module: functools.partial(found.replacing_hooks, calls[module]) for module, found in captures.items()}
    entries = {_entry_of(module): call for module, call in calls.items()}
    forks = False

    @functools.wraps(type(root).forward)
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        nonlocal forks
        if compiler.is_compiling():
            return module(*args, **kwargs)
        if forks:
            return one_graph(*args, **kwargs)
        outer = _thread.call
        first = compat.autograd.next_node_number()
        call = _thread.call = _Call(outer.entries | entries if outer else entries)
        try:
            return module(*args, **kwargs)
        finally:
            _thread.call = outer
            forks = call.forked
            if span := range(first, compat.autograd.next_node_number()):
                _spans.append((span, tuple(call.kept_eager)))

    return functools.partial(forward, root)


def _compile_region(compile: Compile, kind: Any, count: int) -> Callable[..., Any]:
    frame = _frame(kind)
    return hugging_face.unless_cached(eager.watched(frame.__code__.co_name, compile(frame, count)))


def _with_activations(compiled: Callable[..., Any]) -> Callable[..., Any]:
    return lambda module, /, *args, **kwargs: activations.call(
        module, functools.partial(compiled, module), args, kwargs
    )


def is_forked(graph_module: fx.GraphModule) -> bool:
    """Say whether the graph is *forked*: it is a region's graph, and returns several floating-point tensors.

    The model might use only some of those results, and a compiled backward pass would take zeros as the gradients of
    the rest. That gives an unused weight a gradient, and can give NaN. Captured outputs do not count: the
    block's own result is computed from them, and `late_weights.py` covers a loss that uses them alone.
    """
    results = map(compat.dynamo.traced_value, graph_module.graph.output_node().all_input_nodes)
    floats = [result for result in results if isinstance(result, Tensor) and result.is_floating_point()]
    return len(floats) > 1 + captured_outputs.thread.extra_results and compat.dynamo.is_whole_module_call(graph_module)


def run_forked(name: str, uncompiled: Callable[..., Any], *args: Any) -> Any:
    """Run a forked graph eagerly, and have the wrapper capture the model as one graph from its next call on."""
    if _thread.call:
        _thread.call.forked = True
    reason = "it returns several floating-point tensors. From its next call on, the model is compiled as one graph"
    return eager.run(name, reason, uncompiled, *args)


def _entry_of(module: nn.Module) -> _Entry:
    entry = compat.modules.replaced_call(module)
    if not isinstance(entry, _Entry):
        compat.modules.replace_call(module, entry := _Entry(module))
    return entry


@functools.cache
def _frame(kind: Any) -> Callable[..., Any]:
    """Return a function with its own code object for this kind of region.

    Dynamo keeps its graphs, its count of recompilations and its record of dynamic shapes for each code object.
    """
    return compat.dynamo.own_copy(
        compat.modules.call_module, kind[0][0].rpartition(".")[2], _frame.cache_info().currsize
    )
