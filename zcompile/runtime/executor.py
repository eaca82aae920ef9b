"""This module carries out one run of a compiled graph: its agreement, and the transfers that its nodes ask for."""

from __future__ import annotations

import array
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.work import Work
from zcompile.control.agreement import Agreement
from zcompile.control.ballots import Votes
from zcompile.control.replay import Repeat
from zcompile.control.write_phase import WritePhases
from zcompile.errors import ShardingError
from zcompile.interrupts import uninterrupted
from zcompile.planning.profile import Cost
from zcompile.planning.trace import GraphInfo
from zcompile.runtime.gradients.buckets import GradBuckets
from zcompile.runtime.gradients.sync import GradSync
from zcompile.runtime.prefetcher import Prefetched, Prefetcher
from zcompile.runtime.recorder import Recorder
from zcompile.runtime.state import ShardedParam, live_weights, names, sources_of
from zcompile.runtime.step_plan import GraphPlan, Ids, Indices, schedule_of
from zcompile.runtime.unshard import Unsharder
from zcompile.timing import timer

_UNKNOWN = GraphInfo("a graph")


class Handle(NamedTuple):
    """This is what a graph's handle tensor stands for."""

    weights: Sequence[ShardedParam]
    serials: tuple[int, ...]
    versions: tuple[int, ...]  # The weights' shards had these versions in the forward pass.
    graph: GraphInfo


def make_handle(weights: Sequence[ShardedParam], graph: GraphInfo = _UNKNOWN) -> Tensor:
    """Make the tensor that names one call's weights to its forward and backward graphs. Autograd can save it."""
    serials = tuple([weight.serial for weight in weights])
    versions = tuple([weight.shard.version for weight in weights])
    handle: Any = torch.frombuffer(array.array("q", serials + versions), dtype=torch.int64)
    handle.stands_for = Handle(weights, serials, versions, graph)
    return handle


def read_handle(handle: Tensor) -> Handle:
    """Find what `handle` stands for. A saved-tensor hook may have handed back a copy, which has only the numbers."""
    if known := getattr(handle, "stands_for", None):
        return known
    serials, versions = map(tuple, handle.view(2, -1).tolist())
    return Handle([live_weights[serial] for serial in serials], serials, versions, _UNKNOWN)


class GraphParts(NamedTuple):
    """A graph uses these parts of the runtime."""

    agreement: Agreement
    phases: WritePhases
    unsharder: Unsharder
    prefetcher: Prefetcher
    buckets: GradBuckets
    sync: GradSync
    recorder: Recorder
    weights_of: Callable[[Ids], list[ShardedParam]]


@functools.lru_cache(maxsize=4096)
def _votes(gather: tuple[int, ...], send: Indices, widen: Indices, outlook: object) -> Votes:
    return Votes.of(union={"gather": gather, "send": send, "widen": widen}, same={"outlook": outlook})


