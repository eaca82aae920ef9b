"""This module runs the operators that write to a sharded tensor.

Inside a write phase, such as an optimizer's step, each rank just writes its local shards. Any other write is an *edit*,
or one of the user's collectives. Both start at a barrier, where each rank votes on what it is about to do, and
`edit_mode` then decides how the edit runs. docs/ranks.md has the same rules as a table.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.process_group import broadcast_copy
from zcompile.control.ballots import Votes
from zcompile.control.fingerprints import as_numbers, fingerprint
from zcompile.errors import ShardingError
from zcompile.interrupts import uninterrupted
from zcompile.ops.traits import UNSCALE
from zcompile.runtime import replicas
from zcompile.runtime.context import Runtime, runtime_of
from zcompile.runtime.grad_state import Average
from zcompile.runtime.rank_local import warn_of_mixture
from zcompile.runtime.state import Consistency, Shard, names
from zcompile.tensor import checks, pointwise
from zcompile.tensor.call import Call
from zcompile.tensor.read import read, read_alone, view_onto
from zcompile.tensor.subclass import ShardedTensor, covers_shard, shard_of

_ZEROING = ("zero_", "_foreach_zero_")


class EditMode(enum.Enum):
    ON_SHARDS = enum.auto()  # Each rank edits its local shard.
    ON_FULL = enum.auto()  # Each rank edits an unsharded copy, and keeps that copy if the results differ by rank.
    # This rank edits its own unsharded copy, since its peers are in a collective, such as a broadcast of the result.
    ALONE = enum.auto()
    REFUSE = enum.auto()  # The ranks are at different edits.


def edit_mode(votes: Votes, needs_full: bool = False) -> EditMode:
    """Decide from the ranks' votes how an edit runs.

    `needs_full` says that the edit needs unsharded values, because it is random or uses a rank-local value.
    """
    may_differ = not votes.any("must stay same")
    if votes.any("in collective") and may_differ:
        return EditMode.ALONE
    if not votes.same("operation"):
        return EditMode.REFUSE
    return EditMode.ON_FULL if may_differ and (needs_full or not votes.same("operands")) else EditMode.ON_SHARDS


def may_differ(shards: list[Shard]) -> bool:
    """Say whether these shards are allowed to have rank-local values.

    Only parameters and their gradients are, and only with several ranks. A model from the meta device that is still
    being filled has no memory for such values.
    """
    first = shards[0].parameter
    if not first or first.model.uninitialized or not all([shard.owner or shard.gradient_of for shard in shards]):
        return False
    return len(runtime_of(first).client.names) > 1


def meet(runtime: Runtime, key: object, what: str, can_differ: bool, operands: object = None) -> Votes:
    """Wait at the barrier before an edit, and return the ranks' votes. Raise if the ranks are at different edits."""
    mine = Votes.of(
        any={"editing": True, "must stay same": not can_differ}, same={"operation": key, "operands": operands}
    )
    votes = runtime.agreement.barrier("edit", what, votes=mine).votes
    if edit_mode(votes) is EditMode.REFUSE:
        runtime.agreement.barrier(key, what)  # This raises, and names what each rank is doing.
    return votes


def write(call: Call) -> Any:
    if not call.targets:
        return NotImplemented
    if call.operator.writes_only_first:
        shards = call.shards[: len(call.targets)]
    else:
        shards = [target._covers or shard_of(target) for target in call.targets]
    runtime = runtime_of(shards[0])
    if len(shards) > 1 and len({shard.comm for shard in shards}) > 1:
        raise ShardingError(
            f"{call.operator.name} cannot write to tensors of different meshes at once: {names(shards)}."
        )
    checks.check_write(call.operator.name, shards)
    if not (phase := runtime.write_phase):
        return _outside_phase(call, shards, runtime)
    if call.operator.collective:
        checks.check_collective(runtime, call.operator.name, shards)
    return _on_shards(call, shards, runtime, in_step=phase.frame is not None)


@uninterrupted
def _outside_phase(call: Call, shards: list[Shard], runtime: Runtime) -> Any:
    """Run an edit or a user's collective: vote with the other ranks, and then write as `edit_mode` decides."""
    runtime.detach_casts(shards)
    views = [
        None if t._covers or covers_shard(t) else (tuple(t.shape), t.stride(), t.storage_offset()) for t in call.targets
    ]
    part = f"a view at offset {call.targets[0].storage_offset()} of " if any(views) else ""
    key = (call.operator.name, [shard.id for shard in shards])
    what = f"writing to {part}{names(shards)} with {call.operator.name}"
    if call.operator.collective:
        return _collective(call, shards, runtime, key, what)
    operands = [value for name, value in call.bound.items() if name not in call.operator.written]
    # Clipping scales gradients by a tensor in every step, and a vote on that would make the host wait for the device.
    unvoted = [x for x in operands if type(x) is Tensor and not x.ndim] if shards[0].gradient_of else []
    marks = fingerprint([value for value in operands if not any(value is other for other in unvoted)])
    votes = meet(runtime, key, what, may_differ(shards), (views, as_numbers(marks)))
    is_same = votes.same("operands")
    is_random = call.operator.random
    rank_local = [shard for shard in call.shards if shard.rank_local is not None]
    mode = edit_mode(votes, needs_full=is_random or bool(rank_local))
    if mode is EditMode.ALONE:
        return _alone(call, shards, runtime)
    with runtime.phase():
        runtime.budget.before_edit(shards)
        if (is_random or not is_same) and all(shard.unclaimed for shard in shards):
            return _on_full(call, shards, runtime, Consistency.AWAITING_COLLECTIVE)
        if mode is EditMode.ON_FULL:
            if not runtime.agreement.any_rank(not runtime.rank_local.has_room(shards), "room", what):
                is_read = not is_same or any(shard.reads_rank_local for shard in rank_local)
                consistency = Consistency.RANK_LOCAL if is_read else Consistency.AWAITING_COLLECTIVE
                return _on_full(call, shards, runtime, consistency)
            marks = [marks, *(fingerprint(shard.rank_local) for shard in rank_local)]
            if not is_random:
                warn_of_mixture(shards)
        if not is_same:
            runtime.agreement.barrier(views, what)
        edit = [marks, fingerprint(unvoted)]
        result = _on_shards(call, shards, runtime, in_step=False)
        for shard in shards if unvoted or rank_local or not is_same else ():
            shard.set_consistency(Consistency.MIXED, edit=edit)
        return result


