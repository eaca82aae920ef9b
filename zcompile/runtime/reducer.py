"""Gradients on their way to their owners, and the fence that turns them into `.grad`."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from zcompile import compat
from zcompile.comm.communicator import Communicator
from zcompile.comm.packing import PACK_BELOW_BYTES, BucketItem
from zcompile.control.agreement import Agreement
from zcompile.control.ballots import Votes
from zcompile.control.peer_transfers import PeerTransfers
from zcompile.control.shard_server import ShardServer
from zcompile.control.write_phase import WritePhases
from zcompile.errors import ShardingError, Text, some
from zcompile.interrupts import uninterrupted
from zcompile.planning.buckets import Cutter, cut
from zcompile.runtime import replicas
from zcompile.runtime.held import HeldGradients
from zcompile.runtime.offload import Offload
from zcompile.runtime.recorder import Recorder
from zcompile.runtime.registry import ShardRegistry
from zcompile.runtime.state import ModelState, ParamGroup, PrefetchDepth, Shard, ShardedParam, names


class Sent(NamedTuple):
    """When a gradient left this rank."""

    backward: int | None
    unsynced: bool  # under `no_sync`, where DDP would have kept it


class GradReducer:
    def __init__(
        self, comm: Communicator, agreement: Agreement, phases: WritePhases, peer_transfers: PeerTransfers, server: ShardServer,
        registry: ShardRegistry, offload: Offload, recorder: Recorder, depth: PrefetchDepth, wrap: Callable[[Shard], Tensor],
    ) -> None:  # fmt: skip
        self._comm, self._agreement, self._phases, self._peer_transfers = comm, agreement, phases, peer_transfers
        self._server, self._registry, self._offload = server, registry, offload
        self._recorder, self._depth = recorder, depth
        self.synced = False  # gradients have arrived since the last optimizer step or clearing
        self.sync_id = 0
        self.wrap = wrap
        self._sums: dict[int, Tensor] = {}
        self._prepared: dict[int, tuple[Shard, Tensor]] = {}  # for those sums that will become a `.grad`
        self._sent: set[int] = set()
        self.computed: dict[int, Sent] = {}  # of those, the ones for which this rank has more than zeros
        self._pushed: set[int] = set()  # and the ones that went one-sided
        self._groups: dict[ParamGroup, None] = {}
        self._cutter = Cutter(0)  # for the bucket of those groups
        self._waiting: dict[ShardedParam, Tensor] = {}
        self.held = HeldGradients()
        self._held = self.held.grads
        self._unsynced: dict[ModelState, bool] = {}  # whether each model's latest backward pass was under `no_sync`
        self.averaged_early: set[int] = set()  # the weights whose `.grad` the last fence averaged in spite of that
        self._backward: int | None = None
        self._awaiting: object = None  # the last pass, and model, after which kept gradients await the average
        self._access = registry.access

    @property
    def dirty(self) -> bool:
        """Whether this rank has computed gradients since the last fence."""
        return self._access.dirty

    @property
    def pending(self) -> bool:
        """Whether it has also just taken part in reductions, for its peers' sake."""
        return bool(self._sent or self._sums or self._comm.collectives.reductions or self._offload.downloads)

    def has_sent(self, weight: ShardedParam) -> bool:
        return weight.id in self._sent

    def is_unsynced(self, model: ModelState) -> bool:
        return self._unsynced.get(model, False)

    # Sending

    def note_pass(self, model: ModelState) -> None:
        """A backward pass is computing gradients of `model`."""
        self._unsynced[model] = bool(model.no_sync if model.called_in_no_sync is None else model.called_in_no_sync)
        if (
            self.held.kept
            and not self._unsynced[model]
            and self._awaiting != (this := (compat.autograd.backward_id(), id(model)))
        ):
            self._awaiting = this
            compat.autograd.after_backward(functools.partial(self.held.await_average, model, self.sync_grads))

    def hold(self, weight: ShardedParam, grad: Tensor) -> None:
        """Add a whole gradient to those that wait for a later one, or for the fence. This may write to `grad`."""
        self._sent.add(weight.id)
        self._access.dirty = True
        self.held.add(weight, grad)

    def hold_waiting(self, weight: ShardedParam) -> None:
        """The same for a gradient that waits for its bucket. It still leaves with that."""
        if (grad := self._waiting.pop(weight, None)) is not None:
            self._access.unsent -= grad.nbytes
            self._hold_copy(weight, grad)

    def _hold_copy(self, weight: ShardedParam, grad: Tensor) -> None:
        """A hook may have kept `grad`, so nothing may be added to it."""
        self.hold(weight, grad if weight in self._held else grad.to(weight.grad_dtype, copy=True))

    def push_held(self) -> None:
        """Give up, alone, the gradients that the plan no longer holds."""
        with compat.tensors.plain_ops():
            for weight in [
                w for w in self._held if not (w.defer_reduce or w.model.keeps_local or w in self.held.shown)
            ]:
                self._comm.compute.run(self.send, [weight], [None], None)

    def collect(self, weight: ShardedParam, grad: Tensor) -> None:
        """Take one whole gradient from the eager path, and send a bucket when one is full."""
        if self._comm.compute.has_guest():
            return self._comm.compute.call(self.collect, weight, grad)
        self._sent.add(weight.id)
        self._access.dirty = True
        backward = compat.autograd.backward_id()
        if backward is not None:
            self.note_pass(weight.model)
        if backward not in (None, self._backward):
            self._backward = backward
            compat.autograd.after_backward(self.flush)
        group = weight.group
        if group not in self._groups:
            if self._cutter.full:
                self.flush()
            if not self._groups:
                self._cutter = Cutter(weight.model.buckets.nbytes)
            self._cutter.add(group.nbytes)
            self._groups[group] = None
        known = self._waiting.get(weight)
        if known is not None:
            self._access.unsent -= known.nbytes
            with compat.tensors.plain_ops():
                grad = known.to(weight.grad_dtype) + grad
        self._waiting[weight] = grad
        self._access.unsent += grad.nbytes
        # Ranks fill a leaf differently, so only what follows it can close its bucket at the same point on all.
        if self._cutter.full and not (group.leaf or group.watched) and all(w in self._waiting for w in group.weights):
            self.flush()

    @uninterrupted
    def flush(self) -> None:
        if self._comm.compute.has_guest():
            return self._comm.compute.run(self.flush)
        weights = [weight for group in self._groups for weight in group.weights]
        waiting, self._waiting, self._groups, self._access.unsent = self._waiting, {}, {}, 0
        if not weights:
            return
        if compat.autograd.backward_id() is not None:
            self._recorder.note("gradient", tuple(w.id for w in weights), all(w.deferring for w in weights))
            with compat.tensors.plain_ops():
                for weight in [weight for weight in waiting if weight.deferred]:
                    self._hold_copy(weight, waiting.pop(weight))
            weights = [weight for weight in weights if not weight.deferred]
        self._reduce(weights, waiting)

    def _reduce(self, weights: list[ShardedParam], grads: dict[ShardedParam, Tensor]) -> None:
        """Send a bucket that ranks may have filled differently."""
        if not weights:
            return
        mine = [self._dtype_of(weight, grads.get(weight)) for weight in weights]
        ranged = [n for n, dtype in enumerate(mine) if dtype not in (None, torch.float16)]
        precise = [n for n, dtype in enumerate(mine) if dtype not in (None, torch.bfloat16)]
        votes = Votes.of(union={"range": ranged, "precision": precise})
        key = ("reduce", tuple([weight.id for weight in weights]))
        if not (verdict := self._agreement.replayed(key, votes)):
            what, nbytes = f"reducing the gradients of {names(weights)}", sum(weight.nbytes for weight in weights)
            verdict = self._agreement.try_agree(key, what, nbytes, votes, training=True, in_pass=True)
        votes |= verdict.votes
        used = {weights[n]: torch.bfloat16 for n in votes.union("range")}
        used |= {
            weights[n]: weights[n].grad_dtype if weights[n] in used else torch.float16 for n in votes.union("precision")
        }
        used = {weight: used[weight] for weight in weights if weight in used}
        dtypes = list(used.values())
        with compat.tensors.plain_ops():
            self.send(list(used), [grads.get(weight) for weight in used], dtypes if verdict.lockstep else None)

    def _dtype_of(self, weight: ShardedParam, grad: Tensor | None) -> torch.dtype | None:
        """Of all that this rank has to send for `weight`, given its latest gradient."""
        if self.held.has(weight):
            return weight.grad_dtype
        return None if grad is None else grad.dtype

    def _flush_held(self) -> None:
        """No backward pass outside `no_sync` came for these."""
        owed = {weight for weight, average in self.held.shown.items() if average is not None}
        held = sorted(owed.union(self._held), key=lambda weight: weight.id)
        for model, weights in itertools.groupby(held, lambda weight: weight.model):
            groups = list(dict.fromkeys(weight.group for weight in weights))
            for bucket in cut(groups, [group.nbytes for group in groups], model.buckets.nbytes):
                self._reduce([weight for group in bucket for weight in group.weights], {})

    @uninterrupted
    def send(
        self, weights: Sequence[ShardedParam], grads: Sequence[Tensor | None], agreed: Sequence[torch.dtype] | None
    ) -> None:
        """Start a reduction, of `grads` and what was held back.

        Ranks in lockstep have `agreed` on a dtype for each weight that holds all their gradients exactly, and a None
        among the `grads` then stands for zeros. With no agreement the gradients are pushed to their owners.
        """
        ids = [weight.id for weight in weights]
        if not ids:
            return
        self._sent.update(ids)
        self._access.dirty = True
        if self._held or self.held.shown:
            # What was held back after the agreement may not fit its dtype. That waits for the fence.
            fits = [agreed is None or agreed[n] == weight.grad_dtype for n, weight in enumerate(weights)]
            grads = [self.held.take(w, grad) if fit else grad for w, grad, fit in zip(weights, grads, fits)]
        when = Sent(compat.autograd.backward_id(), self.is_unsynced(weights[0].model))
        if self.held.kept:  # the user's tensors are about to change their class
            grads = [None if grad is None else grad.detach() for grad in grads]
        self.computed.update([(number, when) for number, grad in zip(ids, grads) if grad is not None])
        if agreed is not None:
            self._reduce_scatter(agreed, weights, grads)
            return self._agreement.replay.started(functools.partial(self._reduce_scatter, agreed), weights)
        self._peer_transfers.pushes.finish(max(self._depth.buckets - 1, 0))
        self._pushed.update(ids)
        dtypes = [weight.sum_dtype if grad is None else grad.dtype for weight, grad in zip(weights, grads)]
        self._peer_transfers.push(ids, _items(weights, grads, dtypes), self.sync_id, names(weights))

    def _reduce_scatter(
        self, agreed: Sequence[torch.dtype], weights: Sequence[ShardedParam], grads: Sequence[Tensor | None] = ()
    ) -> None:
        """With no `grads` it adds zeros, for the peers' sake. It may then run on another thread."""
        self._comm.collectives.reductions.finish(max(self._depth.buckets - 1, 0))
        items = _items(weights, grads or [None] * len(weights), agreed)
        # The references are weak, or a reduction in flight would keep its model alive.
        deliver = functools.partial(self._add, [weight.id for weight in weights])
        if all([weight.shard.on_host for weight in weights]):
            deliver = functools.partial(self._offload.download, deliver=deliver)
        what = Text(some, [weight.name for weight in weights])
        self._comm.collectives.reduce(items, what, deliver, divisor=self._comm.topology.size)

    def _add(self, ids: list[int], means: list[Tensor]) -> None:
        """Add each rank's share of some gradients to what has arrived since the last fence."""
        sums, params = self._sums, self._registry.params
        for number, rows in zip(ids, means):
            if (total := sums.get(number)) is not None:
                total.add_(rows.to(total.device))
            elif (weight := params.get(number)) is None:
                sums[number] = rows
            else:
                total = sums[number] = rows if rows.dtype == weight.grad_dtype else rows.to(weight.grad_dtype)
                # The fence would do this. Here the device is busy with the backward pass, and there it is waiting.
                if weight.grad is None and not weight.shard.on_host:
                    self._prepared[number] = self._new_gradient(weight, total)

    def _new_gradient(self, weight: ShardedParam, rows: Tensor) -> tuple[Shard, Tensor]:
        """The shard and the tensor that the next fence makes the `.grad` of `weight`."""
        like = weight.shard
        shard_id = _gradient_id(self.sync_id, weight.id)
        shard = Shard(self._comm, shard_id, weight.grad_name, rows, like.layout, like.stride, like.on_host)
        shard.gradient_of = weakref.ref(weight)
        return shard, self.wrap(shard)

    # The fence

    def set_live(self, weight: ShardedParam, live: bool) -> None:
        """Note that `weight` has got a gradient, or that its gradient has been dropped or zeroed."""
        weight.model.live_gradients += live - weight.live
        weight.live, weight.cleared_at = live, -1 if live else self.sync_id
        if not live:
            self.synced = False
            if self.averaged_early:
                self.averaged_early.discard(weight.id)

    @uninterrupted
    def sync_grads(self, what: str, everything: bool = True) -> None:
        """Wait for all ranks, and add what they sent to each `.grad`. Unless `everything`, no more is sent first."""
        if self._comm.compute.has_guest():
            return self._comm.compute.run(self.sync_grads, what, everything)
        peeked, self._access.loop.peeked = self._access.loop.peeked, None
        if peeked and peeked[0] == self.sync_id:
            raise ShardingError(
                f"This thread read the gradient of {peeked[1]} before the ranks had averaged it, as it has not run the "
                "model. Read, clip and step in the thread that runs the forward pass."
            )
        with compat.tensors.plain_ops():
            if everything:
                self.flush()
                self._agreement.end_pass()
                self._flush_held()
                self.held.shown.clear()
            self._agreement.end_pass()
            self._comm.collectives.reductions.finish()
            self._offload.downloads.finish()
            self._peer_transfers.pushes.finish()
            votes = Votes.of(
                any={"dirty": self.dirty},
                union={"computed": self.computed, "pushed": self._pushed},
                same={"cleared": sorted(self._agreement.cleared)},
            )
            verdict = self._agreement.barrier("gradients", what, "must" if self.dirty else "ask", votes, False)
            if not verdict.lockstep:
                return
            self._compare_cleared(verdict.votes, what)
            if not (verdict.votes.any("dirty") or verdict.votes.any("computed")):
                self._sums, self._prepared = {}, {}
                return
            nested = self._phases.current is not None
            if not nested:
                self._phases.begin()
            try:
                self._deliver(verdict.votes, everything)
            finally:
                if not nested:
                    self._phases.end()

    def _compare_cleared(self, votes: Votes, what: str) -> None:
        """A rank with no batch comes to the fence later than its peers. It may have cleared only other gradients."""
        if votes.same("cleared"):
            return self._agreement.cleared.clear()
        if votes.any("interrupted"):  # some ranks were stopped before their `zero_grad`, so all do it
            for weight in self._registry.params.values():
                weight.grad = weight.grad_tensor = None
                self.set_live(weight, False)
            return self._agreement.cleared.clear()
        arriving = map(self._registry.params.get, votes.union("computed"))
        cleared = [weight.id for weight in arriving if weight and weight.cleared_at == self.sync_id]
        self._agreement.barrier(("cleared", cleared), what, same_cleared=False)

    def _deliver(self, votes: Votes, everything: bool) -> None:
        computed = votes.union("computed")
        self._add_pushed(votes.union("pushed"))
        # A lease also reduces weights that no rank turned out to use. Their `.grad` must stay None.
        sums = self._sums
        for number in sums.keys() - computed:
            del sums[number]
        prepared = self._prepared
        self._sums, self._prepared = {}, {}
        early = set() if everything else {number for number, when in self.computed.items() if when.unsynced}
        unsynced = [model for model, is_unsynced in self._unsynced.items() if is_unsynced and everything]
        self._sent, self.computed, self._pushed, self.synced = set(), {}, set(), True
        early |= self.averaged_early - sums.keys()  # of other models
        self.averaged_early, backward = early, compat.autograd.backward_id() if everything else None
        if everything:
            self._access.dirty, self._unsynced = False, {}
        else:
            self._sent = {weight.id for weight in (*self._held, *self._waiting)}
        if self._registry.access.has_rank_local_values:
            self._average_rank_local_values(sums)
        for number, rows in sums.items():
            if (weight := self._registry.params.get(number)) is None:
                self._server.dropped.append(_gradient_id(self.sync_id, number))
                continue
            weight.synced_in = backward
            if unsynced and weight.model in unsynced:
                early.add(number)
            if (grad := weight.grad) is None:
                grad = self._set_gradient(weight, rows, prepared.get(number))
            else:
                grad.local.add_(rows.to(grad.local.device))
            for tensor in self.held.release(weight) if self.held.kept and everything else ():
                compat.tensors.become(tensor, self.wrap(grad))
            self.set_live(weight, True)
        self.sync_id += 1
        for weight in list(self.held.kept) if everything else ():  # no rank has a gradient for these
            self.held.release(weight)

    def _add_pushed(self, numbers: list[int]) -> None:
        params = self._registry.params
        pushed = replicas.add_pushed(self._comm, params, self._server.take_pushed(self.sync_id), numbers)
        for number, total in pushed.items():
            if weight := params.get(number):
                local = weight.shard.local
                self._add([number], [total.view(local.shape).div_(self._comm.topology.size).to(local.device)])
            else:
                self._sums.setdefault(number, total)

    def _set_gradient(self, weight: ShardedParam, rows: Tensor, prepared: tuple[Shard, Tensor] | None) -> Shard:
        like = weight.shard
        if prepared is None or prepared[0].stride != like.stride or like.on_host:
            prepared = self._new_gradient(weight, rows.to(like.local.device))
        weight.grad, weight.grad_tensor = prepared
        self._registry.share(weight.grad)
        self._recorder.track_gradient(weight.grad.local)
        return weight.grad

    def _average_rank_local_values(self, numbers: Collection[int]) -> None:
        """Gradients that the ranks have edited differently, before more is added to them."""
        grads = [weight.grad for weight in map(self._registry.params.get, sorted(numbers)) if weight and weight.grad]
        for grad in [grad for grad in grads if grad.rank_local is not None]:
            assert grad.rank_local is not None
            total = grad.rank_local.contiguous()
            dist.all_reduce(total, group=self._comm.group)
            grad.local.copy_(grad.layout.take(total, self._comm.shard_rank) / self._comm.topology.size)
            grad.note_write(versioned=False)


def _gradient_id(sync_id: int, weight_id: int) -> int:
    """Of the shard that a fence makes. It is negative, and so unlike the ids that write phases give."""
    return -(sync_id + 1 << 32 | weight_id)


def _items(
    weights: Sequence[ShardedParam], grads: Sequence[Tensor | None], dtypes: Sequence[torch.dtype]
) -> list[BucketItem]:
    items = [
        BucketItem(grad, weight.shard.layout, *weight.gradient_route(dtype))
        for weight, grad, dtype in zip(weights, grads, dtypes)
    ]
    # Under autocast a norm's gradient is float32. It goes with the others, since its own route would cost a launch.
    widening = {item.via for item in items if item.via.widens}
    for index, item in enumerate(items if widening else ()):
        if not item.via.widens and item.nbytes < PACK_BELOW_BYTES:
            route = weights[index].gradient_route(torch.bfloat16)[1]
            items[index] = item._replace(via=route) if route in widening else item
    return items
