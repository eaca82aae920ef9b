"""Operators that write to a sharded tensor. All ranks run them together, inside a write phase."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.errors import ShardingError
from zcompile.ops.traits import UNSCALE, is_tensor_list
from zcompile.runtime import replicas
from zcompile.runtime.context import Runtime, runtime_of
from zcompile.runtime.state import Shard, names
from zcompile.tensor import checks, edits, pointwise
from zcompile.tensor.call import Call
from zcompile.tensor.subclass import shard_of


def write(call: Call) -> Any:
    operator, targets = call.operator, call.targets
    if not targets:
        return NotImplemented
    shards = [target._covers or shard_of(target) for target in targets]
    runtime = runtime_of(shards[0])
    if len({shard.comm for shard in shards}) > 1:
        raise ShardingError(f"{operator.name} cannot write to tensors of different meshes at once: {names(shards)}.")
    checks.check_write(operator.name, shards)
    if not runtime.write_phase:
        return edits.outside_step(call, shards, runtime, _in_phase)
    if operator.collective:
        checks.check_collective(runtime, operator.name, shards)
    return _in_phase(call, shards, runtime)


def _in_phase(call: Call, shards: list[Shard], runtime: Runtime) -> Any:
    operator, result, phase = call.operator, pointwise.compute(call), runtime.write_phase
    if torch.Tag.nondeterministic_seeded in operator.op.tags or (phase and not phase.frame and _has_plain(call.bound)):
        with compat.tensors.plain_ops():
            replicas.follow_first(runtime.comm, shards)
    for shard, target in zip(shards, call.targets):
        shard.note_write(target._versioned)
    edits.note_zeroed(call, shards, runtime)
    if operator.name == UNSCALE:
        found = call.bound["found_inf"]
        runtime.agreement.barrier(UNSCALE, f"checking {names(shards)} for overflow")
        found.copy_(runtime.comm.exchange(found, "the overflow flags").amax(0))
    return result


def _has_plain(bound: dict[str, Any]) -> bool:
    items = [item for value in bound.values() for item in (value if is_tensor_list(value) else [value])]
    plain = (Tensor, torch.nn.Parameter)
    return any([type(item) in plain and item.ndim for item in items])
