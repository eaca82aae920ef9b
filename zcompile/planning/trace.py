"""This module defines the planner's inputs and its decisions.

A field named `traffic` counts the bytes of device memory that compute reads and writes.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

# This is the least prefetch depth. `buckets.least_depth` makes it one less where buckets are as large as blocks.
MIN_PREFETCH_DEPTH = 3
Kind = Literal["use", "gradient", "start", "block", "update"]


@dataclass(frozen=True)
class HardwareProfile:
    latency: float  # Any collective takes at least this many seconds.
    bandwidth: float  # This many bytes of an unsharded tensor are gathered or reduced in a second.
    flops: float  # This is the number of floating-point operations in a second.
    memory_bandwidth: float
    half_speed_up: float = 1.0  # Multiplying in 16 bits is this many times faster than `flops` says.

    def transfer_seconds(self, nbytes: int) -> float:
        return self.latency + nbytes / self.bandwidth

    def compute_seconds(self, event: Event) -> float:
        return (
            event.flops + event.half_flops / self.half_speed_up
        ) / self.flops + event.traffic / self.memory_bandwidth


class ReshardPolicy(enum.IntEnum):
    """This policy says when a weight's unsharded copy is freed. Later members cost more memory and save gathers."""

    AFTER_USE = 0
    AFTER_BACKWARD = 1
    ON_WRITE = 2

    def keeps(self, backward: bool) -> bool:
        """Say whether the copy outlasts a use. `backward` says whether that use is in the backward pass."""
        return self > backward


class Activations(enum.IntEnum):
    """This enum says what a block keeps from its forward pass for its backward pass. Later members cost more memory."""

    OFFLOAD = 0  # It keeps nothing: its input waits on the host, and the rest is recomputed.
    RECOMPUTE = 1  # It keeps its input.
    SELECTIVE = 2  # It keeps all but its matrix products with weights. Only a compiled block has this choice.
    KEEP = 3  # It keeps all that autograd saves.


@dataclass(eq=False)
class BlockCall:
    """A `BlockCall` is one forward pass of a block.

    Events mark its start, its end, and the start of its backward pass.
    """

    block: int  # A block is known by the id of its first weight.
    mode: Activations
    least: Activations  # A plan may choose any mode from `least` to `most`.
    most: Activations
    input: int  # This is the size of the block's input in bytes.
    saved: int = 0  # Keeping activations takes this many bytes, besides the block's input and result.
    products: int = 0  # This is the part of `saved` that is matrix products with weights.
    product_flops: float = 0.0
    product_half_flops: float = 0.0  # These are operations in 16 bits, which `product_flops` leaves out.

    def note_flops(self, flops: int, itemsize: int) -> None:
        if itemsize < 4:
            self.product_half_flops += flops
        else:
            self.product_flops += flops

    def saved_under(self, mode: Activations) -> int:
        """Return how many bytes of `saved` stay in memory until the backward pass under `mode`."""
        return {Activations.KEEP: self.saved, Activations.SELECTIVE: self.saved - self.products}.get(mode, 0)

    def under(self, modes: Mapping[int, Activations]) -> Activations:
        return min(max(modes.get(self.block, self.least), self.least), self.most)


def least(stage: int) -> tuple[ReshardPolicy, bool]:
    """Return the least that a ZeRO stage requires: a reshard policy, and whether gradients are deferred."""
    return ReshardPolicy.ON_WRITE if stage < 3 else ReshardPolicy.AFTER_USE, stage < 2


@dataclass(frozen=True)
class Sizes:
    """`Sizes` tells the planner the bytes of one weight's copies and gradient buffers, and what limits its plan."""

    name: str
    gathered: int  # This is the unsharded weight, or 0 if it is read in place.
    reduced: int  # This is the unsharded gradient as it is sent.
    accumulated: int  # This is the unsharded gradient while it is deferred.
    local_grad: int  # This is the local shard of the gradient.
    stage: int = 3
    # This is set if the weight's model has the budget "min", and so takes only what its stage needs.
    frugal: bool = False
    offloaded: bool = False  # This is set if the gradient's shard leaves the device once it is summed.
    copied: int = 0  # This is the buffer that the gradient is packed into, if it cannot be sent in place.
    landing: int = 0  # This is the receive buffer that the transport needs besides the sum.
    reduced_after_deferring: int = 0  # A deferred gradient has the weight's dtype, so it may be larger than `reduced`.


class GraphInfo(NamedTuple):
    """`GraphInfo` names a compiled graph."""

    name: str
    ending: str = ""  # This is the graph break that ends it.


@dataclass
class Event:
    """An `Event` is a point in a step, with the compute from there to the next point."""

    kind: Kind
    weights: tuple[int, ...] = ()
    backward: bool = False
    memory: int = 0  # This is the event's peak memory, without unsharded weights and gradients in flight.
    flops: float = 0.0
    traffic: float = 0.0
    span: int = 0  # A use needs its weights for this many further events.
    deferrable: bool = False  # This marks a gradient computed under `no_sync`.
    graph: GraphInfo | None = None  # This is None on the eager path.
    half_flops: float = 0.0  # These are operations in 16 bits or fewer, which `flops` leaves out.
    call: BlockCall | None = None
    exchanged: int = 0  # The event waits for tokens as long as for a gather of this many bytes.
    # This marks part of a recomputation. Recomputations are not recorded, so a step has the same recorded events under
    # any plan.
    repeated: bool = False
    # The next fields say how large the event's work was, so that a later step can tell whether its work is larger.
    size: int = 0  # This is the size in bytes of an eager operator's largest result, or of a graph's live memory.
    length: int = 0  # This is the longest second-last dimension of the event's results, taken as the sequence length.
    trains: bool = False  # This is set if an eager operator read a weight that needs a gradient.


@dataclass
class Trace:
    """A `Trace` is one training step as one rank ran it."""

    events: list[Event]
    sizes: dict[int, Sizes]
    bucket_bytes: int
    reuse_distance: int  # A weight stays gathered for a later use that is at most this many bytes away.
    reserve: int = 0  # This memory is live throughout, and no event's figure includes it.
    prefetch_depth: int = MIN_PREFETCH_DEPTH  # This is the least prefetch depth that a plan may choose.


def signature(events: list[Event]) -> int:
    """Return a hash of a step's events. It hashes no string, so it is the same in every process."""
    return hash(tuple((event.kind == "use", event.weights, event.deferrable) for event in events))


@dataclass
class Decisions:
    prefetch_depth: int = MIN_PREFETCH_DEPTH  # This many buckets of gathers are in flight, and as many of reductions.
    reshard: dict[int, ReshardPolicy] = field(default_factory=dict)
    defer_reduce: set[int] = field(default_factory=set)
    # This is keyed by block. A block that is not listed takes the mode that needs least memory.
    activations: dict[int, Activations] = field(default_factory=dict)
