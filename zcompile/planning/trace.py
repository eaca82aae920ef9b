"""What the planner is told, and what it decides."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

MIN_PREFETCH_DEPTH = 3  # buckets in flight, unless they are as large as blocks
Kind = Literal["use", "gradient", "start", "block", "update"]


@dataclass(frozen=True)
class HardwareProfile:
    latency: float  # seconds that any collective takes
    bandwidth: float  # bytes of the whole tensor, gathered or reduced in a second
    flops: float  # in a second
    memory_bandwidth: float
    half_speed_up: float = 1.0  # how much faster it multiplies in 16 bits than `flops` says

    def transfer_seconds(self, nbytes: int) -> float:
        return self.latency + nbytes / self.bandwidth

    def compute_seconds(self, event: Event) -> float:
        return (
            event.flops + event.half_flops / self.half_speed_up
        ) / self.flops + event.traffic / self.memory_bandwidth


class ReshardPolicy(enum.IntEnum):
    """When a weight's unsharded copy is dropped. A later one costs more memory, and saves gathers."""

    AFTER_USE = 0
    AFTER_BACKWARD = 1
    ON_WRITE = 2

    def keeps(self, backward: bool) -> bool:
        """Whether the copy outlasts a use in the forward pass, or in the `backward` pass."""
        return self > backward


class Activations(enum.IntEnum):
    """What a block holds from its forward pass to its backward pass. A later one costs more memory, and saves time."""

    OFFLOAD = 0  # nothing: its input waits on the host, and the rest is recomputed
    RECOMPUTE = 1  # its input
    SELECTIVE = 2  # all that it saves but its products with weights. Only a compiled block has this choice.
    KEEP = 3  # all that autograd saves


@dataclass(eq=False)
class BlockCall:
    """One forward pass of a block. Events mark its start, its end, and the start of its backward pass."""

    block: int  # the id of its first weight
    mode: Activations
    least: Activations  # a plan may choose from this
    most: Activations  # to this
    input: int  # in bytes
    saved: int = 0  # what keeping takes, beside its input and its result
    products: int = 0  # the part of that which is products with weights
    product_flops: float = 0.0
    product_half_flops: float = 0.0  # those in 16 bits, which `product_flops` leaves out

    def note_flops(self, flops: int, itemsize: int) -> None:
        if itemsize < 4:
            self.product_half_flops += flops
        else:
            self.product_flops += flops

    def held(self, mode: Activations) -> int:
        """The bytes of `saved` that wait for the backward pass."""
        return {Activations.KEEP: self.saved, Activations.SELECTIVE: self.saved - self.products}.get(mode, 0)

    def under(self, modes: Mapping[int, Activations]) -> Activations:
        return min(max(modes.get(self.block, self.least), self.least), self.most)


def least(stage: int) -> tuple[ReshardPolicy, bool]:
    """A ZeRO stage is a floor under the plan: how long a weight is kept, and whether its gradient is held back."""
    return ReshardPolicy.ON_WRITE if stage < 3 else ReshardPolicy.AFTER_USE, stage < 2


@dataclass(frozen=True)
class Sizes:
    """One weight, in bytes."""

    name: str
    gathered: int  # 0 if it is read in place
    reduced: int
    accumulated: int  # its whole gradient, while that is held back
    rows: int  # this rank's rows of its gradient
    stage: int = 3
    frugal: bool = False  # its model asks for no more than its stage
    offloaded: bool = False  # its gradient's rows leave the device once they are summed
    copied: int = 0  # the buffer that its gradient is packed into, if that cannot be sent from where it lies
    landing: int = 0  # what the transport needs beside the sum, to receive into
    reduced_after_holding: int = 0  # A held gradient has the weight's own dtype, so it may be larger than `reduced`.


class GraphInfo(NamedTuple):
    """A compiled graph."""

    name: str
    ending: str = ""  # the graph break that ends it


@dataclass
class Event:
    """A point in a step, and the compute from there to the next one."""

    kind: Kind
    weights: tuple[int, ...] = ()
    backward: bool = False
    memory: int = 0  # the most that is live in it, apart from whole weights and gradients on their way
    flops: float = 0.0
    traffic: float = 0.0
    span: int = 0  # further events for which a use needs its weights
    deferrable: bool = False  # a gradient made under `no_sync`
    graph: GraphInfo | None = None  # None on the eager path
    half_flops: float = 0.0  # those in 16 bits or fewer, which `flops` leaves out
    call: BlockCall | None = None
    repeated: bool = False  # part of a recomputation. Those are not recorded, so a step has one shape under any plan
    # These say how large the event's work was, so that a later step can tell whether its own is any larger.
    size: int = 0  # the bytes of the largest result of an eager operator, or what a graph's profile says is live
    length: int = 0  # the longest second-last dimension of those results, which is a sequence's
    trains: bool = False  # An eager operator read a weight that needs a gradient.


@dataclass
class Trace:
    """One training step, as one rank ran it."""

    events: list[Event]
    sizes: dict[int, Sizes]
    bucket_bytes: int
    reuse_distance: int  # a weight stays gathered for a later use that is at most this many bytes away
    reserve: int = 0  # live throughout, and in no event's figure
    prefetch_depth: int = MIN_PREFETCH_DEPTH  # the fewest buckets in flight


def signature(events: list[Event]) -> int:
    """The shape of a step. It is the same in every process, as the hash of a string is not."""
    return hash(tuple((event.kind == "use", event.weights, event.deferrable) for event in events))


@dataclass
class Decisions:
    prefetch_depth: int = MIN_PREFETCH_DEPTH  # buckets of gathers in flight, and of reductions
    reshard: dict[int, ReshardPolicy] = field(default_factory=dict)
    defer_reduce: set[int] = field(default_factory=set)
    activations: dict[int, Activations] = field(default_factory=dict)  # by block. The others take their least
