"""This module finds out whether all ranks are about to do the same, before any of them starts a collective."""

from __future__ import annotations

import functools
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
from zcompile.control.replay import Replay, ReplayState
from zcompile.control.wire import start_thread
from zcompile.control.write_phase import WritePhases
from zcompile.errors import RankMismatchError
from zcompile.interrupts import uninterrupted
from zcompile.profiling import logged
from zcompile.stopping import signals
from zcompile.timing import RANKS, timer, waiting

# A rank waits for silent peers about as long as going on alone would cost it, and at least this many seconds.
MIN_PATIENCE = 1.0
# A rank waits this long if its peers are expected to join the work, since they are probably just waiting for data.
STRAGGLER_PATIENCE = 30.0
_PEER_FETCH_BYTES_PER_SECOND = 200e6
_INTERRUPT_SKEW = 5.0  # One rank may get Ctrl-C this many seconds after another.


class Agreement:
    """This is one rank's side of every agreement.

    In each method, `key` identifies what the rank is about to do, and `what` describes that for error messages.
    There are three kinds of agreement:

    - `decide` is for a transfer in a forward or backward pass. It usually needs no message, as the pass is replayed.
    - `try_agree` is for any other operation that a rank can also do alone.
    - `barrier` is for an operation that all ranks must do together.
    """

    # All runtimes of a process share one order of collectives, so only the runtime that agreed last may have a pass
    # open.
    _latest: weakref.ref[Agreement] | None = None
    reconcile: Callable[[], None]  # All ranks call it after a barrier at which any of them `needs_reconciling`.
    needs_reconciling = False
    met_at = 0  # All ranks are known to have left the write phase with this number.
    _grad_enabled = False  # This says whether gradients were enabled when a model was last called.
    _compiled_at = -math.inf  # The compiler was last seen running at this time.
    _draining: threading.Thread | None = None

    def __init__(self, client: ControlClient, phases: WritePhases, comm: Communicator) -> None:
        self._client = client
        self._phases = phases
        self._comm = comm
        self.replay = Replay(comm)
        self.cleared: list[int] = []  # This rank has dropped these gradients since the last barrier.
        self._fallbacks = Fallbacks()
        self._kernel_loads = KernelLoads(comm.streams)
        self._shared_work: set[str] = set()  # These operations, outside training, last ran in lockstep.
        if len(client.names) > 1:
            compat.collective_hook.before_each_collective(leave_any_pass, _after_user_collective, _time_user_collective)
            if comm.device.type == "cuda":
                warn_of_one_queue()
            interrupts.watch(self)

    def note_call(self) -> None:
        """Note that the user calls a module or a graph, and whether gradients are enabled.

        zcompile's own code disables gradients, so that cannot be checked later.
        """
        self._client.active = True
        if not self._phases.off_training_thread:
            self._grad_enabled = torch.is_grad_enabled()
        elif torch.is_grad_enabled():
            self._phases.runs_models.trains = True

    @property
    def training(self) -> bool:
        return self._grad_enabled or compat.autograd.in_backward()

    def decide(
        self, key: Hashable, describe: Callable[[], tuple[str, int]], votes: Votes = NO_VOTES, training: bool = True
    ) -> Verdict:
        """Agree on the next transfers of a pass.

        `describe` returns `what` and the number of bytes to move. It is called only if the agreement is not replayed.

        In lockstep, the caller must report each collective that it starts to `replay.started`, and must be
        `uninterrupted` until it has done so.
        """
        if self._phases.current or self._phases.off_training_thread or not self._can_communicate():
            return self.try_agree(key, *describe(), votes, training)
        self._claim()
        self._client.active = True
        if (replayed := self.replay.take(key, votes)) is not None:
            return Verdict(True, replayed)
        return self.replay.ask(key, votes, functools.partial(self._try, key, *describe(), training))

    @uninterrupted
    def try_agree(
        self, key: Hashable, what: str, nbytes: int = 0, votes: Votes = NO_VOTES, training: bool = False
    ) -> Verdict:
        """Ask whether all ranks are about to run the same collectives. If they are not, the caller goes on alone.

        This rank waits longer for silent peers if the operation is part of `training`, or if the peers joined the same
        operation the last time.
        """
        if self._phases.current:
            return self.barrier(key, what, votes=votes)
        if self._client.failure:
            raise self._client.blame(what)
        if self._phases.off_training_thread or not self._can_communicate():
            return Verdict(False)
        self.end_pass()
        return self._try(key, what, nbytes, training, votes)

    def _try(self, key: Hashable, what: str, nbytes: int, training: bool, votes: Votes) -> Verdict:
        patience = min(MIN_PATIENCE + nbytes / _PEER_FETCH_BYTES_PER_SECOND, self._client.timeout / 2)
        ballot = Ballot([self._client.rank], digest(key), what, "try", patience, votes)
        ballot.behind = self.replay.state is ReplayState.DRAINED
        ballot.straggling = STRAGGLER_PATIENCE if training or what in self._shared_work else 0
        verdict = self._propose(ballot)
        if not verdict.lockstep:
            self._shared_work.discard(what)
            self._fallbacks.note(what, verdict.reason)
        elif not training:
            self._shared_work.add(what)
        return verdict

    @uninterrupted
    def barrier(
        self, key: object, what: str, need: Need = "must", votes: Votes = NO_VOTES, same_cleared: bool = True
    ) -> Verdict:
        """Wait for all ranks to reach `key`. With `same_cleared`, they must have cleared the same gradients."""
        self._phases.claim_thread()
        self.end_pass(barrier=True)
        if self.cleared:
            what += f", after clearing {len(self.cleared)} gradients"
        if interrupts.was_recent() or self.needs_reconciling:
            what += interrupts.REMARK * interrupts.was_recent()
            votes |= Votes.of(any={"interrupted": interrupts.was_recent(), "reconcile": self.needs_reconciling})
        if signals.known:
            votes |= Votes.of(union={"signals": signals.known.copy()})
        verdict = self._wait_at(digest((key, sorted(self.cleared)) if same_cleared else key), what, need, votes)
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
        if verdict.votes.any("signals"):
            signals.heard.update(verdict.votes.union("signals"))
            signals.known.update(signals.heard)
        if verdict.votes.any("reconcile"):
            self.needs_reconciling = False
            self.reconcile()
        return verdict

    def _wait_at(self, key: str, what: str, need: Need, votes: Votes) -> Verdict:
        """Vote at a barrier, and return the verdict.

        If the barrier fails because a peer got Ctrl-C, retry for a few seconds, since this rank should get it too.
        """
        deadline = time.monotonic() + _INTERRUPT_SKEW
        while True:
            ballot = Ballot([self._client.rank], key, what, need, MIN_PATIENCE, votes, straggling=STRAGGLER_PATIENCE)
            verdict = self._propose(ballot)
            if verdict.error and not self._phases.is_open:
                interrupts.raise_pending()
            is_early = verdict.error and interrupts.REMARK in verdict.reason and time.monotonic() < deadline
            if verdict.error != "withdrawn" and not is_early:
                return verdict
            time.sleep(0.02)

    def all_equal(self, value: object, what: str) -> bool:
        """Wait for all ranks, and say whether `value` is the same on all."""
        return self.barrier(("compare", what), what, votes=Votes.of(same={"value": value})).votes.same("value")

    def any_rank(self, condition: bool, key: object, what: str) -> bool:
        """Wait for all ranks, and say whether `condition` holds on any."""
        return self.barrier(key, what, votes=Votes.of(any={"condition": condition})).votes.any("condition")

    def _propose(self, ballot: Ballot) -> Verdict:
        if self._comm.topology.size == 1:
            return self._client.propose_alone(ballot)
        with logged("agreement"), waiting(RANKS):
            if len(self._client.names) == 1:  # On torch's fake process group, the other ranks do not exist.
                return self._client.propose_alone(ballot)
            if self._comm.device.type == "cuda":
                started = compat.distributed.collectives_started("cuda:nccl")
                ballot.started = {f"{count} {group}": [self._client.rank] for group, count in started.items()}
            return self._client.propose(ballot)

    def next_step(self) -> None:
        self._fallbacks.next_step()
        self._kernel_loads.next_step()

    def on_interrupt(self) -> bool:
        """Stop waiting for the other ranks after Ctrl-C.

        If this rank is in a write phase, which must finish, keep waiting and return True.
        """
        if not (is_writing := self._phases.current is not None):
            self._client.withdraw()
        return is_writing

    # Keeping the promise of a replayed schedule

    @uninterrupted
    def end_pass(self, barrier: bool = False) -> None:
        self._claim()
        if self._can_communicate():
            self.replay.end_pass(barrier)

    @uninterrupted
    def before_user_collective(self) -> None:
        if not self._phases.off_training_thread and self._can_communicate():
            self.replay.before_user_collective()

    def _claim(self) -> None:
        if not Agreement._latest or Agreement._latest() is not self:
            leave_any_pass()
            Agreement._latest = weakref.ref(self)

    def _can_communicate(self) -> bool:
        if self._client.failure:
            return False
        if not (usable := self._comm.dp_group.usable()) and self.replay.owes:
            self._client.abort(f"rank {self._client.name} destroyed its process group in mid-pass")
        return usable

    def on_heartbeat(self) -> None:
        """Drain the replayed schedule if this rank has made no progress on it for a long time.

        The training thread may be blocked on peers that are themselves waiting for the schedule's next collective.
        """
        if compat.dynamo.compiler_is_busy():
            self._compiled_at = time.monotonic()
        # A rank that compiles will go on by itself. Draining would leave it to fetch the rest of its pass over TCP.
        longest = self._client.timeout / 2
        usual = min(STRAGGLER_PATIENCE, longest)
        patience = longest if time.monotonic() - self._compiled_at < usual else usual
        if self.replay.is_overdue(patience) and not (self._draining and self._draining.is_alive()):
            self._draining = start_thread("drain", self._drain, patience)

    def _drain(self, patience: float) -> None:
        try:
            if self._can_communicate():
                self.replay.drain_if_overdue(patience)
        except Exception as error:  # The training thread raises it, at its next agreement.
            self._client.abort(f"rank {self._client.name} could not finish a pass: {error}")


def leave_any_pass() -> None:
    """Leave the open pass, whichever runtime it belongs to.

    Call this before this rank starts a collective or waits for its peers by any means other than that runtime.
    """
    if agreement := _latest_agreement():
        agreement.before_user_collective()


def _after_user_collective(name: str, tensor: torch.Tensor) -> None:
    if agreement := _latest_agreement():
        agreement._kernel_loads.after_collective(name, tensor)


def _time_user_collective() -> waiting | None:
    return waiting(RANKS) if timer.is_timing else None


def _latest_agreement() -> Agreement | None:
    return Agreement._latest() if Agreement._latest and not compat.dynamo.inside_dynamo() else None
