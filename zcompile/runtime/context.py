"""The `Runtime`: the parts that serve all models sharded over one set of ranks, joined together."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator

from zcompile.comm.communicator import Communicator
from zcompile.control.agreement import Agreement
from zcompile.control.client import ControlClient
from zcompile.control.device_checks import DeviceChecks
from zcompile.control.meetings import Meetings
from zcompile.control.peer_transfers import PeerTransfers
from zcompile.control.shard_server import ShardServer
from zcompile.control.write_phase import WritePhases
from zcompile.errors import ShardingError
from zcompile.planning.buckets import least_depth
from zcompile.runtime.access import GradGate
from zcompile.runtime.budget import Budget
from zcompile.runtime.offload import Offload
from zcompile.runtime.prefetcher import Prefetcher
from zcompile.runtime.rank_local import RankLocalValues
from zcompile.runtime.recorder import Recorder
from zcompile.runtime.reducer import GradReducer
from zcompile.runtime.registry import ShardRegistry
from zcompile.runtime.state import ModelState, Params, PrefetchDepth, Shard, ShardedParam
from zcompile.runtime.unshard import Unsharder

_runtimes: dict[Communicator, Runtime] = {}


class Runtime:
    """Each part is given the parts that it needs, which are made before it. None is given the `Runtime`."""

    has_existed = False  # in this process

    def __init__(self, comm: Communicator, client: ControlClient, server: ShardServer) -> None:
        self.comm, self.client, self.server = comm, client, server
        params: Params = weakref.WeakValueDictionary()
        self.depth = depth = PrefetchDepth(least_depth(comm.dp_group.launches))
        self.phases = phases = WritePhases(server)
        self.agreement = agreement = Agreement(client, phases, comm)
        self.checks = DeviceChecks(comm.streams)
        self.meetings = Meetings(client)
        self.peer_transfers = peer_transfers = PeerTransfers(client, server, comm)
        self.recorder = recorder = Recorder(comm, phases, params, depth)
        self.registry = registry = ShardRegistry(comm, server, phases, params, recorder.track)
        self.offload = offload = Offload(comm, recorder.track)
        self.unsharder = unsharder = Unsharder(comm, client, agreement, phases, peer_transfers, offload, recorder.track)
        self.prefetcher = Prefetcher(comm.compute, unsharder, agreement, phases, recorder, params, depth)
        self.reducer = GradReducer(comm, agreement, phases, peer_transfers, server, registry, offload, recorder, depth)
        self.gate = GradGate(agreement, phases, self.reducer, unsharder, recorder, registry.access)
        self.budget = Budget(comm, agreement, registry, recorder, self.reducer, depth)
        self.rank_local = RankLocalValues(comm, agreement, phases, unsharder, self.prefetcher, self.budget, params)
        # The calls that go the other way.
        agreement.reconcile = self.rank_local.reconcile
        phases.on_begin += [self.prefetcher.forget, offload.before_writes]
        phases.on_end += [registry.share_new, comm.compute.join]
        recorder.on_event = self.budget.expect
        _runtimes[comm] = self
        Runtime.has_existed = True

    @contextlib.contextmanager
    def writing(self, key: object, what: str, shards: Iterable[Shard] = (), new: bool = False) -> Iterator[None]:
        """Make sure of a write phase. A `new` operation is checked against the other ranks also inside one."""
        if self.phases.current:
            if new:
                self.agreement.barrier(key, what)
            yield
            return
        self.unsharder.detach_casts(shards)
        self.agreement.barrier(key, what)
        with self.phase():
            yield

    @contextlib.contextmanager
    def phase(self) -> Iterator[None]:
        """Straight after a barrier."""
        self.phases.begin()
        try:
            yield
        finally:
            self.phases.end()

    def follow_training_stream(self) -> None:
        """After an optimizer's step. A job that trains on a stream of its own should not be a guest for ever."""
        if self.comm.compute.has_guest() and not self.reducer.pending:
            for weight in self.registry.params.values():
                weight.shard.drop_copies()
            self.comm.compute.move_here()

    def close(self) -> None:
        self.client.close()
        self.peer_transfers.close()
        self.comm.close()
        # With these links cut, the parts and the buffers that they hold go without a garbage collection.
        self.phases.on_begin.clear()
        self.phases.on_end.clear()
        self.agreement.replay.forget()
        del _runtimes[self.comm], self.recorder.on_event, self.prefetcher, self.reducer, self.gate, self.budget
        del self.agreement.reconcile, self.rank_local


def live_runtimes() -> list[Runtime]:
    return list(_runtimes.values())


def runtime_of(state: Shard | ShardedParam | ModelState) -> Runtime:
    try:
        return _runtimes[state.comm]
    except KeyError:
        raise ShardingError(
            "A sharded model cannot be used after the script has ended and the ranks have parted."
        ) from None
