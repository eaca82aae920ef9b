"""This module postpones computing from sharded tensors, so that a rank can convert a model one tensor at a time.

A library such as transformers converts an entire state dict before it saves any tensor. Inside `Deferring`, each
converted tensor is a `Deferred`, which has no values until they are needed. This is unrelated to deferred gradients.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from zcompile import compat
from zcompile.ops.traits import describe, replace
from zcompile.runtime.state import Shard
from zcompile.tensor import address
from zcompile.tensor.read import geometry, read_alone, view_onto
from zcompile.tensor.subclass import ShardedTensor, shard_of, wrap

_AT_ONCE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.nondeterministic_seeded}


class Deferred(Tensor):
    """This is an operator's result that is computed only when it is needed. It has the result's geometry."""

    _compute: Callable[[], Tensor]
    _value: Tensor | None = None
    origins: frozenset[str]  # These name the tensors from `Deferring.source` that it is computed from.
    _like: Tensor
    _mode: Deferring
    __torch_function__ = compat.tensors.no_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _lazy_among(args, kwargs)[0]._mode.__torch_dispatch__(op, types, args, kwargs)

    def full_tensor(self) -> Tensor:
        return self._mode.value(self)

    def numpy(self, *, force: bool = False) -> Any:
        return self.full_tensor().numpy(force=force)

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    def untyped_storage(self) -> Any:
        return address.storage_of(self._compute, self._like.untyped_storage().nbytes(), "A converted weight")

    def data_ptr(self) -> Any:
        return address.data_ptr(self, "A converted weight")

    def _memory(self) -> NoReturn:
        raise address.no_address("A converted weight", "to read")

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full_tensor().__reduce_ex__(protocol)


class Deferring(compat.tensors.TorchDispatchMode):
    """In this mode, operators on sharded tensors are postponed, and this rank later reads their inputs by peer fetch.

    The mode caches the last two inputs that it has computed or fetched. So splitting a stacked weight into slices does
    not fetch the stack again for each slice.
    """

    def __init__(self) -> None:
        super().__init__()
        self._recent: deque[tuple[object, Tensor]] = deque(maxlen=2)
        self._waiting = weakref.WeakValueDictionary[int, Deferred]()
        self._numbers = itertools.count()

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        operator, kwargs, lazy = describe(op), kwargs or {}, _lazy_among(args, kwargs)
        if not any(isinstance(tensor, Deferred) for tensor in lazy) and (not lazy or operator.view or operator.written):
            return op(*args, **kwargs)

        if _lazy_among([operator.bind(args, kwargs).get(name) for name in operator.written], {}):
            # This operator writes to a deferred or sharded tensor. So compute all postponed results now: they need the
            # old values, and views must share memory with their bases.
            for tensor in list(self._waiting.values()):
                tensor._value = self.value(tensor)
            self._waiting.clear()
            self._recent.clear()
        at_once = operator.written or _AT_ONCE.intersection(op.tags)
        if not at_once:  # Copy the plain tensors, since the caller may change them before the operator runs.
            args, kwargs = compat.tensors.map_tensors(
                lambda t: t if compat.tensors.is_wrapper(t) else t.clone(), (args, kwargs)
            )

        def run(change: Callable[[Any], Any], **others: Any) -> Any:
            plain_args, plain_kwargs = compat.tensors.map_tensors(change, (args, kwargs))
            return op(*plain_args, **plain_kwargs | others)

        compute = functools.partial(run, functools.partial(self.value, keep=True))
        if at_once:
            return compute()
        device = kwargs.get("device") or lazy[0].device
        likes = run(_without_values, **{"device": "meta"} if "device" in kwargs else {})
        origins = frozenset().union(*(tensor.origins for tensor in lazy if isinstance(tensor, Deferred)))
        defer = functools.partial(self._defer, origins, device)
        if isinstance(likes, Tensor):
            return defer(likes, compute)
        if not isinstance(likes, list | tuple):
            return likes
        return type(likes)(defer(like, lambda n=n: compute()[n]) for n, like in enumerate(likes))  # type: ignore[misc]

    def source(self, name: str, dtype: torch.dtype, shape: Sequence[int], read: Callable[[], Tensor]) -> Deferred:
        """Return a CPU tensor that is read only when it is needed. What is computed from it is deferred too."""
        like = torch.empty(tuple(shape), dtype=dtype, device="meta")
        return self._defer(frozenset([name]), torch.device("cpu"), like, lambda: read().contiguous())

    def value(self, tensor: Any, keep: bool = False) -> Tensor:
        """Return the value of any tensor, deferred or not. The caller must not write to it."""
        if isinstance(tensor, Deferred):
            return self._recall(tensor._compute, tensor._compute, keep) if tensor._value is None else tensor._value
        if not isinstance(tensor, ShardedTensor):
            return tensor
        if (shard := shard_of(tensor)) is not tensor._source:
            return tensor.full_tensor()
        unsharded = self._recall(shard, lambda: self.fetch(shard), tensor.numel() < shard.layout.numel)
        return view_onto(unsharded, tensor)

    def fetch(self, shard: Shard) -> Tensor:
        """Return the unsharded value of `shard`, with its true strides."""
        return read_alone(wrap(shard))

    def _recall(self, source: object, make: Callable[[], Tensor], keep: bool) -> Tensor:
        for known, value in self._recent:
            if known is source:
                return value
        value = make()
        if keep:
            self._recent.append((source, value))
        return value

    def _defer(
        self, origins: frozenset[str], device: torch.device, like: Tensor, compute: Callable[[], Tensor]
    ) -> Deferred:
        tensor = compat.tensors.make_wrapper(
            Deferred, like.shape, like.stride(), like.storage_offset(), like.dtype, device
        )
        tensor._compute = compute
        tensor._like = like
        tensor._mode = self
        tensor.origins = origins
        self._waiting[next(self._numbers)] = tensor
        return tensor


def _lazy_among(args: Any, kwargs: Any) -> list[Any]:
    """Return the deferred and the sharded tensors among the arguments, the deferred ones first."""
    found: list[Any] = []
    for kind in (Deferred, ShardedTensor):
        replace([*args, *(kwargs or {}).values()], found.append, kind)
    return found


def _without_values(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Deferred):
        return tensor._like
    return geometry(tensor) if isinstance(tensor, ShardedTensor) else tensor.to("meta")
