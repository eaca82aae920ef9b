"""This module sends rank-local gradients to their owners: by a reduce-scatter in lockstep, and otherwise by a push."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.communicator import Communicator
from zcompile.comm.packing import PACK_BELOW_BYTES, BucketItem
from zcompile.control.agreement import Agreement
from zcompile.control.ballots import Votes
from zcompile.control.peer_transfers import PeerTransfers
from zcompile.errors import Text, some
from zcompile.interrupts import uninterrupted
from zcompile.planning.buckets import Cutter, cut
from zcompile.runtime.grad_state import Local, Sent
from zcompile.runtime.offload import Offload
from zcompile.runtime.recorder import Recorder
from zcompile.runtime.registry import ShardRegistry
from zcompile.runtime.state import ParamGroup, PrefetchDepth, ShardedParam, names


@dataclass
class _Bucket:
    """The eager path fills one bucket at a time. All the weights of its groups take part in its reduction."""

    cutter: Cutter
    groups: dict[ParamGroup, None] = field(default_factory=dict)
    grads: dict[ShardedParam, Tensor] = field(default_factory=dict)


@dataclass(eq=False)
class GradBuckets:
    """This class groups rank-local gradients into buckets, and starts their reductions.

    When a reduction finishes, `_on_arrival` gets the ids of its weights and this rank's shards of their means.
    """

    _comm: Communicator
    _agreement: Agreement
    _peers: PeerTransfers
    _registry: ShardRegistry
    _offload: Offload
    _recorder: Recorder
    _depth: PrefetchDepth
    _on_arrival: Callable[[list[int], list[Tensor]], None]
    _bucket: _Bucket | None = None
    _backward: int | None = None  # The end of this backward pass will flush the last bucket.

    def collect(self, weight: ShardedParam, grad: Tensor) -> None:
        """Put a gradient from the eager path into the open bucket, and send the bucket once it is full."""
        if self._comm.compute.is_on_other_stream():
            return self._comm.compute.call(self.collect, weight, grad)
        weight.grad_state.note_computed()
        if (backward := compat.autograd.backward_id()) not in (None, self._backward):
            self._backward = backward
            compat.autograd.after_backward(self.flush)
        group = weight.group
        if self._bucket and self._bucket.cutter.full and group not in self._bucket.groups:
            self.flush()
        bucket = self._bucket = self._bucket or _Bucket(Cutter(weight.model.buckets.nbytes))
        if group not in bucket.groups:
            bucket.cutter.add(group.nbytes)
            bucket.groups[group] = None
        if weight in bucket.grads:
            with compat.tensors.plain_ops():
                grad = self._take_out(bucket, weight).to(weight.grad_dtype) + grad
        bucket.grads[weight] = grad
        self._registry.grads.bucketed_bytes += grad.nbytes
        # Ranks may compute different gradients of a leaf. So a leaf's bucket stays open until the next group's first
        # gradient, which comes at the same point on all ranks.
        if bucket.cutter.full and not (group.leaf or group.watched) and all(w in bucket.grads for w in group.weights):
            self.flush()

    def defer_bucketed(self, weight: ShardedParam) -> None:
        """Move the weight's gradient from the open bucket into its deferred gradient.

        The weight stays a member of the bucket, so the gradient is still sent with that bucket.
        """
        if self._bucket and weight in self._bucket.grads:
            grad = self._take_out(self._bucket, weight)
            # A hook may still reference `grad`, so later gradients must not be added into it.
            is_first = weight.grad_state.local_grad is None
            weight.grad_state.defer(grad.to(weight.grad_dtype, copy=True) if is_first else grad, weight.grad_dtype)

    def _take_out(self, bucket: _Bucket, weight: ShardedParam) -> Tensor:
        self._registry.grads.bucketed_bytes -= bucket.grads[weight].nbytes
        return bucket.grads.pop(weight)

    @property
    def bucketed(self) -> list[ShardedParam]:
        return list(self._bucket.grads) if self._bucket else []

    @uninterrupted
    def flush(self) -> None:
        """Send the open bucket, except the gradients that `no_sync` defers."""
        if self._comm.compute.is_on_other_stream():
            return self._comm.compute.run(self.flush)
        if (bucket := self._bucket) is None:
            return
        weights = [weight for group in bucket.groups for weight in group.weights]
        try:
            if weights and compat.autograd.in_backward():
                self._recorder.note("gradient", tuple(w.id for w in weights), True, all(w.deferring for w in weights))
                deferred = {weight for weight in weights if weight.is_deferred}
                with compat.tensors.plain_ops():
                    for weight in [weight for weight in bucket.grads if weight in deferred]:
                        self.defer_bucketed(weight)
                weights = [weight for weight in weights if weight not in deferred]
        finally:
            self._bucket = None
            self._registry.grads.bucketed_bytes = 0
        self._reduce(weights, bucket.grads)

    def flush_deferred(self) -> None:
        """Send the remaining rank-local gradients, which are deferred or exposed."""
        unsent = [weight for weight in self._with_local_grads() if weight.grad_state.has_local_grad]
        for model, weights in itertools.groupby(sorted(unsent, key=lambda w: w.id), lambda weight: weight.model):
            groups = list(dict.fromkeys(weight.group for weight in weights))
            for bucket in cut(groups, [group.nbytes for group in groups], model.buckets.nbytes):
                self._reduce([weight for group in bucket for weight in group.weights], {})
        for state in list(self._registry.grads.local.values()):
            state.take(None)

    def push_unplanned(self) -> None:
        """Push the deferred gradients that the plan no longer has room for. This needs no agreement."""
        with compat.tensors.plain_ops():
            for weight in self._with_local_grads():
                is_planned = weight.defer_reduce or weight.model.grads.defers_all
                if weight.grad_state.local is Local.DEFERRED and not is_planned:
                    self._comm.compute.run(self.send, [weight], [None], None)

    def _with_local_grads(self) -> list[ShardedParam]:
        return self._registry.weights(list(self._registry.grads.local))

    def _reduce(self, weights: list[ShardedParam], grads: dict[ShardedParam, Tensor]) -> None:
        """Send a bucket that the ranks may have filled with different gradients, and in different dtypes."""
        if not weights:
            return
        mine = [
            weight.grad_dtype if weight.grad_state.has_local_grad else grads[weight].dtype if weight in grads else None
            for weight in weights
        ]
        # A bfloat16 gradient needs that dtype's range, a float16 one needs its precision, and any other needs both.
        ranged = [n for n, dtype in enumerate(mine) if dtype not in (None, torch.float16)]
        precise = [n for n, dtype in enumerate(mine) if dtype not in (None, torch.bfloat16)]
        votes = Votes.of(union={"range": ranged, "precision": precise})
        key = ("reduce", tuple([weight.id for weight in weights]))
        verdict = self._agreement.decide(
            key, lambda: (f"reducing the gradients of {names(weights)}", sum(w.nbytes for w in weights)), votes
        )
        if verdict.lockstep and verdict.votes != votes:
            ranged = verdict.votes.union("range")
            precise = verdict.votes.union("precision")
        dtypes = dict.fromkeys(ranged, torch.bfloat16)
        dtypes |= {n: weights[n].grad_dtype if n in dtypes else torch.float16 for n in precise}
        used = [weights[n] for n in sorted(dtypes)]
        agreed = [dtypes[n] for n in sorted(dtypes)] if verdict.lockstep else None
        with compat.tensors.plain_ops():
            self.send(used, [grads.get(weight) for weight in used], agreed)

    @uninterrupted
    def send(
        self, weights: Sequence[ShardedParam], grads: Sequence[Tensor | None], agreed: Sequence[torch.dtype] | None
    ) -> None:
        """Start to reduce `grads`, together with what this rank has deferred for the same weights.

        In lockstep, `agreed` has a dtype for each weight, which can represent every rank's gradient exactly. A None
        among `grads` then stands for zeros. If `agreed` is None, the gradients are pushed to their owners.
        """
        if not weights:
            return
        backward = compat.autograd.backward_id()
        how = Sent.PUSHED if agreed is None else Sent.REDUCED
        totals = []
        for n, (weight, grad) in enumerate(zip(weights, grads)):
            state = weight.grad_state
            # A gradient that was deferred after the agreement may not fit the agreed dtype. In that case it waits for
            # the gradient sync.
            if state.local is not Local.NONE and (agreed is None or agreed[n] == weight.grad_dtype):
                grad = state.take(grad)
            state.note_sent(Sent.NOTHING if grad is None else how, backward)
            # A tensor that the user references will change its class, so the reduction needs its own object.
            totals.append(grad.detach() if grad is not None and weight.grad_aliases else grad)
        if agreed is not None:
            return self.reduce_scatter(agreed, weights, totals)
        self._peers.pushes.finish(max(self._depth.buckets - 1, 0))
        dtypes = [weight.sum_dtype if grad is None else grad.dtype for weight, grad in zip(weights, totals)]
        ids = [weight.id for weight in weights]
        self._peers.push(ids, _items(weights, totals, dtypes), self._registry.grads.sync_id, names(weights))

    def reduce_scatter(
        self, agreed: Sequence[torch.dtype], weights: Sequence[ShardedParam], grads: Sequence[Tensor | None] = ()
    ) -> None:
        """Start the reduce-scatter of one bucket.

        With no `grads`, this rank contributes zeros so that its peers can finish. A drain does that, possibly on
        another thread.
        """
        self._comm.collectives.reductions.finish(max(self._depth.buckets - 1, 0))
        items = _items(weights, grads or [None] * len(weights), agreed)
        what = Text(some, [weight.name for weight in weights])
        self._comm.collectives.reduce(items, what, self._delivery(weights), divisor=self._comm.topology.size)
        self._agreement.replay.started(functools.partial(self.reduce_scatter, agreed), weights)

    def add_owned(self, weights: list[ShardedParam], means: list[Tensor]) -> None:
        """Take this rank's shards of gradients that it has computed for its whole replica. All ranks do so together.

        The shards are already divided by the number of ranks, so only the replicas remain to be added up.
        """
        replicas = weights[0].model.routes.to_replicas
        if replicas.world == 1:
            return self._delivery(weights)(means)
        self._comm.collectives.reductions.finish(max(self._depth.buckets - 1, 0))
        self._comm.collectives.all_reduce(means, replicas, names(weights), self._delivery(weights))

    def _delivery(self, weights: Sequence[ShardedParam]) -> Callable[[list[Tensor]], None]:
        # The callback holds ids and no weights, or a reduction in flight would keep its model alive.
        deliver = functools.partial(self._on_arrival, [weight.id for weight in weights])
        if all([weight.shard.on_host for weight in weights]):
            return functools.partial(self._offload.download, deliver=deliver)
        return deliver

    @property
    def in_flight(self) -> bool:
        return bool(self._comm.collectives.reductions or self._offload.downloads)

    def wait(self) -> None:
        """Wait for all that this rank has sent."""
        self._comm.collectives.reductions.finish()
        self._offload.downloads.finish()
        self._peers.pushes.finish()


def _items(
    weights: Sequence[ShardedParam], grads: Sequence[Tensor | None], dtypes: Sequence[torch.dtype]
) -> list[BucketItem]:
    items = [
        BucketItem(grad, weight.shard.layout, *weight.gradient_route(dtype))
        for weight, grad, dtype in zip(weights, grads, dtypes)
    ]
    # Under autocast a norm's gradient is float32. Such a small gradient takes the route of the 16-bit gradients, since
    # a route of its own would cost another launch.
    widening = {item.via for item in items if item.via.widens}
    for index, item in enumerate(items if widening else ()):
        if not item.via.widens and item.nbytes < PACK_BELOW_BYTES:
            route = weights[index].gradient_route(torch.bfloat16)[1]
            items[index] = item._replace(via=route) if route in widening else item
    return items
