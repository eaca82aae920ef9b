"""This module tells what Dynamo is compiling, and edits the graphs that Dynamo hands to a backend."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import os
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
import torch._dynamo
from torch import Tensor, fx, nn

from zcompile.compat.modules import call_module

_Function = TypeVar("_Function", bound=Callable[..., Any])
_HAS_ROOT = "zcompile_has_root"
_ordered_blocks: list[None] = []  # This list has an item for each `oldest_graph_first` context that any thread is in.
_graph_task = torch._C._current_graph_task_id
# `CompileContext.try_get` reads this too, but by way of an AttributeError on a thread that has never compiled.
_dynamos_thread = torch._guards._TLS


def never_traced(function: _Function) -> _Function:
    """Do as `torch.compiler.disable` does, but without a wrapper.

    This suits a function that a step calls thousands of times.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=None)
    return function


def traced_object(identity: int) -> Any:
    """Return the live object whose `id` is `identity`.

    Traced code passes an id because torch 2.11 cannot pass a module to an `assume_constant_result` function.
    """
    return ctypes.cast(identity, ctypes.py_object).value


def compiler_is_busy() -> bool:
    """Say whether any thread of this process is compiling."""
    handler: Any = torch._dynamo.callback_handler
    return handler._CompilationCallbackHandler__pending_callbacks_counter > 0


def frames_compiled() -> int:
    """Return a count that changes whenever Dynamo compiles a frame, or compiles one again."""
    return sum(torch._dynamo.convert_frame.FRAME_COMPILE_COUNTER.values())


@never_traced
def inside_dynamo() -> bool:
    """Say whether this thread is running the compiler itself. If Dynamo traced this, the graph would always say yes."""
    return _dynamos_thread.__dict__.get("compile_context") is not None


@never_traced
def outside_dynamo_and_backward() -> bool:
    return _graph_task() == -1 and _dynamos_thread.__dict__.get("compile_context") is None


def break_graph(what: str, why: str) -> None:
    """Break the graph. Call this from code that Dynamo runs for real while it traces."""
    torch._dynamo.exc.unimplemented(gb_type=f"zcompile: {what}", context="", explanation=why, hints=[])


@contextlib.contextmanager
def oldest_graph_first() -> Iterator[None]:
    """Have Dynamo take the oldest of a frame's graphs that suit a call, and not the one that ran last."""
    _ordered_blocks.append(None)
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        _ordered_blocks.pop()
        torch._C._dynamo.eval_frame._set_lru_cache(not _ordered_blocks)  # type: ignore[attr-defined]


def unwrap_compiled(module: nn.Module) -> nn.Module:
    return module._orig_mod if isinstance(module, torch._dynamo.eval_frame.OptimizedModule) else module


def is_compiled(module: nn.Module) -> bool:
    """Say whether the user has compiled `module` by itself."""
    return unwrap_compiled(module) is not module or hasattr(module._compiled_call_impl, "_torchdynamo_orig_callable")


def is_disabled(module: nn.Module) -> bool:
    """Say whether the user has put `torch.compiler.disable` on the module's `forward`."""
    return getattr(module.forward, "_torchdynamo_disable", False)


def is_forced_eager() -> bool:
    return torch._dynamo.eval_frame._stance.stance == "force_eager"


def own_copy(function: Any, name: str, number: int = 0) -> Callable[..., Any]:
    """Copy `function` with a new code object, so that Dynamo treats the copy as a different function.

    Dynamo tells code objects apart by name and first line, so the copy gets `name` and is shifted by `number` lines.
    """
    code = function.__code__.replace(co_name=name, co_firstlineno=function.__code__.co_firstlineno + number)
    return types.FunctionType(code, function.__globals__, name, function.__defaults__, function.__closure__)


def side_effects_under_checkpoint() -> contextlib.AbstractContextManager[Any]:
    """Let Dynamo trace a checkpointed function that changes Python state. Only its first run then makes the change."""
    return torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)


def only_inlined(code: types.CodeType) -> types.CodeType:
    """Let Dynamo trace `code` within a caller's graph, but never start a graph in it, not even after a graph break."""
    torch._dynamo.eval_frame.skip_code(code)
    return code


def never_starts_a_graph(function: Callable[..., Any]) -> bool:
    """Say whether Dynamo skips `function` as the start of a graph, as it does the `forward` of torch's own modules."""
    return torch._dynamo.trace_rules.check(function)


def plain_key(key: str) -> str:
    """Return a parameter's name without the wrappers of `torch.compile` and of activation checkpointing."""
    return ".".join(part for part in key.split(".") if part not in ("_orig_mod", "_checkpoint_wrapped_module"))


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    """Register `backend`, unless torch knows it from the installed package's entry point."""
    if name not in torch._dynamo.list_backends(exclude_tags=()):
        torch._dynamo.register_backend(backend, name=name)


class Backend(NamedTuple):
    call: Callable[..., Any]  # Dynamo calls this.
    function: Any  # The user passed this, or its name.
    name: str


def backend_of_trace() -> Backend | None:
    """Return the backend of the graph that Dynamo is tracing on this thread, or None if it is tracing none."""
    tracer = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    if tracer is None or tracer.output is None or tracer.output.export:
        return None
    call = tracer.output.compiler_fn
    inner = innermost_backend(call)
    return Backend(call, getattr(inner, "compiler_fn", inner), getattr(inner, "compiler_name", ""))


