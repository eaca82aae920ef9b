"""This module lets ranks work on files together, so that each step succeeds on all of them or raises on all."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from torch import nn

from zcompile import interrupts
from zcompile.comm.rendezvous import Rendezvous
from zcompile.control.ballots import NO_VOTES, Votes
from zcompile.errors import CheckpointError, PeerError, ShardingError
from zcompile.interrupts import uninterrupted
from zcompile.runtime.context import Runtime, runtime_of
from zcompile.tensor.subclass import weight_of


def runtime_of_model(model: nn.Module) -> Runtime | None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, not {type(model).__name__}.")
    runtimes = {runtime_of(weight) for param in model.parameters() if (weight := weight_of(param))}
    if len(runtimes) > 1:
        raise ShardingError(f"Parts of {type(model).__name__} are sharded over different meshes. Pass each by itself.")
    return runtimes.pop() if runtimes else None


def checkpoint_runtime(model: nn.Module) -> Runtime | None:
    """Return the runtime that spans all ranks that hold a part of `model`."""
    keepalives = (weight.model.mesh_keepalive for param in model.parameters() if (weight := weight_of(param)))
    return next((runtime_of(keepalive) for keepalive in keepalives if keepalive), runtime_of_model(model))


class CheckpointGroup:
    """This class runs the steps of a save or a load on all ranks of `runtime`.

    It communicates through torch's store, so it can run in a thread beside training. With no runtime, the group
    consists of this process alone.
    """

    def __init__(self, runtime: Runtime | None, what: str, votes: Votes = NO_VOTES) -> None:
        self.runtime = runtime
        self._what = what
        self._topics = itertools.count()
        self.rank, self.world = (runtime.client.rank, len(runtime.client.names)) if runtime else (0, 1)
        self.votes = _meet(runtime, what, votes) if runtime else votes
        self._rendezvous = (
            Rendezvous(tuple(runtime.client.names), self.rank, runtime.client.timeout) if runtime else None
        )

    @uninterrupted
    def each(self, work: Callable[[], Any]) -> list[Any]:
        """Run `work` on every rank, and return all their results, which must be serializable as JSON.

        If `work` raises on any rank, raise a `CheckpointError` on all ranks.
        """
        try:
            outcome = {"result": work()}
            fault = None
        except Exception as error:
            outcome = {"fault": _describe(error)}
            fault = error
        rendezvous = self._rendezvous
        outcomes = (
            rendezvous.all_gather_object(str(next(self._topics)), outcome, self._require_peers)
            if rendezvous
            else [outcome]
        )
        for rank, known in enumerate(outcomes):
            if "fault" in known:
                some = rendezvous and not all("fault" in other for other in outcomes)
                where = f" on rank {rendezvous.members[rank]}" if rendezvous and some else ""
                raise CheckpointError(f"{self._what.capitalize()} failed{where}: {known['fault']}") from fault
        return [known["result"] for known in outcomes]

    def first(self, work: Callable[[], Any]) -> Any:
        return self.each(work if self.rank == 0 else lambda: None)[0]

    def _require_peers(self) -> None:
        """Raise if a peer has died. A rank with a slow disk is waited for as long as it lives."""
        assert self.runtime is not None
        client = self.runtime.client
        if client.failure:
            raise PeerError(f"Rank {client.names[self.rank]} was {self._what}, but {client.failure}.")


@uninterrupted
def _meet(runtime: Runtime, what: str, votes: Votes) -> Votes:
    """Wait for all ranks, and return their combined votes.

    Ctrl-C may have stopped the ranks in different parts of a step, so after an interrupt they also run a gradient sync.
    """
    runtime.checks.finish()  # No file may hold weights that a failed check has spoiled.
    # A peer that got further may be waiting at a gradient sync.
    if interrupts.was_recent() and not runtime.has_new_grads:
        runtime.sync_grads(what)
    votes = runtime.agreement.barrier(what, what, votes=votes, same_cleared=False).votes
    if votes.any("interrupted"):
        runtime.sync_grads(what)
    return votes


def _describe(error: BaseException) -> str:
    """Return the cause of `error` as text. torch's writer hides a full disk behind a different error."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError | ShardingError):
        cause = cause.__cause__ or cause.__context__
    return str(cause) if cause is not None else f"{type(error).__name__}: {error}"
