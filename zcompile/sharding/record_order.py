"""This module records the order in which modules use their parameters, so that the eager path can prefetch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from zcompile import compat, compiler
from zcompile.runtime.context import runtime_of
from zcompile.tensor.subclass import weight_of
from zcompile.transforms.param_dtype import narrow_for_recomputation


@compiler.enable(min_version="2.7.0")
def iter_params(module: nn.Module) -> Iterator[nn.Parameter]:
    return (param for param in compat.modules.own_parameters(module).values() if param is not None)


@compiler.enable(min_version="2.7.0")
def record_module(module: nn.Module, args: Any = ()) -> None:
    """Prefetch for `module`, as a forward pre-hook.

    While Dynamo traces, this hook does nothing, because a compiled graph prefetches by its own schedule.
    """
    if not compiler.is_compiling():
        _record(module)


@compat.dynamo.never_traced
def _record(module: nn.Module) -> None:
    # Only the first weight's group is used here. A module with several groups is too large to gather on entry, so its
    # later groups are gathered as they are read.
    for param in compat.modules.own_parameters(module).values():
        if weight := weight_of(param):
            model = weight.model
            model.grads.note_forward()
            if model.narrowing:
                narrow_for_recomputation(model)
            weight.group.watched = compat.modules.has_backward_hooks(module)
            precision = (model.narrowed > 0, compat.tensors.autocast_dtype(weight.comm.device))
            return runtime_of(weight).before_module(weight.group, precision)
