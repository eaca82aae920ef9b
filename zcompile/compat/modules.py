"""This module wraps private parts of `nn.Module`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


class ModuleTables(NamedTuple):
    """`ModuleTables` has the dicts in which a module and its submodules keep what their calls read."""

    state: list[dict[str, Any]]  # These hold attributes and buffers.
    parameters: list[dict[str, Any]]
    hooks: list[dict[int, Any]]  # These hold forward hooks and pre-hooks, including the global ones.
    all: list[dict[Any, Any]]  # This list starts with the tables of `state`.


def module_tables(root: nn.Module) -> ModuleTables:
    modules = list(root.modules())
    shared = torch.nn.modules.module
    state = [table for module in modules for table in (module.__dict__, module._buffers)]
    parameters = [module._parameters for module in modules]
    hooks = [table for module in modules for table in (module._forward_pre_hooks, module._forward_hooks)]
    hooks += [shared._global_forward_pre_hooks, shared._global_forward_hooks]
    others: list[dict[Any, Any]] = [
        table
        for module in modules
        for table in (module._modules, module._forward_pre_hooks_with_kwargs, module._forward_hooks_with_kwargs)
    ]
    return ModuleTables(state, parameters, hooks, [*state, *parameters, *hooks, *others])


def remove_forward_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    for key in [key for key, known in module._forward_pre_hooks.items() if known is hook]:
        del module._forward_pre_hooks[key]


def has_forward_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    return hook in module._forward_pre_hooks.values()


def children(module: nn.Module) -> list[nn.Module]:
    """Return the children, several times faster than `module.children()`. A child with two names is listed twice."""
    return [child for child in module._modules.values() if child is not None]


def has_hooks(module: nn.Module) -> bool:
    return any(vars(module)[table] for table in _HOOK_TABLES)


def without_hooks(module: nn.Module) -> nn.Module:
    """Return a shallow copy of `module` and its submodules, which has no hooks and will not get the original's."""
    bare = object.__new__(type(module))
    vars(bare).update(vars(module))
    vars(bare).update({table: {} for table in _HOOK_TABLES})
    vars(bare)["_modules"] = {
        name: without_hooks(child) for name, child in module._modules.items() if child is not None
    }
    return bare


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks)


def with_parameters(module: nn.Module, values: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
    """Temporarily use `values` in place of `module.parameters()`."""
    named = dict(zip((name for name, _ in module.named_parameters()), values, strict=True))
    return torch.nn.utils.stateless._reparametrize_module(module, named, tie_weights=True)


def apply_to_module(module: nn.Module, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> nn.Module:
    return type(module)._apply(module, convert, *args, **kwargs)


@contextlib.contextmanager
def hidden_from_apply(module: nn.Module, hide: Callable[[Any], bool]) -> Iterator[None]:
    """Hide some parameters from `Module._apply`, which loops over `_parameters.items()`. Lookup by name still works."""

    class Hiding(dict[str, Any]):
        def items(self) -> Any:
            return [(name, param) for name, param in super().items() if not hide(param)]

    original = module._parameters
    vars(module)["_parameters"] = stand_in = Hiding(original)
    try:
        yield
    finally:
        original.update(stand_in)
        vars(module)["_parameters"] = original


def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call the module with its hooks, bypassing any replaced call."""
    return module._call_impl(*args, **kwargs)


def replace_call(module: Any, call: Callable[..., Any] | None) -> None:
    """Replace the module's call, through the attribute that `Module.compile` uses."""
    vars(module)["_compiled_call_impl"] = call


def replaced_call(module: nn.Module) -> Any:
    return module._compiled_call_impl


GLOBAL_HOOK_TABLES = 2  # This many tables at the end of `ModuleTables.hooks` hold the global hooks.
DDP_IGNORED = "_ddp_params_and_buffers_to_ignore"
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
APPLY = "_apply"
PARAMETERS = "_parameters"
LOAD_STATE = "_load_from_state_dict"
