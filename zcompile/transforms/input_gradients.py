"""This module lets Dynamo trace the hook by which Hugging Face makes a frozen embedding's output require a gradient.

Hugging Face adds that hook each time that gradient checkpointing is switched on. Under LoRA, the hook would break the
graph and leave the layers to run eagerly, and each further copy of the hook would recompile the model.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from zcompile import compat, compiler
from zcompile.transforms import wrap

_METHOD = "enable_input_require_grads"
_HOOK = "make_inputs_require_grads"


def make_traceable(model: nn.Module) -> None:
    if hasattr(type(model), _METHOD):
        wrap.wrap(model, "_enable_inside_traceable", _enable, _METHOD)
        _replace_hooks(model)


def _enable(model: nn.Module, inner: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
    inner(*args, **kwargs)
    _replace_hooks(model)


def _replace_hooks(model: nn.Module) -> None:
    """Replace the library's first hook on each module with `_require`, and remove its duplicates.

    The replacement keeps the hook's key, so that the hook's handle still removes it.
    """
    for module in model.modules():
        hooks = compat.modules.forward_hooks(module)
        keys = [key for key, hook in hooks.items() if hook is _require or getattr(hook, "__name__", "") == _HOOK]
        for key in keys[1:]:
            del hooks[key]
        if keys and (weight := next(module.parameters(), None)) is not None:
            hooks[keys[0]] = _require
            vars(module).setdefault("_zero_with_gradient", torch.zeros((), device=weight.device, requires_grad=True))


def _require(module: Any, args: Any, output: Tensor) -> Tensor:
    if not compiler.is_compiling():
        return output.requires_grad_(True)
    return output if output.requires_grad else output + module._zero_with_gradient
