"""This module wraps private parts of tensors and operators."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, nn
from torch._ops import OpOverload as OpOverload
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.optim.optimizer import _foreach_supported_types as _optimizer_foreach_types
from torch.utils._foreach_utils import _foreach_supported_types as _utility_foreach_types
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack, _pop_mode, _push_mode
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from zcompile.compat.accumulators import accumulator_of, hand_over_hooks

_guards: Any = torch._C._dynamo.guards
no_torch_function = torch._C._disabled_torch_function_impl
without_torch_function = torch._C.DisableTorchFunctionSubclass
engine_grad_dtype: Any = vars(torch._C.TensorBase)["grad_dtype"]  # This is the descriptor of the attribute.
without_modes = _disable_current_modes
foreach_norm = torch._foreach_norm
foreach_mul_ = torch._foreach_mul_
foreach_copy_ = torch._foreach_copy_
chunk_cat = torch._chunk_cat
# `reinterpret(tensor, size, stride, further_offset)` is `as_strided` without the dispatcher, as Inductor's code has it.
# Autograd does not know its result to be a view.
reinterpret: Callable[[Tensor, Sequence[int], Sequence[int], int], Tensor] = _guards._reinterpret_tensor
is_profiling = torch.autograd._profiler_enabled
# This reads the `.grad` that the autograd engine stores, bypassing a subclass's `grad` property.
engine_grad: Callable[[Tensor], Tensor | None] = Tensor.grad.__get__  # type: ignore[union-attr]


def allocator(device: torch.device) -> Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]:
    """Return a function of size, stride and dtype that makes an empty tensor in half the time of `torch.empty`."""
    if not torch._C._len_torch_dispatch_stack():  # A dispatch mode must see each allocation.
        if device.type == "cpu":
            return _guards._empty_strided_cpu
        if device.type == "cuda" and device.index == torch._C._cuda_getDevice():
            return _guards._empty_strided_cuda
    return lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype, device=device)


def make_wrapper(
    cls: Any, size: Sequence[int], stride: Sequence[int], offset: Any, dtype: torch.dtype, device: torch.device
) -> Any:
    """Make a tensor of class `cls` with no data.

    A C++ extension that asks for its pointer gets an error instead of null.
    """
    tensor = Tensor._make_wrapper_subclass(cls, size, stride, offset, None, dtype, torch.strided, device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


flatten = tree_flatten
unflatten = tree_unflatten


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    return tree_map_only(Tensor, change, value)


def is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def version(tensor: Tensor) -> int:
    return tensor._version


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """Return the tensor's storage, or None for sparse tensors and for the wrappers of `torch.func` transforms."""
    return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def shares_memory(tensor: Tensor) -> bool:
    """Say whether any other live tensor uses the storage of `tensor`.

    The storage's use count includes `tensor` and the storage's own Python object.
    """
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # type: ignore[attr-defined]


def with_sign_bits(tensor: Tensor, like: Tensor) -> Tensor:
    if like.is_conj():
        torch._C._set_conj(tensor, True)
    if like.is_neg():
        torch._C._set_neg(tensor, True)
    return tensor


def set_geometry(wrapper: Tensor, like: Tensor) -> None:
    with torch._C._DisableTorchDispatch():
        torch.ops.aten.as_strided_.default(wrapper, like.shape, like.stride(), like.storage_offset())


def become(param: Tensor, new: Tensor) -> None:
    """Give `param` the class and contents of `new`, keeping its identity, attributes, hooks and weak references.

    `torch.utils.swap_tensors` does the same swap, but drops the attributes and hooks, and refuses a tensor that has
    weak references.
    """
    hooks = param._backward_hooks
    late_hooks = param._post_accumulate_grad_hooks
    accumulator = accumulator_of(param)
    grad_dtype = param.grad_dtype if param.is_leaf else param.dtype
    new.requires_grad_(param.requires_grad)
    if grad_dtype != param.dtype:
        new.grad_dtype = grad_dtype
    param.__dict__.update(new.__dict__, _is_param=isinstance(param, nn.Parameter))
    param.__class__ = type(new)
    torch._C._swap_tensor_impl(param, new)  # type: ignore[attr-defined]
    with _trainable(param) as possible:
        if possible and hooks is not None:
            param._backward_hooks = hooks
        if possible and late_hooks is not None:
            param._post_accumulate_grad_hooks = late_hooks
    if accumulator is not None:
        hand_over_hooks(accumulator, param)


@contextlib.contextmanager
def _trainable(param: Tensor) -> Iterator[bool]:
    possible = param.is_floating_point() or param.is_complex()
    before = param.requires_grad
    Tensor.requires_grad_(param, possible)  # A subclass may do more than set the flag.
    try:
        yield possible
    finally:
        Tensor.requires_grad_(param, before)


def run_last_after_accumulation(param: Tensor, hook: Callable[[Tensor], None]) -> None:
    """Make `hook` the last post-accumulate hook of `param`, even if `param` is frozen for now."""
    hooks = param._post_accumulate_grad_hooks or {}
    for key in [key for key, known in hooks.items() if known is hook]:
        del hooks[key]
    with _trainable(param) as possible:
        if possible:
            Tensor.register_post_accumulate_grad_hook(param, hook)


