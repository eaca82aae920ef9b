"""This module runs the gradient sync: all ranks meet, and add the gradients sent since the last sync to `.grad`.

A rank that has no gradient for a parameter counts as zero, and a parameter that no rank has used keeps `None`.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch.distributed as dist
from torch import Tensor

from zcompile import compat
from zcompile.comm.communicator import Communicator
from zcompile.control.agreement import Agreement
from zcompile.control.ballots import Need, Votes
from zcompile.control.shard_server import ShardServer
from zcompile.control.write_phase import WritePhases
from zcompile.errors import ShardingError
from zcompile.interrupts import uninterrupted
from zcompile.runtime import replicas
from zcompile.runtime.grad_state import Average, Sent
from zcompile.runtime.gradients import aliases
from zcompile.runtime.gradients.buckets import GradBuckets
from zcompile.runtime.recorder import Recorder
from zcompile.runtime.registry import ShardRegistry
from zcompile.runtime.state import ModelState, Shard, ShardedParam
from zcompile.timing import OPTIMIZER, timer


@dataclass(eq=False)
class Arrivals:
    """This class holds this rank's shards of the means that have arrived since the last gradient sync, by weight id."""

    _comm: Communicator
    _registry: ShardRegistry
    wrap: Callable[[Shard], Tensor]
    sums: dict[int, Tensor] = field(default_factory=dict)
    prepared: dict[int, tuple[Shard, Tensor]] = field(default_factory=dict)  # Each of these will become a `.grad`.

    def add(self, ids: list[int], means: list[Tensor]) -> None:
        for number, mean in zip(ids, means):
            if (total := self.sums.get(number)) is not None:
                total.add_(mean.to(total.device))
            elif (weight := self._registry.params.get(number)) is None:
                self.sums[number] = mean
            else:
                total = self.sums[number] = mean if mean.dtype == weight.grad_dtype else mean.to(weight.grad_dtype)
                # Build the `.grad` now, while the device is busy. At the sync, the device would sit idle meanwhile.
                if weight.grad is None and not weight.shard.on_host:
                    self.prepared[number] = self.new_gradient(weight, total)

    def new_gradient(self, weight: ShardedParam, local: Tensor) -> tuple[Shard, Tensor]:
        """Make the shard and the tensor that the next sync turns into the weight's `.grad`."""
        like = weight.shard
        shard_id = _gradient_id(self._registry.grads.sync_id, weight.id)
        shard = Shard(self._comm, shard_id, weight.grad_name, local, like.layout, like.stride, like.on_host)
        shard.gradient_of = weakref.ref(weight)
        return shard, self.wrap(shard)

    def clear(self) -> None:
        self.sums.clear()
        self.prepared.clear()


