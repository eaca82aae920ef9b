"""This module tracks where each parameter's gradient is.

A `GradState` has three parts, `Local`, `Sent` and `Average`, and only its own methods change them.

Autograd, or a compiled graph, computes an unsharded gradient that is rank-local. `Local` says whether this rank is
holding such a gradient back. A gradient that only waits for its bucket to fill is held by `gradients/buckets.py`.

    NONE --defer--> DEFERRED     A backward pass under `no_sync` leaves its gradient for a later pass to send.
    any  --expose--> EXPOSED     Code reads `.grad` where DDP would show the rank-local gradient.
    any  --expose--> PARTIAL     The same, but part of the gradient has been sent away, so code may only add to it.
    any  --take--> NONE          The gradient leaves with its bucket, or at the gradient sync.

`Sent` says what this rank has sent since the last gradient sync. `note_sent` advances it, and the sync resets it.

    NOTHING --> REDUCED --> PUSHED, or NOTHING --> PUSHED

`Average` describes the sharded average over the ranks, which is what `.grad` usually is.

    NONE  --> VALID              A gradient sync delivers an average, or all ranks assign one.
    any   --> EARLY              The same, for a pass under `no_sync` whose gradient could not be deferred.
    EARLY --> VALID              A later pass, a step, or the user's own all-reduce makes the average the right answer.
    any   --> NONE               The user drops or zeroes the gradient.
"""

from __future__ import annotations

import enum
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from zcompile import compat


class Local(enum.Enum):
    NONE = enum.auto()
    DEFERRED = enum.auto()
    EXPOSED = enum.auto()
    PARTIAL = enum.auto()


class Sent(enum.IntEnum):
    NOTHING = 0  # Zeros that a rank contributes to its peers' reduction do not count as a sent gradient.
    REDUCED = 1  # The gradient went into a reduce-scatter.
    PUSHED = 2  # At least one part went straight to its owners, because the ranks were not in lockstep.


class Average(enum.Enum):
    NONE = enum.auto()
    VALID = enum.auto()
    EARLY = enum.auto()  # DDP would still show the rank-local gradient, so using this average is an error.


# Looking up an enum's member is slow, and `set_average` runs twice for each parameter in each step.
_NO_AVERAGE = Average.NONE
_EARLY = Average.EARLY


class GradientLoop(threading.local):
    """This records where a thread is in its loop over the parameters' gradients."""

    last: float = math.inf  # The thread last read or cleared the gradient of the weight with this id.
    place: tuple[int, object] | None = None  # These are the model's id and the source line of the last noted read.
    # A non-training thread read an unfinished gradient. These are the `sync_id` at that time, and the weight's name.
    peeked: tuple[int, str] | None = None


@dataclass(eq=False)
class ModelGrads:
    """This holds what the gradients of one model have in common."""

    averages: int = 0  # This many of the model's parameters have an average.
    no_sync: int = 0  # The whole model is inside this many `no_sync` blocks.
    no_sync_at_forward: int | None = None  # DDP checks `no_sync` in the forward pass, so this is its value then.
    # If this is true, `no_sync` defers every gradient, in case code reads them. The first `no_sync` block sets it.
    defers_all: bool | None = None
    was_read: bool = False  # A rank-local gradient has been read under `no_sync`.
    factor: Callable[[], float] | None = None  # DeepSpeed's engine multiplies each backward pass's gradients by this.

    def note_forward(self) -> None:
        """Record whether this forward pass runs under `no_sync`."""
        if self.no_sync_at_forward != self.no_sync and torch.is_grad_enabled() and not compat.autograd.in_backward():
            self.no_sync_at_forward = self.no_sync

    def factor_of_pass(self) -> float:
        return self.factor() if self.factor and compat.autograd.in_backward() else 1


