"""This module reaches into the wrapper that `torch.compile` returns, and into its Dynamo *context*.

The context holds the arguments of the `torch.compile` call.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
import torch._dynamo.compiled_autograd
from torch import nn

from zcompile.compat.dynamo import innermost_backend


def on_disabled_compile(backend: Callable[..., Any], instead: Callable[[Any, dict[str, Any]], Any]) -> None:
    """Make a `torch.compile` with `backend` that is switched off return `instead(target, options)`.

    torch would return its target as it is, and call no hook and no backend.
    """
    original = torch._dynamo.optimize

    @functools.wraps(original)
    def optimize(*args: Any, **kwargs: Any) -> Any:
        decorator = original(*args, **kwargs)
        asked = kwargs.get("backend")
        is_off = isinstance(decorator, torch._dynamo.eval_frame._NullDecorator)
        if not is_off or getattr(asked, "compiler_fn", None) is not backend:
            return decorator
        return lambda target: instead(target, asked.kwargs.get("options") or {})  # type: ignore[union-attr]

    torch._dynamo.optimize = optimize


def asks_for_one_graph(context: Any) -> bool:
    return context.fullgraph


def allow_side_effects_in_checkpoints(context: Any) -> None:
    """Let Dynamo compile checkpointed code that changes Python state, as Hugging Face's layers do.

    Such code would otherwise run eagerly. Once it is compiled, the change happens once, and not again on recomputation.
    """
    context.enter_exit_hooks.append(_patcher(skip_fwd_side_effects_in_bwd_under_checkpoint=True))


def _patcher(**config: Any) -> Callable[[], Callable[[], None]]:
    """Return a hook that patches Dynamo's config at each call of a block.

    `config.patch` is not used, because it would create a class at each call.
    """
    return torch._dynamo.config._make_closure_patcher(**config)  # type: ignore[attr-defined]


def compile_shared(context: Any, function: Callable[..., Any], modules: int) -> Callable[..., Any]:
    """Compile a function that is shared by a number of modules, given by `modules`.

    By default Dynamo does not check that a module without hooks still has none, and would skip hooks that only one
    block has, so those guards are turned on. The limit on recompiling is also raised, so that blocks that turn out to
    differ can each get a graph.
    """
    own = object.__new__(type(context))
    limit = 2 * torch._dynamo.config.recompile_limit + modules
    vars(own).update(vars(context))  # `copy.copy` would lose some of the arguments.
    patch = _patcher(skip_nnmodule_hook_guards=False, recompile_limit=limit)
    own.enter_exit_hooks = [*context.enter_exit_hooks, patch]
    return own(function)


def when_wrapped(wrapper: nn.Module, name: str, finish: Callable[[Any], None]) -> None:
    """If `torch.compile` is building `wrapper`, pass the wrapper to `finish` once it is built.

    Call this from a module registration hook. That hook runs before the wrapper has its context, so this function
    shadows `_initialize`, which torch calls next.
    """

    def initialize() -> None:
        del vars(wrapper)["_initialize"]
        wrapper._initialize()  # type: ignore[operator]
        finish(wrapper)

    if name == "_orig_mod" and isinstance(wrapper, torch._dynamo.eval_frame.OptimizedModule):
        vars(wrapper)["_initialize"] = initialize


def compile_call(wrapper: Any) -> tuple[Any, Any, dict[str, Any]]:
    """Return the wrapper's context, its backend, and the keyword arguments that the backend will get."""
    backend = innermost_backend(getattr(wrapper.dynamo_ctx, "callback", None))
    return wrapper.dynamo_ctx, getattr(backend, "compiler_fn", None), getattr(backend, "kwargs", {})


def give_wrappers_a_truth_value() -> None:
    """Give torch's wrapper a `__bool__`.

    Without one, Python falls back on the wrapper's `__len__`, which raises for most models. An expression such as
    `reference or model` would then raise too.
    """
    kind: Any = torch._dynamo.eval_frame.OptimizedModule
    if not hasattr(kind, "__bool__"):
        kind.__bool__ = lambda wrapper: bool(wrapper._orig_mod)


@functools.cache
def pass_over_compiled_autograd(applies: Callable[[], bool]) -> None:
    """Make a request for compiled autograd do nothing whenever `applies()`, so that backward passes run as usual."""
    module: Any = torch._dynamo.compiled_autograd
    original = module._enable

    @functools.wraps(original)
    def enable(*args: Any, **kwargs: Any) -> Any:
        return contextlib.nullcontext() if applies() else original(*args, **kwargs)

    module._enable = enable


def stop_compiled_autograd() -> bool:
    """Turn compiled autograd off if it is on now, and say whether it was on."""
    module: Any = torch._dynamo.compiled_autograd
    if not module.compiled_autograd_enabled:
        return False
    torch._C._dynamo.compiled_autograd.set_autograd_compiler(None, False)
    module.compiled_autograd_enabled = False
    return True
