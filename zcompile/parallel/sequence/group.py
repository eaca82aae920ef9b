"""This module defines the group of ranks that split one batch.

Before each of their collectives, the group's ranks hold a meeting (`control/meetings.py`) to check that all are about
to run the same collective. The runtime treats these collectives like a user's own: only the group takes part, so each
collective ends any replayed schedule.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.topology import neighbours
from zcompile.control.agreement import leave_any_pass
from zcompile.control.ballots import Votes, digest
from zcompile.control.fingerprints import as_numbers, fingerprint
from zcompile.control.meetings import Attendance, Outcome
from zcompile.errors import RankMismatchError, ranks
from zcompile.interrupts import uninterrupted
from zcompile.parallel.sequence.escapes import SlicedNodes
from zcompile.profiling import logged
from zcompile.runtime.context import runtime_of
from zcompile.runtime.state import ModelState

_NAMED = ("input_ids", "inputs_embeds", "labels", "attention_mask", "position_ids")
# Autograd's engine does not tell a callback which exception ended a backward pass, so this text stands for any.
_IN_BACKWARD = "an exception in its backward pass"


class PeerOutOfMemoryError(RankMismatchError, torch.OutOfMemoryError):
    """This error says that another rank of the group ran out of memory, so that all ranks skip the step."""


class Group:
    """A `Group` is the ranks that split one batch. All ranks create theirs together."""

    def __init__(self, model: ModelState) -> None:
        self.model = model
        self.size = model.options.sequence_parallel
        comm = model.comm
        self.index, self.rank = divmod(comm.topology.rank, self.size)
        self.rank_tensor = torch.tensor(self.rank, device=comm.device)
        self.sliced_nodes = SlicedNodes()
        self._members = neighbours(comm.topology.rank, self.size)
        self._transport = comm.dp_group.among(self._members, "sequence")  # Exchanges must not queue behind prefetches.
        self._watched_backward: int | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Group:
        return self

    def __reduce__(self) -> Any:
        """Pickle nothing, because a pickled model does not split sequences."""
        return tuple, ()

    @uninterrupted
    def run(self, collective: str, number: int, step: str, full: Tensor, *buffers: Any) -> None:
        """Run one collective of the call `number`, on the compute stream, which needs the result next."""
        self.watch_backward()
        what = f"{step} of call {number}"
        outcome = self._meet([what, collective, str(full.dtype), *full.shape], what)
        if outcome.differing or outcome.stuck:
            raise self._mismatch(outcome, what)
        with logged("sequence", full.nbytes):
            finish = getattr(self._transport, collective)(*buffers)
            self.model.comm.complete(finish, "splitting a sequence, which a group's ranks must do together")

    def watch_backward(self) -> None:
        """Arrange to tell the group if this backward pass fails. This takes effect once in each pass."""
        backward = compat.autograd.backward_id()
        if backward in (None, self._watched_backward):
            return
        self._watched_backward = backward
        meetings = runtime_of(self.model).meetings
        finished = list[bool]()
        compat.autograd.after_backward(lambda: finished.append(True))
        compat.autograd.when_backward_ends(lambda: None if finished else meetings.note_exception(_IN_BACKWARD))
        self.sliced_nodes.refuse_other_gradients()

    def _meet(self, tag: list[Any], what: str, starts_pass: bool = False) -> Outcome:
        leave_any_pass()
        with logged("meeting"):
            return runtime_of(self.model).meetings.meet(self._members, tag, what, starts_pass)

    def _mismatch(self, outcome: Outcome, what: str) -> RankMismatchError:
        by_work: dict[str, list[int]] = {}
        for rank, attendance in sorted(outcome.differing.items()):
            by_work.setdefault(attendance.what, []).append(rank)
        found = "; ".join(f"{self._named(some)}: {work}" for work, some in by_work.items())
        raised = {outcome.raised, *(theirs.raised for theirs in outcome.differing.values() if theirs.starts_pass)}
        kind = PeerOutOfMemoryError if raised & {"OutOfMemoryError", _IN_BACKWARD} else RankMismatchError
        return kind(
            f"With sequence_parallel={self.size}, {self._named(self._members)} must run the same forward and backward "
            f"passes in the same order, but they differ ({found or f'this rank is at {what}, and {outcome.stuck}'})."
        )

    def _named(self, members: Any) -> str:
        names = runtime_of(self.model).client.names
        return ranks(names[rank] for rank in members)

    # The start of a pass

    def shares(self, marks: list[int]) -> bool | None:
        """Say whether the group's ranks have the same batch, or return None if the ranks are not in lockstep.

        A rank may call this alone.
        """
        name = f"batch of group {self.index}"
        agreement = runtime_of(self.model).agreement
        training = torch.is_grad_enabled()
        what = "splitting a sequence in evaluation mode"
        verdict = agreement.try_agree("split", what, 0, Votes.of(same={name: marks}), training)
        return verdict.votes.same(name) if verdict.lockstep else None

    def begin_pass(self, marks: list[int]) -> int:
        """Check that the ranks have the same batch, and return the number by which they all know this call."""
        what = "the start of a forward pass"
        while (outcome := self._meet(marks, what, starts_pass=True)).differing or outcome.stuck:
            if outcome.differing and all(theirs.starts_pass for theirs in outcome.differing.values()):
                raise self._different_batches(list(outcome.differing.values()))
            # If this rank left its last pass by an exception, it meets again until the others have left that pass too.
            mine = outcome.differing.get(self._members[self.rank])
            if not (mine and mine.raised):
                raise self._mismatch(outcome, what)
        return outcome.number

    def _different_batches(self, attendances: list[Attendance]) -> RankMismatchError:
        columns = zip((*_NAMED, "other arguments"), zip(*(attendance.tag for attendance in attendances)))
        differing = [name for name, column in columns if len(set(column)) > 1]
        return RankMismatchError(
            f"With sequence_parallel={self.size}, {self._named(self._members)} must get the same batch, but their "
            f"{' and '.join(differing)} differ. Deal batches to groups: this rank's is number {self.index} of "
            f"{self.model.comm.topology.size // self.size}, its rank // {self.size}."
        )


def marks_of(batch: Mapping[str, Any]) -> list[int]:
    """Return a fingerprint for each of `_NAMED`, and one for all other tensors. This waits for the device."""
    with compat.tensors.plain_ops():
        found = {name: (v.shape, fingerprint(v)) for name, v in batch.items() if isinstance(v, Tensor)}
    numbers = {name: as_numbers(mark) for name, mark in found.items()}
    named = [numbers.pop(name, None) for name in _NAMED]
    return [int(digest(value), 16) % 2**63 for value in (*named, sorted(numbers.items()))]
