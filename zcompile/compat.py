"""Every use of a private torch API, and every difference between torch versions."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import sympy
import torch
import torch._dynamo
import torch.distributed as dist
from torch import Tensor, fx, nn
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.optim.optimizer import _foreach_supported_types as _optimizer_foreach_types
from torch.utils._foreach_utils import _foreach_supported_types as _utility_foreach_types

no_torch_function = torch._C._disabled_torch_function_impl
foreach_norm = torch._foreach_norm

# Tensors


def make_wrapper(
    cls: Any, size: Sequence[int], stride: Sequence[int], offset: Any, dtype: torch.dtype, device: torch.device
) -> Any:
    """A tensor of class `cls` with no data."""
    return Tensor._make_wrapper_subclass(cls, size, strides=stride, storage_offset=offset, dtype=dtype, device=device)


def is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def version(tensor: Tensor) -> int:
    return tensor._version


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """None for the wrappers of vmap and its kin."""
    return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def with_sign_bits(tensor: Tensor, like: Tensor) -> Tensor:
    if like.is_conj():
        torch._C._set_conj(tensor, True)
    if like.is_neg():
        torch._C._set_neg(tensor, True)
    return tensor


def become(param: Tensor, new: Tensor) -> None:
    """Give `param` the class and contents of `new`, keeping its identity, attributes, hooks and weak references.

    `torch.utils.swap_tensors` does the same swap, but drops the first three and refuses the last.
    """
    hooks, late_hooks = param._backward_hooks, param._post_accumulate_grad_hooks
    new.requires_grad_(param.requires_grad)
    param.__dict__.update(new.__dict__, _is_param=isinstance(param, nn.Parameter))
    param.__class__ = type(new)
    torch._C._swap_tensor_impl(param, new)  # type: ignore[attr-defined]
    with _trainable(param) as possible:
        if possible and hooks is not None:
            param._backward_hooks = hooks
        if possible and late_hooks is not None:
            param._post_accumulate_grad_hooks = late_hooks


@contextlib.contextmanager
def _trainable(param: Tensor) -> Iterator[bool]:
    possible, before = param.is_floating_point() or param.is_complex(), param.requires_grad
    param.requires_grad_(possible)
    try:
        yield possible
    finally:
        param.requires_grad_(before)


def run_last_after_accumulation(param: Tensor, hook: Callable[[Tensor], None]) -> None:
    """Make `hook` the last post-accumulate hook of `param`, even if that is frozen for now."""
    hooks = param._post_accumulate_grad_hooks or {}
    for key in [key for key, known in hooks.items() if known is hook]:
        del hooks[key]
    with _trainable(param) as possible:
        if possible:
            Tensor.register_post_accumulate_grad_hook(param, hook)


def has_user_hooks(param: Tensor) -> bool:
    """Whether `param` has any gradient hook beside our own one."""
    return bool(param._backward_hooks) or len(param._post_accumulate_grad_hooks or ()) > 1


def engine_grad(param: Tensor) -> Tensor | None:
    """The gradient that the autograd engine sees, beneath any `grad` property."""
    return Tensor.grad.__get__(param)  # type: ignore[union-attr]


def set_engine_grad(param: Tensor, grad: Tensor | None) -> None:
    Tensor.grad.__set__(param, grad)  # type: ignore[union-attr]


def engine_data(tensor: Tensor) -> Any:
    return Tensor.data.__get__(tensor)  # type: ignore[attr-defined]


def allow_foreach(cls: type[Tensor]) -> None:
    _optimizer_foreach_types.append(cls)
    _utility_foreach_types.append(cls)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def fake_mode_of(tensor: Tensor) -> Any:
    return tensor.fake_mode  # type: ignore[attr-defined]


def is_functionalized(tensor: Tensor) -> bool:
    return isinstance(tensor, FunctionalTensor) or torch._is_functional_tensor(tensor)


@contextlib.contextmanager
def plain_ops() -> Iterator[None]:
    """Run our own tensor code free of the caller's autograd, autocast, inference and functorch modes."""
    leave_inference = torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext()
    with leave_inference, torch.no_grad(), torch._C._DisableAutocast(), torch._C._DisableFuncTorch():
        yield


