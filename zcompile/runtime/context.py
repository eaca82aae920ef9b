"""The `Runtime` joins the parts that serve all the models sharded over one set of ranks."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.communicator import Communicator
from zcompile.comm.work import Work
from zcompile.control.agreement import Agreement
from zcompile.control.client import ControlClient
from zcompile.control.device_checks import DeviceChecks
from zcompile.control.meetings import Meetings
from zcompile.control.peer_transfers import PeerTransfers
from zcompile.control.shard_server import ShardServer
from zcompile.control.write_phase import WritePhase, WritePhases
from zcompile.errors import ShardingError
from zcompile.interrupts import uninterrupted
from zcompile.planning.buckets import least_depth
from zcompile.planning.profile import Cost
from zcompile.runtime.budget import Budget
from zcompile.runtime.executor import GraphExecutor, GraphParts, Handle
from zcompile.runtime.grad_state import Sent
from zcompile.runtime.gradients.access import GradAccess
from zcompile.runtime.gradients.buckets import GradBuckets
from zcompile.runtime.gradients.sync import Arrivals, GradSync
from zcompile.runtime.offload import Offload
from zcompile.runtime.prefetcher import Prefetcher
from zcompile.runtime.rank_local import RankLocalValues
from zcompile.runtime.recorder import Recorder
from zcompile.runtime.registry import ShardRegistry
from zcompile.runtime.state import ModelState, ParamGroup, Params, PrefetchDepth, Shard, ShardedParam, restride
from zcompile.runtime.step_plan import StepPlan
from zcompile.runtime.step_times import StepTimes
from zcompile.runtime.unshard import Unsharder
from zcompile.timing import OPTIMIZER, timer

_runtimes: dict[Communicator, Runtime] = {}


class Runtime:
    """A runtime moves the weights and gradients of all the models that are sharded over one set of ranks.

    The parts that move them are private, and the methods below are the only way to them. The public attributes are
    services with small interfaces of their own. Each part is given the parts that it needs, and never the runtime.
    """

    has_existed = False  # It becomes true once this process has made a runtime.

    def __init__(
        self, comm: Communicator, client: ControlClient, server: ShardServer, wrap: Callable[[Shard], Tensor]
    ) -> None:
        """Build the parts. `wrap` makes a shard's tensor, and is passed in because a higher layer defines it."""
        params: Params = weakref.WeakValueDictionary()
        depth = PrefetchDepth(least := least_depth(comm.dp_group.launches), least)
        self.comm = comm
        self.client = client
        self.server = server
        self._phases = phases = WritePhases(server)
        self.agreement = agreement = Agreement(client, phases, comm)
        self.checks = DeviceChecks(comm.streams)
        self.meetings = Meetings(client)
        self.step_times = StepTimes(comm.streams, client.name, len(client.names))
        self._peers = peers = PeerTransfers(client, server, comm)
        self.recorder = recorder = Recorder(comm, phases, params, depth)
        self.registry = registry = ShardRegistry(comm, server, phases, params, recorder.track)
        self.offload = offload = Offload(comm, recorder.track)
        self._unsharder = unsharder = Unsharder(comm, client, agreement, phases, peers, offload, recorder.track)
        plan = StepPlan(registry, depth)
        self._prefetcher = prefetcher = Prefetcher(comm.compute, unsharder, agreement, phases, recorder, registry, plan)
        self._wrap = wrap
        arrivals = Arrivals(comm, registry, wrap)
        self._buckets = buckets = GradBuckets(comm, agreement, peers, registry, offload, recorder, depth, arrivals.add)
        self._sync = GradSync(comm, agreement, phases, server, registry, recorder, buckets, arrivals)
        self._access = GradAccess(agreement, phases, buckets, self._sync, unsharder, recorder, registry.grads)
        self.budget = Budget(comm, agreement, registry, recorder, buckets, depth)
        self.rank_local = RankLocalValues(comm, agreement, phases, unsharder, self._prefetcher, self.budget, registry)
        self._graph_parts = GraphParts(
            agreement, phases, unsharder, prefetcher, buckets, self._sync, recorder, registry.weights
        )
        # These callbacks are the only calls from a part that is built earlier to a part that is built later.
        agreement.reconcile = self.rank_local.reconcile
        phases.on_begin += [self._prefetcher.forget, offload.before_writes]
        phases.on_end += [registry.share_new, comm.compute.join]
        recorder.on_event = self.budget.expect
        _runtimes[comm] = self
        Runtime.has_existed = True

    # Weights

    def unshard(self, shard: Shard, dtype: torch.dtype, for_compute: bool = True, for_float8: bool = False) -> Tensor:
        """Return the unsharded value, contiguous. Other readers may share it, so the caller must not write to it."""
        return self._prefetcher.read(shard, dtype, for_compute, for_float8)

    def gather(self, shard: Shard, lockstep: bool | None = None) -> Tensor:
        """Return an unsharded copy with the true strides, for the caller to keep.

        Pass `lockstep` if the ranks have already agreed on whether they are in lockstep.
        """
        return restride(self._unsharder.copy(shard, shard.local.dtype, lockstep), shard)

    def start_gather(self, shards: Sequence[Shard], lockstep: bool | None = None) -> Work:
        """Start making contiguous unsharded copies of `shards`, for the caller to keep.

        The caller must be `uninterrupted` until it has stored the result.
        """
        return self._unsharder.gather(shards, [shard.local.dtype for shard in shards], lockstep)

    def before_module(self, group: ParamGroup, precision: tuple[bool, torch.dtype | None]) -> None:
        """Gather the weights of a module that is about to run eagerly, and prefetch those that should follow."""
        self.agreement.note_call()
        if precision != group.precision:
            self._prefetcher.expect_precision(group, precision)
        self._prefetcher.visit(group)

    def start_graph(self, handle: Handle, schedule: str, costs: Sequence[Cost]) -> GraphExecutor:
        """Agree with the other ranks on one run of a compiled graph."""
        return GraphExecutor(self._graph_parts, handle, schedule, costs)

    def drop_prefetched(self) -> None:
        self._prefetcher.forget()

    def detach_casts(self, shards: Iterable[Shard]) -> None:
        """Give autocast's lazy copies of `shards` values of their own, because the shards are about to change."""
        self._unsharder.detach_casts(shards)

    def await_writes(self, what: str) -> None:
        """Wait until all peers have left the last write phase. A read in shared memory needs that."""
        self._unsharder.await_writes(what)

    # Gradients

    def get_grad(self, weight: ShardedParam, trainable: bool, latest: Tensor | None) -> Tensor | None:
        """Return what `.grad` would be under DDP. `latest` is a gradient that autograd still holds."""
        return self._access.get(weight, trainable, latest)

    def set_grad(self, weight: ShardedParam, trainable: bool, value: Tensor | None, latest: Tensor | None) -> bool:
        """Clear `.grad`, or assign a rank-local gradient to it.

        Return False if `value` must become the averaged gradient instead. The caller then does that with `set_average`.
        """
        return self._access.set(weight, trainable, value, latest)

    def set_average(self, weight: ShardedParam, shard: Shard | None) -> None:
        """Make `shard` the averaged gradient of `weight`. All ranks do this together."""
        with compat.tensors.plain_ops():
            weight.set_average(shard, self._wrap(shard) if shard else None)

    def add_grad(self, weight: ShardedParam, grad: Tensor) -> None:
        """Take a rank-local gradient from autograd, and reduce it with its bucket."""
        if compat.autograd.in_backward():
            self._sync.note_backward(weight.model)
        self._buckets.collect(weight, grad)

    def push_grad(self, weight: ShardedParam, grad: Tensor) -> None:
        """Send a rank-local gradient to its owners at once, whatever the other ranks are doing."""
        self._buckets.send([weight], [grad], agreed=None)

    # The next three methods serve an owner that computes gradients for its peers, as under `experts="exchange"`. The
    # ranks call the first two in lockstep, even while they drain a replayed schedule.

    def add_owned_grads(self, means: dict[ShardedParam, Tensor]) -> None:
        """Take this rank's shards of its replica's gradients, which are already divided by the number of ranks."""
        if means:
            self._buckets.add_owned(list(means), list(means.values()))

    def reduce_grads(self, grads: dict[ShardedParam, Tensor]) -> None:
        """Start the reduce-scatter of unsharded gradients, without a bucket or an agreement of their own."""
        if grads:
            self._buckets.reduce_scatter([grad.dtype for grad in grads.values()], list(grads), list(grads.values()))

    def note_grads_reduced(self, weights: list[ShardedParam]) -> None:
        """Note that this rank's backward pass has had a part in the gradients that the last two methods took."""
        self.recorder.note("gradient", tuple(weight.id for weight in weights), backward=True)
        for weight in weights:
            self._sync.note_backward(weight.model)
            weight.grad_state.note_sent(Sent.REDUCED, compat.autograd.backward_id())

    def before_grad_use(self, shards: Iterable[Shard], needs_values: bool = True) -> None:
        """Complete the gradients among `shards`, because an operator is about to use them."""
        if self.registry.grads.dirty or self.registry.grads.early:
            for shard in shards:
                self._access.before_use(shard, needs_values)

    def sync_grads(self, what: str) -> None:
        """Wait for all ranks and all reductions, and add the averages to `.grad`. `what` names the cause in errors."""
        self._sync.sync(what)

    def sync_grads_if_needed(self, what: str) -> None:
        """Sync gradients, unless a sync has already delivered averages and this rank has computed no gradient since."""
        if self.registry.grads.dirty or not self.registry.grads.delivered:
            self._sync.sync(what)

    @property
    def has_new_grads(self) -> bool:
        """Say whether this rank has computed gradients since the last gradient sync."""
        return self.registry.grads.dirty

    @property
    def has_grads_in_flight(self) -> bool:
        """Say whether this rank has computed gradients, or joined a reduction, since the last gradient sync."""
        return self._sync.in_flight

    # Writes

    @property
    def write_phase(self) -> WritePhase | None:
        """The write phase that the calling thread is in."""
        return self._phases.current

    @property
    def off_training_thread(self) -> bool:
        return self._phases.off_training_thread

    @property
    def write_count(self) -> int:
        """How many write phases have begun. It is the same on all ranks."""
        return self._phases.version

    @contextlib.contextmanager
    def writing(self, key: object, what: str, shards: Iterable[Shard] = (), new: bool = False) -> Iterator[None]:
        """Run the block in a write phase, which starts with a barrier on `key`.

        If this thread is already in a write phase, the ranks meet at that barrier only if `new` is true.
        """
        if self._phases.current:
            if new:
                self.agreement.barrier(key, what)
            yield
            return
        self._begin_phase(key, what, shards)
        try:
            yield
        finally:
            self._phases.end()

    @uninterrupted
    def _begin_phase(self, key: object, what: str, shards: Iterable[Shard]) -> None:
        self._unsharder.detach_casts(shards)
        self.agreement.barrier(key, what)
        self._phases.begin()

    def phase(self) -> contextlib.AbstractContextManager[None]:
        """Run the block in a write phase, for a caller that has just passed a barrier."""
        return self._phases.entered()

    def begin_step(self, weights: list[ShardedParam], key: object, what: str, frame: FrameType | None) -> None:
        """Open the write phase of an optimizer's step. It lasts until `end_phase`, or until `frame` raises."""
        if not compat.autograd.in_backward():
            timer.enter(OPTIMIZER)
        mine = self.budget.votes_for_step(weights) | self.step_times.votes
        votes = self.budget.step_votes = self.agreement.barrier(key, what, votes=mine).votes
        self.step_times.compare(votes)
        self._phases.begin(frame)
        self.rank_local.before_step(weights)
        self.registry.grads.delivered = False

    def end_phase(self) -> None:
        self._phases.end()

    def end_step(self, weights: list[ShardedParam]) -> None:
        """Plan the next step, after an optimizer has updated `weights`."""
        self._access.after_step(weights)
        self.agreement.next_step()
        # If the job trains on another stream, make that stream the compute stream.
        if self.comm.compute.is_on_other_stream() and not self._sync.in_flight and not compat.autograd.in_backward():
            for weight in self.registry.params.values():
                weight.shard.drop_copies()
            self.comm.compute.move_here()
        self.budget.end_step(weights)
        if not compat.autograd.in_backward():
            self.step_times.end_step()

    # Lifetime

    def on_heartbeat(self) -> None:
        self._phases.on_heartbeat()
        self.agreement.on_heartbeat()

    def close(self) -> None:
        self.client.close()
        self._peers.close()
        self.comm.close()
        # Break the reference cycles, so that the parts and their buffers are freed without a garbage collection.
        self._phases.on_begin.clear()
        self._phases.on_end.clear()
        self.agreement.replay.forget()
        del (
            _runtimes[self.comm],
            self.recorder.on_event,
            self._prefetcher,
            self._buckets,
            self._sync,
            self._access,
            self.budget,
        )
        del self.agreement.reconcile, self._graph_parts, self.rank_local


def live_runtimes() -> list[Runtime]:
    return list(_runtimes.values())


def runtimes_with_unfinished_grads() -> list[Runtime]:
    runtimes = list(_runtimes.values())  # Another thread may close one.
    return [runtime for runtime in runtimes if runtime.registry.grads.dirty or runtime.registry.grads.early]


def runtime_of(state: Shard | ShardedParam | ModelState) -> Runtime:
    try:
        return _runtimes[state.comm]
    except KeyError:
        raise ShardingError(
            "A sharded model cannot be used after the script has ended and the ranks have parted."
        ) from None
