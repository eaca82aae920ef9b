"""The figures that a schedule follows from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    bucket_bytes: int
    buckets_ahead: int = 3  # gathers in flight beside the bucket in use
    buckets_kept: int = 4  # a weight stays gathered for a later use that is at most this many buckets away

    def is_small(self, nbytes: int) -> bool:
        """Small tensors ride along with their neighbours, so that a bias or a norm never starts a bucket."""
        return nbytes * 16 < self.bucket_bytes
