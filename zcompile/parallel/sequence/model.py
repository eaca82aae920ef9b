"""This module wraps the `forward` of the backbone, and of each Hugging Face model that contains the backbone.

The outermost of these models decides whether a call is split.
"""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from zcompile import compiler
from zcompile.comm.topology import tp_ranks
from zcompile.options import Options
from zcompile.parallel.sequence import checks, head
from zcompile.parallel.sequence.backbone import Backbone, Pass, is_backbone
from zcompile.parallel.sequence.group import Group, marks_of
from zcompile.parallel.sequence.mixers import Mixers
from zcompile.parallel.sequence.slices import Slices
from zcompile.parallel.sequence.trial import Trials
from zcompile.runtime.context import runtime_of
from zcompile.runtime.state import ModelState
from zcompile.transforms import kv_cache, wrap


class _Thread(threading.local):
    def __init__(self) -> None:
        # This maps each group to the `Pass` of its running call, or to None if that call is not split.
        self.passes: dict[Group, Pass | None] = {}


_thread = _Thread()


def check(root: nn.Module, options: Options, ranks: int) -> None:
    if ranks % options.sequence_parallel:
        fitting = ", ".join(str(size) for size in range(1, ranks + 1) if ranks % size == 0)
        raise ValueError(
            f"sequence_parallel={options.sequence_parallel} does not divide the {ranks} ranks. Use {fitting}."
        )
    if len(tp_ranks(options.mesh)) > 1:
        raise ValueError("sequence_parallel cannot be combined with tensor parallelism. Use one or the other.")
    checks.find_mixers(checks.find_stack(root))


def install(model: ModelState, root: nn.Module) -> None:
    group = Group(model)
    (backbone, stack) = checks.find_stack(root)
    vars(backbone)["_sequence_backbone"] = Backbone(stack, Mixers())
    for module in root.modules():
        if kv_cache.is_library_model(module) and backbone in module.modules():
            vars(module).update(_sequence_group=group, _sequence_trials=Trials())
            wrap.wrap(module, "_forward_inside_split", functools.partial(_forward, kv_cache.argument_names(module)))


def _forward(names: list[str], model: Any, inner: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return (_call_eagerly if compiler.is_compiling() else _call)(names, model, inner, args, kwargs)


@compiler.disable
def _call_eagerly(*arguments: Any) -> Any:
    warnings.warn("With sequence_parallel only regions are compiled, so this model runs eagerly.", stacklevel=1)
    return _call(*arguments)


def _call(names: list[str], model: Any, inner: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    call = functools.partial(_call_in_pass, names, model, inner)
    group = model._sequence_group
    if group in _thread.passes:
        return call(args, kwargs)
    if backbone := next(filter(is_backbone, model.modules()), None):
        backbone._sequence_backbone.prepare(backbone, group)
    given = dict(zip(names, args)) | kwargs
    if (marks := _marks_if_split(group, given, model.training)) is None:
        return _with_pass(group, call, args, kwargs, None)
    slices = Slices(group, group.begin_pass(marks))
    trial = functools.partial(_with_pass, group, call, args, kwargs)
    try:
        model._sequence_trials.require_passed(model, group, "labels" in given, trial)
        args = tuple(map(slices.alike, args))
        kwargs = {name: slices.alike(value) for name, value in kwargs.items()}
        output = _with_pass(group, call, args, kwargs, current := Pass(slices))
        if current.watched_hooks:  # Only the real call shows which hooks change a tensor, so check again.
            model._sequence_trials.require_passed(model, group, "labels" in given, trial)
    except Exception as error:
        runtime_of(group.model).meetings.note_exception(type(error).__name__)
        raise
    return output


def _with_pass(group: Group, call: Callable[..., Any], args: Any, kwargs: dict[str, Any], current: Pass | None) -> Any:
    _thread.passes[group] = current
    try:
        return call(args, kwargs)
    finally:
        del _thread.passes[group]


def _call_in_pass(names: list[str], model: Any, inner: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    group = model._sequence_group
    passes = _thread.passes
    given = dict(zip(names, args)) | kwargs
    if (current := passes[group]) is None:
        return inner(*args, **kwargs)

    def split(*args: Any, **kwargs: Any) -> Any:
        as_tuple = kwargs.get("return_dict", getattr(model.config, "return_dict", True)) is False
        kwargs |= {"return_dict": True} if as_tuple else {}
        if is_backbone(model):
            output = current.run(model, inner, args, kwargs)
        elif head.can_split(model, given):
            output = head.run(current, model, inner, args, kwargs)
        else:
            output = inner(*args, **kwargs)
        return output.to_tuple() if as_tuple else output

    return (
        kv_cache.without_default(names, model, split, args, kwargs) if "use_cache" in names else split(*args, **kwargs)
    )


def _marks_if_split(group: Group, given: dict[str, Any], training: bool) -> list[int] | None:
    """Return the batch's fingerprints if this call is to be split, or else None.

    A call that is not split gives the same result but needs more memory, and exchanges nothing with the group.
    """
    if kv_cache.is_asked_for(given):
        if torch.is_grad_enabled():
            warnings.warn("sequence_parallel does not split a call that uses a KV cache.", stacklevel=1)
        return None
    marks = marks_of(given)
    if not torch.is_grad_enabled():
        return marks if group.shares(marks) else None
    if not training and group.shares(marks) is None:
        warnings.warn("In evaluation mode, sequence_parallel splits only a call that all ranks make.", stacklevel=1)
        return None
    return marks