def has_user_hooks(param: Tensor) -> bool:
    """Say whether `param` has any gradient hook besides zcompile's one post-accumulate hook."""
    return bool(param._backward_hooks) or len(param._post_accumulate_grad_hooks or ()) > 1


def set_engine_grad(param: Tensor, grad: Tensor | None) -> None:
    Tensor.grad.__set__(param, grad)  # type: ignore[union-attr]


engine_requires_grad = Tensor.requires_grad.__get__  # type: ignore[attr-defined]


def engine_data(tensor: Tensor) -> Any:
    return Tensor.data.__get__(tensor)  # type: ignore[attr-defined]


def as_parameter_with_version_of(master: Tensor, new: Tensor) -> Tensor:
    """Return `new` as a parameter that shares its version counter with `master`."""
    alias = master.detach()
    Tensor.data.__set__(alias, new)  # type: ignore[attr-defined]
    vars(alias).clear()
    vars(alias).update(vars(new), _is_param=True)
    for slot in getattr(type(new).__mro__[1], "__slots__", ()):  # DTensor keeps its parts in slots.
        setattr(alias, slot, getattr(new, slot))
    return alias


def view_base(tensor: Tensor) -> Tensor:
    """Return the tensor that autograd knows `tensor` to be a view of, or else `tensor` itself."""
    base = tensor._base
    return tensor if base is None else base


def allow_foreach(cls: type[Tensor]) -> None:
    _optimizer_foreach_types.append(cls)
    _utility_foreach_types.append(cls)


def fake_mode_of(tensor: Tensor) -> Any:
    return tensor.fake_mode  # type: ignore[attr-defined]


def is_functionalized(tensor: Tensor) -> bool:
    return isinstance(tensor, FunctionalTensor) or torch._is_functional_tensor(tensor)


class plain_ops:
    """This context runs our tensor code outside the caller's autograd, autocast, inference and functorch modes.

    It also leaves the dispatch modes of selective checkpoints.
    """

    _autocast: Any = None
    _functorch: Any = None
    _modes: list[Any] | None = None

    def __enter__(self) -> None:
        self._inference = torch.inference_mode(False) if torch.is_inference_mode_enabled() else None
        if self._inference:
            self._inference.__enter__()
        self._grad = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)
        # Some guards act when made and some when entered, so each is entered before the next is made.
        if torch._C._is_any_autocast_enabled():
            self._autocast = torch._C._DisableAutocast()
            self._autocast.__enter__()
        if torch._C._are_functorch_transforms_active():
            self._functorch = torch._C._DisableFuncTorch()
            self._functorch.__enter__()
        if torch._C._len_torch_dispatch_stack():
            self._modes = _leave_selective_checkpoints()

    def __exit__(self, *error: Any) -> None:
        if self._modes:
            _set_modes(self._modes)
        if self._functorch:
            self._functorch.__exit__(*error)
        if self._autocast:
            self._autocast.__exit__(*error)
        torch._C._set_grad_enabled(self._grad)
        if self._inference:
            self._inference.__exit__(*error)


def _leave_selective_checkpoints() -> list[Any] | None:
    """Leave the modes of selective checkpoints, which expect the same operators on recomputation.

    Return the stack of modes to restore, if any.
    """
    modes = _get_current_dispatch_mode_stack()
    others = [mode for mode in modes if type(mode).__module__ != "torch.utils.checkpoint"]
    if len(others) == len(modes):
        return None
    _set_modes(others)
    return modes


def _set_modes(modes: list[Any]) -> None:
    while torch._C._len_torch_dispatch_stack():
        _pop_mode()
    for mode in modes:
        _push_mode(mode)


def current_stream_id(device_index: int) -> int:
    """Return the current stream's id, many times faster than `torch.cuda.current_stream`, which creates an object."""
    return torch._C._cuda_getCurrentStream(device_index)[0]


def under_func_transform() -> bool:
    """Say whether a transform of `torch.func`, such as `grad` or `vmap`, is running."""
    return torch._C._are_functorch_transforms_active()


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return autocast's dtype on `device`, or None if autocast is off."""
    if not torch._C._is_any_autocast_enabled() or device.type == "meta" or not torch.is_autocast_enabled(device.type):
        return None
    return torch.get_autocast_dtype(device.type)


def called_under_autocast(device: torch.device) -> bool:
    """Say, inside `__torch_dispatch__`, whether autocast was on where the user called the operator."""
    with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
        return device.type != "meta" and torch.is_autocast_enabled(device.type)


def call_directly(op: Any, kernel: Callable[..., Any], applies: Callable[[Any], bool]) -> None:
    """Make an operator of ours skip the dispatcher when `applies` accepts its first argument and no profiler is on.

    The dispatcher would only convert each argument to C++ and back, which takes longer than most of our kernels.
    """
    dispatched = op._op

    class Direct(type(op)):  # type: ignore[misc]
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            if args and not kwargs and applies(args[0]) and not is_profiling():
                return kernel(*args)
            return dispatched(*args, **kwargs)

    op.__class__ = Direct


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def is_composite(op: OpOverload) -> bool:
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and op.has_kernel_for_dispatch_key(
        torch._C.DispatchKey.CompositeImplicitAutograd
    )


def is_held_by_torch(tensor: Tensor) -> bool:
    """Say whether anything but its Python object refers to `tensor`, as autograd does to a tensor that it has saved."""
    return tensor._use_count() > 1  # type: ignore[attr-defined]
