"""This rank's end of the control plane: it asks the coordinator, serves peers, and reports that it is alive."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from zcompile import compat
from zcompile.control.coordinator import TICK, Coordinator, Proposal, Verdict
from zcompile.control.shard_server import ShardServer
from zcompile.control.wire import Connection, Listener, Message, start_thread
from zcompile.errors import PeerError, ShardingError

_BEAT_SECONDS = 2 * TICK
_BLAME_SECONDS = 3.0


class ControlClient:
    def __init__(self, rank: int, names: Sequence[int], server: ShardServer, host: str, token: str, timeout: float):
        self.rank, self.names, self._server, self._token, self.timeout = rank, names, server, token, timeout
        self.active = False  # set by work that sends no proposal, so that waiting peers know of it
        self.failure = ""
        self._stopped = threading.Event()
        self._coordinator = Coordinator(names, timeout) if rank == 0 else None
        self._connections: dict[tuple[int, str], Connection] = {}
        self._locks = [threading.Lock() for _ in names]
        self._listening: set[int] = set()
        self._listener = Listener(
            host, token, self._serve, lambda error: self.abort(f"rank {names[rank]} cannot accept connections: {error}")
        )
        self.address = self._listener.address

    def start(self, addresses: Sequence[tuple[str, int]], on_beat: Callable[[], None]) -> None:
        self._addresses = addresses
        for role in ("beat", "propose") if self.rank else ():
            try:
                self._connection(0, role)
            except OSError as error:
                self._listener.close()
                raise PeerError(
                    f"Rank {self.names[self.rank]} cannot reach rank {self.names[0]} at {addresses[0]}. "
                    "Set GLOO_SOCKET_IFNAME, or on GPUs NCCL_SOCKET_IFNAME, to the interface that joins the hosts."
                ) from error
        self._heart = start_thread("heartbeat", self._beat, on_beat)

    def set_timeout(self, timeout: float) -> None:
        self.timeout = timeout
        if self._coordinator:
            self._coordinator.timeout = timeout

    def propose(self, proposal: Proposal) -> Verdict:
        try:
            verdict = Verdict(**_decode(self._ask("propose", _encode(proposal))["verdict"]))
        except OSError as error:
            raise self.blame(proposal.what, 0) from error
        except KeyboardInterrupt:
            self.abort(f"rank {self.names[self.rank]} was interrupted")  # its verdict would answer the next question
            raise
        if verdict.error == "peer":
            self._fail(verdict.reason)
            raise self.blame(proposal.what)
        return verdict

    def request(self, peer: int, header: Message, send: Iterable[Tensor], receive: Sequence[Tensor]) -> None:
        """Fetch from `peer`, or push to it. Raises OSError if it is lost."""
        with self._locks[peer]:
            connection = self._connection(peer, "data")
            connection.send(header, send)
            reply = connection.receive()
            if reply.get("missing") or reply.get("sizes", []) != [tensor.nbytes for tensor in receive]:
                self._connections.pop((peer, "data")).close()
                raise ShardingError(f"Rank {self.names[peer]} does not hold its rows of a tensor that was read here.")
            connection.receive_into(receive)

    def blame(self, what: str, peer: int | None = None) -> PeerError:
        """The error for a failed wait, once the coordinator has had time to say whose fault it is."""
        self._stopped.wait(_BLAME_SECONDS)
        culprit = "a peer" if peer is None else f"rank {self.names[peer]}"
        self.abort(f"{culprit} did not answer rank {self.names[self.rank]}")
        return PeerError(f"Rank {self.names[self.rank]} was waiting for {what}, but {self.failure}.")

    def abort(self, reason: str) -> None:
        """End the job for all ranks."""
        if not self.failure:
            try:
                self._ask("abort", {"reason": reason})
            except OSError:
                reason += f", and rank {self.names[0]} is gone too"
            self._fail(reason)

    def leave(self) -> bool:
        """Keep serving until the peers are done too, or have long been idle. False if the job has failed instead."""
        if self._stopped.is_set():
            return False
        try:
            reply = self._ask("propose", _encode(Proposal("exit", "the end of the script", "exit")))
        except OSError:
            self._fail(f"rank {self.names[0]} has exited")
            return False
        return not reply["verdict"]["error"]

    def close(self) -> None:
        self._fail(f"rank {self.names[self.rank]} has exited")
        if self._coordinator:
            self._coordinator.fail(self.failure)
            self._linger()
        self._listener.close()
        if threading.current_thread() is not self._heart:
            self._heart.join(5)

    def _linger(self) -> None:
        """Let the other ranks hear the last verdict and the true reason, before they see this one vanish."""
        deadline = time.monotonic() + 3 * _BEAT_SECONDS
        while self._listening and time.monotonic() < deadline:
            time.sleep(0.005)

    def _fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        self._stopped.set()
        self._server.close()
        for connection in list(self._connections.values()):
            connection.close()  # wakes whoever waits on it

    def _beat(self, on_beat: Callable[[], None]) -> None:
        while not self._stopped.wait(_BEAT_SECONDS):
            active, self.active = self.active, False
            started = {
                f"{group} {backend}": count
                for backend in ("cuda:nccl", "cpu:gloo")
                for group, count in compat.collectives_started(backend).items()
            }
            try:
                news = {"active": active, "compiling": compat.compiler_is_busy(), "started": started}
                failure = self._ask("beat", news)["failure"]
            except TimeoutError:
                failure = f"rank {self.names[0]} stopped answering for {self.timeout:g} s"
            except OSError:
                failure = f"rank {self.names[0]} has exited or was killed"
            if failure:
                self._fail(failure)
            on_beat()

    def _ask(self, role: str, request: Message) -> Message:
        request["dropped"] = self._server.take_dropped()
        if self.rank == 0:
            reply = self._answer(0, role, request)
        else:
            connection = self._connection(0, role)
            if role != "propose":
                connection.socket.settimeout(self.timeout if role == "beat" else _BLAME_SECONDS)
            connection.send(request)
            reply = connection.receive()
        self._server.free(reply["freed"])
        return reply

    def _connection(self, peer: int, role: str) -> Connection:
        if (peer, role) not in self._connections and not self.failure:
            greeting = {"token": self._token, "rank": self.rank, "role": role}
            self._connections[peer, role] = Connection.open(self._addresses[peer], greeting, self.timeout)
        if self.failure:
            raise ConnectionError(self.failure)
        return self._connections[peer, role]

    def _serve(self, connection: Connection, greeting: Message) -> None:
        peer, role = greeting["rank"], greeting["role"]
        if role == "beat":
            self._listening.add(peer)
        try:
            while True:
                request = connection.receive()
                if role != "data":
                    connection.send(self._answer(peer, role, request))
                elif "fence" in request:
                    self._server.serve_push(connection, request)
                else:
                    self._server.serve_fetch(connection, request)
        except OSError:
            if role == "beat" and self._coordinator:
                self._coordinator.fail(f"rank {self.names[peer]} has exited or was killed")
                self._listening.discard(peer)

    def _answer(self, peer: int, role: str, request: Message) -> Message:
        coordinator = self._coordinator
        assert coordinator is not None
        freed, reply = coordinator.drop(peer, request.pop("dropped")), {}
        if role == "propose":
            reply["verdict"] = _encode(coordinator.propose(peer, Proposal(**_decode(request))))
        elif role == "beat":
            coordinator.beat(peer, **request)
        else:
            coordinator.fail(request["reason"])
        return reply | {"freed": freed + coordinator.drop(peer, ()), "failure": coordinator.failure}


def _encode(record: Proposal | Verdict) -> Message:
    """Flags can have a bit for each weight, which is more digits than Python writes in decimal."""
    return vars(record) | {"flags": hex(record.flags)}


def _decode(message: Message) -> Message:
    return message | {"flags": int(message["flags"], 16)}
