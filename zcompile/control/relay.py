"""A relay is one rank's place in the tree that joins all ranks to the coordinator.

Ballots go up, merged, and verdicts come down. Each rank watches its neighbours' heartbeats, and news of a failure goes
along every link. A rank has at most 7 children on each level of the tree, which makes at most 31 children in a job of
16,384 ranks. With 8 ranks per host, the lowest level stays within a host.

A relay's methods run on the thread of its event loop, except for `has_work` and `restart_watch`.
"""

from __future__ import annotations

import asyncio
import json
import socket
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

from zcompile.control.ballots import Ballot, Report, Verdict, decode, encode
from zcompile.control.coordinator import Coordinator
from zcompile.control.wire import Message

FAN_OUT = 8
_HEARTBEAT_SECONDS = 2.0


def subtree(rank: int, world: int) -> range:
    """Return `rank` and all the ranks below it in the tree."""
    size = 1
    while size < world and rank % (size * FAN_OUT) == 0:
        size *= FAN_OUT
    return range(rank, min(rank + size, world))


def parent_of(rank: int) -> int:
    size = FAN_OUT
    while rank % size == 0:
        size *= FAN_OUT
    return rank - rank % size


def children_of(rank: int, world: int) -> list[int]:
    below = subtree(rank, world)
    children = []
    child = rank + 1
    while child in below:
        children.append(child)
        child = subtree(child, world).stop
    return children


class Owner(Protocol):
    """An owner is the rank that a relay serves."""

    rank: int
    names: Sequence[int]
    timeout: float

    def on_verdict(self, verdict: Verdict) -> None: ...
    def on_freed(self, shards: list[int]) -> None: ...
    def on_failure(self, reason: str) -> None: ...


