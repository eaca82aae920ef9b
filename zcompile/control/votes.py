"""Says more through a verdict's flags, which are the union of all ranks' bits."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

VOTE_BITS = 128


def digest(key: object) -> str:
    return hashlib.blake2b(repr(key).encode(), digest_size=12).hexdigest()


def vote(value: object) -> int:
    """Flags whose union over the ranks is `unanimous` if all gave the same value: no bit is both set and clear."""
    bits = int(digest(value), 16) % 2**64
    return bits << 64 | ~bits % 2**64


def unanimous(union: int) -> bool:
    return not union >> 64 & union % 2**64


def as_flags(numbers: Iterable[int]) -> int:
    """In linear time, as adding up shifted ones is not."""
    listed = list(numbers)
    digits = bytearray(b"0") * (max(listed, default=0) + 1)
    for number in listed:
        digits[~number] = ord("1")
    return int(digits, 2)


def set_in(flags: int) -> list[int]:
    return [number for number, digit in enumerate(reversed(f"{flags:b}")) if digit == "1"]
