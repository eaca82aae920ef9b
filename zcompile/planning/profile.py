"""This module encodes a compiled graph's costs as text, its *profile*.

Text can be stored in the graph's code, and so in torch's compile cache. Each figure is a polynomial in the graph's
dynamic sizes.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Sequence
from typing import NamedTuple

Polynomial = dict[tuple[int, ...], float]  # This maps a product of sizes, given by their indices, to its coefficient.


class Cost(NamedTuple):
    """A `Cost` covers a graph from its start, a wait or a reduction, up to the next wait or reduction."""

    memory: int  # This is the peak of live memory, less what was live when the graph began.
    flops: float
    half_flops: float  # These are operations in 16 bits or fewer, which `flops` leaves out.
    traffic: float  # This many bytes of device memory are read and written.
    span: int  # For a wait, this many more waits and reductions come before its weights are released.


def format_profile(rows: Sequence[tuple[Sequence[Polynomial], int]]) -> str:
    """Encode a profile. Each row has the figures of a `Cost`, and its span."""
    products = sorted({product for figures, _ in rows for figure in figures for product in figure})
    table = [
        [*([figure.get(product, 0) for product in products] for figure in figures), span] for figures, span in rows
    ]
    return json.dumps([products, table], separators=(",", ":"))


# Equal blocks evaluate the same sizes one after another. If shapes keep changing, a larger cache would only fill up.
@functools.lru_cache(maxsize=64)
def evaluate(profile: str, sizes: tuple[int, ...]) -> tuple[Cost, ...]:
    products, table = json.loads(profile)
    values = [math.prod(sizes[index] for index in product) for product in products]

    def total(coefficients: list[float]) -> float:
        return sum(coefficient * value for coefficient, value in zip(coefficients, values))

    return tuple(
        Cost(int(total(memory)), total(flops), total(half_flops), total(traffic), span)
        for memory, flops, half_flops, traffic, span in table
    )
