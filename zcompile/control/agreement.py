"""Finds out whether all ranks are about to do the same, before any of them starts a collective."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Literal

import torch

from zcompile import compat
from zcompile.comm.communicator import Communicator
from zcompile.control.client import ControlClient
from zcompile.control.coordinator import Proposal, Verdict
from zcompile.control.fallbacks import Fallbacks
from zcompile.control.write_phase import WritePhases
from zcompile.errors import RankMismatchError
from zcompile.profiling import logged

# A rank waits for silent peers about as long as going alone would cost it.
MIN_PATIENCE = 1.0
# Or this long, for work that they are expected to join: they are probably just waiting for data.
STRAGGLER_PATIENCE = 30.0
_ONE_SIDED_BYTES_PER_SECOND = 200e6
VOTE_BITS = 128


class Agreement:
    """A `key` stands for what a rank is about to do, and `what` says it in words. Ranks' `flags` are or-ed together."""

    def __init__(self, client: ControlClient, phases: WritePhases, comm: Communicator) -> None:
        self._client, self._phases, self._comm = client, phases, comm
        self.fallbacks = Fallbacks()
        self.unfinished: Callable[[], None] | None = None  # starts what an interrupted graph still owes its peers
        self.cleared: list[int] = []  # the gradients dropped since the last barrier
        self._grad_enabled = False  # when a model was last called
        self._shared_work: set[str] = set()  # what last ran in lockstep, outside training

    def note_call(self) -> None:
        """The user's code calls a module or a graph. Our own code runs with gradients off, and so cannot tell later."""
        if not self._phases.off_training_thread:
            self._grad_enabled = torch.is_grad_enabled()

    @property
    def training(self) -> bool:
        return self._grad_enabled or compat.backward_id() is not None

    def try_agree(self, key: object, what: str, nbytes: int = 0, flags: int = 0, training: bool = False) -> Verdict:
        """Ask whether all ranks are about to run the collectives that `key` stands for. If not, go one-sided.

        Silent peers are expected to come if this is part of `training`, or if they came the last time.
        """
        if self._phases.current:
            return self.barrier(key, what, flags=flags)
        if self._phases.off_training_thread or not self._comm.dp_group.usable():
            return Verdict(False)
        patience = min(MIN_PATIENCE + nbytes / _ONE_SIDED_BYTES_PER_SECOND, self._client.timeout / 2)
        straggling = STRAGGLER_PATIENCE if training or what in self._shared_work else 0
        verdict = self._propose(Proposal(_digest(key), what, "try", patience, flags, straggling=straggling))
        if not verdict.lockstep:
            self._shared_work.discard(what)
            self.fallbacks.note(what, verdict.reason)
        elif not training:
            self._shared_work.add(what)
        return verdict

    def barrier(self, key: object, what: str, need: Literal["must", "ask"] = "must", flags: int = 0) -> Verdict:
        """Wait for all ranks to arrive at `key`, having cleared the same gradients."""
        self._phases.claim_thread()
        if self.cleared:
            what += f", after clearing {len(self.cleared)} gradients"
        verdict = self._propose(Proposal(_digest((key, sorted(self.cleared))), what, need, flags=flags))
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
                "Look for code that runs on some ranks only."
            )
        if verdict.lockstep:
            self.cleared.clear()
        return verdict

    def all_equal(self, value: object, what: str) -> bool:
        """Whether `value` is the same on all ranks. This is a barrier too."""
        return unanimous(self.barrier(("compare", what), what, flags=vote(value)).flags)

    def _propose(self, proposal: Proposal) -> Verdict:
        if self.unfinished:
            self.unfinished()
        if len(self._client.names) == 1:
            return Verdict(True, proposal.flags)
        with logged("agreement"):
            if self._comm.device.type == "cuda":
                proposal.started = compat.collectives_started("cuda:nccl")
            return self._client.propose(proposal)


def vote(value: object) -> int:
    """Flags whose union over the ranks is `unanimous` if all gave the same value: no bit is both set and clear."""
    bits = int(_digest(value), 16) % 2**64
    return bits << 64 | ~bits % 2**64


def unanimous(union: int) -> bool:
    return not union >> 64 & union % 2**64


def _digest(key: object) -> str:
    return hashlib.blake2b(repr(key).encode(), digest_size=12).hexdigest()
