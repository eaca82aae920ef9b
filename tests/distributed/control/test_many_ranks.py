"""The control plane among more ranks than one relay serves. They are threads here, on real sockets."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from many_ranks import join

from zcompile import compat
from zcompile.comm import rendezvous
from zcompile.comm.rendezvous import Rendezvous
from zcompile.control import client as client_module
from zcompile.control import wire
from zcompile.control.ballots import Ballot, Votes
from zcompile.control.relay import children_of, parent_of, subtree
from zcompile.errors import PeerError

WORLD = 75  # three levels, and the last subtree is not full


def on_all(work, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(work, items))


@contextlib.contextmanager
def ranks(world=WORLD):
    with mock.patch.object(compat.distributed, "default_store", return_value=dist.HashStore()):
        clients = on_all(lambda rank: join(rank, world), range(world))
    try:
        yield clients
    finally:
        on_all(lambda client: client.close(), clients)


def ask(client, key="key", need="try", patience=60, **fields):
    return client.propose(Ballot([client.rank], key, key, need, patience, **fields))


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@pytest.mark.parametrize("world", [1, 2, 9, 75, 1024, 16_384])
def test_the_tree_reaches_each_rank_once_and_no_rank_has_many_children(world):
    children = [children_of(rank, world) for rank in range(world)]
    assert sorted(child for own in children for child in own) == list(range(1, world))
    assert all(parent_of(child) == rank for rank, own in enumerate(children) for child in own)
    assert all(len(subtree(r, world)) == 1 + sum(len(subtree(c, world)) for c in own) for r, own in enumerate(children))
    assert max(map(len, children)) <= 31


def votes_of(rank):
    return Votes.of(
        any={"one": rank == 73, "none": False},
        union={"ranks": [rank]},
        same={"equal": "text", "one differs": rank == 17},
        minimum={"levels": [rank, WORLD - rank, *[5] * (rank != 9)]},
    )


def test_verdicts_reach_the_right_ranks_through_relays():
    with ranks() as clients:
        verdicts = on_all(lambda client: ask(client, votes=votes_of(client.rank)), clients)
        assert all(verdict.lockstep for verdict in verdicts)
        (votes,) = {verdict.votes for verdict in verdicts}
        assert votes.union("ranks") == list(range(WORLD)) and votes.minimum("levels") == [0, 1]
        assert votes.any("one") and not votes.any("none") and votes.same("equal") and not votes.same("one differs")

        def two_read_alone(client):
            alone = [ask(client, "reading").lockstep for _ in range(3 * (client.rank in (17, 73)))]
            return alone, ask(client, "stepping", "must").lockstep

        assert on_all(two_read_alone, clients) == [([False] * 3 * (rank in (17, 73)), True) for rank in range(WORLD)]
        verdicts = on_all(lambda client: ask(client, "writing" if client.rank == 66 else "stepping", "must"), clients)
        assert {(verdict.error, verdict.reason.partition("; ")[2]) for verdict in verdicts} == {
            ("mismatch", "rank 66: writing")
        }
        assert "stayed silent" in ask(clients[70], patience=0.05).reason


def test_a_rank_that_is_past_a_collective_of_the_users_is_held_back():
    def gather(client):
        counts = [7, 8] if client.rank == 11 else [8]
        return [ask(client, started={f"{count} world": [client.rank]}).lockstep for count in counts]

    with ranks(12) as clients:
        assert on_all(gather, clients) == [[True]] * 11 + [[False, True]]


def test_a_shard_is_freed_only_once_every_rank_has_dropped_it():
    with ranks() as clients:
        for client in clients:
            client._server.shards |= {1: torch.ones(1), 2: torch.ones(1)}
            client._server.dropped.extend([1] if client.rank == 42 else [1, 2])
        on_all(ask, clients)
        assert eventually(lambda: all(list(client._server.shards) == [2] for client in clients))


@pytest.mark.rotated(2)
@pytest.mark.sampled(2)
@pytest.mark.parametrize("victim", [0, 64, 73], ids=["the root", "a relay", "a leaf"])
@pytest.mark.parametrize("fate", ["has exited or was killed", "stopped answering"])
def test_all_name_a_lost_rank(fate, victim):
    def outcome(client):
        with pytest.raises(PeerError) as caught:
            ask(client, need="must")
        return str(caught.value).partition("but ")[2]

    def kill():
        for link in lost._relay._links.values():
            link.transport.abort()

    with ranks() as clients:
        on_all(ask, clients)
        lost, resumed = clients[victim], threading.Event()
        lost._relay._failed = True  # it says nothing more
        for rank in (*children_of(victim, WORLD), *[parent_of(victim or 1)] * bool(victim)):
            clients[rank].timeout = 3
        lost._soon(resumed.wait if fate == "stopped answering" else kill)
        try:
            reasons = on_all(outcome, [client for client in clients if client is not lost])
        finally:
            resumed.set()
            lost.on_failure("the test is over")
        assert all(reason.startswith(f"rank {victim} {fate}") for reason in reasons)


@mock.patch.object(wire, "MOST_SERVED", 4)
@mock.patch.object(client_module, "MOST_SERVED", 4)
def test_a_rank_that_all_fetch_from_holds_few_sockets_and_threads():
    with ranks(20) as clients:
        owner, serving = clients[5], []
        serve = owner._server.serve_fetch
        owner._server.shards[1] = torch.arange(3.0)
        owner.handlers["fetch"] = lambda *args: (serving.append(len(owner._listener._threads)), serve(*args))

        def fetch(client):
            rows = torch.empty(3)
            client.request(5, {"kind": "fetch", "version": 0, "items": [(1, "torch.float32")]}, [], [rows])
            return rows.tolist(), len(client._connections)

        assert on_all(fetch, clients) == [([0, 1, 2], 0)] * 20 and max(serving) <= 5


class CountingStore:
    """Counts the keys that are read. Polling a single key is left out: it depends on timing."""

    keys = 0

    def __init__(self, store):
        self._store = store

    def __getattr__(self, name):
        def call(key, *args):
            CountingStore.keys += (
                len(key) if name == "multi_get" or (name == "check" and len(key) > 1) else name == "get"
            )
            return getattr(self._store, name)(key, *args)

        return call


@pytest.mark.parametrize("survivors", [[0], [1], [0, 2], [1, 2]], ids=str)
def test_a_restarted_job_meets_whatever_the_last_one_left_in_the_store(survivors):
    def meet(rank, seconds=30):
        return Rendezvous((0, 1, 2), rank, seconds).all_gather_object("topic", rank)

    def wait_in_vain(rank):
        with pytest.raises(PeerError):
            meet(rank, 0.2)

    with mock.patch.object(compat.distributed, "default_store", return_value=dist.HashStore()):
        on_all(wait_in_vain, survivors)
        for process in ("second", "third"):
            with mock.patch.object(rendezvous, "_PROCESS", process):
                assert on_all(meet, range(3)) == on_all(meet, range(3)) == [[0, 1, 2]] * 3


def test_ranks_meet_through_a_number_of_keys_that_is_linear_in_them():
    def meet(rank):
        meeting = Rendezvous(tuple(range(WORLD)), rank, 60)
        meeting.store = CountingStore(meeting.store)
        return meeting.all_gather_object("topic", rank // 8)

    with mock.patch.object(compat.distributed, "default_store", return_value=dist.HashStore()):
        assert on_all(meet, range(WORLD)) == [[rank // 8 for rank in range(WORLD)]] * WORLD
    assert 0 < CountingStore.keys <= 3 * WORLD