@dataclass(eq=False)
class GradTable:
    """This holds what all the gradients of one runtime have in common."""

    sync_id: int = 0  # It counts the gradient syncs that have delivered something.
    dirty: bool = False  # This rank has computed gradients since the last gradient sync.
    delivered: bool = False  # A sync has delivered averages since the last optimizer step or clearing.
    early: int = 0  # This many averages are EARLY.
    bucketed_bytes: int = 0  # This many bytes of gradients wait for their bucket to fill.
    has_rank_local_values: bool = False  # Some average has been edited so that it differs by rank.
    # These gradients have been computed or sent since the last sync.
    pending: dict[int, GradState] = field(default_factory=dict)
    local: dict[int, GradState] = field(default_factory=dict)  # These gradients are deferred or exposed.
    # These models ran their latest backward pass under `no_sync`.
    unsynced: set[ModelGrads] = field(default_factory=set)
    loop: GradientLoop = field(default_factory=GradientLoop)


@dataclass(eq=False)
class GradState:
    """This is the state of one parameter's gradient. The tables of `GradTable` know it by the parameter's `id`."""

    id: int
    model: ModelGrads
    table: GradTable
    local: Local = Local.NONE
    sent: Sent = Sent.NOTHING
    average: Average = Average.NONE
    local_grad: Tensor | None = None  # This is the gradient that is deferred or exposed.
    included_average: Tensor | None = None  # An exposed gradient includes the average of earlier passes, as in DDP.
    sent_in: int | None = None  # The gradient was last sent in this backward pass.
    sent_unsynced: bool = False  # That pass ran under `no_sync`.
    synced_in: int | None = None  # The average last arrived inside this backward pass.
    cleared_at: int = -1  # The average was last dropped or zeroed at this `sync_id`.

    @property
    def is_exposed(self) -> bool:
        return self.local in (Local.EXPOSED, Local.PARTIAL)

    @property
    def has_local_grad(self) -> bool:
        """Say whether `take` would add anything to a gradient."""
        return self.local_grad is not None or self.included_average is not None

    def note_computed(self) -> None:
        self.table.pending[self.id] = self
        self.table.dirty = True

    def defer(self, grad: Tensor, dtype: torch.dtype) -> None:
        """Add `grad` to the rank-local gradient, which has `dtype`. `grad` may become the accumulator."""
        self.note_computed()
        self.table.local[self.id] = self
        if self.local is Local.NONE:
            self.local = Local.DEFERRED
        if self.local_grad is not None:
            self.local_grad.add_(grad)
        else:
            dense = grad.to(dtype).contiguous()
            self.local_grad = dense.detach() if compat.tensors.is_view(dense) else dense

    def expose(self, included_average: Tensor | None, is_complete: bool) -> None:
        self.table.local[self.id] = self
        self.local = Local.EXPOSED if is_complete else Local.PARTIAL
        self.included_average = included_average

    def replace_local_grad(self, grad: Tensor | None) -> Tensor | None:
        """Put `grad` in the place of the rank-local gradient, and return the old one. The state stays as it is."""
        old = self.local_grad
        self.local_grad = grad
        return old

    def take(self, grad: Tensor | None) -> Tensor | None:
        """Return `grad` plus the deferred or exposed gradient, which this rank then stops holding.

        The owners already have the average that an exposed gradient includes, so this method subtracts that average.
        """
        if (earlier := self.replace_local_grad(None)) is not None:
            grad = earlier if grad is None else earlier.add_(grad)
        if self.included_average is not None:
            grad = -self.included_average if grad is None else grad - self.included_average
        self.included_average = None
        self.local = Local.NONE
        self.table.local.pop(self.id, None)
        return grad

    def note_sent(self, how: Sent, backward: int | None) -> None:
        self.table.pending[self.id] = self
        self.table.dirty = True
        if how:
            self.sent = how if how > self.sent else self.sent
            self.sent_in = backward
            self.sent_unsynced = self.model in self.table.unsynced

    def note_synced(self) -> None:
        self.sent = Sent.NOTHING

    def set_average(self, average: Average, synced_in: int | None = None) -> None:
        self.model.averages += (self.average is _NO_AVERAGE) - (average is _NO_AVERAGE)
        self.table.early += (average is _EARLY) - (self.average is _EARLY)
        self.average = average
        if average is _NO_AVERAGE:
            self.cleared_at = self.table.sync_id
            self.table.delivered = False
        else:
            self.cleared_at = -1
        if synced_in is not None:
            self.synced_in = synced_in

    def accept_average(self) -> None:
        """Mark an EARLY average as VALID, because DDP would have averaged the gradient by now too."""
        if self.average is Average.EARLY:
            self.set_average(Average.VALID)
