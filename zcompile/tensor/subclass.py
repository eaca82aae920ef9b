"""This module implements `ShardedTensor`, which has the unsharded shape, dtype and strides over a local shard."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from zcompile import compat, compiler
from zcompile.errors import ShardingError
from zcompile.planning.buckets import Buckets
from zcompile.runtime.context import runtime_of
from zcompile.runtime.grad_state import Average
from zcompile.runtime.state import Cast, Shard, ShardedParam
from zcompile.tensor import address
from zcompile.tensor.address import LentCopy
from zcompile.tensor.extension import extension_of, inner_of

Geometry = tuple[Sequence[int], Sequence[int], int]  # These are the sizes, the strides and the storage offset.
_VALID = Average.VALID  # Looking up an enum's member takes as long as the rest of a read of `.grad`.


class OtherBackendError(ShardingError):
    """Another backend is tracing a sharded tensor.

    AOTAutograd would compute on a local shard as if it were unsharded.
    """


@dataclasses.dataclass(eq=False)
class Narrowed:
    """This is a parameter as the model sees it under `param_dtype`. It is not a copy, so writes go to the shard."""

    weight: ShardedParam
    dtype: torch.dtype

    @property
    def shard(self) -> Shard:
        return self.weight.shard


@dataclasses.dataclass(eq=False)
class Traced:
    """This stands for a shard while Dynamo traces."""

    meta: Any
    written: bool = False
    is_read_exactly: bool = False  # The graph reads it other than as a float8 operand.


class ParamMeta(NamedTuple):
    """This is all that a compiled graph assumes of a parameter, beside its geometry. Equal blocks share one graph."""

    exact: bool
    sum_dtype: torch.dtype
    buckets: Buckets
    selective: bool
    travels_in_float8: bool


@dataclasses.dataclass(frozen=True)
class Behavior:
    dispatch: Callable[[compat.tensors.OpOverload, tuple[Any, ...], dict[str, Any]], Any]
    read: Callable[..., Tensor]
    get_grad: Callable[[ShardedTensor], Tensor | None]
    set_grad: Callable[[ShardedTensor, Tensor | None], None]
    set_data: Callable[[ShardedTensor, Tensor], None]
    take_gradients: Callable[[Tensor], None]
    copy_parameter: Callable[[ShardedTensor, dict[int, Any]], Tensor]
    write_items: Callable[[Tensor, str], list[Any]]
    chunk_list: Callable[[Tensor], list[Any]]
    chunk_at: Callable[[Tensor, Any], Tensor]


class ShardedTensor(Tensor):
    """This is a sharded parameter, gradient or optimizer state, or a view of one. Only a parameter has a `_weight`.

    Most of its behavior is in modules that import this module. To avoid an import cycle, `tensor/__init__.py` collects
    their functions in `_behavior`.
    """

    _behavior: ClassVar[Behavior]
    _on_traced: ClassVar[Callable[[], None]]  # `backend/other_backends.py` sets it.
    _source: Shard | Cast | Narrowed | Traced
    _local: Tensor  # Dynamo takes the device from this.
    _weight: ShardedParam | None = None
    _master: Tensor | None = None  # For a narrowed parameter under `param_dtype`, this is the real parameter.
    _covers: Shard | None = None  # This is its shard, if the tensor is known to cover all of it.
    _geometry: Geometry | None = None  # It is set only if the tensor has its source's dtype and no sign bit.
    _versioned = True  # It is False for `.data` and its views, whose writes autograd does not count.
    _is_float8_operand = False  # Its reader rounds it to float8. See `transforms/float8.py`.

    __torch_function__ = compat.tensors.no_torch_function  # type: ignore[assignment]

    @classmethod
    @compat.dynamo.never_traced
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls._behavior.dispatch(op, args, kwargs or {})

    @compiler.disable
    def full_tensor(self) -> Tensor:
        """Return the unsharded value, as a new plain tensor.

        Any rank may call this alone. Gradients flow through the result to the sharded tensor.
        """
        return _FullTensor.apply(self)

    @compiler.disable
    def to_local(self) -> Tensor:
        """Return this rank's local shard itself, without a copy. Any rank may call this alone.

        The shard is a run of rows, and a scalar counts as one row. If the first dimension is too short to divide
        evenly, the rows are those of `flatten(0, dim)`. For a gradient, the call first waits for the gradient sync.

        Raises:
            ShardingError: The tensor is a view of a part of a sharded tensor.
        """
        if not covers_shard(self):
            raise ShardingError("A view of a sharded tensor has no local shard of its own. Use full_tensor() on it.")
        runtime_of(shard_of(self)).before_grad_use([shard_of(self)])
        return shard_of(self).local.detach()

    def _get_grad(self) -> Tensor | None:
        """Return `.grad`. Clipping and optimizers read it many times, so a current average is returned directly."""
        weight = self._weight
        if weight is not None and (state := weight.grad_state).average is _VALID and not state.table.dirty:  # noqa: SIM102
            if state.model.averages > 1 and compat.dynamo.outside_dynamo_and_backward():
                loop = state.table.loop
                loop.last = weight.id
                loop.place = None
                return weight.grad_tensor
        return self._find_grad()

    @compiler.disable
    def _find_grad(self) -> Tensor | None:
        return self._behavior.get_grad(self if self._master is None else inner_of(self._master))

    @compat.dynamo.never_traced
    def _set_grad(self, value: Tensor | None = None) -> None:
        self._behavior.set_grad(self if self._master is None else inner_of(self._master), value)

    compat.dynamo.only_inlined(_get_grad.__code__)
    grad = _grad = property(_get_grad, _set_grad, _set_grad)  # type: ignore[assignment]

    @property  # type: ignore[override]
    @compiler.disable
    def data(self) -> Tensor:
        alias = compat.tensors.engine_data(self)
        alias._versioned = False
        return alias

    @data.setter
    @compiler.disable
    def data(self, value: Tensor) -> None:
        if self._master is None or self._weight is None:
            return self._behavior.set_data(self, value)
        if getattr(value, "_source", None) is not self._source:
            self._master.data = value.to(self._master.dtype)
            self._weight.configure(exact=True)  # The value may have been computed from the rounded one.

    @compiler.disable
    def requires_grad_(self, requires_grad: bool = True) -> Any:
        if self._master is None or self._weight is None:
            return super().requires_grad_(requires_grad)
        self._master.requires_grad_(requires_grad)
        if self._weight.model.narrowing and (narrowing := self._weight.model.narrowing()):
            narrowing.renew(self._master)
        return self

    requires_grad = property(compat.tensors.engine_requires_grad, requires_grad_)  # type: ignore[assignment]

    @compiler.disable
    def _set_grad_dtype(self, dtype: torch.dtype | None) -> None:
        weight = self._weight
        if weight and self.requires_grad and dtype not in (None, weight.grad_dtype) and self.grad is not None:
            raise ShardingError(f"{weight.name} has a gradient, so its grad_dtype cannot change. Clear that first.")
        compat.tensors.engine_grad_dtype.__set__(self, dtype)
        if weight:
            weight.ask_grad_dtype(dtype)

    grad_dtype = property(compat.tensors.engine_grad_dtype.__get__, _set_grad_dtype)  # type: ignore[assignment]

    @compiler.disable
    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> Any:
        return super().register_hook(hook) if self._master is None else self._master.register_hook(hook)

    @compiler.disable
    def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], None]) -> Any:
        if self._master is not None:
            return self._master.register_post_accumulate_grad_hook(hook)
        handle = super().register_post_accumulate_grad_hook(hook)
        if self._weight:
            self._behavior.take_gradients(self)
        return handle

    @compiler.disable
    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if self._master is not None:
            return copy.deepcopy(self._master, memo)
        return self._behavior.copy_parameter(self, memo) if self._weight else self._plain()

    @compiler.disable
    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle the unsharded value, so that the file loads without zcompile.

        The value is moved to the host, since a whole model may not fit on the device.
        """
        if weight := shard_of(self).weight:
            weight.model.require_initialized()
        return self._plain("cpu").__reduce_ex__(protocol)

    @compiler.disable
    def __repr__(self, *, tensor_contents: Any = None) -> str:
        if isinstance(self._source, Traced) or compat.dynamo.inside_dynamo():
            return f"ShardedTensor(size={tuple(self.shape)}, dtype={self.dtype})"
        return repr(self._plain())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else object.__format__(self, spec)

    @compiler.disable
    def tolist(self) -> Any:
        return self.detach().full_tensor().tolist()  # type: ignore[attr-defined]

    @compiler.disable
    def numpy(self, *, force: bool = False) -> Any:
        array = self.full_tensor().numpy(force=force)
        array.flags.writeable = False  # The array is a copy, so a write would be lost.
        return array

    @compiler.disable
    def untyped_storage(self) -> Any:
        use = (
            "none"
            if isinstance(self._source, Traced) or compat.dynamo.inside_dynamo()
            else compat.frames.use_of_pointer()
        )
        if use in ("none", "triton"):
            return super().untyped_storage() if use == "none" else self._memory().untyped_storage()
        shard = shard_of(self)
        return address.storage_of(self._source, shard.layout.numel * stored_dtype(self).itemsize, shard.name)

    @compiler.disable
    def data_ptr(self) -> Any:
        if isinstance(self._source, Traced) or compat.dynamo.inside_dynamo():
            return 0
        if (weight := shard_of(self).weight) and compat.frames.use_of_pointer() == "safetensors":
            weight.model.require_initialized()
        return address.data_ptr(self, shard_of(self).name)

    const_data_ptr = data_ptr

    @compiler.disable
    def _memory(self) -> Tensor:
        """Return an unsharded copy of the tensor's storage for a kernel.

        Within one `compat.frames.kernel_scope`, each call returns the same copy until the shard is written.
        """
        shard = shard_of(self)
        scope = compat.frames.kernel_scope()
        if runtime_of(shard).write_phase or shard.weight is None:
            raise address.no_address(shard.name, "that may write to it")
        if scope is None:
            raise address.no_address(shard.name, "outside a custom autograd Function or a module's call")
        if (key := (self._source, shard.writes)) not in scope:
            count = shard.layout.numel * stored_dtype(self).itemsize // self.itemsize
            with compat.tensors.plain_ops():
                flat = self._behavior.read(self.as_strided([count], [1], 0), for_compute=True)
                scope[key] = LentCopy(shard, flat)
        return scope[key].memory

    # torch.distributed.checkpoint

    def __create_write_items__(self, key: str, _: object) -> list[Any]:
        return self._behavior.write_items(self, key)

    def __create_chunk_list__(self) -> list[Any]:
        return self._behavior.chunk_list(self)

    def __get_tensor_shard__(self, index: object) -> Tensor:
        return self._behavior.chunk_at(self, index)

    def _plain(self, device: str | None = None) -> Tensor:
        value = self.detach().full_tensor().to(device)  # type: ignore[attr-defined]
        if isinstance(self, nn.Parameter):
            return nn.Parameter(value, self.requires_grad)
        return value.requires_grad_(self.requires_grad)

    def __tensor_flatten__(self) -> tuple[list[str], ParamMeta | None]:
        if (weight := self._weight) is None:
            return ["_local"], self._source.meta if isinstance(self._source, Traced) else None
        if weight.flattened is None:
            weight.flattened = ParamMeta(
                weight.exact,
                weight.sum_dtype,
                weight.model.buckets,
                weight.model.is_selective,
                weight.travels_in_float8,
            )
        return ["_local"], weight.flattened

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], meta: ParamMeta | None, size: Any, stride: Any) -> ShardedTensor:
        local = inner["_local"]
        if compat.tensors.is_functionalized(local):
            raise OtherBackendError('A graph with sharded weights can only be traced by backend="zero3".')
        ShardedTensor._on_traced()
        tensor = compat.tensors.make_wrapper(ShardedTensor, size, stride, 0, local.dtype, local.device)
        tensor._source = Traced(meta)
        tensor._local = local
        return tensor


