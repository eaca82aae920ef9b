"""This module finds the mutable Python objects that a module's attributes and a call's arguments refer to.

The search follows only a few levels of references and skips large containers, so that it costs little at each call of a
block. An object that it misses is not restored when the block is recomputed. `witness.py` notices if that changes a
result.
"""

from __future__ import annotations

import collections
import enum
import functools
import random
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

_DEPTH = 3
_MOST_ITEMS = 256
_TORCHS_ATTRIBUTES = frozenset(vars(nn.Module()))


class Generator(NamedTuple):
    """A `Generator` reads and sets the state of a random generator of any library."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]


class _Kind(enum.Enum):
    DICT = enum.auto()
    LIST = enum.auto()
    TUPLE = enum.auto()
    OBJECT = enum.auto()
    GENERATOR = enum.auto()


class Reachable:
    def __init__(self, attributes: Iterable[dict[str, Any]], arguments: Iterable[Any]) -> None:
        self.dicts: list[dict[Any, Any]] = []  # An object is represented by its `__dict__`.
        self.lists: list[Any] = []  # Deques and sets are here too.
        self.long_lists: list[Any] = []
        self.tensors: list[torch.Tensor] = []  # These are the tensors inside the containers.
        self.generators = [Generator(random.getstate, random.setstate)]
        if numpy_random := sys.modules.get("numpy.random"):
            self.generators.append(Generator(numpy_random.get_state, numpy_random.set_state))
        values = [*arguments, *(table[name] for table in attributes for name in table.keys() - _TORCHS_ATTRIBUTES)]
        seen: set[int] = set()
        for _ in range(_DEPTH):
            found = {id(value): value for value in values if _kind_of(type(value)) and id(value) not in seen}  # type: ignore[arg-type]
            seen.update(found)
            values = [inner for value in found.values() for inner in self._add(value)]
            self.tensors += [value for value in values if type(value) is torch.Tensor and not value.requires_grad]

    def _add(self, value: Any) -> Iterable[Any]:
        """Note one object, and return the values inside it."""
        kind = _kind_of(type(value))  # type: ignore[arg-type]
        if kind is _Kind.GENERATOR:
            self.generators.append(_as_generator(value))
            return ()
        container = vars(value) if kind is _Kind.OBJECT else value
        if len(container) > _MOST_ITEMS:
            if isinstance(container, list | collections.deque):
                self.long_lists.append(container)
            return ()
        if kind is _Kind.LIST:
            self.lists.append(container)
        elif kind is not _Kind.TUPLE:
            self.dicts.append(container)
            return container.values()
        return container


@functools.lru_cache(maxsize=1024)
def _kind_of(cls: type) -> _Kind | None:
    """Classify a type, or return None if the search skips it.

    The search skips immutable types other than tuples, modules, tensors, and most other classes of Python, torch and
    zcompile, such as a shared queue.
    """
    library = str(cls.__module__).partition(".")[0]
    if cls in (dict, collections.OrderedDict, collections.defaultdict, collections.Counter):
        return _Kind.DICT
    if cls in (list, set, collections.deque, tuple):
        return _Kind.TUPLE if cls is tuple else _Kind.LIST
    if cls in (torch.Generator, random.Random) or (library == "numpy" and cls.__name__ in ("Generator", "RandomState")):
        return _Kind.GENERATOR
    if cls is types.SimpleNamespace:
        return _Kind.OBJECT
    if library in sys.stdlib_module_names or library in ("torch", "zcompile") or not cls.__dictoffset__:
        return None
    return None if issubclass(cls, nn.Module | torch.Tensor | type | dict | types.ModuleType) else _Kind.OBJECT


def _as_generator(value: Any) -> Generator:
    if isinstance(value, random.Random):
        return Generator(value.getstate, value.setstate)
    if bits := getattr(value, "bit_generator", None):
        return Generator(lambda: bits.state, functools.partial(setattr, bits, "state"))
    return Generator(value.get_state, value.set_state)