class _Link(asyncio.Protocol):
    """A link carries lines of JSON to and from one neighbour."""

    def __init__(self, receive: Callable[[Message], None], lose: Callable[[], None]) -> None:
        self._receive = receive
        self._lose = lose
        self.transport: Any = None
        self.opening: Any = None  # This task opens the link. The loop holds it only weakly.
        self.heard = time.monotonic()
        self.said = 0.0
        self.closed = False
        self._unread = bytearray()
        self._unsent = list[bytes]()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self.send(b"".join(self._unsent))

    def data_received(self, data: bytes) -> None:
        self.heard = time.monotonic()
        self._unread += data
        if b"\n" in data:
            *lines, self._unread = self._unread.split(b"\n")
            for message in filter(None, map(json.loads, lines)):  # An empty message is a heartbeat.
                self._receive(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        self._lose()

    def send(self, line: bytes) -> None:
        self.said = time.monotonic()
        if self.transport is None:
            self._unsent.append(line)
        elif not self.transport.is_closing():
            self.transport.write(line)


class Relay:
    def __init__(self, owner: Owner, loop: asyncio.AbstractEventLoop) -> None:
        self._owner = owner
        self._loop = loop
        rank = owner.rank
        world = len(owner.names)
        self._size = len(subtree(rank, world))
        self._below = {child: subtree(child, world) for child in children_of(rank, world)}
        self._links = {child: self._link(child, self._from_below) for child in self._below}
        self._coordinator = None if rank else Coordinator(owner.names, lambda: owner.timeout, self._answer, self.fail)
        if rank:
            self._links[parent_of(rank)] = self._up = self._link(parent_of(rank), self._from_above)
        self.inquiring = False  # While this is set, the coordinator wants reports.
        self._failed = False
        self._in_lockstep = True
        self._unanswered = 0  # This many ranks of the subtree are waiting for a verdict.
        # For each shard, it counts how many of this rank and its child subtrees have dropped it.
        self._drops: Counter[int] = Counter()
        self._ballots: dict[object, Ballot] = {}
        self._reports: list[Report] = []
        self._dropped: list[int] = []  # Every rank of the subtree has dropped these shards.
        self._timer: asyncio.TimerHandle | None = None  # It starts the coordinator's next check.

    def _link(self, peer: int, receive: Callable[[Message], None]) -> _Link:
        return _Link(receive, lambda: self.fail(f"rank {self._owner.names[peer]} has exited or was killed"))

    def attach(self, peer: int, sock: socket.socket) -> None:
        link = self._links[peer]
        link.opening = self._loop.create_task(self._loop.connect_accepted_socket(lambda: link, sock))

    # Up

    def submit(self, ballots: Sequence[Ballot] = (), dropped: Sequence[int] = (), reports: Sequence[Any] = ()) -> None:
        """Take ballots, dropped shards and reports from this rank, or from a child on behalf of its subtree.

        This rank and each child report a dropped shard only once.
        """
        if dropped:
            self._drops.update(dropped)
            by_all = [shard for shard in dropped if self._drops[shard] > len(self._below)]
            self._dropped += by_all
            for shard in by_all:
                del self._drops[shard]
        if self._coordinator:
            self._coordinator.hear(reports)
            if ballots:
                self._coordinator.propose(ballots)
                self._check_later()
            return
        self._reports += reports
        for ballot in ballots:
            self._unanswered += len(ballot.ranks)
            if (known := self._ballots.setdefault(ballot.kind, ballot)) is not ballot:
                known.absorb(ballot)
        # In lockstep, hold the ballots until the whole subtree has voted, or else until the next `beat`.
        if ballots and (self._unanswered == self._size or not self._in_lockstep):
            self._flush()

    def withdraw(self, rank: int) -> None:
        if self._coordinator:
            return self._coordinator.withdraw(rank)
        self._flush()
        self._send([self._up], {"withdraw": rank})

    def _from_below(self, message: Message) -> None:
        if "failure" in message:
            return self.fail(message["failure"])
        if "withdraw" in message:
            return self.withdraw(message["withdraw"])
        self.submit([Ballot(**decode(item)) for item in message["ballots"]], message["dropped"], message["reports"])

    def _flush(self) -> None:
        message = {
            "ballots": [*map(encode, self._ballots.values())],
            "dropped": self._dropped,
            "reports": self._reports,
        }
        self._ballots = {}
        self._dropped = []
        self._reports = []
        self._send([self._up], message)

    # At the root

    def _check_later(self) -> None:
        assert self._coordinator is not None
        delay = self._coordinator.next_check
        if delay is not None and (self._timer is None or self._timer.when() > self._loop.time() + delay):
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_later(delay, self._check)

    def _check(self) -> None:
        assert self._coordinator is not None
        self._timer = None
        self._coordinator.check()
        if self._coordinator.inquiring != self.inquiring:
            self._tell_all({})
        if not self._failed:
            self._check_later()

    def _answer(self, ranks: Collection[int], verdict: Verdict) -> None:
        if len(ranks) == self._size:
            self._tell_all({"verdict": encode(verdict)})
        else:
            self._from_above({"verdict": encode(verdict), "ranks": list(ranks)})

    def _tell_all(self, message: Message) -> None:
        assert self._coordinator is not None
        freed = self._dropped
        self._dropped = []
        self._from_above(message | {"freed": freed, "inquiring": self._coordinator.inquiring})

    # Down

    def _from_above(self, message: Message) -> None:
        """Handle a message from the parent. A verdict with no `ranks` is for all.

        The children get the message first, since this rank may exit as soon as it has its own verdict.
        """
        if "failure" in message:
            return self.fail(message["failure"])
        some = message.get("ranks")
        if some is None:
            self._send([self._links[child] for child in self._below], message)
        else:
            for child, below in self._below.items():
                if theirs := [rank for rank in some if rank in below]:
                    self._send([self._links[child]], message | {"ranks": theirs})
        self.inquiring = message.get("inquiring", self.inquiring)
        self._owner.on_freed(message.get("freed", []))
        if "verdict" in message:
            self._in_lockstep = message["verdict"]["lockstep"]
            self._unanswered -= self._size if some is None else len(some)
            if some is None or self._owner.rank in some:
                self._owner.on_verdict(Verdict(**decode(message["verdict"])))

    # Liveness

    @property
    def has_work(self) -> bool:
        """Say whether `beat` would do anything. Any thread may ask, so that an idle loop is left asleep."""
        return self._has_news() or bool(self._quiet() or self._silent())

    def beat(self, dropped: list[int], reports: list[Report]) -> None:
        """Pass on the news that has been waiting, and watch the neighbours. Any message serves as a heartbeat."""
        self.submit((), dropped, reports)
        if self._has_news():
            self._tell_all({}) if self._coordinator else self._flush()
        self._send(self._quiet(), {})
        for peer in self._silent():
            self.fail(f"rank {self._owner.names[peer]} stopped answering for {self._owner.timeout:g} s")

    def restart_watch(self) -> None:
        """Restart the watch on the neighbours for a new timeout, since their heartbeats were paced for the old one."""
        for link in self._links.values():
            link.heard = time.monotonic()

    def _has_news(self) -> bool:
        inquiry = self._coordinator is not None and self._coordinator.inquiring != self.inquiring
        return bool(self._ballots or self._dropped or self._reports or inquiry)

    def _quiet(self) -> list[_Link]:
        limit = time.monotonic() - min(_HEARTBEAT_SECONDS, self._owner.timeout / 10)
        return [link for link in self._links.values() if link.said < limit]

    def _silent(self) -> list[int]:
        limit = time.monotonic() - self._owner.timeout
        return [peer for peer, link in self._links.items() if link.heard < limit]

    def fail(self, reason: str) -> None:
        if not self._failed:
            self._send(self._links.values(), {"failure": reason})
            self._failed = True
            for link in self._links.values():
                if link.transport and not link.transport.is_closing():
                    self._loop.call_soon(_end_writing, link.transport)
            self._owner.on_failure(reason)

    async def close(self, reason: str, seconds: float) -> None:
        """Close the links, after giving the neighbours up to `seconds` to hear the last verdict and the `reason`."""
        self.fail(reason)
        deadline = time.monotonic() + seconds
        links = [link for link in self._links.values() if link.opening]
        await asyncio.gather(*(link.opening for link in links))
        while not all(link.closed for link in links) and time.monotonic() < deadline:
            await asyncio.sleep(0.002)
        for link in links:
            if not link.closed:
                link.transport.abort()
        await asyncio.sleep(0)

    def _send(self, links: Collection[_Link], message: Message) -> None:
        if links and not self._failed:
            line = json.dumps(message).encode() + b"\n"
            for link in links:
                link.send(line)


def _end_writing(transport: Any) -> None:
    try:
        transport.write_eof()
    except OSError:  # The neighbour has gone already.
        transport.abort()
