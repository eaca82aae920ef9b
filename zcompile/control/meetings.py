"""A *meeting* is an agreement among a few ranks, before a collective that only they run.

The coordinator serves the whole job, so a small group meets at its own first rank, the *host*, over connections of its
own. Each member gives a *tag* that says what it is about to do. A *round* of a meeting ends in one of two ways:

- All members have come. Each learns whether the tags are equal.
- A member is found to be *stuck*: it waits for the others somewhere else, or has left their pass by an exception.

A member that has waited for a while asks the missing members where they are. Their serving threads answer, whatever
their training threads are doing.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from zcompile import compat
from zcompile.control.client import ControlClient, collectives_started
from zcompile.control.wire import Connection, Message
from zcompile.errors import ranks

_INQUIRE_SECONDS = 0.5


class Attendance(NamedTuple):
    """This is what one member brings to a round."""

    tag: Any  # The tag must be serializable as JSON.
    what: str
    starts_pass: bool = False
    raised: str = ""  # It names the exception by which the member left its last pass.


class Outcome(NamedTuple):
    number: int  # It is the round's number, which is the same on all members.
    differing: dict[int, Attendance]  # This has every member's attendance if the tags differ, and is otherwise empty.
    stuck: str = ""  # It says what a member that will not come is doing.
    raised: str = ""  # It names the exception, if that is why the member will not come.


@dataclass
class _Room:
    """This is the host's record of one group."""

    rounds: int = 0
    present: dict[int, Sequence[Any]] = field(default_factory=dict)
    outcomes: dict[int, Message] = field(default_factory=dict)  # The members have yet to collect these outcomes.


class Meetings:
    def __init__(self, client: ControlClient) -> None:
        self._client = client
        self._rooms: dict[int, _Room] = {}  # The key is the group's size.
        self._changed = threading.Condition()
        self._lines: dict[int, Connection] = {}  # It has a connection to each host.
        self._raised = ""
        self._started_before_pass: dict[str, int] = {}
        client.handlers.update(meet=self._serve_member, whereabouts=self._serve_whereabouts)

    def note_exception(self, name: str) -> None:
        """Note that this rank has left a pass by an exception, while its group may still be waiting for it there."""
        self._raised = self._raised or name

    def meet(self, members: range, tag: Any, what: str, starts_pass: bool = False) -> Outcome:
        if len(self._client.names) == 1:  # On torch's fake group the others do not exist.
            return Outcome(0, {})
        mine = Attendance(tag, what, starts_pass, self._raised)
        self._raised = ""
        reply = self._ask_host(members, {"attendance": mine}, what)
        since = time.monotonic()
        suspected: Message | None = None
        while "missing" in reply:
            news = self._whereabouts(reply["missing"], what) if reply["inquires"] else {}
            if any(status["compiling"] for status in news.values()):
                since = time.monotonic()
            if reply["inquires"] and time.monotonic() - since > self._client.timeout:
                self._client.abort(f"{self._named(news)} did not arrive within {self._client.timeout:g} s ({what})")
                raise self._client.blame(what)
            # A peer may only look stuck because its verdict is still on its way, so it must look stuck twice in a row.
            stuck = self._find_stuck(news, mine)
            reply = self._ask_host(members, {"stuck": stuck if stuck == suspected else None}, what)
            suspected = stuck
        if starts_pass:
            self._started_before_pass = collectives_started()
        differing = {int(rank): Attendance(*theirs) for rank, theirs in reply.pop("differing", {}).items()}
        return Outcome(differing=differing, **reply)

    def _ask_host(self, members: range, message: Message, what: str) -> Message:
        host = members[0]
        message = message | {"kind": "meet", "rank": self._client.rank, "members": [host, len(members)]}
        if self._client.failure:
            raise self._client.blame(what)
        if host == self._client.rank:
            return self._attend(message)
        try:
            if host not in self._lines:
                self._lines[host] = self._client.open_line(host)
            self._lines[host].send(message)
            return self._lines[host].receive()
        except OSError as error:
            raise self._client.blame(what, host) from error

    # Finding a member that will not come

    def _whereabouts(self, missing: list[int], what: str) -> dict[int, Message]:
        try:
            return {rank: self._client.request(rank, {"kind": "whereabouts"}, [], []) for rank in missing}
        except OSError as error:
            raise self._client.blame(what) from error

    def _serve_whereabouts(self, connection: Connection, request: Message) -> None:
        status = {
            "barrier": self._client.barrier,
            "compiling": compat.dynamo.compiler_is_busy(),
            "raised": self._raised,
        }
        connection.send(status | {"started": self._started_in_pass()})

    def _started_in_pass(self) -> dict[str, int]:
        before = self._started_before_pass
        return {group: count - before[group] for group, count in collectives_started().items() if group in before}

    def _find_stuck(self, news: dict[int, Message], mine: Attendance) -> Message | None:
        started = self._started_in_pass()
        for rank, status in news.items():
            raised = "" if mine.starts_pass or mine.raised else status["raised"]
            if raised:
                doing = f"has left that pass with {raised}"
            elif status["barrier"]:
                doing = f"waits for all ranks at {status['barrier']}"
            elif any(count > started.get(group, count) for group, count in status["started"].items()):
                doing = "has gone on to a collective of the script's own"
            else:
                continue
            return {"stuck": f"{self._named([rank])} {doing}", "raised": raised}
        return None

    def _named(self, some: Any) -> str:
        return ranks(self._client.names[rank] for rank in some)

    # At the host

    def _serve_member(self, connection: Connection, request: Message) -> None:
        connection.send(self._attend(request))

    def _attend(self, request: Message) -> Message:
        """Return the round's outcome, or the missing members if the round has not ended after a short wait."""
        rank = request["rank"]
        (first, size) = request["members"]
        with self._changed:
            room = self._rooms.setdefault(size, _Room())
            if "attendance" in request:
                room.present[rank] = request["attendance"]
            if len(room.present) == size:
                tags = [tag for tag, *_ in room.present.values()]
                self._end_round(room, {} if tags.count(tags[0]) == size else {"differing": dict(room.present)})
            elif request.get("stuck") and rank in room.present:
                self._end_round(room, request["stuck"])
            self._changed.wait_for(lambda: rank in room.outcomes, _INQUIRE_SECONDS)
            if rank in room.outcomes:
                return room.outcomes.pop(rank)
            missing = [member for member in range(first, first + size) if member not in room.present]
            return {"missing": missing, "inquires": rank == min(room.present)}

    def _end_round(self, room: _Room, outcome: Message) -> None:
        room.rounds += 1
        room.outcomes |= {rank: outcome | {"number": room.rounds} for rank in room.present}
        room.present.clear()
        self._changed.notify_all()
