"""Gradients on their way to their owners, and the fence that turns them into `.grad`."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from zcompile import compat
from zcompile.runtime.records import Shard, Unit, Weight, names
from zcompile.runtime.scheduler import Part

if TYPE_CHECKING:
    from zcompile.runtime.team import Team


class Inbox:
    def __init__(self, team: Team) -> None:
        self._team = team
        self.settled = False  # gradients have arrived since the last optimizer step or clearing
        self.cleared: list[int] = []  # gradients dropped since the ranks last met
        self.fence = 0
        self._sums: dict[int, Tensor] = {}
        self._sent: set[int] = set()
        self._units: dict[Unit, None] = {}
        self._waiting: dict[Weight, Tensor] = {}
        self._backward: int | None = None
        self._last_access = math.inf

    @property
    def dirty(self) -> bool:
        """Whether this rank has computed gradients since the last fence."""
        return bool(self._sent)

    # Sending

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
        return sum(unit.nbytes for unit in self._units) >= weight.model.bucket_bytes

    @torch.compiler.disable
    def flush(self) -> None:
        weights = [weight for unit in self._units for weight in unit.weights]
        waiting, self._waiting, self._units = self._waiting, {}, {}
        if not waiting:
            return
        mine = sum(1 << index for index, weight in enumerate(weights) if weight in waiting)
        key, nbytes = ("reduce", [weight.id for weight in weights]), sum(weight.nbytes for weight in weights)
        verdict = self._team.agree(key, f"reducing the gradients of {names(weights)}", nbytes, mine)
        used = [weight for index, weight in enumerate(weights) if (verdict.flags | mine) >> index & 1]
        with compat.plain_ops():
            self.send(used, [waiting.get(weight) for weight in used], verdict.together)

    def send(self, weights: Sequence[Weight], grads: Sequence[Tensor | None], together: bool) -> None:
        """Start a reduction. In step, None stands for zeros."""
        team, ids = self._team, [weight.id for weight in weights]
        self._sent.update(ids)
        parts = [Part(grad, weight.shard.layout, weight.reduce_dtype) for weight, grad in zip(weights, grads)]
        if not together:
            return team.on_demand.push(ids, parts, self.fence, names(weights))
        # A sum can overflow float16 where the mean does not.
        early = [part.dtype == torch.float16 for part in parts]
        parts = [
            part._replace(tensor=part.tensor / team.world) if divide and part.tensor is not None else part
            for part, divide in zip(parts, early)
        ]
        dtypes = [weight.shard.local.dtype for weight in weights]

        def deliver(rows: list[Tensor]) -> None:
            for weight, part, dtype, divided in zip(ids, rows, dtypes, early):
                self._add(weight, part, dtype, 1 if divided else 1 / team.world)

        team.scheduler.reduce(parts, names(weights), deliver)

    def _add(self, weight: int, rows: Tensor, dtype: torch.dtype, scale: float) -> None:
        if weight in self._sums:
            self._sums[weight].add_(rows, alpha=scale)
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
            team.scheduler.finish_reductions()
            team.on_demand.finish_pushes()
            verdict = team.meet("gradients", what, "must" if self.dirty else "ask", int(self.dirty))
            if not verdict.flags:
                return
            nested = team.section is not None
            if not nested:
                team.begin_section()
            try:
                self._deliver()
            finally:
                if not nested:
                    team.end_section()

    def _deliver(self) -> None:
        team = self._team
        for number, rows in team.holdings.take_pushed(self.fence).items():
            weight = team.weights.get(number)
            self._add(number, rows.to(team.device), weight.shard.local.dtype if weight else rows.dtype, 1 / team.world)
        sums, self._sums = self._sums, {}
        self.fence += 1
        self._sent, self.settled = set(), True
        for number, rows in sums.items():
            weight, shard_id = team.weights.get(number), -(self.fence << 32 | number)
            if weight is None:
                team.holdings.dropped.append(shard_id)
                continue
            like = weight.shard
            if weight.grad is None:
                name = f"the gradient of {weight.name}"
                weight.grad = Shard(team, shard_id, name, rows.view(like.local.shape), like.layout, like.stride)
                weight.grad.gradient_of = weakref.ref(weight)
                team.share(weight.grad)
            else:
                weight.grad.local.add_(rows.view(like.local.shape))
            weight.set_live(True)