def _collective(call: Call, shards: list[Shard], runtime: Runtime, key: object, what: str) -> Any:
    """Run a collective that the user has called on sharded tensors.

    The peers may pass plain tensors to the same collective, and then they never come to this rank's barrier.
    """
    for weight in filter(None, [shard.parameter for shard in shards if shard.gradient_of]):
        weight.grad_state.accept_average()
    only_sends = compat.distributed.only_sends(call.operator.name, call.bound)
    can_go_alone = only_sends or may_differ(shards)
    mine = Votes.of(any={"in collective": True, "must stay same": not can_go_alone}, same={"operation": key})
    while not (can_go_alone and (call.operator.name.startswith("recv") or runtime.off_training_thread)):
        verdict = runtime.agreement.barrier("edit", what, "try" if can_go_alone else "must", mine)
        if verdict.lockstep and verdict.votes.same("operation"):
            checks.check_collective(runtime, call.operator.name, shards)
            with runtime.phase():
                runtime.budget.before_edit(shards)
                return _on_full(call, shards, runtime, Consistency.RANK_LOCAL)
        if verdict.votes.any("must stay same"):
            runtime.agreement.barrier(key, what)  # This raises, and names what each rank is doing.
        if not verdict.votes.any("editing"):  # A peer that is editing alone may come to the collective next.
            break
    return call.run_on(read_alone) if only_sends else _alone(call, shards, runtime)


def _on_shards(call: Call, shards: list[Shard], runtime: Runtime, in_step: bool) -> Any:
    result = pointwise.compute(call)
    if call.operator.random or (not in_step and _has_plain_operand(call)):
        with compat.tensors.plain_ops():
            replicas.follow_first(runtime.comm, shards)
    for shard, target in zip(shards, call.targets):
        shard.note_write(target._versioned)
    if call.operator.name in _ZEROING:
        _note_zeroed(call, shards)
    if call.operator.name == UNSCALE:
        found = call.bound["found_inf"]
        runtime.agreement.barrier(UNSCALE, f"checking {names(shards)} for overflow")
        found.copy_(runtime.comm.exchange(found, "the overflow flags").amax(0))
    return result


def _has_plain_operand(call: Call) -> bool:
    """Say whether any operand is a plain tensor with at least one dimension.

    The values of such an operand may differ between the replicas of a mesh.
    """
    items = [item for value in call.bound.values() for item in (value if type(value) is list else [value])]
    return any([type(item) in (Tensor, torch.nn.Parameter) and item.ndim for item in items])


def _on_full(call: Call, shards: list[Shard], runtime: Runtime, if_different: Consistency) -> Any:
    with compat.tensors.plain_ops():
        values = {shard: runtime.rank_local.unsharded(shard) for shard in dict.fromkeys(shards)}
        result = _run_on(call, values, read)
        if call.operator.collective:
            compat.collective_hook.wait_for_c10d(result)
            compat.distributed.wait_for_functional(values.values())
        for shard in (shard for shard in values if shard.unclaimed):
            values[shard] = broadcast_copy(values[shard], runtime.comm.device, 0, runtime.comm.group)
        runtime.rank_local.replace(values, if_different)
    if call.operator.name in _ZEROING:
        _note_zeroed(call, shards)
    return result


def _alone(call: Call, shards: list[Shard], runtime: Runtime) -> Any:
    """Run the write on this rank's own unsharded copies, without the other ranks.

    The copies become the rank-local values before the write runs, since an asynchronous collective may go on filling
    them after this function has returned.
    """
    with compat.tensors.plain_ops():
        values = {shard: runtime.rank_local.unsharded(shard, lockstep=False) for shard in dict.fromkeys(shards)}
        runtime.rank_local.replace_alone(values)
        return _run_on(call, values, read_alone)


def _run_on(call: Call, values: dict[Shard, Tensor], read_other: Callable[[ShardedTensor], Tensor]) -> Any:
    result = call.run_on(lambda t: view_onto(values[t._source], t) if t._source in values else read_other(t))
    for target in call.targets:
        shard_of(target).version += target._versioned
    return result


def _note_zeroed(call: Call, shards: list[Shard]) -> None:
    """Count a gradient as cleared if the call has zeroed all of it."""
    for shard, target in zip(shards, call.targets):
        if shard.gradient_of and covers_shard(target) and (weight := shard.gradient_of()) and weight.grad is shard:
            weight.grad_state.set_average(Average.NONE)
