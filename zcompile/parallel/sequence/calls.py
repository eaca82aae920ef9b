"""This module changes how some modules are called, for the length of one call of the model around them."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from zcompile import compat

Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


@contextlib.contextmanager
def intercepted(arounds: Mapping[nn.Module, Around]) -> Iterator[None]:
    """Send this thread's calls of each module in `arounds` through that module's function.

    The function runs outside the module's hooks, compiled graphs and recomputation, so these see only the arguments
    that it passes on.
    """
    thread = threading.get_ident()
    before = {module: compat.modules.replaced_call(module) for module in arounds}

    def call(around: Around, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return around(inner, args, kwargs) if threading.get_ident() == thread else inner(*args, **kwargs)

    checkpointed = list(filter(_checkpoints_its_call, arounds))
    for module, around in arounds.items():
        inner = before[module] or functools.partial(compat.modules.call_module, module)
        if module in checkpointed:
            vars(module)["gradient_checkpointing"] = False
            inner = functools.partial(_in_checkpoint, module, inner)
        compat.modules.replace_call(module, functools.partial(call, around, inner))
    try:
        yield
    finally:
        for module, inner in before.items():
            compat.modules.replace_call(module, inner)
        for module in checkpointed:
            vars(module)["gradient_checkpointing"] = True


def _checkpoints_its_call(module: nn.Module) -> bool:
    """Say whether `module` would checkpoint the interception too, as the blocks of transformers 5.6 do."""
    has_own_call = type(module).__call__ is not nn.Module.__call__
    return has_own_call and module.training and vars(module).get("gradient_checkpointing") is True


def _in_checkpoint(module: Any, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return module._gradient_checkpointing_func(functools.partial(inner, **kwargs), *args)
