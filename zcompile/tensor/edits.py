"""Writes outside an optimizer's step: the user's edits, and the user's collectives.

Both start at one barrier, whose flags say what each rank is about to do. If that is the same edit, with the same
operands, each changes its rows. Otherwise each works on its own value, as `runtime/rank_local.py` describes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.process_group import broadcast_copy
from zcompile.control.ballots import Votes
from zcompile.control.fingerprints import as_numbers, fingerprint
from zcompile.interrupts import uninterrupted
from zcompile.runtime.context import Runtime, runtime_of
from zcompile.runtime.grad_state import Average
from zcompile.runtime.rank_local import warn_of_mixture
from zcompile.runtime.state import Shard, names
from zcompile.tensor import checks
from zcompile.tensor.call import Call
from zcompile.tensor.read import read, read_alone, view_onto
from zcompile.tensor.subclass import ShardedTensor, covers_shard, shard_of

OnRows = Callable[[Call, list[Shard], Runtime], Any]


def may_differ(shards: list[Shard]) -> bool:
    """Whether the ranks may hold own values of these. A model that is being filled has no room for them."""
    first = shards[0].parameter
    if not first or first.model.uninitialized or not all([shard.owner or shard.gradient_of for shard in shards]):
        return False
    return len(runtime_of(first).client.names) > 1


def meet(runtime: Runtime, key: object, what: str, can_go_alone: bool, details: object = None) -> Votes | None:
    """The barrier before an edit, and its flags. None if the others are in a collective, such as a broadcast of it."""
    mine = Votes.of(any={"editing": True, "must stay same": not can_go_alone}, same={"key": key, "details": details})
    flags = runtime.agreement.barrier("edit", what, votes=mine).votes
    if flags.any("in collective") and not flags.any("must stay same"):
        return None
    if not flags.same("key"):
        runtime.agreement.barrier(key, what)  # raises, and names what each rank is doing
    return flags


@uninterrupted
def outside_step(call: Call, shards: list[Shard], runtime: Runtime, on_rows: OnRows) -> Any:
    runtime.detach_casts(shards)
    places = [
        None if t._covers or covers_shard(t) else (tuple(t.shape), t.stride(), t.storage_offset()) for t in call.targets
    ]
    part = f"a view at offset {call.targets[0].storage_offset()} of " if any(places) else ""
    key = (call.operator.name, [shard.id for shard in shards])
    what = f"writing to {part}{names(shards)} with {call.operator.name}"
    if call.operator.collective:
        return _collective(call, shards, runtime, key, what)
    operands = [value for name, value in call.bound.items() if name not in call.operator.written]
    # Clipping scales gradients by a tensor in every step, and a vote on that would make the host wait for the device.
    unvoted = [x for x in operands if type(x) is Tensor and not x.ndim] if shards[0].gradient_of else []
    marks = fingerprint([value for value in operands if not any(value is other for other in unvoted)])
    if (flags := meet(runtime, key, what, may_differ(shards), (places, as_numbers(marks)))) is None:
        return _alone(call, shards, runtime)
    with runtime.phase():
        runtime.budget.before_edit([shard.weight for shard in shards if shard.owner and shard.weight])
        alike = flags.same("details")
        used = map(shard_of, call.sharded) if runtime.rank_local.exist else ()
        owning = [shard for shard in used if shard.rank_local is not None]
        random = torch.Tag.nondeterministic_seeded in call.operator.op.tags
        if (random or not alike) and all(shard.unclaimed for shard in shards):
            return _together(call, shards, runtime, read=False)
        if not flags.any("must stay same") and (owning or random or not alike):
            if not runtime.agreement.any_rank(not runtime.rank_local.has_room(shards), "room", what):
                return _together(call, shards, runtime, not alike or any(shard.reads_rank_local for shard in owning))
            marks = [marks, *(fingerprint(shard.rank_local) for shard in owning)]
            if not random:
                warn_of_mixture(shards)
        if not alike:
            runtime.agreement.barrier(places, what)
        if unvoted or owning or not alike:
            checks.note_edit(shards, [marks, fingerprint(unvoted)])
        return on_rows(call, shards, runtime)


def _collective(call: Call, shards: list[Shard], runtime: Runtime, key: object, what: str) -> Any:
    """The peers may pass plain tensors, and then never come to a barrier of ours."""
    for weight in [shard.parameter for shard in shards if shard.gradient_of]:
        if weight:
            weight.grad_state.accept_average()
    sends = compat.distributed.only_sends(call.operator.name, call.bound)
    can_go_alone = sends or may_differ(shards)
    flags = Votes.of(any={"in collective": True, "must stay same": not can_go_alone}, same={"key": key})
    while not (can_go_alone and (call.operator.name.startswith("recv") or runtime.off_training_thread)):
        verdict = runtime.agreement.barrier("edit", what, "try" if can_go_alone else "must", flags)
        if verdict.lockstep and verdict.votes.same("key"):
            checks.check_collective(runtime, call.operator.name, shards)
            with runtime.phase():
                runtime.budget.before_edit([shard.weight for shard in shards if shard.owner and shard.weight])
                return _together(call, shards, runtime, read=True)
        if verdict.votes.any("must stay same"):
            runtime.agreement.barrier(key, what)  # raises
        if not verdict.votes.any("editing"):
            break
    return call.run_on(read_alone) if sends else _alone(call, shards, runtime)


def _together(call: Call, shards: list[Shard], runtime: Runtime, read: bool) -> Any:
    with compat.tensors.plain_ops():
        all_unsharded = {shard: runtime.rank_local.unsharded(shard) for shard in dict.fromkeys(shards)}
        result = _run(call, all_unsharded)
        if call.operator.collective:
            compat.distributed.wait_for_c10d(result)
            compat.distributed.wait_for_functional(all_unsharded.values())
        for shard in (shard for shard in all_unsharded if shard.unclaimed):
            all_unsharded[shard] = broadcast_copy(all_unsharded[shard], runtime.comm.device, 0, runtime.comm.group)
        runtime.rank_local.replace(all_unsharded, read)
    note_zeroed(call, shards, runtime)
    return result


def note_zeroed(call: Call, shards: list[Shard], runtime: Runtime) -> None:
    """A gradient that is zeroed whole counts as cleared."""
    for shard, target in zip(shards, call.targets) if call.operator.name in ("zero_", "_foreach_zero_") else ():
        if shard.gradient_of and covers_shard(target) and (weight := shard.gradient_of()) and weight.grad is shard:
            weight.grad_state.set_average(Average.NONE)


def _alone(call: Call, shards: list[Shard], runtime: Runtime) -> Any:
    """A collective may go on filling the values until the user waits for it."""
    with compat.tensors.plain_ops():
        all_unsharded = {shard: runtime.rank_local.unsharded(shard, lockstep=False) for shard in dict.fromkeys(shards)}
        runtime.rank_local.replace_alone(all_unsharded)
        return _run(call, all_unsharded, read_alone)


def _run(call: Call, all_unsharded: dict[Shard, Tensor], other: Callable[[ShardedTensor], Tensor] = read) -> Any:
    result = call.run_on(lambda t: view_onto(all_unsharded[t._source], t) if t._source in all_unsharded else other(t))
    for target in call.targets:
        shard_of(target).version += target._versioned
    return result
