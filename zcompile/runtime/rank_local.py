"""This module handles weights and gradients whose values differ by rank for a while, as they may under DDP.

Each rank then holds an unsharded, *rank-local* value, until a collective makes the values equal or an optimizer's step
merges them. `Consistency` in `state.py` names the states.

All ranks usually enter those states together, in a write phase. The exception is a collective that writes a sharded
tensor on some ranks only. At the next barrier the ranks *reconcile*: the other ranks take a rank-local value too.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.communicator import Communicator
from zcompile.control.agreement import Agreement
from zcompile.control.ballots import Votes
from zcompile.control.fingerprints import as_numbers, fingerprint
from zcompile.control.write_phase import WritePhases
from zcompile.runtime import replicas
from zcompile.runtime.budget import Budget
from zcompile.runtime.prefetcher import Prefetcher
from zcompile.runtime.registry import ShardRegistry
from zcompile.runtime.state import Consistency, Shard, ShardedParam, names, restride
from zcompile.runtime.unshard import Unsharder


@dataclass(eq=False)
class RankLocalValues:
    _comm: Communicator
    _agreement: Agreement
    _phases: WritePhases
    _unsharder: Unsharder
    _prefetcher: Prefetcher
    _budget: Budget
    _registry: ShardRegistry
    _shards: weakref.WeakSet[Shard] = field(default_factory=weakref.WeakSet)  # These have had a rank-local value.
    _unreconciled: weakref.WeakSet[Shard] = field(default_factory=weakref.WeakSet)
    step_operands: list[Any] = field(default_factory=list)  # These are fingerprints of the last step's plain operands.

    def unsharded(self, shard: Shard, lockstep: bool = True) -> Tensor:
        """Return this rank's value with the true strides, for the caller to change and then pass to `replace`."""
        return shard.rank_local if shard.rank_local is not None else self._gather(shard, lockstep)

    def has_room(self, shards: Collection[Shard]) -> bool:
        """Say whether this rank has memory for rank-local values of `shards`.

        Only parameters and gradients qualify. A single rank-local value always fits.
        """
        weights = [weight for shard in shards if (weight := shard.parameter)]
        held = {shard for shard in self._shards if shard.rank_local is not None}.union(shards)
        nbytes = sum(shard.layout.numel * shard.local.itemsize for shard in held)
        return len(weights) == len(shards) and (len(held) == 1 or self._budget.has_spare(weights[0].model, nbytes))

    def replace(self, values: Mapping[Shard, Tensor], if_different: Consistency = Consistency.RANK_LOCAL) -> None:
        """Write this rank's part of each unsharded value to its shard. Call this in a write phase.

        If `values` differ between the ranks, each rank also keeps them unsharded, in the state `if_different`. If any
        rank lacks the memory for that, the shards become MIXED instead.
        """
        for shard, value in values.items():
            shard.local.copy_(shard.layout.take(value, self._comm.shard_rank))
            shard.note_write(versioned=False)
            shard.set_consistency(Consistency.SAME)
        replicas.follow_first(self._comm, values)
        marks = fingerprint(list(values.values()))
        votes = Votes.of(any={"no room": not self.has_room(values)}, same={"values": as_numbers(marks)})
        votes = self._agreement.barrier("values", f"comparing the ranks' values of {names(values)}", votes=votes).votes
        if votes.same("values"):
            return
        for (shard, value), mark in zip(values.items(), marks):
            if votes.any("no room"):
                shard.set_consistency(Consistency.MIXED, edit=mark)
            else:
                self._hold(shard, value, if_different)
        if votes.any("no room") and if_different is Consistency.RANK_LOCAL:
            warn_of_mixture(values)

    def replace_alone(self, values: Mapping[Shard, Tensor]) -> None:
        """Hold `values` as rank-local values, outside a write phase.

        The local shards stay as they are, since peers may be reading them.
        """
        self._prefetcher.forget()
        for shard, value in values.items():
            shard.retain(None)
            self._hold(shard, value, Consistency.RANK_LOCAL)
        self._unreconciled.update(values)
        self._agreement.needs_reconciling = True

    def reconcile(self) -> None:
        """Write the values from `replace_alone` to the shards.

        All ranks call this after a barrier, if any rank has called `replace_alone`.
        """
        weights = [weight.id for shard in self._unreconciled if (weight := shard.weight)]
        grads = [weight.id for shard in self._unreconciled if (weight := shard.parameter) and shard is weight.grad]
        self._unreconciled.clear()
        votes = Votes.of(union={"weights": weights, "gradients": grads})
        votes = self._agreement.barrier("reconcile", "reconciling what a collective wrote", votes=votes).votes
        shards = [weight.shard for weight in self._registry.weights(votes.union("weights"))]
        shards += [weight.grad for weight in self._registry.weights(votes.union("gradients")) if weight.grad]
        with self._phases.entered(), compat.tensors.plain_ops():
            for shard in shards:
                common = self._gather(shard)
                self.replace({shard: common if shard.rank_local is None else shard.rank_local})

    def before_step(self, weights: Iterable[ShardedParam]) -> None:
        """Merge the rank-local values, in the write phase of an optimizer's step.

        The optimizer updates local shards, so each row takes the value of its owner.
        """
        self.step_operands = []
        if not self._unsharder.has_rank_local_values:
            return
        differing = []
        with compat.tensors.plain_ops():
            for shard in [shard for weight in weights if weight.grad for shard in (weight.shard, weight.grad)]:
                if (value := shard.rank_local) is not None and shard.reads_rank_local:
                    shard.note_write(versioned=False)
                    if not _is_close(value, self._gather(shard)):
                        differing.append(shard)
        for shard in [shard for shard in self._shards if shard.consistency is Consistency.AWAITING_COLLECTIVE]:
            shard.set_consistency(Consistency.SAME)
        if differing:
            warnings.warn(
                f"The ranks hold different values of {names(differing)} at an optimizer's step. Under DDP their models "
                "would drift apart; here each row takes the value of the rank that owns it. Give all ranks the same "
                "values first, with a broadcast or an all-reduce.",
                stacklevel=2,
            )

    def _hold(self, shard: Shard, value: Tensor, consistency: Consistency) -> None:
        shard.set_consistency(consistency, value)
        self._shards.add(shard)
        self._unsharder.has_rank_local_values = True
        self._registry.grads.has_rank_local_values |= shard.gradient_of is not None

    def _gather(self, shard: Shard, lockstep: bool = True) -> Tensor:
        return restride(self._unsharder.copy(shard, shard.local.dtype, lockstep), shard)


def warn_of_mixture(shards: Iterable[Shard]) -> None:
    warnings.warn(
        f"The ranks wrote different values to {names(shards)}, and have no memory to spare for an unsharded copy each. "
        "So each row takes the value of the rank that owns it. Write the same on all, or raise memory_budget.",
        stacklevel=2,
    )


def _is_close(first: Tensor, second: Tensor) -> bool:
    """Say whether two tensors differ by no more than the rounding error of adding noise and subtracting it again."""
    rounding = 8 * torch.finfo(first.dtype).eps * max(first.abs().max().item(), 0.1)
    return torch.allclose(first, second, rtol=0, atol=rounding, equal_nan=True)
