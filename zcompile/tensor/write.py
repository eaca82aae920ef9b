"""Operators that all ranks run together: writes to sharded tensors, and arithmetic inside an optimizer step.

Pointwise work is done on the rows. Anything else is done on whole copies, of which each rank keeps its rows.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.errors import ShardingError
from zcompile.ops.traits import UNSCALE, Operator, is_tensor_list, replace
from zcompile.runtime import offload, replicas
from zcompile.runtime.state import Shard, names
from zcompile.tensor import checks
from zcompile.tensor.read import private_copy, read, view_onto
from zcompile.tensor.subclass import ShardedTensor, is_whole, shard_of, wrap


def write(operator: Operator, bound: dict[str, Any], positional: int, targets: list[ShardedTensor]) -> Any:
    shards = [shard_of(target) for target in targets]
    team = shards[0].team
    if any(shard.team is not team for shard in shards):
        raise ShardingError(f"{operator.name} cannot write to tensors of different meshes at once: {names(shards)}.")
    checks.check_write(operator.name, shards)
    if compat.called_under_autocast(team.device):
        for weight in filter(None, (shard.weight for shard in shards)):
            weight.exact = True
    if team.section:
        for shard in shards:
            shard.edits = ()
        return _write(operator, bound, positional, targets, shards)
    if operator.op.namespace == "c10d":
        checks.check_collective(team, operator.name, shards)
    places = [(shard.id, tuple(t.shape), t.stride(), t.storage_offset()) for shard, t in zip(shards, targets)]
    part = "" if all(map(is_whole, targets)) else f"a view at offset {targets[0].storage_offset()} of "
    with team.writing((operator.name, places), f"writing to {part}{names(shards)} with {operator.name}", shards):
        team.budget.before_edit([shard.weight for shard in shards if shard.weight])
        checks.note_edit(shards, [value for name, value in bound.items() if name not in operator.written])
        return _write(operator, bound, positional, targets, shards)


def _write(
    operator: Operator, bound: dict[str, Any], positional: int, targets: list[ShardedTensor], shards: list[Shard]
) -> Any:
    result = compute(operator, bound, positional)
    team, section = shards[0].team, shards[0].team.section
    if torch.Tag.nondeterministic_seeded in operator.op.tags or (section and not section.frame and _has_plain(bound)):
        with compat.plain_ops():
            replicas.follow_first(team, shards)
    for shard, target in zip(shards, targets):
        shard.note_write(target._versioned)
        if operator.name in ("zero_", "_foreach_zero_") and shard.gradient_of and is_whole(target):
            weight = shard.gradient_of()
            if weight and weight.grad is shard:
                weight.set_live(False)
    if operator.name == UNSCALE:
        found = bound["found_inf"]
        team.meet(UNSCALE, f"checking {names(shards)} for overflow")
        found.copy_(team.exchange(found, "the overflow flags").amax(0))
    return result


def _has_plain(bound: dict[str, Any]) -> bool:
    items = (item for value in bound.values() for item in (value if is_tensor_list(value) else [value]))
    return any(type(item) in (Tensor, torch.nn.Parameter) and item.ndim for item in items)


def stays_sharded(bound: dict[str, Any], sharded: Sequence[ShardedTensor]) -> bool:
    """Whether a pointwise result may be left in rows: only in a step, and if autograd does not follow it."""
    first = sharded[0]
    if not shard_of(first).team.section or bound.get("device") not in (None, first.device):
        return False
    return not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in sharded))


def compute(operator: Operator, bound: dict[str, Any], positional: int) -> Any:
    call = _Call(operator)
    lists = [name for name, value in bound.items() if operator.listwise and is_tensor_list(value)]
    with compat.plain_ops():
        if lists:
            columns = [call.column(dict(zip(lists, column))) for column in zip(*(bound[name] for name in lists))]
            plain = {name: [column[name] for column in columns] for name in lists}
            plain = {name: plain.get(name) or replace(value, call.whole) for name, value in bound.items()}
        else:
            plain = call.column(bound)
        if call.on_host:
            next(filter(None, call.likes)).team.offload.before_writes()  # a whole read in this step may be going up
        run = functools.partial(operator.call, positional=positional)
        result = offload.call_on_host(run, plain, operator.written) if call.on_host else run(plain)
        if operator.op.namespace == "c10d":
            compat.wait_for_c10d(result)
        call.keep_rows()
    if operator.written:
        return replace(result, lambda tensor: call.originals.get(id(tensor), tensor), Tensor)
    if lists:
        homes = (first.device for first in bound[lists[0]])
        return [
            _sharded_like(like, item, bound) if like else item.to(home)
            for like, item, home in zip(call.likes, result, homes)
        ]
    return replace(result, lambda item: _sharded_like(call.likes[0], item, bound), Tensor)


class _Call:
    """Replaces the sharded arguments of one call with plain ones."""

    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        self._changed: dict[Shard, Tensor] = {}
        self.on_host = False  # some of the rows are offloaded
        self.originals: dict[int, Tensor] = {}
        self.likes: list[Shard | None] = []  # for each column, the shard whose rows it was cut to

    def column(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Arguments that the operator combines: all of them, or the n-th of each list."""
        written = self._operator.written
        like = self._common_rows(arguments) if self._operator.pointwise else None
        self.likes.append(like)
        if like is None:
            return {
                name: replace(value, self._copy_to_change if name in written else self.whole)
                for name, value in arguments.items()
            }
        return {
            name: self._rows(value, like) if isinstance(value, Tensor) and name != "state_steps" else value
            for name, value in arguments.items()
        }

    def whole(self, tensor: ShardedTensor) -> Tensor:
        shard = shard_of(tensor)
        if tensor._source is shard and shard in self._changed:
            return view_onto(self._changed[shard], tensor)
        return read(tensor)

    def keep_rows(self) -> None:
        for shard, whole in self._changed.items():
            shard.local.copy_(shard.layout.take(whole, shard.team.rank))

    def _common_rows(self, arguments: dict[str, Any]) -> Shard | None:
        tensors = {name: t for name, t in arguments.items() if isinstance(t, Tensor) and name != "state_steps"}
        targets = [tensor for name, tensor in tensors.items() if name in self._operator.written]
        if not all(map(is_whole, targets)):
            return None
        shapes = {tensor.shape for tensor in tensors.values()}
        shape = shapes.pop() if len(shapes) == 1 else torch.broadcast_shapes(*shapes)
        if any(target.shape != shape for target in targets):
            return None  # on whole tensors, torch raises its own error
        candidates = (shard_of(tensor) for tensor in targets or tensors.values() if is_whole(tensor))
        return next((shard for shard in candidates if shard.layout.shape == shape and shard.team.section), None)

    def _rows(self, tensor: Tensor, like: Shard) -> Tensor:
        if isinstance(tensor, ShardedTensor):
            shard = shard_of(tensor)
            if shard.team is like.team and shard.layout == like.layout and is_whole(tensor):
                self.originals[id(shard.local)] = tensor
                self.on_host |= shard.on_host
                return shard.local
            tensor = self.whole(tensor)
        shape = like.layout.shape
        if tensor.shape[:1] != shape[:1] or tensor.ndim != len(shape) or (not shape and not self._operator.listwise):
            return tensor  # it is broadcast along the rows
        return like.layout.take(tensor, like.team.rank).contiguous()

    def _copy_to_change(self, tensor: ShardedTensor) -> Tensor:
        shard = shard_of(tensor)
        if shard not in self._changed:
            self._changed[shard] = private_copy(shard)
        view = view_onto(self._changed[shard], tensor)
        self.originals[id(view)] = tensor
        return view


def _sharded_like(like: Shard | None, rows: Tensor, bound: dict[str, Any]) -> Tensor:
    if like is None:
        return rows
    shard, order = like.team.state_like(like, rows), bound.get("memory_format")
    if order not in (None, torch.preserve_format):
        shard.stride = torch.empty(like.layout.shape, device="meta", memory_format=order).stride()
    return wrap(shard)