class GraphExecutor:
    """An executor carries out the gathers and reductions of one run of a compiled graph.

    The graph's `begin` node makes the executor, and each of the graph's other collective nodes calls one method.

    Ranks run a graph in lockstep if all run the same schedule on the same weights, and reduce the same gradients. A
    weight is then gathered if any rank needs it. The ranks prefetch for later code only if they also predict the same
    uses after the graph.
    """

    _reached = 0  # The graph has run this many of its collective nodes.
    _started = 0  # This many gathers have started. The graph's own gathers come before prefetches for later code.
    _waited = 0  # The graph has run this many `wait` nodes.
    _agreed = False

    @uninterrupted
    def __init__(self, parts: GraphParts, handle: Handle, schedule: str, costs: Sequence[Cost]) -> None:
        self._parts = parts
        self._weights = weights = handle.weights
        self._schedule = schedule_of(schedule)
        self._backward = compat.autograd.in_backward()
        self._trains = not parts.phases.off_training_thread
        timer.note_use(self._backward)
        for index in self._schedule.last_use:
            if weights[index].shard.version != handle.versions[index]:
                raise ShardingError(
                    f"{weights[index].name} is needed for gradient computation, but has been modified by an inplace "
                    "operation since the forward pass."
                )
        self._gathers: dict[int, Work] = {}  # The key is the use's position among the graph's `wait` nodes.
        self._present: dict[int, Prefetched] = {}  # These weights are here for their next use, with no gather.
        self.arrived: dict[int, Tensor] = {}  # These unsharded weights are ready for the graph's `take` nodes.
        self._for_autograd: set[int] = set()
        self._dtypes = self._wire_dtypes()
        self._reduced = self._route_gradients() if self._schedule.computed else {}
        self._plan = self._find_plan(handle.serials)
        self._agree(self._plan)
        if self._trains:
            deferring = {weights[index].id for index in self._reduced if weights[index].deferring}
            parts.recorder.note_graph(handle.graph, self._plan.points, costs, deferring)

    # Before the graph

    def _wire_dtypes(self) -> dict[int, torch.dtype]:
        """Return the dtype in which each weight that the graph reads travels."""
        dtypes = self._schedule.read_dtypes
        others = [index for index, dtype in dtypes.items() if dtype is not self._weights[index].wire_dtype]
        for index in others:
            self._parts.prefetcher.expect_dtype(self._weights[index], dtypes[index])
        return dtypes | {index: self._weights[index].wire_dtype_for(dtypes[index]) for index in others}

    def _route_gradients(self) -> dict[int, None]:
        """Return the indices of the gradients to reduce.

        A gradient that a hook or `autograd.grad` must see goes to autograd instead, and is noted in `_for_autograd`.
        """
        self._anchor = next(node for node in compat.autograd.next_autograd_nodes() if hasattr(node, "anchored"))
        following = self._anchor.next_functions
        reduced: dict[int, None] = {}
        unreached = self._anchor.unreached()
        for index in self._schedule.computed:
            if index in unreached:
                continue
            # A variable that held the node would make `has_node_hooks` take its slow path.
            is_narrowed = hasattr(following[index][0], "narrowed")  # The gradient would pass on to the master weight.
            if is_narrowed and not compat.autograd.will_accumulate(following[index][0]):
                continue
            edges = following[index][0].next_functions if is_narrowed else following
            edge = 0 if is_narrowed else index
            param = edges[0][0].variable if is_narrowed else self._anchor.anchored[index]
            accumulates = compat.autograd.will_accumulate(edges[edge][0])
            is_hooked = accumulates and (
                compat.tensors.has_user_hooks(param) or compat.accumulators.has_node_hooks(edges, edge)
            )
            if accumulates is None or is_hooked or (is_narrowed and not accumulates):
                self._for_autograd.add(index)
            elif accumulates and param.requires_grad:
                reduced[index] = None
        for model in {self._weights[index].model for index in reduced}:
            self._parts.sync.note_backward(model)
        return reduced

    def _find_plan(self, serials: Ids) -> GraphPlan:
        """Find the resident weights, and look up the plan for them. Only the training thread prefetches."""
        prefetcher = self._parts.prefetcher
        uses = prefetcher.plan.uses_of(self._schedule, self._weights, serials, self._backward) if self._trains else ()
        outlook = prefetcher.announce(uses) if self._trains else b""
        prefetched = prefetcher.prefetched if self._trains else {}
        resident = []
        for index in self._schedule.last_use:
            weight = self._weights[index]
            if weight.may_be_resident and (value := prefetcher.resident(weight.shard, self._dtypes[index])) is not None:
                self._present[index] = Prefetched(value)
                resident.append(index)
            elif copy := prefetched.get(weight.id):
                self._present[index] = copy
        plan = prefetcher.plan.for_graph(
            self._schedule, self._weights, serials, self._backward, tuple(resident), tuple(self._reduced), outlook,
            tuple(prefetched),
        )  # fmt: skip
        prefetcher.drop(plan.drop)
        return plan

    def _agree(self, plan: GraphPlan) -> None:
        """Vote on this run's transfers, and store the result in `_moves`.

        The rank votes for the weights that it needs gathered and the gradients that it would send. A gradient is
        *widened* to the weight's `grad_dtype` if a deferred gradient must be added to it. The *outlook* summarizes what
        the rank would prefetch for later code.
        """
        agreement = self._parts.agreement
        weights = self._weights
        sent = tuple([index for index in self._reduced if not weights[index].is_deferred])
        with_local = [index for index in self._reduced if weights[index].grad_state.has_local_grad]
        widened = tuple([i for i in with_local if self._schedule.gradient_dtypes[i] != weights[i].grad_dtype])
        self._ahead = [self._parts.weights_of(ids) if ids else [] for ids in plan.start]
        self._keep = plan.keep
        window = self._parts.prefetcher.plan.window(weights[0].model)
        # Secondary shards come and go within a step, so the cached plan cannot say which weights have one.
        sources = sources_of([weight.shard for weight in weights]) if plan.has_secondaries else ()
        sources_ahead = [sources_of([w.shard for w in bucket]) for bucket in self._ahead if plan.has_secondaries]
        outlook = (plan.outlook, tuple(map(len, self._ahead)), tuple(sources_ahead), window)
        votes = _votes(plan.lacking, sent, widened, outlook)

        def describe() -> tuple[str, int]:
            moving = self._pick([*sent, *(self._schedule.reads[place][1] for place in plan.lacking)])
            moving += [weight for bucket in self._ahead for weight in bucket]
            what = f"running a {'backward' if self._backward else 'forward'} graph on {names(moving)}"
            return what, sum(weight.nbytes for weight in moving)

        if plan.lacking or sent or any(self._ahead):
            verdict = agreement.decide((plan.key, sources), describe, votes, agreement.training)
            self._agreed = verdict.lockstep
            votes = verdict.votes if verdict.lockstep else votes
            if not (verdict.lockstep and votes.same("outlook")):
                self._keep = frozenset()
                self._ahead = []
                window = 0
        self._moves = plan.moves(votes, window)
        self._drains = agreement.replay.drains
        if self._agreed:
            agreement.replay.promise(self._collectives(), self._gathers)

    def _collectives(self) -> Iterator[tuple[Repeat, list[ShardedParam]]]:
        """Yield the graph's collectives in order, each as a function that a drain can call, and its weights."""
        due = self._moves.due
        for op, first, last in zip(self._schedule.ops, [0, *due], due):
            for weights, dtypes in map(self._bucket, range(first, last)):
                if weights:
                    yield functools.partial(self._parts.unsharder.lend, (), dtypes, True), weights
            if op.kind == "reduce" and (sent := [index for index in op.indices if index in self._moves.sent]):
                yield functools.partial(self._parts.buckets.reduce_scatter, self._agreed_dtypes(sent)), self._pick(sent)

    # The graph's nodes

    @uninterrupted
    def allgather(self, number: int) -> None:
        self._reach(number)

    @uninterrupted
    def wait(self, number: int) -> dict[int, Tensor]:
        """Return the weights of the graph's next use, by their indices."""
        self._reach(number)
        use = self._waited
        self._waited += 1
        gathered = self._moves.gathered[use]
        results = dict(zip(gathered, self._gathers.pop(use).wait())) if gathered else {}
        arrived = {}
        for index, dtype in zip(self._schedule.uses[use], self._schedule.ops[number].dtypes):
            copy = self._present.pop(index, None)
            unsharded = copy.wait() if copy else results[index]
            arrived[index] = unsharded if unsharded.dtype == dtype else unsharded.to(dtype)
            is_last = self._schedule.last_use[index] == use
            if not is_last and index in self._plan.stays:
                self._present[index] = Prefetched(unsharded)
            if self._trains:
                soon = is_last and index in self._keep
                self._parts.prefetcher.after_use(self._weights[index], unsharded, self._backward, soon)
        return arrived

    @uninterrupted
    def reduce_scatter(self, number: int, grads: Sequence[Tensor]) -> dict[int, Tensor]:
        """Send or defer a bucket of gradients. Return the gradients that must go to autograd instead, by index."""
        self._reach(number)
        for_autograd = {}
        sent = {}
        for index, grad in zip(self._schedule.ops[number].indices, grads):
            weight = self._weights[index]
            if weight.model.grads.factor and index in self._reduced and (factor := weight.model.grads.factor()) != 1:
                grad = grad * factor
            if index in self._moves.sent:
                sent[index] = grad
            elif index in self._for_autograd:
                for_autograd[index] = grad.to(weight.grad_dtype)
            elif index in self._reduced:
                weight.grad_state.defer(grad, weight.grad_dtype)
        agreed = self._agreed_dtypes(sent) if self._in_lockstep else None
        self._parts.buckets.send(self._pick(sent), list(sent.values()), agreed)
        return for_autograd

    def hand_over(self, grads: dict[int, Tensor]) -> None:
        if grads:
            self._anchor.handed.update(grads)

    def _reach(self, number: int) -> None:
        """Note that the graph is at its collective node `number`, and start the gathers that are due by then."""
        if number != self._reached:
            raise ShardingError(f"The compiler reordered the collectives of a graph on {names(self._weights)}.")
        self._reached += 1
        while self._started < self._moves.due[number]:
            use = self._started
            self._started += 1
            weights, dtypes = self._bucket(use)
            if weights and use < len(self._schedule.uses):
                shards = [weight.shard for weight in weights]
                self._gathers[use] = self._parts.unsharder.gather(shards, dtypes, self._in_lockstep, for_compute=True)
            elif weights and self._in_lockstep:
                self._parts.prefetcher.start(weights, lockstep=True)

    @property
    def _in_lockstep(self) -> bool:
        """Say whether the ranks agreed on this graph, and no drain has since started its remaining collectives."""
        return self._agreed and self._parts.agreement.replay.drains == self._drains

    def _bucket(self, use: int) -> tuple[list[ShardedParam], list[torch.dtype]]:
        """Return the weights of gather number `use`, and their wire dtypes.

        The graph's own gathers are numbered first, and then the prefetches for later code.
        """
        if use < len(self._schedule.uses):
            gathered = self._moves.gathered[use]
            return self._pick(gathered), [self._dtypes[index] for index in gathered]
        weights = self._ahead[use - len(self._schedule.uses)]
        return weights, [weight.wire_dtype for weight in weights]

    def _agreed_dtypes(self, indices: Iterable[int]) -> list[torch.dtype]:
        computed = self._schedule.gradient_dtypes
        return [self._weights[i].grad_dtype if i in self._moves.widened else computed[i] for i in indices]

    def _pick(self, indices: Iterable[int]) -> list[ShardedParam]:
        return [self._weights[index] for index in indices]
