"""Gradients on their way to their owners, and the fence that turns them into `.grad`."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.collectives import Part
from zcompile.runtime import replicas
from zcompile.runtime.state import Shard, Unit, Weight, names

if TYPE_CHECKING:
    from zcompile.runtime.context import Team


class Inbox:
    def __init__(self, team: Team) -> None:
        self._team = team
        self.settled = False  # gradients have arrived since the last optimizer step or clearing
        self.cleared: list[int] = []  # gradients dropped since the ranks last met
        self.fence = 0
        self._sums: dict[int, Tensor] = {}
        self._sent: set[int] = set()
        self._pushed = 0  # a bit for each weight whose gradient went on demand
        self._units: dict[Unit, None] = {}
        self._waiting: dict[Weight, Tensor] = {}
        self._held: dict[Weight, Tensor] = {}
        self._backward: int | None = None
        self._last_access = math.inf

    @property
    def dirty(self) -> bool:
        """Whether this rank has computed gradients since the last fence."""
        return bool(self._sent)

    @property
    def unsent(self) -> int:
        """The bytes of the eager path's bucket that is not yet full."""
        return sum(grad.nbytes for grad in self._waiting.values())

    # Sending

    def hold(self, weight: Weight, grad: Tensor) -> None:
        """Add a whole gradient to those that wait for a later one, or for the fence. This may write to `grad`."""
        self._sent.add(weight.id)
        held = self._held.get(weight)
        self._held[weight] = grad.to(weight.shard.local.dtype).contiguous() if held is None else held.add_(grad)

    def push_held(self) -> None:
        """Give up, alone, the gradients that the plan no longer holds."""
        with compat.plain_ops():
            for weight in [weight for weight in self._held if not weight.hold]:
                self.send([weight], [None], together=False)

    def collect(self, weight: Weight, grad: Tensor) -> None:
        """Take one whole gradient from the eager path, and send a bucket when one is full."""
        self._sent.add(weight.id)
        backward = compat.backward_id()
        if backward not in (None, self._backward):
            self._backward = backward
            compat.after_backward(self.flush)
        if weight.unit not in self._units and self._full(weight):
            self.flush()
        self._units[weight.unit] = None
        self._waiting[weight] = self._waiting[weight] + grad if weight in self._waiting else grad
        # Ranks fill a leaf differently, so only what follows it can close its bucket at the same point on all.
        if not weight.unit.leaf and self._full(weight) and all(w in self._waiting for w in weight.unit.weights):
            self.flush()

    def _full(self, weight: Weight) -> bool:
        return sum(unit.nbytes for unit in self._units) >= weight.model.buckets.nbytes

    @torch.compiler.disable
    def flush(self) -> None:
        weights = [weight for unit in self._units for weight in unit.weights]
        waiting, self._waiting, self._units = self._waiting, {}, {}
        if not waiting:
            return
        if compat.backward_id() is not None:
            self._team.recorder.note("gradient", tuple(w.id for w in weights), all(w.deferring for w in weights))
            with compat.plain_ops():
                for weight in [weight for weight in waiting if weight.deferred]:
                    grad = waiting.pop(weight)
                    self.hold(weight, grad if weight in self._held else grad.clone())  # a hook may have kept it
            weights = [weight for weight in weights if not weight.deferred]
        self._reduce(weights, waiting)

    def _reduce(self, weights: list[Weight], grads: dict[Weight, Tensor]) -> None:
        """Send a bucket that ranks may have filled differently."""
        if not weights:
            return
        mine = sum(1 << index for index, weight in enumerate(weights) if weight in grads or weight in self._held)
        key, nbytes = ("reduce", [weight.id for weight in weights]), sum(weight.nbytes for weight in weights)
        verdict = self._team.agree(key, f"reducing the gradients of {names(weights)}", nbytes, mine, training=True)
        used = [weight for index, weight in enumerate(weights) if (verdict.flags | mine) >> index & 1]
        with compat.plain_ops():
            self.send(used, [grads.get(weight) for weight in used], verdict.together)

    def _flush_held(self) -> None:
        """No backward pass outside `no_sync` came for these."""
        bucket: list[Weight] = []
        for unit in dict.fromkeys(weight.unit for weight in sorted(self._held, key=lambda weight: weight.id)):
            bucket += unit.weights
            if bucket and sum(weight.nbytes for weight in bucket) >= bucket[0].model.buckets.nbytes:
                self._reduce(bucket, {})
                bucket = []
        self._reduce(bucket, {})

    def send(self, weights: Sequence[Weight], grads: Sequence[Tensor | None], together: bool) -> None:
        """Start a reduction, of `grads` and what was held back. In step, None stands for zeros."""
        team, ids = self._team, [weight.id for weight in weights]
        if not ids:
            return
        self._sent.update(ids)
        grads = [self._with_held(weight, grad) for weight, grad in zip(weights, grads)]
        (team.scheduler.reductions if together else team.on_demand.pushes).finish(max(team.budget.ahead - 1, 0))
        parts = [
            Part(grad, weight.shard.layout, weight.reduce_dtype, weight.model.routes.reducer(weight))
            for weight, grad in zip(weights, grads)
        ]
        if not together:
            self._pushed |= sum(1 << number for number in set(ids))
            return team.on_demand.push(ids, parts, self.fence, names(weights))
        # A sum can overflow float16 where the mean does not.
        early = [part.dtype == torch.float16 and not part.via.averages for part in parts]
        parts = [
            part._replace(tensor=part.tensor / team.topology.size) if divide and part.tensor is not None else part
            for part, divide in zip(parts, early)
        ]
        dtypes = [weight.shard.local.dtype for weight in weights]
        scales = [1 if done or part.via.averages else 1 / team.topology.size for part, done in zip(parts, early)]

        def add(rows: list[Tensor]) -> None:
            for weight, part, dtype, scale in zip(ids, rows, dtypes, scales):
                self._add(weight, part, dtype, scale)

        on_host = all(weight.shard.on_host for weight in weights)
        deliver = functools.partial(team.offload.download, deliver=add) if on_host else add
        team.scheduler.reduce(parts, names(weights), deliver)

    def _with_held(self, weight: Weight, grad: Tensor | None) -> Tensor | None:
        held = self._held.pop(weight, None)
        return grad if held is None else held if grad is None else held.add_(grad)

    def _add(self, weight: int, rows: Tensor, dtype: torch.dtype, scale: float) -> None:
        if weight in self._sums:
            self._sums[weight].add_(rows.to(self._sums[weight].device), alpha=scale)
        else:
            self._sums[weight] = rows.to(dtype) if scale == 1 else rows.to(dtype).mul_(scale)

    # The fence

    def before_access(self, weight: Weight, trainable: bool) -> None:
        """Called before `.grad` is read or cleared.

        A rank that ran no backward pass cannot tell whether its peers did. So if it finds no gradient where a
        sweep over the parameters starts, it asks; peers that ran none either are asking the same.
        """
        if not trainable and weight.grad is None and weight.id not in self._sent:
            return
        starts_sweep, self._last_access = weight.id <= self._last_access, weight.id
        expects = weight.cleared_at == self.fence or not weight.model.live_gradients
        if self.dirty or (starts_sweep and expects and not self._team.section):
            self.settle(f"reading or clearing the gradient of {weight.name}")

    def before_use(self, shard: Shard) -> None:
        """A `.grad` that was read before the last backward pass must include it too."""
        weight = shard.gradient_of() if shard.gradient_of and self.dirty else None
        if weight and weight.grad is shard and not self._team.bystander:
            self.settle(f"using {shard.name}")

    def continue_sweep(self, weight: Weight) -> None:
        """Clearing a gradient that was just read is the same sweep."""
        if self._last_access == weight.id:
            self._last_access -= 1

    def restart_sweep(self) -> None:
        self._last_access = math.inf

    def settle(self, what: str) -> None:
        """Wait for all ranks, and add what they sent to each `.grad`."""
        team = self._team
        with compat.plain_ops():
            self.flush()
            if team.unfinished:
                team.unfinished()
            self._flush_held()
            team.scheduler.reductions.finish()
            team.offload.downloads.finish()
            team.on_demand.pushes.finish()
            verdict = team.meet("gradients", what, "must" if self.dirty else "ask", self.dirty | self._pushed)
            if not verdict.flags:
                return
            nested = team.section is not None
            if not nested:
                team.begin_section()
            try:
                self._deliver(verdict.flags)
            finally:
                if not nested:
                    team.end_section()

    def _deliver(self, pushed: int) -> None:
        team = self._team
        numbers = (number for number in range(1, pushed.bit_length()) if pushed >> number & 1)
        for number, rows in replicas.add_pushed(team, team.holdings.take_pushed(self.fence), numbers).items():
            weight = team.weights.get(number)
            self._add(number, rows, weight.shard.local.dtype if weight else rows.dtype, 1 / team.topology.size)
        sums, self._sums = self._sums, {}
        self.fence += 1
        self._sent, self._pushed, self.settled = set(), 0, True
        for number, rows in sums.items():
            weight, shard_id = team.weights.get(number), -(self.fence << 32 | number)
            if weight is None:
                team.holdings.dropped.append(shard_id)
                continue
            like = weight.shard
            rows = rows.to(like.local.device)
            if weight.grad is None:
                name = f"the gradient of {weight.name}"
                weight.grad = Shard(team, shard_id, name, rows.view(like.local.shape), like.layout, like.stride)
                weight.grad.gradient_of, weight.grad.on_host = weakref.ref(weight), like.on_host
                team.share(weight.grad)
                team.recorder.track(rows)
            else:
                weight.grad.local.add_(rows.view(like.local.shape).to(weight.grad.local.device))
            weight.set_live(True)
