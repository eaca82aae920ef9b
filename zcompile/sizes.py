"""This module parses and formats human-readable amounts of memory, such as "20GiB"."""

from __future__ import annotations

import math
import re

_POWERS = "KMGT"


def parse_bytes(value: object) -> int | None:
    """Return a positive number of bytes, from a number or from text such as "20GiB" or "1.5 GB".

    Return None if `value` is not such a size.
    """
    if isinstance(value, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*(?:e\d{1,2})?)\s*(?:([KMGT])(i?)B|B)?\s*", value, re.IGNORECASE)
        if not match:
            return None
        number, power, binary = match.groups()
        value = float(number) * (1024 if binary else 1000) ** (_POWERS.index(power.upper()) + 1 if power else 0)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1 <= value < math.inf:
        return None
    return int(value)


def format_bytes(nbytes: float) -> str:
    power = min(int(math.log2(max(nbytes, 1))) // 10, len(_POWERS))
    return f"{nbytes / 1024**power:.1f} {_POWERS[power - 1]}iB" if power else f"{nbytes:.0f} B"
