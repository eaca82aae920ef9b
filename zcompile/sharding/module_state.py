"""Marks each module of a sharded model, so that it stays sharded when it is converted or copied."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from zcompile import compat, compiler
from zcompile.runtime import meta_init
from zcompile.runtime.state import Model
from zcompile.sharding.record_order import record_module
from zcompile.tensor.parameter import convert
from zcompile.tensor.subclass import weight_of
from zcompile.transforms.input_gradients import make_traceable


def enrol(model: Model, root: nn.Module, prefix: str) -> None:
    for name, module in root.named_modules(prefix=prefix):
        if not membership(module) and compat.unwrap_compiled(module) is module:
            vars(module)[compat.APPLY] = Membership(module, model, name)
            make_traceable(module)
            if any(param is not None for param in compat.own_parameters(module).values()):
                module.register_forward_pre_hook(record_module)


class Membership:
    """Marks a module as part of a sharded model, and stands in for its `_apply`, which `.to()` and its kin call.

    torch's own would swap each parameter for a new tensor, and lose its hooks and its gradient.
    """

    def __init__(self, module: nn.Module, model: Model, name: str) -> None:
        self._module, self.model, self.name = weakref.ref(module), model, name

    @compiler.disable
    def __call__(self, change: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> nn.Module:
        module = self._module()
        assert module is not None
        own = compat.own_parameters(module)
        for param in own.values():
            if weight_of(param):
                convert(compat.local_of(param), change, fixed=compat.is_dtensor(param))
        unfilled = list(meta_init.unfilled_buffers(self.model, module))
        with compat.hidden_from_apply(module, lambda param: weight_of(param) is not None):
            result = compat.apply_to_module(module, change, *args, **kwargs)
        for blank in unfilled:  # `to_empty` has replaced them
            meta_init.mark(compat.own_buffers(module)[blank.key])
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Membership:
        return Membership(copy.deepcopy(self._module(), memo), copy.deepcopy(self.model, memo), self.name)  # type: ignore[arg-type]

    def __reduce__(self) -> Any:
        """A pickled model is whole and plain."""
        return functools.partial, (compat.apply_to_module, self._module())


def membership(module: nn.Module) -> Membership | None:
    found = vars(module).get(compat.APPLY)
    return found if isinstance(found, Membership) else None


def model_of(root: nn.Module) -> Model | None:
    """The sharded model that `root` is part of, or that it only wraps."""
    if member := membership(root):
        return member.model
    models = {weight.model if weight else None for weight in map(weight_of, root.parameters())}
    return models.pop() if len(models) == 1 else None
