"""One run of a compiled graph: the agreement before it, and the transfers that its nodes ask for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.collectives import Transfer
from zcompile.errors import ShardingError
from zcompile.planning.profile import Cost
from zcompile.planning.schedule import gathers_due, parse_program
from zcompile.planning.trace import Place
from zcompile.runtime.context import VOTE_BITS, unanimous, vote
from zcompile.runtime.prefetcher import Copy
from zcompile.runtime.state import Weight, live_weights, names
from zcompile.tensor.subclass import tensor_parallel


def make_ticket(weights: Sequence[Weight], place: Place | None = None) -> Tensor:
    """Names a call's weights to its graphs, forward and backward, as a tensor that autograd can save."""
    ticket = torch.tensor([(weight.serial, weight.shard.version) for weight in weights], device="cpu")
    ticket.keeps_alive, ticket.place = weights, place  # type: ignore[attr-defined]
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
        grads = ((param, ctx.handed.pop(index, None)) for index, param in enumerate(ctx.anchored))
        return tuple(
            tensor_parallel().like(p, grad) if grad is not None and compat.is_dtensor(p) else grad for p, grad in grads
        )


class Run:
    """Ranks run a graph together if its program is the same. A weight then travels if any rank needs it to.

    Looking beyond the graph's own nodes rests on each rank's forecast, so it happens only if those agree too.
    """

    def __init__(self, ticket: Tensor, program: str, costs: Sequence[Cost]) -> None:
        serials, versions = zip(*ticket.tolist())
        self._weights = weights = [live_weights[serial] for serial in serials]
        self._team = team = weights[0].team
        self._steps = steps = parse_program(program)
        self._backward = compat.backward_id() is not None
        self._uses = [step.indices for step in steps if step.kind == "wait"]
        self._last_use = {index: number for number, indices in enumerate(self._uses) for index in indices}
        for index in self._last_use:
            if weights[index].shard.version != versions[index]:
                raise ShardingError(
                    f"{weights[index].name} is needed for gradient computation, but has been modified by an inplace "
                    "operation since the forward pass."
                )
        self._transfers: dict[int, Transfer] = {}
        self._reached = self._started = self._waited = 0
        self.arrived: dict[int, Tensor] = {}
        self._reduced = self._route_gradients({i for step in steps if step.kind == "reduce" for i in step.indices})
        self._agree()
        if not team.bystander:
            points = [
                (step.kind, self._pick([i for i in step.indices if step.kind == "wait" or i in self._reduced]))
                for step in steps
                if step.kind != "gather"
            ]
            # A saved-tensor hook may have handed back a copy of the ticket.
            team.recorder.note_graph(getattr(ticket, "place", Place("a graph")), points, costs)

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

    # Before the graph

    def _agree(self) -> None:
        team, weights, model = self._team, self._weights, self._weights[0].model
        later = [] if team.bystander else team.window.announce([*map(self._pick, self._uses)], model, self._backward)
        lacking, costs = self._find_weights()
        self._soon, self._extras = self._look_ahead(later, costs)
        window = team.budget.ahead * model.buckets.nbytes
        sent = {index for index in self._reduced if not weights[index].deferred}

        wishes = [(number, index) for number, indices in enumerate(self._uses) for index in indices]
        wishes += [(-1, index) for index in sorted(self._reduced)]
        mine = lacking | {(-1, index) for index in sent}
        flags = sum(1 << bit for bit, wish in enumerate(wishes) if wish in mine)
        moving = [*(weights[index] for _, index in sorted(mine)), *(w for extra in self._extras for w in extra)]
        self._together = False
        if moving:
            key = (self._steps, [weight.shard.source for weight in weights], sorted(self._reduced))
            what = f"running a {'backward' if self._backward else 'forward'} graph on {names(moving)}"
            guess = (
                [[weight.shard.source for weight in extra] for extra in self._extras],
                sorted(self._soon),
                costs,
                window,
            )
            nbytes = sum(weight.nbytes for weight in moving)
            verdict = team.agree(key, what, nbytes, flags << VOTE_BITS | vote(guess), team.training)
            self._together, flags = verdict.together, flags | verdict.flags >> VOTE_BITS
            if not (verdict.together and unanimous(verdict.flags)):
                self._soon, self._extras, window = set(), [], 0
        agreed = {wish for bit, wish in enumerate(wishes) if flags >> bit & 1}
        self._moving = [[i for i in indices if (number, i) in agreed] for number, indices in enumerate(self._uses)]
        self._sent = {index for number, index in agreed if number < 0}
        self._due = gathers_due(self._steps, costs, window)
        if self._together:
            team.unfinished = self._finish_for_peers

    def _find_weights(self) -> tuple[set[tuple[int, int]], list[int]]:
        """Which weights this rank lacks at which use, and how much of the window each use takes."""
        window, weights = self._team.window, self._weights
        self._present: dict[int, Copy] = {}
        lasting = set()
        for index in sorted(self._last_use):
            if (whole := window.at_hand(weights[index].shard, weights[index].wire_dtype)) is not None:
                self._present[index] = Copy.of(whole)
                lasting.add(index)
            elif not self._team.bystander and (copy := window.copy_of(weights[index])):
                self._present[index] = copy
        self._stays = {
            index
            for index in self._last_use
            if (weight := weights[index]).in_place or weight.pins or weight.keep.outlasts(self._backward)
        }
        present, lacking, costs = set(self._present), set(), []
        for number, indices in enumerate(self._uses):
            lacking |= {(number, index) for index in indices if index not in present}
            costs.append(self._cost(self._pick([index for index in indices if index not in lasting])))
            for known in (present, lasting):
                known.difference_update(indices)
                known.update(self._stays.intersection(indices))
        return lacking, costs

    def _look_ahead(self, later: list[list[Weight]], costs: list[int]) -> tuple[set[int], list[list[Weight]]]:
        """The graph's last weights that are needed again soon, and buckets to gather for what follows it."""
        wanted, soon, distance = {weight for group in later for weight in group}, set(), 0
        for indices, cost in reversed(list(zip(self._uses, costs))):
            if distance >= self._weights[0].model.buckets.reach:
                break
            soon |= {index for index in indices if self._weights[index] in wanted}
            distance += cost
        known, extras = set(self._pick(list(self._last_use))), []
        for group in later:
            extras.append([weight for weight in group if weight not in known and not self._team.window.copy_of(weight)])
            costs.append(self._cost([weight for weight in group if weight not in known or not weight.keep]))
            known.update(group)
        return soon, extras

    def _cost(self, weights: Sequence[Weight]) -> int:
        """An oversized bucket counts as one, so that the link does not idle behind it."""
        return min(sum(weight.nbytes for weight in weights), self._weights[0].model.buckets.nbytes)

    # The graph's nodes

    def allgather(self, number: int) -> None:
        self._reach(number)

    def wait(self, number: int) -> None:
        self._reach(number)
        use, self._waited = self._waited, self._waited + 1
        moved = dict(zip(self._moving[use], self._transfers.pop(use).wait())) if self._moving[use] else {}
        for index in self._uses[use]:
            weight, copy, last = self._weights[index], self._present.pop(index, None), self._last_use[index] == use
            whole = copy.wait() if copy else moved[index]
            self.arrived[index] = whole.to(weight.wire_dtype)
            if not last and index in self._stays:
                self._present[index] = Copy.of(whole)
            if not self._team.bystander:
                self._team.window.after_use(weight, whole, self._backward, last and index in self._soon)
        self._check_done()

    def reduce_scatter(self, number: int, grads: Sequence[Tensor]) -> None:
        self._reach(number)
        by_index, inbox = dict(zip(self._steps[number].indices, grads)), self._team.inbox
        for index, grad in by_index.items():
            if index in self._for_autograd:
                self._anchor.handed[index] = grad.to(self._weights[index].shard.local.dtype)
            elif index in self._reduced and index not in self._sent:
                inbox.hold(self._weights[index], grad)
        if sent := [index for index in by_index if index in self._sent]:
            inbox.send(self._pick(sent), [by_index[index] for index in sent], self._together)
        self._check_done()

    def _reach(self, number: int) -> None:
        if number != self._reached:
            raise ShardingError(f"The compiler reordered the collectives of a graph on {names(self._weights)}.")
        self._reached += 1
        while self._started < self._due[number]:
            use, self._started = self._started, self._started + 1
            if use >= len(self._uses):
                if extra := self._extras[use - len(self._uses)]:
                    self._team.window.start(extra, self._together)
            elif weights := self._pick(self._moving[use]):
                shards, dtypes = [weight.shard for weight in weights], [weight.wire_dtype for weight in weights]
                self._transfers[use] = self._team.gather(shards, dtypes, self._together, working=True)

    def _check_done(self) -> None:
        if self._together and self._reached == len(self._steps):
            self._team.unfinished = None

    def _pick(self, indices: Sequence[int]) -> list[Weight]:
        return [self._weights[index] for index in indices]

    def _finish_for_peers(self) -> None:
        """The graph was interrupted, but the peers still run its collectives. If it does go on, it goes alone."""
        team, reached, started, mine = self._team, self._reached, self._started, set(self._transfers)
        team.unfinished = None
        with compat.plain_ops():
            for number in range(reached, len(self._steps)):
                self._reach(number)
                for use, transfer in list(self._transfers.items()):
                    transfer.wait()
                    if use not in mine:
                        del self._transfers[use]
                step = self._steps[number]
                if step.kind == "reduce" and (sent := self._pick([i for i in step.indices if i in self._sent])):
                    team.inbox.send(sent, [None] * len(sent), together=True)
        self._together, self._reached, self._started = False, reached, started
        self._extras = [[] for _ in self._extras]
