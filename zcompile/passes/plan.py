"""The figures that a schedule follows from."""

from dataclasses import dataclass

from zcompile.planning.buckets import Buckets


@dataclass(frozen=True)
class Plan:
    buckets: Buckets
    fuses: bool = False  # whether the compiler fuses pointwise operators, whose results then take no memory
    selective: bool = False  # whether the graph saves only its dear results. See `selective.py`.