class _FullTensor(torch.autograd.Function):
    @staticmethod
    def forward(tensor: ShardedTensor) -> Tensor:
        with compat.tensors.plain_ops():
            return tensor._behavior.read(tensor, True)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Save nothing, since `backward` only passes the gradient on."""

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad


compat.tensors.allow_foreach(ShardedTensor)


def wrap(shard: Shard) -> ShardedTensor:
    local = shard.local.new_empty(0, device=shard.comm.device) if shard.on_host else shard.local
    tensor = compat.tensors.make_wrapper(ShardedTensor, shard.layout.shape, shard.stride, 0, local.dtype, local.device)
    tensor._source = shard
    tensor._local = local
    tensor._covers = shard
    tensor._geometry = (shard.layout.shape, shard.stride, 0)
    return tensor


def view_of(base: ShardedTensor, like: Tensor, source: Shard | Cast | None = None) -> ShardedTensor:
    """Return a lazy view with the geometry of `like`. It costs nothing until it is read."""
    view = view_with(base, like.shape, like.stride(), like.storage_offset(), like.dtype)
    if source:
        view._source = source
    if like is base:
        view._covers = base._covers
        view._geometry = base._geometry
    if like is not base or not base._geometry:
        compat.tensors.with_sign_bits(view, like)
    return view


def view_with(
    base: ShardedTensor, size: Sequence[int], stride: Sequence[int], offset: Any, dtype: torch.dtype
) -> ShardedTensor:
    if base.is_inference() == torch.is_inference_mode_enabled():
        view = compat.tensors.make_wrapper(ShardedTensor, size, stride, offset, dtype, base.device)
    else:
        with torch.inference_mode(base.is_inference()):
            view = compat.tensors.make_wrapper(ShardedTensor, size, stride, offset, dtype, base.device)
    view._source = base._source
    view._local = base._local
    if not base._versioned:
        view._versioned = False
    if base._is_float8_operand:
        view._is_float8_operand = True
    return view


def covers_shard(tensor: Any) -> bool:
    """Say whether `tensor` is sharded and stands for its entire shard, with the same shape, strides and dtype."""
    if not isinstance(tensor, ShardedTensor) or not isinstance(shard := tensor._source, Shard):
        return False
    return tensor._covers is shard or (
        tensor.shape == shard.layout.shape
        and tensor.stride() == shard.stride
        and tensor.dtype == shard.local.dtype
        and not (tensor.storage_offset() or tensor.is_conj() or tensor.is_neg())
    )


def has_local_shard(tensor: Any) -> bool:
    """Say whether `tensor`, or the tensor that it wraps, covers a shard."""
    return covers_shard(inner_of(tensor))


def shard_of(tensor: Any) -> Shard:
    source: Any = (tensor if type(tensor) is ShardedTensor else inner_of(tensor))._source
    return source if type(source) is Shard else getattr(source, "shard", source)


def stored_dtype(tensor: ShardedTensor) -> torch.dtype:
    """Return the dtype of the elements that `tensor` is a view of."""
    source: Any = tensor._source
    return source.local.dtype if type(source) is Shard else source.dtype


def weight_of(tensor: Any) -> ShardedParam | None:
    inner = tensor if type(tensor) is ShardedTensor else inner_of(tensor)
    if isinstance(inner, ShardedTensor):
        return inner._weight
    return weight_of(getattr(inner, inner.__tensor_flatten__()[0][0])) if is_wrapper_weight(inner) else None


def is_wrapper_weight(tensor: Any) -> bool:
    """Say whether `tensor` is a frozen parameter made of inner tensors, such as a weight that torchao has quantized.

    Once the inner tensors are sharded, `weight_of` returns the weight of the first inner tensor.
    """
    if not hasattr(tensor, "__tensor_flatten__") or isinstance(tensor, ShardedTensor) or extension_of(tensor):
        return False
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad
