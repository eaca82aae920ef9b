"""One run of a compiled graph: the agreement before it, and the transfers that its nodes ask for."""

from __future__ import annotations

import array
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.work import Work
from zcompile.control.agreement import Agreement
from zcompile.control.ballots import Votes
from zcompile.control.write_phase import WritePhases
from zcompile.errors import ShardingError
from zcompile.interrupts import uninterrupted
from zcompile.planning.profile import Cost
from zcompile.planning.schedule import window_bytes
from zcompile.planning.trace import GraphInfo
from zcompile.runtime.gradients.buckets import GradBuckets
from zcompile.runtime.gradients.sync import GradSync
from zcompile.runtime.graph_plan import GraphPlan, Situation, schedule_of
from zcompile.runtime.prefetcher import Copy, Forecast, Prefetcher
from zcompile.runtime.recorder import Recorder
from zcompile.runtime.state import ShardedParam, live_weights, names, sources_of
from zcompile.runtime.unshard import Unsharder

_UNKNOWN, _NOTHING = GraphInfo("a graph"), Forecast((), frozenset(), 0)


@functools.lru_cache(maxsize=4096)
def _vote(outlook: str, alive: tuple[int, ...], secondaries: object, window: int) -> Votes:
    return Votes.of(same={"outlook": (outlook, alive, secondaries, window)})


class Handle(NamedTuple):
    """What a handle stands for."""

    weights: Sequence[ShardedParam]
    serials: tuple[int, ...]
    versions: tuple[int, ...]  # of their shards, in the forward pass
    graph: GraphInfo


def make_handle(weights: Sequence[ShardedParam], graph: GraphInfo = _UNKNOWN) -> Tensor:
    """Names a call's weights to its graphs, forward and backward, as a tensor that autograd can save."""
    serials = tuple([weight.serial for weight in weights])
    versions = tuple([weight.shard.version for weight in weights])
    handle: Any = torch.frombuffer(array.array("q", serials + versions), dtype=torch.int64)
    handle.stands_for = Handle(weights, serials, versions, graph)
    return handle


def read_handle(handle: Tensor) -> Handle:
    """A saved-tensor hook may have handed back a copy of the tensor, which has only the numbers."""
    if known := getattr(handle, "stands_for", None):
        return known
    serials, versions = map(tuple, handle.view(2, -1).tolist())
    return Handle([live_weights[serial] for serial in serials], serials, versions, _UNKNOWN)


