"""Shards a model as `torch.compile` wraps it. The backend itself is called too late for that."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from zcompile import compat, compiler
from zcompile.backend import ddp, regions
from zcompile.backend.compile import compiler_name, zero3
from zcompile.optim.step import watch_optimizers
from zcompile.sharding.module_state import model_of
from zcompile.sharding.shard import shard


def install() -> None:
    register_module_module_registration_hook(_shard_on_compile)
    compat.dynamo.register_backend("zero3", zero3)
    compat.wrapper.on_disabled_compile(zero3, _shard_without_compiling)


def _shard_without_compiling(target: Any, options: dict[str, Any]) -> Any:
    """Under `disable=True` or TORCHDYNAMO_DISABLE, a model is sharded all the same, and runs eagerly."""
    owner = getattr(target, "__self__", None)  # `Module.compile` passes a method.
    if isinstance(target, nn.Module):
        wrapper = compiler.disable(shard(compat.dynamo.unwrap_compiled(target), **options))
        ddp.add_attributes(wrapper, target)  # type: ignore[arg-type]
        return wrapper
    if isinstance(owner, nn.Module):
        shard(owner, **options)
    watch_optimizers()
    return target


def _shard_on_compile(wrapper: nn.Module, name: str, module: nn.Module | None) -> None:
    """`torch.compile` registers the model as a child of its wrapper."""
    if compiler.is_compiling() or module is None:
        return
    backend, arguments = compat.frames.compile_call(wrapper, name) or (None, {})
    if backend is zero3:
        compiler_name(arguments.get("options") or {}, [], arguments.get("mode"))
        shard(module, **arguments.get("options") or {})
        context, model = compat.frames.compile_context(wrapper), model_of(compat.dynamo.unwrap_compiled(module))
        compat.wrapper.allow_side_effects_in_checkpoints(context)
        if model:  # a graph with no weights, such as the loss's, could not tell
            arguments["options"] = {"compiler": model.options.compiler} | (arguments.get("options") or {})
        ddp.add_attributes(wrapper, module)
        if (arguments.get("options") or {}).get("compiler", "inductor") is None:
            compat.wrapper.replace_forward(wrapper, lambda model, *_: model.__call__)
        elif model and model.options.regions and not compat.wrapper.asks_for_one_graph(context):
            compat.wrapper.replace_forward(wrapper, _by_regions)


def _by_regions(model: nn.Module, context: Any, whole: Callable[..., Any]) -> Callable[..., Any]:
    return regions.split(model, functools.partial(compat.wrapper.compile_shared, context), whole)
