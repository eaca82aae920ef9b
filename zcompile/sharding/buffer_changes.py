"""This module finds the buffers that this rank has changed, so that unchanged buffers are never broadcast.

Most writes raise a tensor's version, but batch norm's updates and writes through `.data` do not. So if a buffer's
version is unchanged, a sample of the buffer is compared with an earlier copy, on the device. A buffer that is found to
have changed without a new version counts as changed in every later call.
"""

from __future__ import annotations

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.layout import is_dense
from zcompile.control.device_checks import DeviceChecks
from zcompile.control.fingerprints import sample

Buffers = dict[str, Tensor]
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# A buffer of up to this many elements is compared in full. Vectors have the higher limit because code writes single
# elements of a vector, which a sample could miss, but whole rows of a matrix.
_WHOLE_VECTOR = 2**20
_WHOLE_MATRIX = 2**16


class _Synced(NamedTuple):
    """This records a buffer as it was when it last had the same value on all ranks."""

    buffer: weakref.ref[Tensor]
    version: int
    address: int
    sample: Tensor  # It is a view of the buffer.
    copy: Tensor  # It is a copy of that view.


class BufferChanges:
    def __init__(self, checks: DeviceChecks) -> None:
        self._checks = checks
        self._synced: dict[str, _Synced] = {}
        self.unversioned: set[str] = set()  # These buffers have changed without a new version.
        self._ever_changed: set[str] = set()
        self._has_compared = False

    def find(self, buffers: Buffers) -> list[str]:
        """Return the names of the buffers that are new, or that may have changed since `mark_synced`."""
        changed = {name for name, buffer in buffers.items() if not self._looks_synced(name, buffer)}
        written = changed & self._synced.keys()
        quiet = {name: self._synced[name] for name in buffers if name not in changed and name not in self.unversioned}
        # Wait for the result of the first comparison, and whenever a buffer changes for the first time. In a steady
        # step, the result may arrive a call later.
        is_new = not self._has_compared or not written <= self._ever_changed
        self._ever_changed |= written
        if quiet:
            self._has_compared = True
            self._compare(quiet, at_once=is_new)
        return [name for name in buffers if name in changed or name in self.unversioned]

    def was_replaced(self, name: str, buffer: Tensor) -> bool:
        return name in self._synced and self._synced[name].buffer() is not buffer

    def mark_synced(self, buffers: Buffers) -> None:
        for name, buffer in buffers.items():
            if buffer.numel() <= (_WHOLE_VECTOR if buffer.ndim == 1 else _WHOLE_MATRIX):
                view = memory_of(buffer)
            else:
                view = sample(buffer.detach() if buffer.is_contiguous() else memory_of(buffer))
            # An integer view lets buffers with the same element size be compared together.
            view = view.view(_INTEGERS.get(view.itemsize, view.dtype))
            copy = view if name in self.unversioned else view.clone()
            self._synced[name] = _Synced(
                weakref.ref(buffer), compat.tensors.version(buffer), buffer.data_ptr(), view, copy
            )

    def _looks_synced(self, name: str, buffer: Tensor) -> bool:
        known = self._synced.get(name)
        if known is None or known.buffer() is not buffer:
            return False
        return known.version == compat.tensors.version(buffer) and known.address == buffer.data_ptr()

    def _compare(self, quiet: dict[str, _Synced], at_once: bool) -> None:
        def mark_unversioned() -> None:
            for name, known in quiet.items():
                buffer = known.buffer()
                is_unmarked = buffer is not None and self._synced[name] is known and self._looks_synced(name, buffer)
                if is_unmarked and _differ([known]):
                    self.unversioned.add(name)

        alike: dict[tuple[torch.dtype, torch.device], list[_Synced]] = {}
        for known in quiet.values():
            alike.setdefault((known.copy.dtype, known.copy.device), []).append(known)
        for group in alike.values():
            self._checks.add(_differ(group), mark_unversioned, at_once)


def _differ(group: list[_Synced]) -> Tensor:
    """Say whether any sample differs from its copy. They are compared as bytes, so that a NaN equals itself."""
    now = torch.cat([known.sample for known in group])
    before = torch.cat([known.copy for known in group])
    return now.view(torch.uint8).ne(before.view(torch.uint8)).any()


def can_travel(buffer: object) -> bool:
    """Say whether a buffer can be broadcast in place: it must be plain, dense and writable."""
    if type(buffer) is not Tensor or buffer.layout is not torch.strided or buffer.is_inference() or buffer.is_meta:
        return False
    return buffer.numel() > 0 and not buffer.is_quantized and (buffer.is_contiguous() or is_dense(buffer))


def memory_of(buffer: Tensor) -> Tensor:
    """Return a flat view of the buffer. A write through the view does not raise the buffer's version."""
    return buffer.data.as_strided((buffer.numel(),), (1,))
