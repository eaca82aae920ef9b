"""A compiled graph's costs, in a form that fits in its code, and so in torch's compile cache.

Each figure is a polynomial in the graph's dynamic sizes.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Sequence
from typing import NamedTuple

Polynomial = dict[tuple[int, ...], float]  # a product of sizes, by their indices -> its coefficient


class Cost(NamedTuple):
    """From the graph's start, or from one of its waits or reductions, up to the next."""

    memory: int  # the most that is live, less what was as the graph began
    flops: float
    traffic: float
    span: int  # for a wait: further waits and reductions before its weights are released


def format_profile(rows: Sequence[tuple[Polynomial, Polynomial, Polynomial, int]]) -> str:
    products = sorted({product for row in rows for figure in row[:3] for product in figure})
    table = [[*([figure.get(product, 0) for product in products] for figure in row[:3]), row[3]] for row in rows]
    return json.dumps([products, table], separators=(",", ":"))


@functools.lru_cache(maxsize=1024)
def evaluate(profile: str, sizes: tuple[int, ...]) -> tuple[Cost, ...]:
    products, table = json.loads(profile)
    values = [math.prod(sizes[index] for index in product) for product in products]

    def total(coefficients: list[float]) -> float:
        return sum(coefficient * value for coefficient, value in zip(coefficients, values))

    return tuple(Cost(int(total(memory)), total(flops), total(traffic), span) for memory, flops, traffic, span in table)