def called_under_autocast(device: torch.device) -> bool:
    """Inside `__torch_dispatch__`: whether autocast was on where the user called the op."""
    with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
        return device.type != "meta" and torch.is_autocast_enabled(device.type)


# Operators


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def fused_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, 0.0, True)[0]


def is_composite(op: OpOverload) -> bool:
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and op.has_kernel_for_dispatch_key(
        torch._C.DispatchKey.CompositeImplicitAutograd
    )


# Autograd


def backward_id() -> int | None:
    """The number of the backward pass that this thread is in."""
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def next_autograd_nodes() -> list[Any]:
    """The nodes that receive the results of the autograd node now running."""
    node = torch._C._current_autograd_node()  # type: ignore[attr-defined]
    return [following for following, _ in node.next_functions]


def will_accumulate(node: Any) -> bool | None:
    """Whether this backward pass runs the AccumulateGrad `node`; None if `autograd.grad` returns its input instead."""
    try:
        return torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
    except RuntimeError as error:
        if "autograd.grad()" not in str(error):
            raise
        return None


def saved_since(tensors: Iterable[Any], newest: int) -> tuple[list[Any], int]:
    """What the autograd nodes behind `tensors` have saved, if made after node `newest`; and the newest node now."""
    saved: list[Any] = []
    pending = [tensor.grad_fn for tensor in tensors if isinstance(tensor, Tensor) and tensor.requires_grad]
    seen: dict[int, Any] = {}
    while pending:
        node: Any = pending.pop()
        if node is None or not node.next_functions or (number := node._sequence_nr()) <= newest or number in seen:
            continue
        seen[number] = node
        pending += (following for following, _ in node.next_functions)
        for name in _saved_names(type(node)):
            try:
                slots = getattr(node, name)
            except RuntimeError:  # a backward pass has freed them already, so they take no memory
                continue
            saved += (slot.data for slot in (slots if isinstance(slots, tuple) else (slots,)) if slot is not None)
    return saved, max(seen, default=newest)


@functools.lru_cache(maxsize=512)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


# Stack frames


def find_frame(wanted: Callable[[FrameType], bool], thread: int | None = None) -> FrameType | None:
    """The innermost frame that is `wanted` on the stack of `thread`, by default this one."""
    frame = sys._getframe(1) if thread in (None, threading.get_ident()) else sys._current_frames().get(thread or 0)
    while frame is not None and not wanted(frame):
        frame = frame.f_back
    return frame


def optimizer_step_frame() -> FrameType | None:
    """Inside a step hook: the frame that lives exactly as long as the step, also if the step raises."""
    path = torch.optim.Optimizer.__init__.__code__.co_filename
    return find_frame(lambda frame: frame.f_code.co_filename == path and "wrapper" in frame.f_code.co_name)


# Modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def apply_to_module(module: nn.Module, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> nn.Module:
    return type(module)._apply(module, convert, *args, **kwargs)


@contextlib.contextmanager
def hidden_from_apply(module: nn.Module, hide: Callable[[Any], bool]) -> Iterator[None]:
    """`Module._apply` loops over `_parameters.items()`; subclasses still find their parameters by name."""

    class Hiding(dict[str, Any]):
        def items(self) -> Any:
            return [(name, param) for name, param in super().items() if not hide(param)]

    own = module._parameters
    vars(module)["_parameters"] = stand_in = Hiding(own)
    try:
        yield
    finally:
        own.update(stand_in)
        vars(module)["_parameters"] = own


APPLY = "_apply"

# Distributed

all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def register_fake_backend() -> None:
    importlib.import_module("torch.testing._internal.distributed.fake_pg")


def wait_for_c10d(result: Any) -> None:
    """Wait for the work object among the results of a `c10d` operator."""
    for item in result if isinstance(result, tuple) else (result,):
        if isinstance(item, torch.ScriptObject) and (work := dist.Work.unbox(item)) is not None:
            work.wait()


# Dynamo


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


def add_input(graph: fx.Graph, name: str, example: Tensor) -> fx.Node:
    """Put a new input before all others."""
    with graph.inserting_before(None):
        node = graph.placeholder(name)
    node._dynamo_source = None  # type: ignore[attr-defined]
    node.meta["example_value"] = example
    return node


