"""This module is one rank's end of the control plane. It asks the coordinator, serves peers, and sends heartbeats."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from zcompile import compat, interrupts
from zcompile.control.ballots import HOOKED, Ballot, Report, Verdict
from zcompile.control.coordinator import TICK
from zcompile.control.relay import Relay, parent_of
from zcompile.control.shard_server import ShardServer
from zcompile.control.wire import MOST_SERVED, Connection, Listener, Message, start_thread
from zcompile.errors import PeerError, ShardingError

_BEAT_SECONDS = 2 * TICK
_BLAME_SECONDS = 3.0
_GRACE = 0.05  # A rank that works alone spends this share of its time waiting for absent peers.


class ControlClient:
    def __init__(self, rank: int, names: Sequence[int], server: ShardServer, host: str, token: str, timeout: float):
        self.rank = rank
        self.names = names
        self._server = server
        self._token = token
        self.timeout = timeout
        self.name = names[rank]  # Messages use this rank's number in the whole job.
        self.active = False  # Work that sends no ballot sets this, so that waiting peers know the rank is busy.
        self.failure = ""
        self.barrier = ""  # It describes the barrier that this rank is waiting at, if any.
        # Each handler answers one kind of request from a peer, on the thread of that peer's connection.
        self.handlers: dict[str, Callable[[Connection, Message], None]] = {
            "fetch": server.serve_fetch,
            "push": server.serve_push,
        }
        self._stopped = threading.Event()
        self._verdicts: queue.SimpleQueue[Verdict] = queue.SimpleQueue()
        self._freed: deque[list[int]] = deque()
        self._answered = time.monotonic()
        self._waiting = False
        self._idle: dict[int, Connection] = {}
        self._connections: set[Connection] = set()
        self._loop = asyncio.SelectorEventLoop()
        self._loop.set_exception_handler(self._on_crash)
        self._relay = Relay(self, self._loop)
        self._closing = threading.Lock()  # This lock prevents scheduling a call on a loop that has closed.
        self._listener = Listener(
            host, token, self._serve, lambda error: self.abort(f"rank {names[rank]} cannot accept connections: {error}")
        )
        self.address = self._listener.address

    def start(self, address_of: Callable[[int], tuple[str, int]], on_beat: Callable[[], None]) -> None:
        self._address_of = address_of
        above = parent_of(self.rank) if self.rank else 0
        address = address_of(above)
        if self.rank:
            try:
                connection = Connection.open(address, self._greeting("child"), self.timeout)
            except OSError as error:
                self._listener.close()
                raise PeerError(
                    f"Rank {self.name} cannot reach rank {self.names[above]} at {address}. "
                    "Set GLOO_SOCKET_IFNAME, or on GPUs NCCL_SOCKET_IFNAME, to the interface that joins the hosts."
                ) from error
            self._attach(above, connection)
        self._thread = start_thread("relay", self._loop.run_forever)
        self._heart = start_thread("heartbeat", self._beat, on_beat)

    # Agreeing

    def propose(self, ballot: Ballot) -> Verdict:
        verdict = self._ask(ballot)
        if verdict.error == "peer":
            raise self.blame(ballot.what)
        return verdict

    def leave(self) -> bool:
        """Keep serving until the peers are done too, or have long been idle. Return False if the job has failed."""
        started = {f"{count} {group}": [self.rank] for group, count in collectives_started().items()}
        return not self._ask(Ballot([self.rank], "exit", "the end of the script", "exit", started=started)).error

    def _ask(self, ballot: Ballot) -> Verdict:
        if self.failure:
            return Verdict(False, error="peer")
        ballot.grace = _GRACE * (time.monotonic() - self._answered)
        self.barrier = "" if ballot.need == "try" else ballot.what
        try:
            self._soon(self._relay.submit, [ballot], self._server.take_dropped())
            self._waiting = True
            interrupts.stop_waiting()
            verdict = self._verdicts.get()
        except KeyboardInterrupt:
            # Otherwise this ballot's verdict would answer the next question.
            self.abort(f"rank {self.name} was interrupted")
            raise
        self._answered = time.monotonic()
        self._waiting = False
        self._free()
        return verdict

    def withdraw(self) -> None:
        """Withdraw this rank's pending ballot, so that it is answered at once. A signal handler may call this."""
        if self._waiting and not self.failure:
            self._soon(self._relay.withdraw, self.rank)

    def on_verdict(self, verdict: Verdict) -> None:
        self.barrier = ""
        self._verdicts.put(verdict)

    def on_freed(self, shards: list[int]) -> None:
        if shards:
            self._freed.append(shards)

    def propose_alone(self, ballot: Ballot) -> Verdict:
        """Agree in a job with no peers. Nobody could still read the dropped shards, so they are freed at once."""
        self._server.free(self._server.take_dropped())
        return Verdict(True, ballot.votes)

    def _free(self) -> None:
        with self._closing:
            shards = [shard for _ in range(len(self._freed)) for shard in self._freed.popleft()]
        self._server.free(shards)

    # Peer fetches and pushes

    def request(self, peer: int, header: Message, send: Iterable[Tensor], receive: Sequence[Tensor]) -> Message:
        """Send a fetch, a push or a query to `peer`, and return the reply. Raise OSError if the peer is lost.

        The connection is kept for reuse only in a job so small that every rank can serve all the others at once.
        """
        connection = self._idle.pop(peer, None) or self._connect(peer)
        is_cached = False
        try:
            if self.failure:
                raise ConnectionError(self.failure)
            connection.send(header, send)
            reply = connection.receive()
            if reply.get("missing") or reply.get("sizes", []) != [tensor.nbytes for tensor in receive]:
                raise ShardingError(f"Rank {self.names[peer]} does not hold its shard of a tensor that was read here.")
            connection.receive_into(receive)
            is_cached = len(self.names) <= MOST_SERVED // 2 and self._idle.setdefault(peer, connection) is connection
        finally:
            if not is_cached:
                self._connections.discard(connection)
                connection.close()
        return reply

    def open_line(self, peer: int) -> Connection:
        """Open a *line*: a lasting connection that does not count against the limit `MOST_SERVED` at `peer`."""
        return self._connect(peer, "line")

    def _connect(self, peer: int, role: str = "data") -> Connection:
        if self.failure:
            raise ConnectionError(self.failure)
        connection = Connection.open(self._address_of(peer), self._greeting(role), self.timeout)
        self._connections.add(connection)
        return connection

    def _greeting(self, role: str) -> Message:
        return {"token": self._token, "rank": self.rank, "role": role}

    def _serve(self, connection: Connection, greeting: Message) -> None:
        if greeting["role"] == "child":
            return self._attach(greeting["rank"], connection)
        if greeting["role"] == "line":
            self._connections.add(line := Connection(connection.detach()))
            start_thread("line", self._answer_requests, line)
        else:
            self._answer_requests(connection)

    def _answer_requests(self, connection: Connection) -> None:
        # Every connection ends with an OSError. If the peer is lost, its neighbours in the relay tree report that.
        with contextlib.suppress(OSError):
            while True:
                request = connection.receive()
                self.handlers[request["kind"]](connection, request)

    # Liveness

    def set_timeout(self, seconds: float) -> None:
        self._relay.restart_watch()
        self.timeout = seconds

    def _beat(self, on_beat: Callable[[], None]) -> None:
        active_at = time.monotonic()
        told = None
        while not self._stopped.wait(_BEAT_SECONDS):
            compiling = compat.dynamo.compiler_is_busy()
            active = self.active
            self.active = False
            reports = []
            if active or compiling:
                active_at = time.monotonic()
            if self._relay.inquiring and (news := (active_at, compiling, collectives_started())) != told:
                told = news
                reports = [Report(self.rank, time.monotonic() - active_at, *news[1:])]
            if len(self.names) == 1:
                self._server.free(self._server.take_dropped())
            elif (dropped := self._server.take_dropped()) or reports or self._relay.has_work:
                self._soon(self._relay.beat, dropped, reports)
            self._free()
            on_beat()
        # A peer may have closed because its last shard was freed. This rank's shards are then due to be freed too.
        self._free()
        on_beat()

    def blame(self, what: str, peer: int | None = None) -> PeerError:
        """Return the error for a failed wait, once the rank's neighbours have had time to say whose fault it is."""
        self._stopped.wait(_BLAME_SECONDS)
        culprit = "a peer" if peer is None else f"rank {self.names[peer]}"
        self.abort(f"{culprit} did not answer rank {self.name}")
        return PeerError(f"Rank {self.name} was waiting for {what}, but {self.failure}.")

    def abort(self, reason: str) -> None:
        """End the job for all ranks."""
        if not self.failure:
            self._soon(self._relay.fail, reason)
            self._stopped.wait(_BLAME_SECONDS)
            self.on_failure(reason)

    def on_failure(self, reason: str) -> None:
        self.failure = self.failure or reason
        self._stopped.set()
        self._verdicts.put(Verdict(False, error="peer"))
        self._server.close()
        for connection in list(self._connections):
            connection.close()  # This wakes whoever waits on the connection.

    def _on_crash(self, loop: object, context: dict[str, Any]) -> None:
        self._relay.fail(f"rank {self.name} could not relay a message: {context.get('exception')!r}")

    def close(self) -> None:
        closing = self._relay.close(f"rank {self.name} has exited", 3 * _BEAT_SECONDS)
        asyncio.run_coroutine_threadsafe(closing, self._loop).result()
        self._listener.close()
        self._soon(self._loop.stop)
        self._thread.join()
        with self._closing:
            self._loop.close()
        if threading.current_thread() is not self._heart:
            self._heart.join(5)

    def _attach(self, peer: int, connection: Connection) -> None:
        self._soon(self._relay.attach, peer, connection.detach())

    def _soon(self, call: Callable[..., None], *args: Any) -> None:
        with self._closing:
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(call, *args)


def collectives_started() -> dict[str, int]:
    backends = ("cuda:nccl", "cpu:gloo")
    counts = {
        (group, name): n for name in backends for group, n in compat.distributed.collectives_started(name).items()
    }
    counts |= {(group, HOOKED): compat.collective_hook.collectives[group] for group, _ in counts}
    return {f"{group} {name}": count for (group, name), count in counts.items()}