@dataclass(eq=False)
class GradSync:
    _comm: Communicator
    _agreement: Agreement
    _phases: WritePhases
    _server: ShardServer
    _registry: ShardRegistry
    _recorder: Recorder
    _buckets: GradBuckets
    _arrivals: Arrivals
    # The user may hold a rank-local `.grad` of each of these weights. See `aliases.py`.
    aliased: dict[ShardedParam, None] = field(default_factory=dict)
    _redirected: object = None  # `aliases.redirect` is already queued for this pair of backward pass and model.

    @property
    def in_flight(self) -> bool:
        """Say whether this rank has computed gradients since the last sync, or has joined its peers' reductions."""
        return bool(self._registry.grads.pending or self._arrivals.sums or self._buckets.in_flight)

    def note_backward(self, model: ModelState) -> None:
        """Record whether the running backward pass, which computes gradients of `model`, is under `no_sync`."""
        timer.note_use(backward=True)
        grads = model.grads
        if grads.no_sync if grads.no_sync_at_forward is None else grads.no_sync_at_forward:
            return self._registry.grads.unsynced.add(grads)
        self._registry.grads.unsynced.discard(grads)
        if self.aliased and self._redirected != (this := (compat.autograd.backward_id(), id(model))):
            self._redirected = this
            compat.autograd.after_backward(functools.partial(aliases.redirect, self.aliased, model, self.sync))

    @uninterrupted
    def sync(self, what: str, flush: bool = True) -> None:
        """Wait for all ranks, and deliver the averages. Without `flush`, unsent gradients stay where they are."""
        if self._comm.compute.is_on_other_stream():
            return self._comm.compute.run(self.sync, what, flush)
        if flush and not compat.autograd.in_backward():
            timer.enter(OPTIMIZER)
        table = self._registry.grads
        peeked = table.loop.peeked
        table.loop.peeked = None
        if peeked and peeked[0] == table.sync_id:
            raise ShardingError(
                f"This thread read the gradient of {peeked[1]} before the ranks had averaged it, as it has not run the "
                "model. Read, clip and step in the thread that runs the forward pass."
            )
        with compat.tensors.plain_ops():
            if flush:
                self._buckets.flush()
                self._agreement.end_pass()
                self._buckets.flush_deferred()
            self._agreement.end_pass()
            self._buckets.wait()
            sent = [number for number, state in table.pending.items() if state.sent]
            votes = Votes.of(
                any={"dirty": table.dirty},
                union={"sent": sent, "pushed": [n for n in sent if table.pending[n].sent is Sent.PUSHED]},
                same={"cleared": sorted(self._agreement.cleared)},
            )
            need: Need = "must" if table.dirty else "ask"
            verdict = self._agreement.barrier("gradients", what, need, votes, same_cleared=False)
            if not verdict.lockstep:
                return
            self._compare_cleared(verdict.votes, what)
            if verdict.votes.any("dirty"):
                with self._phases.entered():
                    self._deliver(verdict.votes, flush)
            self._arrivals.clear()

    def _compare_cleared(self, votes: Votes, what: str) -> None:
        """Require that the ranks have cleared the same gradients, among the gradients that are about to arrive.

        A rank with no batch comes to the sync later than its peers, and may have cleared other gradients on its way.
        """
        if not votes.same("cleared") and not votes.any("interrupted"):
            arriving = self._registry.weights(votes.union("sent"))
            cleared = [w.id for w in arriving if w.grad_state.cleared_at == self._registry.grads.sync_id]
            self._agreement.barrier(("cleared", cleared), what, same_cleared=False)
            return
        if not votes.same("cleared"):  # Ctrl-C stopped some ranks before their `zero_grad`, so all do it now.
            for weight in self._registry.params.values():
                weight.set_average(None)
        self._agreement.cleared.clear()

    def _deliver(self, votes: Votes, flush: bool) -> None:
        table = self._registry.grads
        self._add_pushed(votes.union("pushed"))
        # A replayed schedule also reduces weights that no rank turned out to use. Their `.grad` must stay None.
        sent = set(votes.union("sent"))
        sums = {number: total for number, total in self._arrivals.sums.items() if number in sent}
        prepared = dict(self._arrivals.prepared)
        self._arrivals.clear()
        early = {number for number, state in table.pending.items() if not flush and state.sent and state.sent_unsynced}
        for state in table.pending.values():
            state.note_synced()
        if table.has_rank_local_values:
            self._average_rank_local_values(sums)
        backward = compat.autograd.backward_id() if flush else None
        for number, total in sums.items():
            if (weight := self._registry.params.get(number)) is None:
                self._server.dropped.append(_gradient_id(table.sync_id, number))
                continue
            if weight.grad is None:
                self._set_gradient(weight, total, prepared.get(number))
            else:
                weight.grad.local.add_(total.to(weight.grad.local.device))
            is_early = weight.model.grads in table.unsynced if flush else number in early
            weight.grad_state.set_average(Average.EARLY if is_early else Average.VALID, backward)
        table.pending = table.local | {weight.id: weight.grad_state for weight in self._buckets.bucketed}
        table.delivered = True
        table.sync_id += 1
        if flush:
            table.dirty = False
            table.unsynced.clear()
            while self.aliased:
                weight, _ = self.aliased.popitem()
                for tensor in aliases.release(weight):
                    if weight.grad and weight.id in sums:
                        compat.tensors.become(tensor, self._arrivals.wrap(weight.grad))

    def _add_pushed(self, ids: list[int]) -> None:
        params = self._registry.params
        pushed = replicas.add_pushed(self._comm, params, self._server.take_pushed(self._registry.grads.sync_id), ids)
        for number, total in pushed.items():
            if weight := params.get(number):
                local = weight.shard.local
                self._arrivals.add([number], [total.view(local.shape).div_(self._comm.topology.size).to(local.device)])
            else:
                self._arrivals.sums.setdefault(number, total)

    def _set_gradient(self, weight: ShardedParam, total: Tensor, prepared: tuple[Shard, Tensor] | None) -> None:
        if prepared is None or prepared[0].stride != weight.shard.stride or weight.shard.on_host:
            prepared = self._arrivals.new_gradient(weight, total.to(weight.shard.local.device))
        weight.grad, weight.grad_tensor = prepared
        self._registry.share(weight.grad)
        self._recorder.track_gradient(weight.grad.local)

    def _average_rank_local_values(self, ids: Collection[int]) -> None:
        """Average the gradients that the ranks have edited differently, before more is added to them."""
        for weight in self._registry.weights(sorted(ids)):
            if (grad := weight.grad) and grad.rank_local is not None:
                total = grad.rank_local.contiguous()
                dist.all_reduce(total, group=self._comm.group)
                grad.local.copy_(grad.layout.take(total, self._comm.shard_rank) / self._comm.topology.size)
                grad.note_write(versioned=False)


def _gradient_id(sync_id: int, weight_id: int) -> int:
    """Return the id of a gradient's shard. It is negative, so it cannot collide with an id from `ShardRegistry`."""
    return -(sync_id + 1 << 32 | weight_id)
