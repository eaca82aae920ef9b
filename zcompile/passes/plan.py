"""This module holds the settings that the passes schedule a graph by."""

from dataclasses import dataclass

from zcompile.planning.buckets import Buckets


@dataclass(frozen=True)
class Plan:
    """A `Plan` has the settings that are fixed when a graph is compiled. It is not the memory plan, `Decisions`."""

    buckets: Buckets
    fuses: bool = False  # This says whether the compiler fuses pointwise operators, whose results then take no memory.
    # This says whether the graph saves only results that are expensive to recompute. See `selective.py`.
    selective: bool = False
