"""The figures that a schedule follows from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    bucket_bytes: int
    reach: int  # a weight stays gathered for a later use that is at most this many bytes away
    buckets_ahead: int  # gathers in flight beside the bucket in use. A budget starts them sooner still
    gradient_bytes: int  # a bucket of gradients is sent once it has this many
    fuses: bool = False  # whether the compiler fuses pointwise operators, whose results then take no memory

    def is_small(self, nbytes: int) -> bool:
        """Small tensors ride along with their neighbours, so that a bias or a norm never starts a bucket."""
        return nbytes * 16 < self.bucket_bytes