def fake_input(like: Tensor) -> Tensor:
    return torch._guards.TracingContext.get().fake_mode.from_tensor(like, static_shapes=True)  # type: ignore[union-attr]


# AOTAutograd and Inductor

GraphPass = Callable[[fx.Graph], None]


def expression(size: torch.SymInt) -> Any:
    return size.node.expr


def present_value(size: torch.SymInt, part: Any = None) -> float:
    """The value of `size`, or of a `part` of its expression, in the call being compiled. Unknown sizes count as 1."""
    known = (expression(size) if part is None else part).xreplace(size.node.shape_env.backed_var_to_val)
    return float(known.xreplace(dict.fromkeys(known.free_symbols, sympy.S.One)))


def without_guards() -> contextlib.AbstractContextManager[Any]:
    """Look at symbolic sizes without making the compiled code depend on them."""
    context = torch._guards.TracingContext.try_get()
    shapes = context and context.fake_mode and context.fake_mode.shape_env
    return shapes.suppress_guards() if shapes else contextlib.nullcontext()


def force_recompute(node: fx.Node) -> None:
    node.meta["recompute"] = torch.utils.checkpoint.CheckpointPolicy.MUST_RECOMPUTE
    # The partitioner saves a node whose user belongs to a later checkpointed region, so be the latest.
    node.meta["ac_graph_id"] = sys.maxsize


def compile_aot_eager(
    graph_module: fx.GraphModule, inputs: Sequence[Any], joint_pass: GraphPass, split_pass: GraphPass
) -> Callable[..., Any]:
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        joint_pass(joint.graph)
        return min_cut_rematerialization_partition(joint, *args, **kwargs)

    def compile_one(part: fx.GraphModule, example: list[Tensor]) -> Any:
        split_pass(part.graph)
        return _boxed(part)

    backend = aot_autograd(fw_compiler=compile_one, partition_fn=partition, keep_inference_input_mutations=True)
    return backend(graph_module, inputs)


def _boxed(graph_module: fx.GraphModule) -> Callable[..., Any]:
    """A graph that takes its inputs as one list and empties it, so each is freed after its last use."""
    graph_module.graph.set_codegen(fx.graph._BoxedCodeGen())
    graph_module.recompile()

    def run(inputs: list[Any]) -> Any:
        return graph_module.forward(inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def uses_cuda_graphs(mode: str | None) -> bool:
    from torch._inductor import config, list_mode_options

    return list_mode_options(mode or "default").get("triton.cudagraphs", config.triton.cudagraphs)


def compile_inductor(
    graph_module: fx.GraphModule,
    inputs: Sequence[Any],
    joint_pass: GraphPass,
    split_pass: GraphPass,
    identity: str,
    mode: str | None,
) -> Callable[..., Any]:
    """Compile with our passes after the user's own. `identity` stands for the passes in the compile cache's keys."""
    from torch._inductor import config, list_mode_options
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.custom_graph_pass import CustomGraphPass
    from torch._inductor.utils import get_donated_idxs

    class Appended(CustomGraphPass):
        def __init__(self, theirs: Any, ours: GraphPass) -> None:
            self.theirs = list(theirs) if isinstance(theirs, list | tuple) else [theirs] if theirs else []
            self.ours = ours

        def __call__(self, graph: fx.Graph) -> None:
            for run in (*self.theirs, self.ours):
                run(graph)

        def uuid(self) -> Any:
            known = [run.uuid() if isinstance(run, CustomGraphPass) else None for run in self.theirs]
            # torch's key leaves out which saved tensors a backward graph may overwrite. Without them, a graph
            # cached for one backward pass would be reused under retain_graph, and spoil the second.
            return None if None in known else (identity, *known, repr(get_donated_idxs()))

    patches = {
        **list_mode_options(mode or "default"),
        "joint_custom_post_pass": Appended(config.joint_custom_post_pass, joint_pass),
        "post_grad_custom_post_pass": Appended(config.post_grad_custom_post_pass, split_pass),
        # A gradient is sent from where it was computed, and a kept weight is lent to the graph:
        # Inductor must not write into either after its last use in the graph.
        "allow_buffer_reuse": False,
        "memory_planning": False,
        "reorder_for_peak_memory": False,
    }
    return compile_fx(graph_module, inputs, config_patches=patches)  # type: ignore[return-value]
