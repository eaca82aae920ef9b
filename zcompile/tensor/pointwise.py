"""This module computes on local shards, inside a write phase. That includes writes, and an optimizer's arithmetic.

An operator is *pointwise* if each element of its result follows from the same element of each argument. Such an
operator runs on the local shards with no communication, and its result is sharded, which is how optimizer state gets
sharded. Any other write runs on unsharded copies, and each rank keeps its local shard of the result.

A *column* is the tensors that an operator combines: all of its operands, or for a `foreach` operator the n-th tensor of
each list. A column's *like* is a shard that has the shape of the column's result. Each tensor in the column is cut to
match the local rows of that shard. A column with no like runs unsharded.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.control.fingerprints import fingerprint
from zcompile.ops.traits import is_tensor_list, replace
from zcompile.runtime import offload
from zcompile.runtime.context import runtime_of
from zcompile.runtime.state import Shard
from zcompile.tensor.call import Call, replace_sharded
from zcompile.tensor.read import read, view_onto
from zcompile.tensor.subclass import ShardedTensor, covers_shard, shard_of, wrap


def in_phase(call: Call) -> Any:
    """Run a pointwise operator that writes nothing on the local shards, and return a sharded result.

    Pass the call on outside a write phase, if autograd would record it, or if its result is on another device.
    """
    if not runtime_of(call.shards[0]).write_phase or call.kwargs.get("device") not in (None, call.sharded[0].device):
        return NotImplemented
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.sharded):
        return NotImplemented
    return compute(call)


def compute(call: Call) -> Any:
    """Run the call on plain tensors: on local shards where it is pointwise, and on unsharded copies where it is not."""
    operator = call.operator
    likes: Sequence[Shard | None] = call.shards
    if (args := _aligned_arguments(call)) is not None:
        result = operator.op(*args, **call.kwargs)
        if operator.written:
            return None if result is None else call.args[0]
    else:
        with compat.tensors.plain_ops():
            operands = _Operands(call)
            result = operands.run()
        if operator.written:
            return replace(result, lambda tensor: operands.originals.get(id(tensor), tensor), Tensor)
        likes = operands.likes
    order = call.kwargs.get("memory_format")
    if type(result) is Tensor and likes[0]:
        return _sharded_like(likes[0], result, order)
    if not operator.listwise:
        return replace(result, lambda item: _sharded_like(likes[0], item, order) if likes[0] else item, Tensor)
    sources = next(filter(is_tensor_list, call.args))
    return [
        _sharded_like(like, item, order) if like else item.to(source.device)
        for like, item, source in zip(likes, result, sources)
    ]


def _aligned_arguments(call: Call) -> list[Any] | None:
    """Return the arguments with each sharded tensor replaced by its local shard, or None if that is not enough.

    This is the fast path of an optimizer's step. It applies if each column has only scalars and tensors that cover
    their shards, and those shards have one layout and are not offloaded.
    """
    if not (call.operator.simple and call.covers_all) or torch.is_inference_mode_enabled():
        return None
    listwise = call.operator.listwise
    count = len(call.args[0]) if listwise else 1
    comm = call.shards[0].comm
    layouts = []
    local = []
    for shard in call.shards:
        if shard.comm is not comm or shard.on_host or not shard.layout.shape:
            return None
        layouts.append(shard.layout)
        local.append(shard.local)
    args: list[Any] = []
    taken = 0
    for arg in call.args:
        if not listwise and isinstance(arg, ShardedTensor):
            args.append(local[taken])
            taken += 1
        elif listwise and type(arg) is list and len(arg) == count and isinstance(arg[0], ShardedTensor):
            args.append(local[taken : taken + count])
            taken += count
        elif args and (type(arg) is float or all(map(_is_scalar, arg if type(arg) is list else [arg]))):
            args.append(arg)
        else:
            return None
    # `taken` exceeds `len(local)` if a list holds a plain tensor, and falls short if a keyword argument is sharded.
    is_aligned = taken == len(local) and layouts == layouts[:count] * (taken // count)
    return args if is_aligned and all(map(_is_scalar, call.kwargs.values())) else None


def _is_scalar(value: Any) -> bool:
    if isinstance(value, Tensor):
        return type(value) is Tensor and not value.ndim
    return value is None or isinstance(value, (int, float)) or value is torch.preserve_format


class _Operands:
    """This class runs a call that `_aligned_arguments` has declined, by cutting or gathering each of its tensors."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._operator = call.operator
        self._changed: dict[Shard, Tensor] = {}  # The call writes to these unsharded copies.
        self.originals: dict[int, Tensor] = {}  # It maps the id of each plain stand-in to its sharded tensor.
        self.likes: list[Shard | None] = []

    def run(self) -> Any:
        operator = self._operator
        bound = self._call.bound
        lists, columns = operator.columns(bound)
        plain = operator.from_columns(bound, lists, [self._column(column) for column in columns])
        plain |= {name: replace_sharded(bound[name], self._unsharded) for name in bound if lists and name not in lists}
        # The memory format describes the unsharded tensor, which may have more dimensions than the local shard.
        if self.likes[0] and plain.get("memory_format"):
            plain["memory_format"] = torch.contiguous_format
        if any(shard.on_host for shard in self._call.shards) and (like := next(filter(None, self.likes), None)):
            runtime_of(like).offload.before_writes()  # A read earlier in this step may still be copying to the device.
            result = offload.call_on_host(self._call.run, plain, operator.written)
        else:
            result = self._call.run(plain)
        if operator.collective:
            compat.collective_hook.wait_for_c10d(result)
            results = compat.tensors.flatten(result)[0]
            compat.distributed.wait_for_functional(item for item in results if isinstance(item, Tensor))
        for shard, unsharded in self._changed.items():
            shard.local.copy_(shard.layout.take(unsharded, shard.comm.shard_rank))
        return result

    def _column(self, arguments: dict[str, Any]) -> dict[str, Any]:
        tensors = {name: t for name, t in arguments.items() if isinstance(t, Tensor) and name != "state_steps"}
        like = self._find_like(tensors) if self._operator.pointwise else None
        self.likes.append(like)
        if like:
            return arguments | {name: self._local(tensor, like) for name, tensor in tensors.items()}
        return {
            name: replace_sharded(value, self._copy_to_change if name in self._operator.written else self._unsharded)
            for name, value in arguments.items()
        }

    def _find_like(self, tensors: dict[str, Tensor]) -> Shard | None:
        """Return a shard with the shape of the column's result, or None. Each target must cover its own shard."""
        targets = [tensor for name, tensor in tensors.items() if name in self._operator.written]
        shapes = {tensor.shape for tensor in tensors.values()}
        shape = shapes.pop() if len(shapes) == 1 else torch.broadcast_shapes(*shapes)
        if not all(covers_shard(target) and target.shape == shape for target in targets):
            return None  # If the shapes do not fit, torch raises its own error on the unsharded tensors.
        candidates = (shard_of(tensor) for tensor in targets or tensors.values() if covers_shard(tensor))
        return next((s for s in candidates if s.layout.shape == shape and runtime_of(s).write_phase), None)

    def _local(self, tensor: Tensor, like: Shard) -> Tensor:
        if isinstance(tensor, ShardedTensor):
            shard = shard_of(tensor)
            if shard.comm is like.comm and shard.layout == like.layout and covers_shard(tensor):
                self.originals[id(shard.local)] = tensor
                return shard.local
            tensor = self._unsharded(tensor)
        elif tensor.ndim and (phase := runtime_of(like).write_phase) and phase.frame:
            runtime_of(like).rank_local.step_operands.append(fingerprint(tensor))
        if not (like.layout.shape or self._operator.listwise):
            return tensor  # Keep it 0-dimensional, since type promotion gives such a tensor a lower priority.
        return like.layout.take_operand(tensor, like.comm.shard_rank)

    def _unsharded(self, tensor: ShardedTensor) -> Tensor:
        is_changed = tensor._source in self._changed
        return view_onto(self._changed[shard_of(tensor)], tensor) if is_changed else read(tensor)

    def _copy_to_change(self, tensor: ShardedTensor) -> Tensor:
        shard = shard_of(tensor)
        if shard not in self._changed:
            self._changed[shard] = runtime_of(shard).gather(shard)
        view = view_onto(self._changed[shard], tensor)
        self.originals[id(view)] = tensor
        return view


def _sharded_like(like: Shard, local: Tensor, order: torch.memory_format | None = None) -> Tensor:
    shard = runtime_of(like).registry.state_like(like, local)
    if order not in (None, torch.preserve_format):
        shard.stride = torch.empty(like.layout.shape, device="meta", memory_format=order).stride()
    return wrap(shard)
