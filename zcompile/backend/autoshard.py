"""This module shards a model as `torch.compile` wraps it. The backend itself is called too late for that."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from zcompile import compat, compiler
from zcompile.backend import ddp, eager, regions
from zcompile.backend.compile import compiler_name, zero3
from zcompile.optim.step import watch_optimizers
from zcompile.sharding.module_state import model_of
from zcompile.sharding.shard import shard


def install() -> None:
    register_module_module_registration_hook(_shard_on_compile)
    compat.dynamo.register_backend("zero3", zero3)
    compat.wrapper.on_disabled_compile(zero3, _shard_without_compiling)


def _shard_without_compiling(target: Any, options: dict[str, Any]) -> Any:
    """Shard a model whose `torch.compile` is switched off, by `disable=True` or TORCHDYNAMO_DISABLE.

    The model then runs eagerly.
    """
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
    """Shard `module` if it is being wrapped by `torch.compile` with this backend.

    `torch.compile` registers the model as a child of its wrapper, and so calls this module registration hook.
    """
    if not compiler.is_compiling() and module is not None:
        compat.wrapper.when_wrapped(wrapper, name, functools.partial(_shard_wrapped, module))


def _shard_wrapped(module: nn.Module, wrapper: Any) -> None:
    context, backend, arguments = compat.wrapper.compile_call(wrapper)
    if backend is not zero3:
        return
    options = arguments.get("options") or {}
    compiler_name(options, [], arguments.get("mode"))  # This refuses bad arguments before anything is sharded.
    shard(module, **options)
    model = model_of(compat.dynamo.unwrap_compiled(module))
    compat.wrapper.allow_side_effects_in_checkpoints(context)
    ddp.add_attributes(wrapper, module)
    if model is None:
        return
    # Put the model's compiler into the options, since a graph with no weights, such as the loss's, cannot look it up.
    arguments["options"] = {"compiler": model.options.compiler} | options
    if arguments["options"]["compiler"] is None:
        wrapper.forward = module.__call__
    elif not compat.wrapper.asks_for_one_graph(context):
        one_graph = eager.watched(type(module).__name__, wrapper.forward)
        compile_region = functools.partial(compat.wrapper.compile_shared, context)
        wrapper.forward = regions.split(module, compile_region, one_graph) if model.options.regions else one_graph
