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

    for module, around in arounds.items():
        inner = before[module] or functools.partial(compat.modules.call_module, module)
        compat.modules.replace_call(module, functools.partial(call, around, inner))
    try:
        yield
    finally:
        for module, inner in before.items():
            compat.modules.replace_call(module, inner)
