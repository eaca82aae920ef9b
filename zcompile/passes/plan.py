"""The figures that a schedule follows from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    bucket_bytes: int
    reuse_distance: int  # a weight stays gathered for a later use that is at most this many bytes away
    prefetch_depth: int  # gathers in flight beside the bucket in use. A budget starts them sooner still
    gradient_bytes: int  # a bucket of gradients is sent once it has this many
    fuses: bool = False  # whether the compiler fuses pointwise operators, whose results then take no memory
