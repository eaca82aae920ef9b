"""Ranks that work on files together: each step succeeds on all of them, or raises on all."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from torch import nn

from zcompile.comm.rendezvous import Meeting
from zcompile.errors import CheckpointError, PeerError, ShardingError
from zcompile.runtime.context import Team
from zcompile.tensor.subclass import weight_of


def team_of(model: nn.Module) -> Team | None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, not {type(model).__name__}.")
    teams = {weight.team for param in model.parameters() if (weight := weight_of(param))}
    if len(teams) > 1:
        raise ShardingError(f"Parts of {type(model).__name__} are sharded over different meshes. Pass each by itself.")
    return teams.pop() if teams else None


def crew_team(model: nn.Module) -> Team | None:
    """All the ranks that hold any of `model`."""
    anchors = (weight.model.everyone for param in model.parameters() if (weight := weight_of(param)))
    return next((anchor.team for anchor in anchors if anchor), team_of(model))


class Crew:
    """It talks through torch's store, so it may go on in a thread beside training. With no team, it is one process."""

    def __init__(self, team: Team | None, what: str, flags: int = 0) -> None:
        self.team, self._what, self._topics = team, what, itertools.count()
        self.rank, self.world = (team.link.rank, len(team.link.names)) if team else (0, 1)
        self.flags = team.meet(what, what, flags=flags).flags if team else flags
        self._meeting = Meeting(tuple(team.link.names), self.rank, team.link.timeout) if team else None

    def each(self, work: Callable[[], Any]) -> list[Any]:
        """Run `work` on every rank, and return all their results, which must suit JSON."""
        try:
            outcome, fault = {"result": work()}, None
        except Exception as error:
            outcome, fault = {"fault": _describe(error)}, error
        meeting = self._meeting
        outcomes = meeting.share(str(next(self._topics)), outcome, self._require_peers) if meeting else [outcome]
        for rank, known in enumerate(outcomes):
            if "fault" in known:
                some = meeting and not all("fault" in other for other in outcomes)
                where = f" on rank {meeting.members[rank]}" if meeting and some else ""
                raise CheckpointError(f"{self._what.capitalize()} failed{where}: {known['fault']}") from fault
        return [known["result"] for known in outcomes]

    def first(self, work: Callable[[], Any]) -> Any:
        return self.each(work if self.rank == 0 else lambda: None)[0]

    def _require_peers(self) -> None:
        """A slow disk is waited for as long as its rank lives."""
        assert self.team is not None
        link = self.team.link
        if link.failure:
            raise PeerError(f"Rank {link.names[self.rank]} was {self._what}, but {link.failure}.")


def _describe(error: BaseException) -> str:
    """torch's writer hides a full disk behind an error of its own."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError | ShardingError):
        cause = cause.__cause__ or cause.__context__
    return str(cause) if cause is not None else f"{type(error).__name__}: {error}"