class GraphExecutor:
    """Ranks run a graph in lockstep if its schedule is the same. A weight then travels if any rank needs it to.

    Looking beyond the graph's own nodes rests on the order that each rank expects, so those must agree too.
    """

    @uninterrupted
    def __init__(
        self,
        handle: Handle,
        schedule: str,
        costs: Sequence[Cost],
        agreement: Agreement,
        phases: WritePhases,
        unsharder: Unsharder,
        prefetcher: Prefetcher,
        reducer: GradBuckets,
        sync: GradSync,
        recorder: Recorder,
    ) -> None:
        weights, serials, versions, graph = handle
        self._weights = weights
        self._agreement, self._unsharder, self._prefetcher, self._reducer = agreement, unsharder, prefetcher, reducer
        self._sync = sync
        self._schedule = schedule_of(schedule)
        self._ops, self._uses, self._last_use = self._schedule.ops, self._schedule.uses, self._schedule.last_use
        self._backward, self._trains = compat.autograd.in_backward(), not phases.off_training_thread
        for index in self._last_use:
            if weights[index].shard.version != versions[index]:
                raise ShardingError(
                    f"{weights[index].name} is needed for gradient computation, but has been modified by an inplace "
                    "operation since the forward pass."
                )
        self._gathers: dict[int, Work] = {}
        self._reached = self._started = self._waited = 0
        self.arrived: dict[int, Tensor] = {}
        self._for_autograd: set[int] = set()
        self._dtypes = self._wire_dtypes()
        self._reduced = self._route_gradients() if self._schedule.computed else {}
        plan = self._plan(serials)
        self._agree(plan)
        if self._trains:
            deferring = [weights[index].id for index in self._reduced if weights[index].deferring]
            recorder.note_graph(graph, plan.points, costs, set(deferring))

    def _wire_dtypes(self) -> dict[int, torch.dtype]:
        """What each weight that the graph reads travels in."""
        dtypes = self._schedule.read_dtypes
        others = [index for index, dtype in dtypes.items() if dtype is not self._weights[index].wire_dtype]
        for index in others:
            self._prefetcher.expect_dtype(self._weights[index], dtypes[index])
        return dtypes | {index: self._weights[index].wire_dtype_for(dtypes[index]) for index in others}

    def _route_gradients(self) -> dict[int, None]:
        """The gradients to reduce. Those that hooks or `autograd.grad` must see go to autograd instead."""
        self._anchor = next(node for node in compat.autograd.next_autograd_nodes() if hasattr(node, "anchored"))
        params, following = self._anchor.anchored, self._anchor.next_functions
        reduced: dict[int, None] = {}
        for index in self._schedule.computed:
            param, edges, edge = params[index], following, index
            is_narrowed = hasattr(following[index][0], "narrowed")
            if is_narrowed:  # The gradient would pass through that node, to the master.
                if not compat.autograd.will_accumulate(following[index][0]):
                    continue
                edges, edge = following[index][0].next_functions, 0
                param = edges[0][0].variable
            accumulates = compat.autograd.will_accumulate(edges[edge][0])
            hooked = accumulates and (
                compat.tensors.has_user_hooks(param) or compat.accumulators.has_node_hooks(edges, edge)
            )
            if accumulates is None or hooked or (is_narrowed and not accumulates):
                self._for_autograd.add(index)
            elif accumulates and param.requires_grad:
                reduced[index] = None
        for model in {self._weights[index].model for index in reduced}:
            self._sync.note_backward(model)
        return reduced

    # Before the graph

    def _plan(self, serials: Sequence[int]) -> GraphPlan:
        prefetcher, weights, later = self._prefetcher, self._weights, _NOTHING
        if self._trains:
            uses = [tuple([weights[index].id for index in indices]) for indices in self._uses]
            later = prefetcher.announce(uses, weights[0].model, self._backward)
        self._present: dict[int, Copy] = {}
        resident, copied = [], []
        for index in self._last_use:
            weight = weights[index]
            if (
                weight.may_be_resident
                and (unsharded := prefetcher.resident(weight.shard, self._dtypes[index])) is not None
            ):
                self._present[index] = Copy(unsharded)
                resident.append(index)
            elif self._trains and (copy := prefetcher.copies.get(weight.id)):
                self._present[index] = copy
                copied.append(index)
        sent = tuple([index for index in self._reduced if not weights[index].is_deferred])
        computed = self._schedule.gradient_dtypes
        holding = [index for index in self._reduced if weights[index].grad_state.has_local_grad]
        widened = [index for index in holding if computed[index] != weights[index].grad_dtype]
        situation = Situation(
            self._backward, tuple(resident), tuple(copied), tuple(self._reduced), sent, tuple(widened)
        )
        key = (self._schedule.text, serials, situation, later.key, tuple(prefetcher.copies))
        return prefetcher.recall(key, GraphPlan, self._schedule, weights, situation, later, prefetcher)

    def _agree(self, plan: GraphPlan) -> None:
        agreement, weights, flags = self._agreement, self._weights, plan.votes
        window = window_bytes(self._prefetcher._depth.buckets, weights[0].model.buckets.nbytes)
        self._stays, self._soon, self._agreed = plan.stays, plan.soon, False
        self._beyond = [self._prefetcher.weights(ids) if ids else () for ids in plan.beyond]
        if plan.moving or any(self._beyond):
            # Secondary shards come and go within a step, so the plan cannot say which there are.
            secondaries = [sources_of([w.shard for w in group]) for group in (weights, *self._beyond) if plan.is_near]
            key = (plan.key, *secondaries[:1])
            # What this rank would do beyond the graph's own nodes. That happens only if all would do the same.
            alive = tuple(map(len, self._beyond))
            asked = flags | _vote(plan.outlook, alive, tuple(secondaries[1:]), window)
            moving = [*self._pick(plan.moving), *(weight for extra in self._beyond for weight in extra)]
            what = f"running a {'backward' if self._backward else 'forward'} graph on {names(moving)}"
            verdict = agreement.decide(key, lambda: (what, sum(w.nbytes for w in moving)), asked, agreement.training)
            self._agreed, flags = verdict.lockstep, flags | verdict.votes
            if not (verdict.lockstep and verdict.votes.same("outlook")):
                self._soon, self._beyond, window = frozenset(), [], 0
        self._moving, self._sent, self._widened, self._due = plan.moves(flags, window)
        self._drains = agreement.replay.drains
        if self._agreed:
            agreement.replay.promise(self._collectives(), self._gathers)

    @property
    def _lockstep(self) -> bool:
        return self._agreed and self._agreement.replay.drains == self._drains

    # The graph's nodes

    @uninterrupted
    def allgather(self, number: int) -> None:
        self._reach(number)

    @uninterrupted
    def wait(self, number: int) -> dict[int, Tensor]:
        """Returns the weights that have arrived, by their indices."""
        self._reach(number)
        arrived = {}
        use, self._waited = self._waited, self._waited + 1
        moved = dict(zip(self._moving[use], self._gathers.pop(use).wait())) if self._moving[use] else {}
        after_use = self._prefetcher.after_use
        for index, dtype in zip(self._uses[use], self._ops[number].dtypes):
            weight, copy, last = self._weights[index], self._present.pop(index, None), self._last_use[index] == use
            unsharded = copy.wait() if copy else moved[index]
            arrived[index] = unsharded if unsharded.dtype == dtype else unsharded.to(dtype)
            if not last and index in self._stays:
                self._present[index] = Copy(unsharded)
            if self._trains:
                after_use(weight, unsharded, self._backward, last and index in self._soon)
        return arrived

    @uninterrupted
    def reduce_scatter(self, number: int, grads: Sequence[Tensor]) -> dict[int, Tensor]:
        """Returns the gradients that must go to autograd instead, by their indices."""
        self._reach(number)
        for_autograd = {}
        by_index, reducer = dict(zip(self._ops[number].indices, grads)), self._reducer
        for index, grad in by_index.items():
            factor_of_pass = self._weights[index].model.grads.factor
            if factor_of_pass and index in self._reduced and (factor := factor_of_pass()) != 1:
                grad = by_index[index] = grad * factor
            if index in self._for_autograd:
                for_autograd[index] = grad.to(self._weights[index].grad_dtype)
            elif index in self._reduced and index not in self._sent:
                self._weights[index].grad_state.defer(grad, self._weights[index].grad_dtype)
        if sent := [index for index in by_index if index in self._sent]:
            agreed = self._agreed_dtypes(sent) if self._lockstep else None
            reducer.send(self._pick(sent), [by_index[index] for index in sent], agreed)
        return for_autograd

    def hand_over(self, grads: dict[int, Tensor]) -> None:
        if grads:
            self._anchor.handed.update(grads)

    def _agreed_dtypes(self, indices: Sequence[int]) -> list[torch.dtype]:
        computed = self._schedule.gradient_dtypes
        return [self._weights[i].grad_dtype if i in self._widened else computed[i] for i in indices]

    def _reach(self, number: int) -> None:
        if number != self._reached:
            raise ShardingError(f"The compiler reordered the collectives of a graph on {names(self._weights)}.")
        self._reached += 1
        while self._started < self._due[number]:
            use, self._started = self._started, self._started + 1
            if use >= len(self._uses):
                if self._lockstep and (extra := self._beyond[use - len(self._uses)]):
                    self._prefetcher.start(extra, self._lockstep)
            elif moving := self._moving[use]:
                shards = [self._weights[index].shard for index in moving]
                dtypes = [self._dtypes[index] for index in moving]
                self._gathers[use] = self._unsharder.gather(shards, dtypes, self._lockstep, for_compute=True)

    def _pick(self, indices: Sequence[int]) -> list[ShardedParam]:
        return [self._weights[index] for index in indices]

    def _collectives(self) -> Iterator[tuple[Any, list[ShardedParam]]]:
        for op, first, due in zip(self._ops, [0, *self._due], self._due):
            for use in range(first, due):
                if use < len(self._uses):
                    weights, dtypes = self._pick(self._moving[use]), [self._dtypes[i] for i in self._moving[use]]
                else:
                    weights = list(self._beyond[use - len(self._uses)])
                    dtypes = [weight.wire_dtype for weight in weights]
                if weights:
                    yield functools.partial(self._unsharder.lend, (), dtypes, True), weights
            if op.kind == "reduce" and (sent := [index for index in op.indices if index in self._sent]):
                yield functools.partial(self._reducer.reduce_scatter, self._agreed_dtypes(sent)), self._pick(sent)
