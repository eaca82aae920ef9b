"""The runtime's parts, each made from what it needs and nothing else, in one process."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from zcompile.comm.communicator import Communicator
from zcompile.comm.streams import Streams
from zcompile.comm.topology import Topology
from zcompile.comm.transport import FakeTransport
from zcompile.control.agreement import Agreement
from zcompile.control.ballots import Verdict
from zcompile.control.shard_server import ShardServer
from zcompile.control.write_phase import WritePhases
from zcompile.errors import PeerError, RankMismatchError
from zcompile.runtime.offload import Offload
from zcompile.runtime.registry import ShardRegistry
from zcompile.runtime.unshard import Unsharder


@pytest.fixture
def comm():
    """The second of 3 ranks, whose peers seem to hold the same rows."""
    topology = Topology(((0, 1, 2),), 1, 3, True)
    return Communicator(None, torch.device("cpu"), FakeTransport(1, 3), Streams(), topology, lambda: 5, PeerError)


@pytest.fixture
def server():
    return ShardServer(Streams())


def client_that_says(verdict):
    return SimpleNamespace(rank=1, names=(0, 1, 2), failure="", timeout=600, propose=mock.Mock(return_value=verdict))


def test_the_communicator_exchanges_and_blames_peers_for_all_but_its_own_memory(comm):
    assert comm.exchange(torch.tensor([4, 5]), "two numbers").tolist() == [[4, 5]] * 3
    with pytest.raises(PeerError, match="a bucket"):
        comm.complete(mock.Mock(side_effect=RuntimeError("closed")), "a bucket")
    with pytest.raises(torch.OutOfMemoryError):
        comm.complete(mock.Mock(side_effect=torch.OutOfMemoryError()), "a bucket")


def test_a_write_phase_belongs_to_the_thread_that_trains_and_is_published_at_its_end(server):
    phases, calls = WritePhases(server), mock.Mock()
    phases.on_begin.append(calls.begin)
    phases.on_end.append(calls.end)
    with mock.patch.object(server, "publish", calls.publish), ThreadPoolExecutor() as other:
        phases.begin()
        assert phases.current and other.submit(lambda: (phases.current, phases.off_training_thread)).result() == (
            None,
            True,
        )
        phases.end()
    assert phases.current is None and calls.mock_calls == [mock.call.begin(), mock.call.end(), mock.call.publish(1)]


def test_the_agreement_is_a_barrier_inside_a_write_phase_and_first_pays_what_a_graph_owes(comm, server):
    phases, client = WritePhases(server), client_that_says(Verdict(True))
    agreement = Agreement(client, phases, comm)
    owed = mock.Mock(side_effect=lambda weights: agreement.replay.started(owed, weights))
    agreement.decide("graph", lambda: ("running a graph", 0))
    agreement.replay.promise([(owed, [])] * 2, {})
    agreement.try_agree("key", "reading")
    phases.begin()
    agreement.try_agree("key", "reading")
    assert [call.args[0].need for call in client.propose.mock_calls] == ["try", "try", "must"] and owed.call_count == 2
    client.propose.return_value = Verdict(False, reason="rank 2: stepping", error="mismatch")
    with pytest.raises(RankMismatchError, match="rank 2: stepping"):
        agreement.barrier("key", "writing")


def test_the_registry_numbers_shards_by_phase_and_serves_those_that_outlive_it(comm, server):
    phases = WritePhases(server)
    registry = ShardRegistry(comm, server, phases, weakref.WeakValueDictionary(), lambda tensor: None)
    phases.on_end.append(registry.share_new)
    phases.begin()
    kept = registry.new_shard("w", torch.ones(2), (5,), (1,))
    assert registry.state_like(kept, torch.ones(2)).id == kept.id + 1 == (1 << 32) + 2 and not server.shards
    phases.end()
    assert list(server.shards) == [kept.id]
    del kept
    assert server.take_dropped() == [(1 << 32) + 1]


@pytest.mark.parametrize("lockstep", [True, False])
def test_the_unsharder_gathers_in_lockstep_and_else_fetches(lockstep, comm, server):
    phases, client, peer_transfers = WritePhases(server), client_that_says(Verdict(lockstep)), mock.Mock()
    phases.begin()
    shard = ShardRegistry(comm, server, phases, {}, mock.Mock()).new_shard("w", torch.tensor([1.0, 2.0]), (5,), (1,))
    phases.end()
    agreement, offload = Agreement(client, phases, comm), Offload(comm, mock.Mock())
    work = Unsharder(comm, client, agreement, phases, peer_transfers, offload, mock.Mock()).gather(
        [shard], [torch.half]
    )
    if lockstep:
        assert work.wait()[0].tolist() == [1, 2, 1, 2, 1] and not peer_transfers.fetch.called
    else:
        assert work is peer_transfers.fetch.return_value and peer_transfers.fetch.call_args.args[::2] == ([shard.id], 1)
