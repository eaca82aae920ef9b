"""Compares two systems round by round, because this cancels the machine's drift."""

import statistics
from collections.abc import Sequence


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """The median over the rounds, and the range."""
    ratios = [first / second for first, second in zip(above, below, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
