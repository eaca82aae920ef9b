"""This module keeps a model sharded as it grows, through torch's global hooks on registering modules and parameters."""

from __future__ import annotations

import functools

from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.nn.parameter import is_lazy

from zcompile import compat, compiler
from zcompile.errors import ShardingError
from zcompile.runtime.context import runtime_of
from zcompile.runtime.state import ParamGroup
from zcompile.sharding import apply, broadcast, four_bit, validate
from zcompile.sharding.module_state import module_state_of
from zcompile.tensor.subclass import weight_of


@functools.cache
def watch_registrations() -> None:
    register_module_module_registration_hook(_on_module)
    register_module_parameter_registration_hook(_on_parameter)


def _on_module(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if compiler.is_compiling() or child is None:
        return
    if isinstance(parent, validate.REPLICATING) and any(map(weight_of, child.parameters())):
        raise validate.replicated(parent)
    if state := module_state_of(parent):
        apply.adopt(state.model, child, f"{state.name}.{name}".lstrip("."))


def _on_parameter(module: nn.Module, name: str, param: nn.Parameter) -> None:
    if compiler.is_compiling() or not (state := module_state_of(module)) or weight_of(param) or is_lazy(param):
        return
    if name == "weight":
        four_bit.prepare_layer(module, param)
    name = f"{state.name}.{name}".lstrip(".")
    runtime = runtime_of(state.model)
    if compat.distributed.is_dtensor(param):
        raise ShardingError(f"{name} cannot be split once it is sharded. Call parallelize_module first.")
    what = f"adding parameter {name} {param.dtype}{list(param.shape)}"
    with runtime.writing(what, what, new=True):
        apply.shard_parameter(state.model, ParamGroup(), name, param, bool(broadcast.without_values(runtime, [param])))
