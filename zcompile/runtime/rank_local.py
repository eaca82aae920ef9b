"""Weights and gradients whose values differ by rank for a while, as they may under DDP.

Each rank then holds its *own value* whole, until a collective makes them equal or an optimizer's step merges them. A
value that a rank got without the others, which only a collective brings about, is *lone*. At the next barrier the
others take their own too, so outside that gap all ranks hold own values of the same shards.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Collection, Iterable, Mapping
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
from zcompile.runtime.state import Params, Shard, ShardedParam, names, restride
from zcompile.runtime.unshard import Unsharder

_WAY_OUT = "Give all ranks the same values first, with a broadcast or an all-reduce."


class RankLocalValues:
    def __init__(
        self, comm: Communicator, agreement: Agreement, phases: WritePhases, unsharder: Unsharder,
        prefetcher: Prefetcher, budget: Budget, params: Params,
    ) -> None:  # fmt: skip
        self._comm, self._agreement, self._phases, self._unsharder = comm, agreement, phases, unsharder
        self._prefetcher, self._budget, self._params = prefetcher, budget, params
        self._shards: weakref.WeakSet[Shard] = weakref.WeakSet()
        self.step_operands: list[Any] = []  # fingerprints of the plain tensors that the last step computed with
        self._lone: weakref.WeakSet[Shard] = weakref.WeakSet()

    def unsharded(self, shard: Shard, lockstep: bool = True) -> Tensor:
        """This rank's value, with the true strides, to change and then hand back."""
        return shard.rank_local if shard.rank_local is not None else self._gather(shard, lockstep)

    @property
    def exist(self) -> bool:
        return self._unsharder.has_rank_local_values

    def has_room(self, shards: Collection[Shard]) -> bool:
        """On this rank. There is always room for one."""
        held = {shard for shard in self._shards if shard.rank_local is not None}.union(shards)
        weights = [shard.parameter for shard in shards]
        nbytes = sum(shard.layout.numel * shard.local.itemsize for shard in held)
        return all(weights) and (len(held) == 1 or self._budget.has_spare(weights[0].model, nbytes))  # type: ignore[union-attr]

    def replace(self, all_unsharded: Mapping[Shard, Tensor], read: bool) -> None:
        """In a write phase: each rank keeps its rows of `all_unsharded`, and if they differ by rank, all of them.

        Unless they are `read`, they wait only for a collective, and the model gets each row from its owner.
        """
        for shard, unsharded in all_unsharded.items():
            shard.local.copy_(shard.layout.take(unsharded, self._comm.shard_rank))
            shard.note_write(versioned=False)
            shard.edits = ()
        replicas.follow_first(self._comm, all_unsharded)
        marks, what = (
            fingerprint(list(all_unsharded.values())),
            f"comparing the ranks' values of {names(all_unsharded)}",
        )
        votes = Votes.of(any={"no room": not self.has_room(all_unsharded)}, same={"values": as_numbers(marks)})
        votes = self._agreement.barrier("own values", what, votes=votes).votes
        if votes.same("values"):
            return
        for (shard, unsharded), mark in zip(all_unsharded.items(), marks):
            if votes.any("no room"):
                shard.edits = (mark,)
            else:
                self._hold(shard, unsharded, read)
        if votes.any("no room") and read:
            warn_of_mixture(all_unsharded)

    def replace_alone(self, all_unsharded: Mapping[Shard, Tensor]) -> None:
        """Outside a write phase. The rows stay as they are, since peers may be reading them."""
        self._prefetcher.forget()
        for shard, unsharded in all_unsharded.items():
            shard.retain(None)
            self._hold(shard, unsharded, read=True)
        self._lone.update(all_unsharded)
        self._agreement.needs_reconciling = True

    def reconcile(self) -> None:
        """Straight after a barrier at which some rank had lone values."""
        weights = [weight.id for shard in self._lone if (weight := shard.weight)]
        grads = [weight.id for shard in self._lone if (weight := shard.parameter) and shard is weight.grad]
        self._lone.clear()
        votes = Votes.of(union={"weights": weights, "gradients": grads})
        votes = self._agreement.barrier("lone values", "reconciling what a collective wrote", votes=votes).votes
        self._phases.begin()
        try:
            with compat.tensors.plain_ops():
                for weight, is_gradient in [
                    (self._params.get(n), kind == "gradients")
                    for kind in ("weights", "gradients")
                    for n in votes.union(kind)
                ]:
                    if weight and (shard := weight.grad if is_gradient else weight.shard):
                        common = self._gather(shard)
                        self.replace({shard: common if shard.rank_local is None else shard.rank_local}, read=True)
        finally:
            self._phases.end()

    def before_step(self, weights: Iterable[ShardedParam]) -> None:
        """In its write phase. An optimizer updates each row once, so from here on all ranks have the owner's."""
        self.step_operands = []
        if not self._unsharder.has_rank_local_values:
            return
        differing = []
        with compat.tensors.plain_ops():
            for shard in [shard for weight in weights if weight.grad for shard in (weight.shard, weight.grad)]:
                if shard.reads_rank_local and (own := shard.rank_local) is not None:
                    shard.note_write(versioned=False)
                    differing += [shard] * (not _is_close(own, self._gather(shard)))
        for shard in [shard for shard in self._shards if not shard.reads_rank_local]:
            shard.rank_local = None
            self._shards.discard(shard)
        if differing:
            warnings.warn(
                f"The ranks hold different values of {names(differing)} at an optimizer's step. Under DDP their models "
                f"would drift apart; here each row takes the value of the rank that owns it. {_WAY_OUT}",
                stacklevel=2,
            )

    def _hold(self, shard: Shard, unsharded: Tensor, read: bool) -> None:
        shard.rank_local, shard.reads_rank_local, self._unsharder.has_rank_local_values = unsharded, read, True
        self._shards.add(shard)
        if shard.gradient_of and (weight := shard.parameter):
            weight.grad_state.table.has_rank_local_values = True

    def _gather(self, shard: Shard, lockstep: bool = True) -> Tensor:
        return restride(self._unsharder.copy(shard, shard.local.dtype, lockstep), shard)


def warn_of_mixture(shards: Iterable[Shard]) -> None:
    warnings.warn(
        f"The ranks wrote different values to {names(shards)}, and have no memory to spare for a whole copy each. So "
        "each row takes the value of the rank that owns it. Write the same on all, or raise memory_budget.",
        stacklevel=2,
    )


def _is_close(first: Tensor, second: Tensor) -> bool:
    """To within what adding noise and taking it away again leaves."""
    rounding = 8 * torch.finfo(first.dtype).eps * max(first.abs().max().item(), 0.1)
    return torch.allclose(first, second, rtol=0, atol=rounding, equal_nan=True)
