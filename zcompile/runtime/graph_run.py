"""One run of a compiled graph: the agreement before it, and the transfers that its nodes ask for."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zcompile import compat
from zcompile.errors import ShardingError
from zcompile.runtime.records import Weight, live_weights, names
from zcompile.runtime.scheduler import Transfer


class Step(NamedTuple):
    kind: str  # "gather" or "reduce"
    indices: tuple[int, ...]  # into the graph's weights


def format_program(steps: Sequence[Step]) -> str:
    return "; ".join(" ".join(map(str, (step.kind, *step.indices))) for step in steps)


@functools.lru_cache(maxsize=1024)
def parse_program(program: str) -> tuple[Step, ...]:
    return tuple(Step(kind, tuple(map(int, rest))) for kind, *rest in map(str.split, program.split(";")))


def make_ticket(weights: Sequence[Weight]) -> Tensor:
    """Names a call's weights to its graphs, forward and backward, as a tensor that autograd can save."""
    ticket = torch.tensor([(weight.serial, weight.shard.version) for weight in weights], device="cpu")
    ticket.keeps_alive = weights  # type: ignore[attr-defined]
    return ticket


class Anchor(torch.autograd.Function):
    """Stands in autograd's graph between the parameters and a compiled graph that never sees them."""

    @staticmethod
    def forward(ctx: Any, *params: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.anchored, ctx.handed = params, {}
        return torch.zeros((), dtype=torch.float32, device=params[0].device)

    @staticmethod
    def backward(ctx: Any, _: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return tuple(ctx.handed.pop(index, None) for index in range(len(ctx.anchored)))


class Run:
    def __init__(self, ticket: Tensor, program: str) -> None:
        serials, versions = zip(*ticket.tolist())
        self._weights = weights = [live_weights[serial] for serial in serials]
        self._team = team = weights[0].team
        self._steps = steps = parse_program(program)
        self._transfers: dict[int, Transfer] = {}
        self._started = 0
        self.arrived: dict[int, Tensor] = {}
        gathered = {index for step in steps if step.kind == "gather" for index in step.indices}
        for index in gathered:
            if weights[index].shard.version != versions[index]:
                raise ShardingError(
                    f"{weights[index].name} is needed for gradient computation, but has been modified by an inplace "
                    "operation since the forward pass."
                )
        held = {index: team.window.at_hand(weights[index].shard) for index in sorted(gathered)}
        self._held = {index: whole for index, whole in held.items() if whole is not None}
        sent = self._route_gradients({index for step in steps if step.kind == "reduce" for index in step.indices})
        travels = {"gather": gathered - set(self._held), "reduce": sent}
        self._moving = [[index for index in step.indices if index in travels[step.kind]] for step in steps]
        self._together = self._agree()

    def _route_gradients(self, computed: set[int]) -> set[int]:
        """The gradients to reduce. Those that hooks or `autograd.grad` must see go to autograd instead."""
        self._for_autograd: set[int] = set()
        if not computed:
            return computed
        self._anchor = next(node for node in compat.next_autograd_nodes() if hasattr(node, "anchored"))
        sent = set()
        for index in computed:
            accumulates = compat.will_accumulate(self._anchor.next_functions[index][0])
            if accumulates is None or (accumulates and compat.has_user_hooks(self._anchor.anchored[index])):
                self._for_autograd.add(index)
            elif accumulates and self._anchor.anchored[index].requires_grad:
                sent.add(index)
        return sent

    def _agree(self) -> bool:
        moving = [(step.kind, self._pick(indices)) for step, indices in zip(self._steps, self._moving) if indices]
        if not moving:
            return False
        key = [(kind, [weight.shard.id for weight in weights]) for kind, weights in moving]
        everything = [weight for _, weights in moving for weight in weights]
        direction = "backward" if compat.backward_id() is not None else "forward"
        what = f"running a {direction} graph on {names(everything)}"
        together = self._team.agree(key, what, sum(weight.nbytes for weight in everything)).together
        if together:
            self._team.unfinished = self._finish_for_peers
        return together

    def allgather(self, number: int) -> None:
        if weights := self._start(number):
            shards, dtypes = [weight.shard for weight in weights], [weight.wire_dtype for weight in weights]
            self._transfers[number] = self._team.gather(shards, dtypes, self._together)

    def wait(self, number: int) -> None:
        if self._moving[number]:
            self.arrived.update(zip(self._moving[number], self._transfers.pop(number).wait()))
        for index in self._held.keys() & self._steps[number].indices:
            self.arrived[index] = self._held[index].to(self._weights[index].wire_dtype)
        self._check_done()

    def reduce_scatter(self, number: int, grads: Sequence[Tensor]) -> None:
        by_index = dict(zip(self._steps[number].indices, grads))
        for index in self._for_autograd.intersection(by_index):
            self._anchor.handed[index] = by_index[index].to(self._weights[index].shard.local.dtype)
        if weights := self._start(number):
            self._team.inbox.send(weights, [by_index[index] for index in self._moving[number]], self._together)
        self._check_done()

    def _start(self, number: int) -> list[Weight]:
        if number != self._started:
            raise ShardingError(f"The compiler reordered the collectives of a graph on {names(self._weights)}.")
        self._started += 1
        return self._pick(self._moving[number])

    def _check_done(self) -> None:
        if self._together and self._started == len(self._steps) and not self._transfers:
            self._team.unfinished = None

    def _pick(self, indices: Sequence[int]) -> list[Weight]:
        return [self._weights[index] for index in indices]

    def _finish_for_peers(self) -> None:
        """The graph was interrupted, but the peers still run its collectives. If it does go on, it goes alone."""
        team, self._together = self._team, False
        team.unfinished = None
        with compat.plain_ops():
            for transfer in self._transfers.values():
                transfer.wait()
            for step, indices in list(zip(self._steps, self._moving))[self._started :]:
                weights = self._pick(indices)
                if weights and step.kind == "gather":
                    team.gather([w.shard for w in weights], [w.wire_dtype for w in weights], together=True).wait()
                elif weights:
                    team.inbox.send(weights, [None] * len(weights), together=True)
