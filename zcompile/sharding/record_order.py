"""Records the order in which modules use their parameters, so that the eager path can prefetch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from zcompile import compat, compiler
from zcompile.runtime.context import runtime_of
from zcompile.tensor.subclass import weight_of


@compiler.enable(min_version="2.7.0")
def iter_params(module: nn.Module) -> Iterator[nn.Parameter]:
    return (param for param in compat.own_parameters(module).values() if param is not None)


@compiler.enable(min_version="2.7.0")
def record_module(module: nn.Module, args: Any = ()) -> None:
    """A forward pre-hook. Traced, it must change no Python state: the graph's own schedule does the prefetching."""
    if not compiler.is_compiling():
        _record(module)


@compiler.disable
def _record(module: nn.Module) -> None:
    # A module with several groups is too large to gather on entry: its later ones are gathered as they are read.
    for param in iter_params(module):
        if weight := weight_of(param):
            runtime = runtime_of(weight)
            runtime.agreement.note_call()
            if weight.model.called_in_no_sync != weight.model.no_sync:
                weight.model.note_call()
            weight.group.watched = compat.has_backward_hooks(module)
            precision = (weight.model.narrowed > 0, compat.autocast_dtype(weight.comm.device))
            with compat.plain_ops():
                if precision != weight.group.precision:
                    runtime.prefetcher.expect_precision(weight.group, precision)
                return runtime.prefetcher.visit(weight.group)
