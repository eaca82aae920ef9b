"""Tensors, operators, autograd and modules."""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, nn
from torch._ops import OpOverload as OpOverload
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.optim.optimizer import _foreach_supported_types as _optimizer_foreach_types
from torch.utils._foreach_utils import _foreach_supported_types as _utility_foreach_types
from torch.utils._pytree import tree_map_only

no_torch_function = torch._C._disabled_torch_function_impl
foreach_norm, foreach_mul_ = torch._foreach_norm, torch._foreach_mul_

# Tensors


def make_wrapper(
    cls: Any, size: Sequence[int], stride: Sequence[int], offset: Any, dtype: torch.dtype, device: torch.device
) -> Any:
    """A tensor of class `cls` with no data. A C++ extension that asks for its pointer gets an error, and not null."""
    tensor = Tensor._make_wrapper_subclass(cls, size, strides=stride, storage_offset=offset, dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    return tree_map_only(Tensor, change, value)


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


@contextlib.contextmanager
def autograd_inside_operator() -> Iterator[None]:
    """An operator's kernel runs below autograd. Inside this, it can differentiate its own code."""
    keys = torch._C.DispatchKey
    with contextlib.ExitStack() as stack:
        for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.AutogradNestedTensor, keys.ADInplaceOrView):  # type: ignore[attr-defined]
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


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
        for name in _saved_names(node.__class__):
            try:
                slots = getattr(node, name)
            except RuntimeError:  # a backward pass has freed them already, so they take no memory
                continue
            saved += (slot.data for slot in (slots if isinstance(slots, tuple) else (slots,)) if slot is not None)
    return saved, max(seen, default=newest)


@functools.lru_cache(maxsize=512)
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


# Stack frames


def find_frame(wanted: Callable[[FrameType], bool], thread: int | None = None) -> FrameType | None:
    """The innermost frame that is `wanted` on the stack of `thread`, by default this one."""
    frame = sys._getframe(1) if thread in (None, threading.get_ident()) else sys._current_frames().get(thread or 0)
    while frame is not None and not wanted(frame):
        frame = frame.f_back
    return frame


# These compare `data_ptr()` with 0 or with another tensor's, and never read through it.
_POINTER_COMPARERS = {
    "peft.tuners.tuners_utils",
    "torch._dynamo.utils",
    "torch.autograd.graph",
    "torch.distributed.checkpoint._state_dict_stager",
    "torch.nn.modules.rnn",
}


def caller_only_compares_pointers() -> bool:
    """For `data_ptr` to call."""
    return sys._getframe(2).f_globals.get("__name__") in _POINTER_COMPARERS


def optimizer_step_frame() -> FrameType | None:
    """Inside a step hook: the frame that lives exactly as long as the step, also if the step raises."""
    path = torch.optim.Optimizer.__init__.__code__.co_filename
    return find_frame(lambda frame: frame.f_code.co_filename == path and "wrapper" in frame.f_code.co_name)


# Modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def live_modules() -> list[nn.Module]:
    """All in this process that are fully built."""
    return [item for item in gc.get_objects() if issubclass(type(item), nn.Module) and "_modules" in vars(item)]


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def with_parameters(module: nn.Module, values: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
    """`values` stand in for `module.parameters()`."""
    named = dict(zip((name for name, _ in module.named_parameters()), values, strict=True))
    return torch.nn.utils.stateless._reparametrize_module(module, named, tie_weights=True)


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