def innermost_backend(backend: Any) -> Any:
    """Take off the wrappers that Dynamo puts around a backend."""
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return backend


def set_backend_of_trace(call: Callable[..., Any]) -> None:
    torch._dynamo.symbolic_convert.tls.current_tx.output.compiler_fn = call


@torch.compiler.assume_constant_result
def note_root_in_trace() -> bool:
    """Tell the backend, from traced code, that the graph being traced contains the start of a model's call."""
    vars(torch._dynamo.symbolic_convert.tls.current_tx.output)[_HAS_ROOT] = True
    return True


def take_root_in_trace() -> bool:
    """Say whether `note_root_in_trace` was called in the graph that is being compiled, and forget that it was."""
    tracer = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    return tracer is not None and vars(tracer.output).pop(_HAS_ROOT, False)


def has_flex_attention_on_cpu(graph_module: fx.GraphModule) -> bool:
    """Say whether the graph runs FlexAttention on CPU, where Inductor's kernel is wrong for short sequences."""
    graphs = [part.graph for part in graph_module.modules() if isinstance(part, fx.GraphModule)]
    calls = [node for graph in graphs for node in graph.nodes if node.target is torch.ops.higher_order.flex_attention]
    return any(getattr(traced_value(node.all_input_nodes[0]), "is_cpu", False) for node in calls)


def enters_transform(node: fx.Node) -> bool:
    """Say whether `vmap`, `grad` or another of `torch.func`'s transforms begins here."""
    return node.op == "call_function" and getattr(node.target, "__name__", "").endswith("_increment_nesting")


def leaves_transform(node: fx.Node) -> bool:
    return node.op == "call_function" and getattr(node.target, "__name__", "").endswith("_decrement_nesting")


def source_name(placeholder: fx.Node) -> str:
    """Return the Python expression that Dynamo reads a graph input from."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    return placeholder.name if source is None else source.name


def is_module_parameter(placeholder: fx.Node) -> bool:
    """Say whether Dynamo reads a graph input from a module's table of parameters."""
    return "_parameters" in source_name(placeholder)


def describe_graph(graph_module: fx.GraphModule) -> tuple[str, str]:
    """Describe the function that Dynamo is tracing, and the graph break that ends the current graph, if any."""
    code = (torch._guards.TracingContext.get_traced_code() or [describe_graph.__code__])[0]
    name = code.co_name
    # A region's code is named for its class already.
    if os.path.dirname(code.co_filename) != os.path.dirname(__file__):
        name += f" ({os.path.basename(code.co_filename)}:{code.co_firstlineno})"
    cause = getattr(graph_module, "compile_subgraph_reason", None)
    if cause is None or not cause.graph_break:
        return name, ""
    places = [f" at {os.path.basename(frame.filename)}:{frame.lineno}" for frame in cause.user_stack]
    return name, cause.reason.strip().partition("\n")[0] + "".join(places[-1:])


def is_whole_module_call(graph_module: fx.GraphModule) -> bool:
    """Say whether Dynamo has traced a copy of `call_module` from its start to its end."""
    code = (torch._guards.TracingContext.get_traced_code() or [describe_graph.__code__])[0]
    cause = getattr(graph_module, "compile_subgraph_reason", None)
    return code.co_filename == call_module.__code__.co_filename and not (cause and cause.graph_break)


def assigns_data(node: fx.Node) -> bool:
    """Say whether `node` is what Dynamo makes of `tensor.data = value`. Later versions have an operator for it."""
    return node.op == "call_function" and (node.target is Tensor.set_ or "shallow_copy_data_" in str(node.target))


def traced_value(node: fx.Node) -> Any:
    """Return the fake value that Dynamo computed for a node."""
    return node.meta.get("example_value")


def copy_graph(graph_module: fx.GraphModule) -> fx.GraphModule:
    """Return a copy to edit, since Dynamo still reads the inputs of the graph that it gave the backend."""
    copied = fx.GraphModule(graph_module, copy.deepcopy(graph_module.graph))
    copied.meta.update(graph_module.meta)
    for name in ("_param_name_to_source", "_source_to_user_stacks"):
        if hasattr(graph_module, name):
            setattr(copied, name, getattr(graph_module, name))
    for old, new in zip(graph_module.graph.find_nodes(op="placeholder"), copied.graph.find_nodes(op="placeholder")):
        new._dynamo_source = getattr(old, "_dynamo_source", None)
    return copied


def for_eager(graph_module: fx.GraphModule) -> fx.GraphModule:
    """Return a version of Dynamo's graph that is safe to run eagerly.

    In the unchanged graph, an activation checkpoint would recompute with different random numbers.
    """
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


def add_input(graph: fx.Graph, name: str, example: Tensor, before: fx.Node | None = None) -> fx.Node:
    """Add an input to the graph, by default before all the others."""
    with graph.inserting_before(before):
        node = graph.placeholder(name)
    node._dynamo_source = None  # type: ignore[attr-defined]
    node.meta["example_value"] = example
    return node


def fake_input(like: Tensor) -> Tensor:
    return torch._guards.TracingContext.get().fake_mode.from_tensor(like, static_shapes=True)  # type: ignore[union-attr]
