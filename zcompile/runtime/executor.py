"""One run of a compiled graph: the agreement before it, and the transfers that its nodes ask for."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.work import Work
from zcompile.control.votes import VOTE_BITS, unanimous, vote
from zcompile.errors import ShardingError
from zcompile.planning.profile import Cost
from zcompile.planning.schedule import gathers_due, parse_schedule, window_bytes, window_cost
from zcompile.planning.trace import GraphInfo
from zcompile.runtime.context import runtime_of
from zcompile.runtime.prefetcher import Copy
from zcompile.runtime.state import ShardedParam, live_weights, names


def make_handle(weights: Sequence[ShardedParam], graph: GraphInfo | None = None) -> Tensor:
    """Names a call's weights to its graphs, forward and backward, as a tensor that autograd can save."""
    handle = torch.tensor([(weight.serial, weight.shard.version) for weight in weights], device="cpu")
    handle.keeps_alive, handle.graph = weights, graph  # type: ignore[attr-defined]
    return handle


class GraphExecutor:
    """Ranks run a graph in lockstep if its schedule is the same. A weight then travels if any rank needs it to.

    Looking beyond the graph's own nodes rests on the order that each rank expects, so those must agree too.
    """

    def __init__(self, handle: Tensor, schedule: str, costs: Sequence[Cost]) -> None:
        serials, versions = zip(*handle.tolist())
        self._weights = weights = [live_weights[serial] for serial in serials]
        self._runtime = runtime = runtime_of(weights[0])
        self._ops = ops = parse_schedule(schedule)
        self._backward = compat.backward_id() is not None
        self._uses = [op.indices for op in ops if op.kind == "wait"]
        self._last_use = {index: number for number, indices in enumerate(self._uses) for index in indices}
        for index in self._last_use:
            if weights[index].shard.version != versions[index]:
                raise ShardingError(
                    f"{weights[index].name} is needed for gradient computation, but has been modified by an inplace "
                    "operation since the forward pass."
                )
        self._gathers: dict[int, Work] = {}
        self._reached = self._started = self._waited = 0
        self.arrived: dict[int, Tensor] = {}
        self._reduced = self._route_gradients({i for op in ops if op.kind == "reduce" for i in op.indices})
        self._agree()
        if not runtime.phases.off_training_thread:
            points = [
                (op.kind, self._pick([i for i in op.indices if op.kind == "wait" or i in self._reduced]))
                for op in ops
                if op.kind != "gather"
            ]
            # A saved-tensor hook may have handed back a copy of the handle.
            runtime.recorder.note_graph(getattr(handle, "graph", GraphInfo("a graph")), points, costs)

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
        runtime, weights, model = self._runtime, self._weights, self._weights[0].model
        uses, training_thread = [*map(self._pick, self._uses)], not runtime.phases.off_training_thread
        later = runtime.prefetcher.announce(uses, model, self._backward) if training_thread else []
        lacking, costs = self._find_weights()
        self._soon, self._beyond = self._look_ahead(later, costs)
        window = window_bytes(runtime.depth.buckets, model.buckets.nbytes)
        sent = {index for index in self._reduced if not weights[index].deferred}

        # One flag for each transfer that a rank could want: a weight at the n-th use, or at -1 its gradient.
        wishes = [(number, index) for number, indices in enumerate(self._uses) for index in indices]
        wishes += [(-1, index) for index in sorted(self._reduced)]
        mine = lacking | {(-1, index) for index in sent}
        flags = sum(1 << bit for bit, wish in enumerate(wishes) if wish in mine)
        moving = [*(weights[index] for _, index in sorted(mine)), *(w for extra in self._beyond for w in extra)]
        self._lockstep = False
        if moving:
            key = (self._ops, tuple(weight.shard.source for weight in weights), tuple(sorted(self._reduced)))
            what = f"running a {'backward' if self._backward else 'forward'} graph on {names(moving)}"
            # What this rank would do beyond the graph's own nodes. That happens only if all would do the same.
            guess = (
                [[weight.shard.source for weight in extra] for extra in self._beyond],
                sorted(self._soon),
                costs,
                window,
            )
            nbytes = sum(weight.nbytes for weight in moving)
            agreement, asked = runtime.agreement, flags << VOTE_BITS | vote(guess)
            verdict = agreement.leased(key, asked) or agreement.try_agree(
                key, what, nbytes, asked, agreement.training, True
            )
            self._lockstep, flags = verdict.lockstep, flags | verdict.flags >> VOTE_BITS
            if not (verdict.lockstep and unanimous(verdict.flags)):
                self._soon, self._beyond, window = set(), [], 0
        agreed = {wish for bit, wish in enumerate(wishes) if flags >> bit & 1}
        self._moving = [[i for i in indices if (number, i) in agreed] for number, indices in enumerate(self._uses)]
        self._sent = {index for number, index in agreed if number < 0}
        self._due = gathers_due(self._ops, costs, window)
        if self._lockstep:
            runtime.agreement.lease.unfinished = self._finish_for_peers

    def _find_weights(self) -> tuple[set[tuple[int, int]], list[int]]:
        """Which weights this rank lacks at which use, and how much of the window each use takes."""
        prefetcher, weights = self._runtime.prefetcher, self._weights
        self._present: dict[int, Copy] = {}
        lasting = set()
        for index in sorted(self._last_use):
            if (whole := prefetcher.at_hand(weights[index].shard, weights[index].wire_dtype)) is not None:
                self._present[index] = Copy.of(whole)
                lasting.add(index)
            elif not self._runtime.phases.off_training_thread and (copy := prefetcher.copy_of(weights[index])):
                self._present[index] = copy
        self._stays = {
            index
            for index in self._last_use
            if (weight := weights[index]).in_place or weight.pin_count or weight.reshard.keeps(self._backward)
        }
        present, lacking, costs = set(self._present), set(), []
        for number, indices in enumerate(self._uses):
            lacking |= {(number, index) for index in indices if index not in present}
            costs.append(self._window_cost(self._pick([index for index in indices if index not in lasting])))
            for known in (present, lasting):
                known.difference_update(indices)
                known.update(self._stays.intersection(indices))
        return lacking, costs

    def _look_ahead(
        self, later: list[list[ShardedParam]], costs: list[int]
    ) -> tuple[set[int], list[list[ShardedParam]]]:
        """The graph's last weights that are needed again soon, and buckets to gather for what follows it."""
        wanted, soon, distance = {weight for group in later for weight in group}, set(), 0
        for indices, cost in reversed(list(zip(self._uses, costs))):
            if distance >= self._weights[0].model.buckets.reuse_distance:
                break
            soon |= {index for index in indices if self._weights[index] in wanted}
            distance += cost
        known, extras = set(self._pick(list(self._last_use))), []
        for group in later:
            extras.append(
                [weight for weight in group if weight not in known and not self._runtime.prefetcher.copy_of(weight)]
            )
            regathered = [w for w in group if w not in known or not w.reshard.keeps(backward=False)]
            costs.append(self._window_cost(regathered))
            known.update(group)
        return soon, extras

    def _window_cost(self, weights: Sequence[ShardedParam]) -> int:
        return window_cost(sum(weight.nbytes for weight in weights), self._weights[0].model.buckets.nbytes)

    # The graph's nodes

    def allgather(self, number: int) -> None:
        self._reach(number)

    def wait(self, number: int) -> None:
        self._reach(number)
        use, self._waited = self._waited, self._waited + 1
        moved = dict(zip(self._moving[use], self._gathers.pop(use).wait())) if self._moving[use] else {}
        for index in self._uses[use]:
            weight, copy, last = self._weights[index], self._present.pop(index, None), self._last_use[index] == use
            whole = copy.wait() if copy else moved[index]
            self.arrived[index] = whole.to(weight.wire_dtype)
            if not last and index in self._stays:
                self._present[index] = Copy.of(whole)
            if not self._runtime.phases.off_training_thread:
                self._runtime.prefetcher.after_use(weight, whole, self._backward, last and index in self._soon)
        self._check_done()

    def reduce_scatter(self, number: int, grads: Sequence[Tensor]) -> None:
        self._reach(number)
        by_index, reducer = dict(zip(self._ops[number].indices, grads)), self._runtime.reducer
        for index, grad in by_index.items():
            if index in self._for_autograd:
                self._anchor.handed[index] = grad.to(self._weights[index].shard.local.dtype)
            elif index in self._reduced and index not in self._sent:
                reducer.hold(self._weights[index], grad)
        if sent := [index for index in by_index if index in self._sent]:
            reducer.send(self._pick(sent), [by_index[index] for index in sent], self._lockstep)
        self._check_done()

    def _reach(self, number: int) -> None:
        if number != self._reached:
            raise ShardingError(f"The compiler reordered the collectives of a graph on {names(self._weights)}.")
        self._reached += 1
        while self._started < self._due[number]:
            use, self._started = self._started, self._started + 1
            if use >= len(self._uses):
                if extra := self._beyond[use - len(self._uses)]:
                    self._runtime.prefetcher.start(extra, self._lockstep)
            elif weights := self._pick(self._moving[use]):
                shards, dtypes = [weight.shard for weight in weights], [weight.wire_dtype for weight in weights]
                self._gathers[use] = self._runtime.unsharder.gather(shards, dtypes, self._lockstep, working=True)

    def _check_done(self) -> None:
        if self._lockstep and self._reached == len(self._ops):
            self._runtime.agreement.lease.unfinished = None

    def _pick(self, indices: Sequence[int]) -> list[ShardedParam]:
        return [self._weights[index] for index in indices]

    def _finish_for_peers(self) -> None:
        """The graph was interrupted, but the peers still run its collectives. If it does go on, it goes alone."""
        runtime, reached, started, mine = self._runtime, self._reached, self._started, set(self._gathers)
        runtime.agreement.lease.unfinished = None
        with compat.plain_ops():
            for number in range(reached, len(self._ops)):
                self._reach(number)
                for use, work in list(self._gathers.items()):
                    work.wait()
                    if use not in mine:
                        del self._gathers[use]
                op = self._ops[number]
                if op.kind == "reduce" and (sent := self._pick([i for i in op.indices if i in self._sent])):
                    runtime.reducer.send(sent, [None] * len(sent), lockstep=True)
        self._lockstep, self._reached, self._started = False, reached, started
        self._beyond = [[] for _ in self._beyond]
