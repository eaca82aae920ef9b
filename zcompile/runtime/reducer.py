"""Gradients on their way to their owners, and the fence that turns them into `.grad`."""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.communicator import Communicator
from zcompile.comm.packing import BucketItem
from zcompile.control.agreement import Agreement
from zcompile.control.one_sided import OneSided
from zcompile.control.shard_server import ShardServer
from zcompile.control.votes import as_flags, set_in
from zcompile.control.write_phase import WritePhases
from zcompile.errors import Text, some
from zcompile.planning.buckets import Cutter, cut
from zcompile.runtime import replicas
from zcompile.runtime.offload import Offload
from zcompile.runtime.recorder import Recorder
from zcompile.runtime.registry import ShardRegistry
from zcompile.runtime.state import ParamGroup, PrefetchDepth, Shard, ShardedParam, names


class GradReducer:
    wrap: ClassVar[Callable[[Shard], Tensor]]  # makes the tensor that `.grad` returns. `tensor/__init__.py` gives it

    def __init__(
        self, comm: Communicator, agreement: Agreement, phases: WritePhases, one_sided: OneSided, server: ShardServer,
        registry: ShardRegistry, offload: Offload, recorder: Recorder, depth: PrefetchDepth,
    ) -> None:  # fmt: skip
        self._comm, self._agreement, self._phases, self._one_sided = comm, agreement, phases, one_sided
        self._server, self._registry, self._offload = server, registry, offload
        self._recorder, self._depth = recorder, depth
        self.fenced = False  # gradients have arrived since the last optimizer step or clearing
        self.fence_id = 0
        self._sums: dict[int, Tensor] = {}
        self._sent: set[int] = set()
        self._computed: set[int] = set()  # of those, the ones for which this rank has more than zeros
        self._pushed: set[int] = set()  # and the ones that went one-sided
        self._groups: dict[ParamGroup, None] = {}
        self._cutter = Cutter(0)  # for the bucket of those groups
        self._waiting: dict[ShardedParam, Tensor] = {}
        self.unsent = 0  # the bytes of those
        self._held: dict[ShardedParam, Tensor] = {}
        self._backward: int | None = None
        self._access = registry.access

    @property
    def dirty(self) -> bool:
        """Whether this rank has computed gradients since the last fence."""
        return self._access.dirty

    @property
    def pending(self) -> bool:
        """Whether it has also just taken part in reductions, for its peers' sake."""
        return bool(self._sent or self._sums or self._comm.collectives.reductions or self._offload.downloads)

    # Sending

    def hold(self, weight: ShardedParam, grad: Tensor) -> None:
        """Add a whole gradient to those that wait for a later one, or for the fence. This may write to `grad`."""
        self._sent.add(weight.id)
        self._access.dirty = True
        held = self._held.get(weight)
        self._held[weight] = grad.to(weight.shard.local.dtype).contiguous() if held is None else held.add_(grad)

    def push_held(self) -> None:
        """Give up, alone, the gradients that the plan no longer holds."""
        with compat.plain_ops():
            for weight in [weight for weight in self._held if not weight.defer_reduce]:
                self.send([weight], [None], lockstep=False)

    def collect(self, weight: ShardedParam, grad: Tensor) -> None:
        """Take one whole gradient from the eager path, and send a bucket when one is full."""
        self._sent.add(weight.id)
        self._access.dirty = True
        backward = compat.backward_id()
        if backward not in (None, self._backward):
            self._backward = backward
            compat.after_backward(self.flush)
        if weight.group not in self._groups:
            if self._cutter.full:
                self.flush()
            if not self._groups:
                self._cutter = Cutter(weight.model.buckets.nbytes)
            self._cutter.add(weight.group.nbytes)
            self._groups[weight.group] = None
        known = self._waiting.get(weight)
        self._waiting[weight] = grad if known is None else known + grad
        self.unsent += grad.nbytes if known is None else 0
        # Ranks fill a leaf differently, so only what follows it can close its bucket at the same point on all.
        if not weight.group.leaf and self._cutter.full and all(w in self._waiting for w in weight.group.weights):
            self.flush()

    @torch.compiler.disable
    def flush(self) -> None:
        weights = [weight for group in self._groups for weight in group.weights]
        waiting, self._waiting, self._groups, self.unsent = self._waiting, {}, {}, 0
        if not waiting:
            return
        if compat.backward_id() is not None:
            self._recorder.note("gradient", tuple(w.id for w in weights), all(w.deferring for w in weights))
            with compat.plain_ops():
                for weight in [weight for weight in waiting if weight.deferred]:
                    grad = waiting.pop(weight)
                    self.hold(weight, grad if weight in self._held else grad.clone())  # a hook may have kept it
            weights = [weight for weight in weights if not weight.deferred]
        self._reduce(weights, waiting)

    def _reduce(self, weights: list[ShardedParam], grads: dict[ShardedParam, Tensor]) -> None:
        """Send a bucket that ranks may have filled differently."""
        if not weights:
            return
        mine = as_flags(index for index, weight in enumerate(weights) if weight in grads or weight in self._held)
        key = ("reduce", tuple(weight.id for weight in weights))
        if not (verdict := self._agreement.leased(key, mine)):
            what, nbytes = f"reducing the gradients of {names(weights)}", sum(weight.nbytes for weight in weights)
            verdict = self._agreement.try_agree(key, what, nbytes, mine, training=True, in_pass=True)
        used = [weights[index] for index in set_in(verdict.flags | mine)]
        with compat.plain_ops():
            self.send(used, [grads.get(weight) for weight in used], verdict.lockstep)

    def _flush_held(self) -> None:
        """No backward pass outside `no_sync` came for these."""
        held = sorted(self._held, key=lambda weight: weight.id)
        for model, weights in itertools.groupby(held, lambda weight: weight.model):
            groups = list(dict.fromkeys(weight.group for weight in weights))
            for bucket in cut(groups, [group.nbytes for group in groups], model.buckets.nbytes):
                self._reduce([weight for group in bucket for weight in group.weights], {})

    def send(self, weights: Sequence[ShardedParam], grads: Sequence[Tensor | None], lockstep: bool) -> None:
        """Start a reduction, of `grads` and what was held back. In lockstep, None stands for zeros."""
        ids = [weight.id for weight in weights]
        if not ids:
            return
        self._sent.update(ids)
        self._access.dirty = True
        if self._held:
            grads = [self._with_held(weight, grad) for weight, grad in zip(weights, grads)]
        self._computed.update([number for number, grad in zip(ids, grads) if grad is not None])
        if lockstep:
            self._reduce_scatter(weights, grads)
            return self._agreement.lease.started(self._reduce_scatter, weights)
        self._one_sided.pushes.finish(max(self._depth.buckets - 1, 0))
        self._pushed.update(ids)
        self._one_sided.push(ids, _items(weights, grads), self.fence_id, names(weights))

    def _reduce_scatter(self, weights: Sequence[ShardedParam], grads: Sequence[Tensor | None] = ()) -> None:
        """With no `grads` it adds zeros, for the peers' sake. It may then run on another thread."""
        self._comm.collectives.reductions.finish(max(self._depth.buckets - 1, 0))
        ids, parts = [weight.id for weight in weights], _items(weights, grads or [None] * len(weights))
        # A sum can overflow float16 where the mean does not.
        early = [part.dtype == torch.float16 and not part.via.averages for part in parts]
        size = self._comm.topology.size
        parts = [
            part._replace(tensor=part.tensor / size) if divide and part.tensor is not None else part
            for part, divide in zip(parts, early)
        ]
        dtypes = [weight.shard.local.dtype for weight in weights]
        scales = [1 if done or part.via.averages else 1 / size for part, done in zip(parts, early)]

        def add(rows: list[Tensor]) -> None:
            self._add(ids, rows, dtypes, scales)

        on_host = all(weight.shard.on_host for weight in weights)
        deliver = functools.partial(self._offload.download, deliver=add) if on_host else add
        self._comm.collectives.reduce(parts, Text(some, [weight.name for weight in weights]), deliver)

    def _with_held(self, weight: ShardedParam, grad: Tensor | None) -> Tensor | None:
        held = self._held.pop(weight, None)
        return grad if held is None else held if grad is None else held.add_(grad)

    def _add(self, ids: list[int], rows: list[Tensor], dtypes: list[torch.dtype], scales: list[float]) -> None:
        scaled: dict[float, list[Tensor]] = {}
        for weight, part, dtype, scale in zip(ids, rows, dtypes, scales):
            if (total := self._sums.get(weight)) is not None:
                total.add_(part.to(total.device), alpha=scale)
                continue
            total = self._sums[weight] = part if part.dtype == dtype else part.to(dtype)
            if scale != 1:
                scaled.setdefault(scale, []).append(total)
        for scale, totals in scaled.items():
            compat.foreach_mul_(totals, scale)

    # The fence

    def before_access(self, weight: ShardedParam, trainable: bool) -> None:
        """Called before `.grad` is read or cleared.

        A rank that ran no backward pass cannot tell whether its peers did. So if it finds no gradient where a
        sweep over the parameters starts, it asks; peers that ran none either are asking the same.
        """
        if not trainable and weight.grad is None and weight.id not in self._sent:
            return
        starts_sweep, self._access.last = weight.id <= self._access.last, weight.id
        expects = weight.cleared_at == self.fence_id or not weight.model.live_gradients
        if self.dirty or (starts_sweep and expects and not self._phases.current):
            self.fence(f"reading or clearing the gradient of {weight.name}")

    def before_use(self, shard: Shard) -> None:
        """A `.grad` that was read before the last backward pass must include it too."""
        weight = shard.gradient_of() if shard.gradient_of and self.dirty else None
        if weight and weight.grad is shard and not self._phases.off_training_thread:
            self.fence(f"using {shard.name}")

    def set_live(self, weight: ShardedParam, live: bool) -> None:
        """Note that `weight` has got a gradient, or that its gradient has been dropped or zeroed."""
        weight.model.live_gradients += live - weight.live
        weight.live, weight.cleared_at = live, -1 if live else self.fence_id
        if not live:
            self.fenced = False

    def continue_sweep(self, weight: ShardedParam) -> None:
        """Clearing a gradient that was just read is the same sweep."""
        if self._access.last == weight.id:
            self._access.last -= 1

    def restart_sweep(self) -> None:
        self._access.last = math.inf

    def fence(self, what: str) -> None:
        """Wait for all ranks, and add what they sent to each `.grad`."""
        with compat.plain_ops():
            self.flush()
            self._agreement.end_pass()
            self._flush_held()
            self._agreement.end_pass()
            self._comm.collectives.reductions.finish()
            self._offload.downloads.finish()
            self._one_sided.pushes.finish()
            # Bit 0 asks for a delivery. Each weight then has two: it was computed, and it was pushed.
            mine = as_flags([*(2 * number for number in self._computed), *(2 * number + 1 for number in self._pushed)])
            verdict = self._agreement.barrier("gradients", what, "must" if self.dirty else "ask", self.dirty | mine)
            if not verdict.flags:
                if verdict.lockstep:
                    self._sums = {}
                return
            nested = self._phases.current is not None
            if not nested:
                self._phases.begin()
            try:
                self._deliver(verdict.flags)
            finally:
                if not nested:
                    self._phases.end()

    def _deliver(self, flags: int) -> None:
        bits = set_in(flags)
        computed, numbers = {bit // 2 for bit in bits if not bit % 2}, [bit // 2 for bit in bits if bit % 2]
        for number, rows in replicas.add_pushed(
            self._comm, self._registry.params, self._server.take_pushed(self.fence_id), numbers
        ).items():
            weight = self._registry.params.get(number)
            local = weight.shard.local if weight else rows
            if weight or number not in self._sums:
                self._add([number], [rows.view(local.shape)], [local.dtype], [1 / self._comm.topology.size])
        # A lease also reduces weights that no rank turned out to use. Their `.grad` must stay None.
        sums, self._sums = {number: rows for number, rows in self._sums.items() if number in computed}, {}
        self.fence_id += 1
        self._sent, self._computed, self._pushed, self.fenced = set(), set(), set(), True
        self._access.dirty = False
        for number, rows in sums.items():
            weight, shard_id = self._registry.params.get(number), -(self.fence_id << 32 | number)
            if weight is None:
                self._server.dropped.append(shard_id)
                continue
            like = weight.shard
            if rows.device != like.local.device:
                rows = rows.to(like.local.device)
            if weight.grad is None:
                name = f"the gradient of {weight.name}"
                weight.grad = Shard(self._comm, shard_id, name, rows, like.layout, like.stride)
                weight.grad.gradient_of, weight.grad.on_host = weakref.ref(weight), like.on_host
                self._registry.share(weight.grad)
                self._recorder.track(rows)
                weight.grad_tensor = GradReducer.wrap(weight.grad)
            else:
                weight.grad.local.add_(rows.to(weight.grad.local.device))
            self.set_live(weight, True)


def _items(weights: Sequence[ShardedParam], grads: Sequence[Tensor | None]) -> list[BucketItem]:
    return [
        BucketItem(grad, weight.shard.layout, weight.reduce_dtype, weight.reduce_via)
        for weight, grad in zip(weights, grads)
    ]
