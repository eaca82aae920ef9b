"""This module lets a module run a second time as it ran the first, and leave no trace of the second run."""

from __future__ import annotations

import contextlib
import copy
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.transforms.reachable import Reachable

Table = dict[Any, Any]


class Snapshot:
    """A snapshot holds what a module reads besides its inputs: attributes, buffers, hooks and generators."""

    def __init__(
        self, tables: compat.modules.ModuleTables, device: torch.device, arguments: Iterable[Any] = ()
    ) -> None:
        """Take a snapshot, which also covers the objects that attributes and the call's `arguments` refer to."""
        self._state_count = len(tables.state)
        self._reachable = Reachable(tables.state, [*arguments, *generators(device)])
        self._tables = [*tables.all, *self._reachable.dicts]
        self._versions = [(t, compat.tensors.version(t)) for t in self._reachable.tensors if not t.is_inference()]
        self._capture(values=True)

    def present(self, values: bool = True) -> Snapshot:
        """Return a snapshot of the same objects, as they are now."""
        later = copy.copy(self)
        later._capture(values)
        return later

    def _capture(self, values: bool) -> None:
        """Record the present state.

        With `values`, also copy the tensors among buffers and attributes, since the module may write to them in place.
        """
        self._values = values
        self._contents = [table.copy() for table in self._tables]
        self._items = [items.copy() for items in self._reachable.lists]
        self._drawn = [generator.get_state() for generator in self._reachable.generators]
        self._contents = self._fresh()

    def restore(self) -> None:
        for table, contents in zip(self._tables, self._fresh()):
            if len(table) != len(contents) or (table and not all(map(operator.is_, table.values(), contents.values()))):
                for key in table.keys() - contents.keys():
                    del table[key]
                for key, value in contents.items():  # A Counter's `update` would add.
                    table[key] = value
        for items, former in zip(self._reachable.lists, self._items):
            items.clear()
            (items.update if type(items) is set else items.extend)(former)
        for generator, state in zip(self._reachable.generators, self._drawn):
            generator.set_state(state)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        present = self.present(values=False)
        # Tensors inside containers can be large, so only those that have been written to are copied.
        written = [
            (tensor, copy_of(tensor)) for tensor, version in self._versions if compat.tensors.version(tensor) != version
        ]
        lengths = [(items, len(items)) for items in self._reachable.long_lists]
        try:
            self.restore()
            yield
        finally:
            present.restore()
            for tensor, value in written:
                tensor.data.copy_(value)
            for items, length in lengths:
                while len(items) > length:
                    items.pop()

    def _fresh(self) -> list[Table]:
        """Return the recorded contents of the tables, with a new copy of each tensor that the module may write to."""
        contents = list(self._contents)
        copies = dict[int, Tensor]()
        for index in range(self._state_count if self._values else 0):
            if Tensor in map(type, (table := contents[index]).values()):
                tensors = {key: value for key, value in table.items() if type(value) is Tensor}
                copies |= {id(value): copy_of(value) for value in tensors.values() if id(value) not in copies}
                contents[index] = table | {key: copies[id(value)] for key, value in tensors.items()}
        return contents


def generators(device: torch.device) -> list[torch.Generator]:
    """Return the default generators of the CPU and of `device`. The device's comes last."""
    return [torch.default_generator, *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else [])]


def copy_of(tensor: Tensor) -> Tensor:
    """Copy `tensor` with no history, so that the copy keeps no graph alive."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def users_hooks(tables: compat.modules.ModuleTables) -> list[tuple[Table, int, Callable[..., Any]]]:
    """Return the user's forward hooks.

    The hooks of torch and zcompile are left out, because they are a part of what a module computes.
    """
    hooks = [(table, key, hook) for table in tables.hooks if table for key, hook in table.items()]
    return [
        found for found in hooks if not str(getattr(found[2], "__module__", "")).startswith(("torch.", "zcompile."))
    ]


@contextlib.contextmanager
def replacing_hooks(tables: compat.modules.ModuleTables, stand_in: Callable[[Any], Any]) -> Iterator[None]:
    """Replace each of the user's hooks with `stand_in(hook)` while this context is active.

    A replacement keeps the hook's key, so that the hook's handle still removes it.
    """
    hooks = users_hooks(tables)
    for table, key, hook in hooks:
        table[key] = stand_in(hook)
    try:
        yield
    finally:
        for table, key, hook in hooks:
            if key in table:
                table[key] = hook
