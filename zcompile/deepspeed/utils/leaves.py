"""This module marks modules whose weights are gathered together. `initialize` passes them on as `leaf_modules`."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from zcompile.errors import ShardingError
from zcompile.sharding.module_state import module_state_of

_Classes = Sequence[type | str]


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: _Classes, raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Mark the modules of the given classes as leaf modules, and return them.

    Each entry of `leaf_module_classes` is a class or a class name. Call this before `initialize`.
    """
    return _mark(model, leaf_module_classes, raise_if_not_found, True)


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: _Classes, raise_if_not_found: bool = True
) -> list[nn.Module]:
    return _mark(model, leaf_module_classes, raise_if_not_found, False)


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if vars(module).get("_z3_leaf")]


def is_of_class(module: nn.Module, kind: type | str) -> bool:
    names = ((cls, cls.__name__, f"{cls.__module__}.{cls.__qualname__}") for cls in type(module).__mro__)
    return any(kind in spellings for spellings in names)


def _mark(model: nn.Module, classes: _Classes, required: bool, leaf: bool) -> list[nn.Module]:
    found = [module for module in model.modules() if any(is_of_class(module, kind) for kind in classes)]
    if required and not found:
        raise ValueError(f"{type(model).__name__} has no module of {list(classes)}.")
    if any(map(module_state_of, found)):
        raise ShardingError("Leaf modules are fixed when the model is sharded. Mark them before initialize.")
    for module in found:
        vars(module)["_z3_leaf"] = leaf
    return found
