"""This module takes over graphs with sharded tensors that are compiled with a backend other than "zero3"."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from zcompile import compat
from zcompile.backend.compile import compile_graph, zero3
from zcompile.logs import announce
from zcompile.tensor.subclass import OtherBackendError, ShardedTensor


def install() -> None:
    ShardedTensor._on_traced = _take_over


def _take_over() -> None:
    """Change the backend of the one graph that Dynamo is tracing, because Dynamo has met a sharded tensor in it."""
    if (
        (found := compat.dynamo.backend_of_trace())
        and found.function is not zero3
        and not isinstance(found.call, _Adapter)
    ):
        announce(f'zcompile takes over graphs with sharded weights that are compiled with backend="{found.name}".')
        compat.dynamo.set_backend_of_trace(_Adapter(_compile, found.call, found.name))


class _Adapter(functools.partial[Any]):
    __name__ = "zero3"


def _compile(theirs: Callable[..., Any], name: str, graph_module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    """Compile the graph with our passes, unless the other backend runs operators unchanged and needs no help."""
    if name == "inductor":
        return compile_graph(graph_module, inputs, "inductor", None)
    try:
        return theirs(graph_module, inputs)
    except OtherBackendError:
        return compile_graph(graph_module, inputs, "aot_eager", None)
