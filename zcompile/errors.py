"""This module holds the errors that zcompile raises at run time, and parts of their messages."""

import difflib
from collections.abc import Callable, Iterable


def some(items: Iterable[str], most: int = 4, between: str = ", ") -> str:
    """Join the distinct `items` into text that is short enough for a message.

    If there are more than `most`, show the first few, a count of the omitted items, and the last.
    """
    listed = list(dict.fromkeys(items))
    if len(listed) > most:
        listed[most - 1 : -1] = [f"{len(listed) - most} more"]
    return between.join(listed)


class Text:
    """A `Text` is a part of a message that is formatted lazily: `make(*parts)` runs only if the text is shown."""

    def __init__(self, make: Callable[..., str], *parts: object) -> None:
        self._make = make
        self._parts = parts

    def __str__(self) -> str:
        return self._make(*self._parts)


def ranks(names: Iterable[int]) -> str:
    listed = [str(name) for name in names]
    return f"rank{'s' * (len(listed) != 1)} {some(listed, most=8)}"


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """Return a "Did you mean" suffix for a message, or an empty string if no `known` name is close to `word`."""
    lowered = {name.lower(): name for name in known}
    found = difflib.get_close_matches(word.strip().lower()[:100], lowered, 1, cutoff)
    return f". Did you mean {lowered[found[0]]!r}?" if found else ""


class ConfigError(ValueError):
    """A DeepSpeed config cannot be read, or asks for something that cannot be done."""


class ShardingError(RuntimeError):
    """The script asked for something that a sharded model cannot do."""


class RankMismatchError(ShardingError):
    """The ranks reached different operations at a point where all must run the same operation. Nothing was changed."""


class BudgetError(ShardingError):
    """A step needs more than `memory_budget`. `needed` is the smallest budget that would do, in bytes."""

    def __init__(self, message: str, needed: int = 0) -> None:
        super().__init__(message)
        self.needed = needed


class CheckpointError(ShardingError):
    """Weights cannot be written, or what is stored is damaged or does not suit the model. All ranks raise it."""


class PeerError(ShardingError):
    """Another rank raised, died or stopped answering. The job cannot go on."""
