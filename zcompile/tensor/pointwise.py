"""Computes on local shards, inside a write phase: every write, and an optimizer's arithmetic.

An operator is pointwise if each element of its result follows from the same element of each argument. It then runs on
the local shards, with no communication, and that is what shards optimizer state. Any other write runs on unsharded
copies, of which each rank keeps its own part.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.layout import Layout
from zcompile.control.fingerprints import fingerprint
from zcompile.ops.traits import UNSCALE, Operator, replace
from zcompile.runtime import offload
from zcompile.runtime.context import runtime_of
from zcompile.runtime.state import Shard
from zcompile.tensor.call import Call, replace_sharded
from zcompile.tensor.read import private_copy, read, view_onto
from zcompile.tensor.subclass import ShardedTensor, covers_shard, shard_of, wrap

_BOOKKEEPING = {"zero_", "_foreach_zero_", UNSCALE}

# The quick case: an optimizer step on tensors that are sharded alike. It gives what `compute` would, in less Python.


class _Unlike(Exception):
    """The arguments need the general case."""


def quickly(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    listed = operator.listwise
    if not listed and (not (like := getattr(args[0], "_covers", None)) or not runtime_of(like).write_phase):
        return NotImplemented
    likes: list[Any] = [getattr(tensor, "_covers", None) for tensor in (args[0] if listed else args[:1])]
    if not likes or None in likes or operator.name in _BOOKKEEPING or not _is_plain_step(likes[0], operator, kwargs):
        return NotImplemented
    layouts = [like.layout for like in likes]
    try:
        plain = [
            _locals_like(arg, likes, layouts) if type(arg) is list else _local_like(arg, likes[0], listed)
            for arg in args
        ]
    except _Unlike:
        return NotImplemented
    written = [arg for name, arg in zip(operator.arguments, args) if name in operator.written]
    targets = list(itertools.chain(*written)) if listed else written
    if set(map(type, targets)) - {ShardedTensor} or (not written and torch.is_grad_enabled()):
        return NotImplemented
    result = operator.op(*plain, **kwargs)
    for tensor in targets:
        tensor._covers.note_write(tensor._versioned)
    if written:
        return None if listed else args[0]
    made = [_sharded_like(like, local) for like, local in zip(likes, result if listed else [result])]
    return made if listed else made[0]


def _is_plain_step(like: Shard, operator: Operator, kwargs: dict[str, Any]) -> bool:
    runtime = runtime_of(like)
    if not runtime.write_phase or runtime.has_new_grads or not (phase := runtime.write_phase) or not phase.frame:
        return False
    if compat.autograd.in_backward() or torch.is_inference_mode_enabled():
        return False
    scalars = all(_is_scalar(value) or value is torch.preserve_format for value in kwargs.values())
    return scalars and operator.written.isdisjoint(kwargs)


def _is_scalar(value: Any) -> bool:
    return value is None or isinstance(value, int | float) or (type(value) is Tensor and not value.ndim)


def _local_like(value: Any, like: Shard, scalars_only: bool = False) -> Any:
    shard: Shard | None = getattr(value, "_covers", None)
    if like.on_host or (shard and shard.on_host):
        raise _Unlike
    if shard and not scalars_only and _alike(shard, like) and like.layout.shape:
        return shard.local
    if _is_scalar(value):
        return value
    raise _Unlike


def _locals_like(values: list[Any], likes: list[Any], layouts: list[Layout]) -> list[Any]:
    if len(values) not in (0, len(likes)) or likes[0].comm is not likes[-1].comm:
        raise _Unlike
    kinds = set(map(type, values))
    if kinds == {ShardedTensor}:  # A parameter's gradient and state share its layout.
        shards = [value._covers for value in values]
        found = [
            shard.local
            for shard, layout in zip(shards, layouts)
            if shard and shard.layout is layout and layout.shape and not shard.on_host
        ]
        if len(found) == len(values):
            return found
    elif kinds == {Tensor} and not any([value.ndim for value in values]):  # such as the counts of steps
        return values
    return [_local_like(value, like) for value, like in zip(values, likes)]


# The general case


def in_phase(call: Call) -> Any:
    """A pointwise result may stay sharded only in a write phase, and if autograd does not follow it."""
    first = call.sharded[0]
    if not runtime_of(shard_of(first)).write_phase or call.bound.get("device") not in (None, first.device):
        return NotImplemented
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.sharded):
        return NotImplemented
    return compute(call)


def compute(call: Call) -> Any:
    operator, bound, operands = call.operator, call.bound, _Operands(call.operator)
    if _scales_a_list(call):
        with compat.tensors.plain_ops():
            return operator.op([shard.local for shard in call.shards], *call.args[1:])
    with compat.tensors.plain_ops():
        lists, columns = operator.columns(bound)
        plain = operator.from_columns(bound, lists, [operands.column(column) for column in columns])
        plain |= {
            name: replace_sharded(bound[name], operands.unsharded) for name in bound if lists and name not in lists
        }
        if operands.likes[0] and plain.get("memory_format"):  # it is the whole tensor's, which may have more dimensions
            plain["memory_format"] = torch.contiguous_format
        if operands.on_host:
            # An unsharded read in this step may still be on its way up.
            runtime_of(next(filter(None, operands.likes))).offload.before_writes()
        result = offload.call_on_host(call.run, plain, operator.written) if operands.on_host else call.run(plain)
        if operator.collective:
            compat.distributed.wait_for_c10d(result)
            compat.distributed.wait_for_functional(
                item for item in compat.tensors.flatten(result)[0] if isinstance(item, Tensor)
            )
        operands.keep_own_parts()
    if operator.written:
        return replace(result, lambda tensor: operands.originals.get(id(tensor), tensor), Tensor)
    order, first = bound.get("memory_format"), operands.likes[0]
    if not lists:
        return replace(result, lambda item: _sharded_like(first, item, order) if first else item, Tensor)
    return [
        _sharded_like(like, item, order) if like else item.to(source.device)
        for like, item, source in zip(operands.likes, result, bound[lists[0]])
    ]


def _scales_a_list(call: Call) -> bool:
    """As clipping does: each tensor is changed in place, by the same scalar."""
    operator, (tensors, *others) = call.operator, call.args
    if not (operator.listwise and operator.simple and operator.written and all(map(_is_scalar, others))) or call.kwargs:
        return False
    covers = len(call.sharded) == len(tensors) and all([tensor._covers for tensor in tensors])
    return covers and all([shard.layout.shape and not shard.on_host for shard in call.shards])


class _Operands:
    """Replaces the sharded arguments of one call with plain ones."""

    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        self._changed: dict[Shard, Tensor] = {}
        self.on_host = False  # some of the local shards are offloaded
        self.originals: dict[int, Tensor] = {}
        self.likes: list[Shard | None] = []  # for each column, the shard that it was cut to match

    def column(self, arguments: dict[str, Any]) -> dict[str, Any]:
        written = self._operator.written
        like = self._common_shard(arguments) if self._operator.pointwise else None
        self.likes.append(like)
        if like is None:
            return {
                name: replace_sharded(value, self._copy_to_change if name in written else self.unsharded)
                for name, value in arguments.items()
            }
        return {
            name: self._local(value, like) if isinstance(value, Tensor) and name != "state_steps" else value
            for name, value in arguments.items()
        }

    def unsharded(self, tensor: ShardedTensor) -> Tensor:
        shard = shard_of(tensor)
        if tensor._source is shard and shard in self._changed:
            return view_onto(self._changed[shard], tensor)
        return read(tensor)

    def keep_own_parts(self) -> None:
        for shard, unsharded in self._changed.items():
            shard.local.copy_(shard.layout.take(unsharded, shard.comm.shard_rank))

    def _common_shard(self, arguments: dict[str, Any]) -> Shard | None:
        tensors = {name: t for name, t in arguments.items() if isinstance(t, Tensor) and name != "state_steps"}
        targets = [tensor for name, tensor in tensors.items() if name in self._operator.written]
        if not all(map(covers_shard, targets)):
            return None
        shapes = {tensor.shape for tensor in tensors.values()}
        shape = shapes.pop() if len(shapes) == 1 else torch.broadcast_shapes(*shapes)
        if any(target.shape != shape for target in targets):
            return None  # on unsharded tensors, torch raises its own error
        candidates = (shard_of(tensor) for tensor in targets or tensors.values() if covers_shard(tensor))
        return next((s for s in candidates if s.layout.shape == shape and runtime_of(s).write_phase), None)

    def _local(self, tensor: Tensor, like: Shard) -> Tensor:
        if isinstance(tensor, ShardedTensor):
            shard = shard_of(tensor)
            if _alike(shard, like) and covers_shard(tensor):
                self.originals[id(shard.local)] = tensor
                self.on_host |= shard.on_host
                return shard.local
            tensor = self.unsharded(tensor)
        elif tensor.ndim and (phase := runtime_of(like).write_phase) and phase.frame:
            runtime_of(like).rank_local.step_operands.append(fingerprint(tensor))
        if not (like.layout.shape or self._operator.listwise):
            return tensor  # as a scalar, it has less say in the result's dtype
        return like.layout.take_operand(tensor, like.comm.shard_rank)

    def _copy_to_change(self, tensor: ShardedTensor) -> Tensor:
        shard = shard_of(tensor)
        if shard not in self._changed:
            self._changed[shard] = private_copy(shard)
        view = view_onto(self._changed[shard], tensor)
        self.originals[id(view)] = tensor
        return view


# Both


def _alike(shard: Shard, like: Shard) -> bool:
    return shard.comm is like.comm and (shard.layout is like.layout or shard.layout == like.layout)


def _sharded_like(like: Shard, local: Tensor, order: torch.memory_format | None = None) -> Tensor:
    shard = runtime_of(like).registry.state_like(like, local)
    if order not in (None, torch.preserve_format):
        shard.stride = torch.empty(like.layout.shape, device="meta", memory_format=order).stride()
    return wrap(shard)
