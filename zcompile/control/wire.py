"""This module sends requests and replies between ranks over TCP: a JSON header, then raw tensor bytes."""

from __future__ import annotations

import contextlib
import ctypes
import hmac
import json
import socket
import struct
import threading
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

Message = dict[str, Any]

MOST_SERVED = 64  # A rank serves this many connections at once. Further ones wait in the socket's backlog.
_LENGTH = struct.Struct("!I")
_GREETING_BYTES = 256
_GREETING_SECONDS = 60


class Connection:
    """A connection sends and receives messages. Its methods raise OSError once either end has closed."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock

    @classmethod
    def open(cls, address: tuple[str, int], greeting: Message, timeout: float) -> Connection:
        connection = cls(socket.create_connection(address, timeout))
        connection.socket.settimeout(None)
        connection.send(greeting)
        return connection

    def send(self, header: Message, payload: Iterable[Tensor] = ()) -> None:
        text = json.dumps(header).encode()
        self.socket.sendall(_LENGTH.pack(len(text)) + text)
        for tensor in payload:
            self.socket.sendall(raw_bytes(tensor))

    def receive(self, limit: int = 2**32) -> Message:
        (length,) = _LENGTH.unpack(self._fill(memoryview(bytearray(_LENGTH.size))))
        if length > limit:
            raise ConnectionError("the message is too long")
        return json.loads(bytes(self._fill(memoryview(bytearray(length)))))

    def receive_into(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._fill(raw_bytes(tensor))

    def detach(self) -> socket.socket:
        """Give the socket away, so that `close` leaves it open."""
        return socket.socket(fileno=self.socket.detach())

    def close(self) -> None:
        _close(self.socket)

    def _fill(self, memory: memoryview) -> memoryview:
        done = 0
        while done < len(memory):
            count = self.socket.recv_into(memory[done:], 0, socket.MSG_WAITALL)
            if not count:
                raise ConnectionError("the connection was closed")
            done += count
        return memory


class Listener:
    """This class runs `serve(connection, greeting)` on a thread for each connection that presents the job's token."""

    def __init__(
        self, host: str, token: str, serve: Callable[[Connection, Message], None], broken: Callable[[OSError], None]
    ) -> None:
        """Start listening.

        If accepting a connection fails, `broken` is called with the error, since later peers would wait forever.
        """
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._socket = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        self.address: tuple[str, int] = (host, self._socket.getsockname()[1])
        self._token = token
        self._serve = serve
        self._broken = broken
        self._closed = False
        self._threads: dict[Connection, threading.Thread] = {}
        self._slots = threading.Semaphore(MOST_SERVED)
        self._acceptor = start_thread("accept", self._accept)

    def close(self) -> None:
        self._closed = True
        _close(self._socket)
        self._slots.release()
        self._acceptor.join(5)
        for connection, thread in list(self._threads.items()):
            connection.close()
            thread.join(5)

    def _accept(self) -> None:
        while not self._closed:
            try:
                connection = Connection(self._socket.accept()[0])
            except ConnectionError:  # That peer has given up already.
                continue
            except OSError as error:
                return None if self._closed else self._broken(error)
            self._slots.acquire()
            start_thread("serve", self._greet, connection)

    def _greet(self, connection: Connection) -> None:
        self._threads[connection] = threading.current_thread()
        with contextlib.ExitStack() as ending:
            ending.callback(self._threads.pop, connection, None)
            ending.callback(self._slots.release)
            ending.callback(connection.close)
            try:
                connection.socket.settimeout(_GREETING_SECONDS)
                greeting = connection.receive(_GREETING_BYTES)
                connection.socket.settimeout(None)
                known = hmac.compare_digest(greeting["token"], self._token)
            except (OSError, ValueError, KeyError, TypeError):
                known = False
            if known and not self._closed:
                self._serve(connection, greeting)


def start_thread(name: str, target: Callable[..., None], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name=f"zcompile-{name}", daemon=True)
    thread.start()
    return thread


def join_threads() -> None:
    """Join our threads at exit. A thread that freed a tensor while Python shuts down would abort the process."""
    for thread in threading.enumerate():
        if thread.name.startswith("zcompile-"):
            thread.join(5)


def _close(sock: socket.socket) -> None:
    # Only shutdown wakes a thread that is blocked on the socket. It fails if the other end has gone already.
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
    sock.close()


def raw_bytes(tensor: Tensor) -> memoryview:
    """Return a view of the tensor's bytes. The caller must keep `tensor` alive."""
    assert tensor.is_cpu and tensor.is_contiguous()
    if not tensor.numel():
        return memoryview(bytearray())
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")
