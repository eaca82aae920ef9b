"""This module watches the user's forward hooks on modules that see slices.

A hook that changes a tensor is a part of the model's computation, so `trial.py` must test it with the model.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from zcompile import compat, compiler
from zcompile.transforms.snapshot import users_hooks

_LIBRARIES = ("accelerate.", "peft.", "transformers.")


class WatchedHook:
    """This wrapper records whether a hook has changed a tensor.

    It replaces the hook under the hook's own key, so that a recomputed block finds the same hooks as before.
    """

    def __init__(self, hook: Callable[..., Any]) -> None:
        self._hook = hook
        self.name = getattr(hook, "__name__", type(hook).__name__)
        self.has_changed_a_tensor = False
        self.__module__ = "user"  # Recomputation must still take it for a hook of the user's.

    def __reduce__(self) -> Any:
        """Pickle or copy the original hook."""
        return operator.getitem, ((self._hook,), 0)

    @compiler.disable
    def __call__(self, *args: Any) -> Any:
        before = _state_of(args[1:])
        result = self._hook(*args)
        replaces = result is not None and result is not args[-1]
        self.has_changed_a_tensor |= replaces or _state_of(args[1:]) != before
        return result


def watch(module: nn.Module) -> list[WatchedHook]:
    """Wrap the hooks of `module` and its submodules. Global hooks are not the model's, and are left alone."""
    tables = compat.modules.module_tables(module)
    own = tables._replace(hooks=tables.hooks[: -compat.modules.GLOBAL_HOOK_TABLES])
    watched = []
    for table, key, hook in users_hooks(own):
        if not str(getattr(hook, "__module__", "")).startswith(_LIBRARIES):
            table[key] = hook if isinstance(hook, WatchedHook) else WatchedHook(hook)
            watched.append(table[key])
    return watched


def _state_of(values: Any) -> list[tuple[int, int]]:
    tensors = (leaf for leaf in compat.tensors.flatten(values)[0] if isinstance(leaf, Tensor))
    return [(id(tensor), 0 if tensor.is_inference() else compat.tensors.version(tensor)) for tensor in tensors]
