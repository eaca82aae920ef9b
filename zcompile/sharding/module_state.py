"""This module marks each module of a sharded model, so that it stays sharded when it is converted or copied."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from zcompile import compat, compiler
from zcompile.runtime import meta_init
from zcompile.runtime.state import ModelState
from zcompile.sharding.record_order import record_module
from zcompile.tensor.parameter import convert
from zcompile.tensor.subclass import weight_of


def mark_modules(model: ModelState, root: nn.Module, prefix: str) -> Iterator[nn.Module]:
    """Yield each module as it becomes part of `model`."""
    for name, module in root.named_modules(prefix=prefix):
        if not module_state_of(module) and compat.dynamo.unwrap_compiled(module) is module:
            vars(module)[compat.modules.APPLY] = ModuleState(module, model, name)
            if any(param is not None for param in compat.modules.own_parameters(module).values()):
                module.register_forward_pre_hook(record_module)
            yield module


class ModuleState:
    """This class marks a module as part of a sharded model. It replaces the `_apply` that methods like `.to()` call.

    torch's own `_apply` would swap each parameter for a new tensor, and so lose the parameter's hooks and gradient.
    """

    def __init__(self, module: nn.Module, model: ModelState, name: str) -> None:
        self._module = weakref.ref(module)
        self.model = model
        self.name = name
        model.modules.append(self._module)

    @compiler.disable
    def __call__(self, change: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> nn.Module:
        module = self._module()
        assert module is not None
        own = compat.modules.own_parameters(module)
        for param in own.values():
            if weight_of(param):
                convert(param, change)
        unfilled = list(meta_init.unfilled_buffers(self.model, module))
        with compat.modules.hidden_from_apply(module, lambda param: weight_of(param) is not None):
            result = compat.modules.apply_to_module(module, change, *args, **kwargs)
        for buffer in unfilled:  # `to_empty` has replaced these buffers.
            meta_init.mark(compat.modules.own_buffers(module)[buffer.key])
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> ModuleState:
        return ModuleState(copy.deepcopy(self._module(), memo), copy.deepcopy(self.model, memo), self.name)  # type: ignore[arg-type]

    def __reduce__(self) -> Any:
        """Leave the mark out of a pickle, so that a pickled model is plain and unsharded."""
        return functools.partial, (compat.modules.apply_to_module, self._module())


def module_state_of(module: nn.Module) -> ModuleState | None:
    found = vars(module).get(compat.modules.APPLY)
    return found if isinstance(found, ModuleState) else None


def model_of(root: nn.Module) -> ModelState | None:
    """Return the sharded model that `root` is part of, or that it only wraps."""
    if state := module_state_of(root):
        return state.model
    models = {weight.model if weight else None for weight in map(weight_of, root.parameters())}
    return models.pop() if len(models) == 1 else None
