"""Finds out whether all ranks are about to do the same, before any of them starts a collective."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Callable, Hashable

import torch

from zcompile import compat, interrupts
from zcompile.comm.communicator import Communicator
from zcompile.control.ballots import NO_VOTES, Ballot, Need, Verdict, Votes, digest
from zcompile.control.client import ControlClient
from zcompile.control.fallbacks import Fallbacks
from zcompile.control.kernel_loads import KernelLoads, warn_of_one_queue
from zcompile.control.replay import Replay
from zcompile.control.wire import start_thread
from zcompile.control.write_phase import WritePhases
from zcompile.errors import RankMismatchError
from zcompile.interrupts import uninterrupted
from zcompile.profiling import logged

# A rank waits for silent peers about as long as going alone would cost it.
MIN_PATIENCE = 1.0
# Or this long, for work that they are expected to join: they are probably just waiting for data.
STRAGGLER_PATIENCE = 30.0
_PEER_FETCH_BYTES_PER_SECOND = 200e6


class Agreement:
    """A `key` stands for what a rank is about to do, and `what` says it in words. Ranks' `flags` are or-ed together."""

    # The order of collectives is the whole process's, so only the runtime that agreed last may have a pass open.
    _latest: weakref.ref[Agreement] | None = None
    reconcile: Callable[[], None]  # all ranks call it after a barrier at which any was `needs_reconciling`

    def __init__(self, client: ControlClient, phases: WritePhases, comm: Communicator) -> None:
        self._client, self._phases, self._comm = client, phases, comm
        self.fallbacks, self.replay = Fallbacks(), Replay(comm.streams, comm.compute)
        self.kernel_loads = KernelLoads(comm.streams)
        self.cleared: list[int] = []  # the gradients dropped since the last barrier
        self.needs_reconciling = False
        self.met_at = 0  # All ranks are known to have left the write phase with this number.
        self._grad_enabled = False  # when a model was last called
        self._shared_work: set[str] = set()  # what last ran in lockstep, outside training
        self._compiled_at = -math.inf  # when the compiler was last seen running
        self._draining: threading.Thread | None = None
        if len(client.names) > 1:
            compat.collective_hook.before_each_collective(leave_any_pass, _after_users_collective)
            if comm.device.type == "cuda":
                warn_of_one_queue()
            interrupts.watch(self)

    def note_call(self) -> None:
        """The user's code calls a module or a graph. Our own code runs with gradients off, and so cannot tell later."""
        self._client.active = True
        if not self._phases.off_training_thread:
            self._grad_enabled = torch.is_grad_enabled()
        elif torch.is_grad_enabled():
            self._phases.runs_models.trains = True

    @property
    def training(self) -> bool:
        return self._grad_enabled or compat.autograd.in_backward()

    def replayed(self, key: Hashable, votes: Votes = NO_VOTES) -> Verdict | None:
        """The verdict on a step of a pass, if the lease has it. If not, call `try_agree` with `in_pass`."""
        if self._phases.current or self._phases.off_training_thread or not self._can_communicate():
            return None
        self._claim()
        self._client.active = True
        union = self.replay.take(key, votes)
        return None if union is None else Verdict(True, union)

    @uninterrupted
    def try_agree(
        self,
        key: Hashable,
        what: str,
        nbytes: int = 0,
        votes: Votes = NO_VOTES,
        training: bool = False,
        in_pass: bool = False,
    ) -> Verdict:
        """Ask whether all ranks are about to run the collectives that `key` stands for. If not, go one-sided.

        Silent peers are expected to come if this is part of `training`, or if they came the last time. The caller
        tells the lease of each collective that it starts `in_pass`.
        """
        if self._phases.current:
            return self.barrier(key, what, votes=votes)
        if self._client.failure:
            raise self._client.blame(what)
        if self._phases.off_training_thread or not self._can_communicate():
            return Verdict(False)
        if in_pass:
            votes |= self.replay.offer(key)
        else:
            self.end_pass()
        patience = min(MIN_PATIENCE + nbytes / _PEER_FETCH_BYTES_PER_SECOND, self._client.timeout / 2)
        ballot = Ballot([self._client.rank], digest(key), what, "try", patience, votes, behind=self.replay.behind)
        ballot.straggling = STRAGGLER_PATIENCE if training or what in self._shared_work else 0
        verdict = self._propose(ballot)
        if in_pass:
            alike, verdict.votes = verdict.votes.same("schedule"), verdict.votes.without("schedule")
            self.replay.note(key, verdict.votes if verdict.lockstep else None, alike)
        if not verdict.lockstep:
            self._shared_work.discard(what)
            self.fallbacks.note(what, verdict.reason)
        elif not training:
            self._shared_work.add(what)
        return verdict

    @uninterrupted
    def barrier(
        self, key: object, what: str, need: Need = "must", votes: Votes = NO_VOTES, same_cleared: bool = True
    ) -> Verdict:
        """Wait for all ranks to arrive at `key`, by default having cleared the same gradients."""
        self._phases.claim_thread()
        self.end_pass(barrier=True)
        if self.cleared:
            what += f", after clearing {len(self.cleared)} gradients"
        key = digest((key, sorted(self.cleared)) if same_cleared else key)
        what, since = what + interrupts.REMARK * interrupts.was_recent(), time.monotonic()
        votes |= Votes.of(any={"interrupted": interrupts.was_recent(), "reconcile": self.needs_reconciling})
        while True:
            ballot = Ballot([self._client.rank], key, what, need, MIN_PATIENCE, votes, straggling=STRAGGLER_PATIENCE)
            verdict = self._propose(ballot)
            if not (verdict.error and self._should_retry(verdict, since)):
                break
        if verdict.error == "order":
            raise RankMismatchError(
                f"The ranks start collectives in different orders: {verdict.reason} before a collective that other "
                "ranks have started already, which would hang on NCCL. Reading .grad after a backward pass, writing "
                "a parameter and stepping all wait for every rank, so do those at the same point on all of them, "
                "either before your own collective or after it."
            )
        if verdict.error:
            raise RankMismatchError(
                f"The ranks are at different operations ({verdict.reason}). All ranks must write parameters, "
                "read and clear gradients after a backward pass, and step optimizers together and in the same order. "
                "Look for code that runs on some ranks only, such as a zero_grad() after running out of memory."
            )
        if verdict.lockstep and same_cleared:
            self.cleared.clear()
        if verdict.votes.any("reconcile"):
            self.needs_reconciling = False
            self.reconcile()
        return verdict

    def _should_retry(self, verdict: Verdict, since: float) -> bool:
        if not self._phases.is_open:
            interrupts.raise_pending()
        if verdict.error != "withdrawn" and not (interrupts.REMARK in verdict.reason and time.monotonic() - since < 5):
            return False
        time.sleep(0.02)
        return True

    def all_equal(self, value: object, what: str) -> bool:
        """Whether `value` is the same on all ranks. This is a barrier too."""
        return self.barrier(("compare", what), what, votes=Votes.of(same={"value": value})).votes.same("value")

    def any_rank(self, condition: bool, key: object, what: str) -> bool:
        return self.barrier(key, what, votes=Votes.of(any={"condition": condition})).votes.any("condition")

    def _propose(self, ballot: Ballot) -> Verdict:
        if self._comm.topology.size == 1:
            self._client.free_alone()
            return Verdict(True, ballot.votes)
        with logged("agreement"):
            if len(self._client.names) == 1:  # on torch's fake group
                self._client.free_alone()
                return Verdict(True, ballot.votes)
            if self._comm.device.type == "cuda":
                started = compat.distributed.collectives_started("cuda:nccl")
                ballot.started = {f"{count} {group}": [self._client.rank] for group, count in started.items()}
            return self._client.propose(ballot)

    def next_step(self) -> None:
        self.fallbacks.next_step()
        self.kernel_loads.next_step()

    def on_interrupt(self) -> bool:
        """Stop waiting for the other ranks. True if this rank is in a write phase, which it must finish."""
        if self._phases.current:
            return True
        self._client.withdraw()
        return False

    # Keeping the lease's promise

    @uninterrupted
    def end_pass(self, barrier: bool = False) -> None:
        self._claim()
        if self._can_communicate():
            self.replay.end_pass(barrier)

    def _claim(self) -> None:
        if not Agreement._latest or Agreement._latest() is not self:
            leave_any_pass()
            Agreement._latest = weakref.ref(self)

    def _can_communicate(self) -> bool:
        if self._client.failure:
            return False
        if not (usable := self._comm.dp_group.usable()) and self.replay.owes:
            self._client.abort(f"rank {self._client.names[self._client.rank]} destroyed its process group in mid-pass")
        return usable

    def tend(self) -> None:
        """On the heartbeat's thread: this rank may be blocked, unseen, on peers that are waiting for it."""
        longest = self._client.timeout / 2
        if compat.dynamo.compiler_is_busy():
            self._compiled_at = time.monotonic()
        # A rank that compiles will go on by itself. Settling would leave it to fetch the rest of its pass over TCP.
        usual = min(STRAGGLER_PATIENCE, longest)
        patience = longest if time.monotonic() - self._compiled_at < usual else usual
        if self.replay.overdue(patience) and not (self._draining and self._draining.is_alive()):
            self._draining = start_thread("drain", self._drain, patience)

    def _drain(self, patience: float) -> None:
        try:
            if self._can_communicate():
                self.replay.drain_if_idle(patience)
        except Exception as error:  # the thread that trains raises it, at its next agreement
            self._client.abort(f"rank {self._client.names[self._client.rank]} could not finish a pass: {error}")

    @uninterrupted
    def before_foreign_collective(self) -> None:
        if not self._phases.off_training_thread and self._can_communicate():
            self.replay.before_foreign_collective()


def leave_any_pass() -> None:
    """Before this rank starts a collective, or waits for peers, outside the runtime that may hold a lease."""
    if Agreement._latest and (agreement := Agreement._latest()) and not compat.dynamo.inside_dynamo():
        agreement.before_foreign_collective()


def _after_users_collective(name: str, tensor: torch.Tensor) -> None:
    agreement = Agreement._latest() if Agreement._latest else None
    if agreement and not compat.dynamo.inside_dynamo():
        agreement.kernel_loads.after_collective(name, tensor)
