"""A compiled graph's collectives and waits, in the order that it runs them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple


class Step(NamedTuple):
    kind: str  # "gather", "wait" or "reduce". The n-th wait is for the n-th gather
    indices: tuple[int, ...]  # into the graph's weights


def format_program(steps: Sequence[Step]) -> str:
    return "; ".join(" ".join(map(str, (step.kind, *step.indices))) for step in steps)


@functools.lru_cache(maxsize=1024)
def parse_program(program: str) -> tuple[Step, ...]:
    return tuple(Step(kind, tuple(map(int, rest))) for kind, *rest in map(str.split, program.split(";")))


def gathers_due(steps: Sequence[Step], costs: Sequence[int], window: int) -> list[int]:
    """For each step, how many gathers have started by then: the graph's own, and after them those of what follows.

    A gather starts at its node, or sooner if what is in flight costs less than `window`.
    """
    due: list[int] = []
    started = reached = waited = flying = 0
    for step in steps:
        reached += step.kind == "gather"
        if step.kind == "wait":
            flying -= costs[waited]
            waited += 1
        while started < reached or (started < len(costs) and flying < window):
            flying += costs[started]
            started += 1
        due.append(started)
    return due
