"""Dynamo: what it is compiling, and the graphs that it hands to a backend."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, fx, nn

from zcompile.compat.eager import find_frame


def compiler_is_busy() -> bool:
    """Whether any thread of this process is compiling."""
    handler: Any = torch._dynamo.callback_handler
    return handler._CompilationCallbackHandler__pending_callbacks_counter > 0


def inside_dynamo() -> bool:
    """Whether this thread is running the compiler itself."""
    return torch._guards.CompileContext.try_get() is not None


def refuse_to_trace_grad() -> None:
    """Inside a `grad` getter: break the graph if Dynamo is about to bake what it read into one."""
    if find_frame(lambda frame: frame.f_code.co_name in ("dynamic_getattr", "map_sources_and_install_guards")):
        torch._dynamo.exc.unimplemented(
            gb_type="zcompile: .grad of a sharded parameter",
            context="",
            explanation="Reading it waits for the other ranks, which cannot happen inside a graph.",
            hints=[],
        )


def compile_call(module: nn.Module, name: str) -> tuple[Any, dict[str, Any]] | None:
    """Inside a module registration hook: the backend and its arguments, if `torch.compile` is wrapping a module."""
    wrapper = torch._dynamo.eval_frame.OptimizedModule
    if name != "_orig_mod" or not isinstance(module, wrapper):
        return None
    frame = find_frame(lambda frame: frame.f_code is wrapper.__init__.__code__)
    backend = frame and getattr(frame.f_locals["dynamo_ctx"], "callback", None)
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend  # type: ignore[union-attr]
    return getattr(backend, "compiler_fn", None), getattr(backend, "kwargs", {})


def side_effects_in_checkpoints() -> Any:
    return torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)


def allow_side_effects_in_checkpoints(wrapper: nn.Module) -> None:
    """Inside a module registration hook: let `wrapper` compile checkpointed code that changes Python state.

    Hugging Face's layers do, and would run eagerly. The change then happens once, and not again on recomputation.
    """
    frame = find_frame(lambda frame: frame.f_code is type(wrapper).__init__.__code__)
    assert frame is not None

    def enter() -> Callable[[], Any]:
        patch = side_effects_in_checkpoints()
        patch.__enter__()
        return functools.partial(patch.__exit__, None, None, None)

    frame.f_locals["dynamo_ctx"].enter_exit_hooks.append(enter)


def inside_disabled_compile() -> bool:
    frame = find_frame(lambda frame: frame.f_code is torch.compile.__code__)
    return frame is not None and (frame.f_locals["disable"] or os.environ.get("TORCHDYNAMO_DISABLE") == "1")


def unwrap_compiled(module: nn.Module) -> nn.Module:
    return module._orig_mod if isinstance(module, torch._dynamo.eval_frame.OptimizedModule) else module


def plain_key(key: str) -> str:
    """A parameter's name without the wrappers of `torch.compile` and of activation checkpointing."""
    return ".".join(part for part in key.split(".") if part not in ("_orig_mod", "_checkpoint_wrapped_module"))


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    """Register `backend`, unless torch knows it from the installed package's entry point."""
    if name not in torch._dynamo.list_backends(exclude_tags=()):
        torch._dynamo.register_backend(backend, name=name)


def source_name(placeholder: fx.Node) -> str:
    """The Python expression that Dynamo reads a graph input from."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    return placeholder.name if source is None else source.name


def describe_graph(graph_module: fx.GraphModule) -> tuple[str, str]:
    """The function that Dynamo is tracing, and the graph break that ends this graph of it, if any."""
    code = (torch._guards.TracingContext.get_traced_code() or [describe_graph.__code__])[0]
    name = f"{code.co_name} ({os.path.basename(code.co_filename)}:{code.co_firstlineno})"
    cause = getattr(graph_module, "compile_subgraph_reason", None)
    if cause is None or not cause.graph_break:
        return name, ""
    places = [f" at {os.path.basename(frame.filename)}:{frame.lineno}" for frame in cause.user_stack]
    return name, cause.reason.strip().partition("\n")[0] + "".join(places[-1:])


def assigns_data(node: fx.Node) -> bool:
    """Whether `node` is what Dynamo makes of `tensor.data = value`. Later versions have an operator for it."""
    return node.op == "call_function" and (node.target is Tensor.set_ or "shallow_copy_data_" in str(node.target))


def traced_value(node: fx.Node) -> Any:
    """The fake value that Dynamo computed for a node."""
    return node.meta.get("example_value")


def copy_graph(graph_module: fx.GraphModule) -> fx.GraphModule:
    """A copy to edit: Dynamo still reads the inputs of the graph that it gave the backend."""
    copied = fx.GraphModule(graph_module, copy.deepcopy(graph_module.graph))
    copied.meta.update(graph_module.meta)
    for name in ("_param_name_to_source", "_source_to_user_stacks"):
        if hasattr(graph_module, name):
            setattr(copied, name, getattr(graph_module, name))
    for old, new in zip(graph_module.graph.find_nodes(op="placeholder"), copied.graph.find_nodes(op="placeholder")):
        new._dynamo_source = getattr(old, "_dynamo_source", None)
    return copied


def for_eager(graph_module: fx.GraphModule) -> fx.GraphModule:
    """Dynamo's graph, fit to run as it is. Its own checkpoint node would then recompute with other random numbers."""
    inner = {name: for_eager(part) for name, part in graph_module.named_children() if isinstance(part, fx.GraphModule)}
    if not inner:
        return graph_module
    copied = copy_graph(graph_module)
    for name, part in inner.items():
        setattr(copied, name, part)
    for node in copied.graph.nodes:
        if node.target is torch.ops.higher_order.tag_activation_checkpoint:
            node.target = _checkpoint
    copied.recompile()
    return copied


def _checkpoint(body: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    selective = body.meta.get("_checkpoint_context_fn")
    kwargs |= {"use_reentrant": False} | ({"context_fn": selective} if selective else {})
    return torch.utils.checkpoint.checkpoint(body, *args, **kwargs)


def add_input(graph: fx.Graph, name: str, example: Tensor) -> fx.Node:
    """Put a new input before all others."""
    with graph.inserting_before(None):
        node = graph.placeholder(name)
    node._dynamo_source = None  # type: ignore[attr-defined]
    node.meta["example_value"] = example
    return node


def fake_input(like: Tensor) -> Tensor:
    return torch._guards.TracingContext.get().fake_mode.from_tensor(like, static_shapes=True)  # type: ignore[union-attr]
