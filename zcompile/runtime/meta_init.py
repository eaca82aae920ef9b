"""This module fills tensors from the meta device with a marker, so that any part that is never written can be found."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from zcompile import compat
from zcompile.runtime.state import ModelState, ShardedParam

_MARKER = 0xA5  # Each byte gets this value, where the dtype has no NaN.


class UninitializedParam(NamedTuple):
    name: str
    weight: weakref.ref[ShardedParam]

    def is_filled(self) -> bool:
        weight = self.weight()
        if weight is None:
            return True
        shard = weight.shard
        if not shard.local.numel():  # A rank with an empty shard must raise when the others do.
            return bool(shard.writes or compat.tensors.version(shard.local) or not shard.layout.numel)
        return not _is_marked(shard.local)


class UninitializedBuffer(NamedTuple):
    name: str
    module: weakref.ref[torch.nn.Module]
    key: str

    @property
    def buffer(self) -> Tensor | None:
        module = self.module()
        return None if module is None else compat.modules.own_buffers(module).get(self.key)

    def is_filled(self) -> bool:
        return self.buffer is None or not self.buffer.numel() or not _is_marked(self.buffer)


def mark(tensor: Tensor) -> Tensor:
    if tensor.numel() and _has_nan(tensor):
        tensor.fill_(torch.nan)
    elif tensor.numel():
        _bytes(tensor).fill_(_MARKER)
    return tensor


def unfilled_buffers(model: ModelState, module: torch.nn.Module) -> Iterator[UninitializedBuffer]:
    buffers = (tensor for tensor in model.uninitialized if isinstance(tensor, UninitializedBuffer))
    return (tensor for tensor in buffers if tensor.module() is module and not tensor.is_filled())


def _is_marked(tensor: Tensor) -> bool:
    """Say whether any part of `tensor` still has the marker.

    Any NaN counts, so neither arithmetic nor filling a part hides the marker. An 8-bit or 16-bit integer may equal the
    marker by chance, so such a tensor counts as marked only if all its elements do.
    """
    if _has_nan(tensor):
        return bool(tensor.isnan().any())
    marked = _bytes(tensor).view(-1, tensor.itemsize).eq(_MARKER).all(1)
    return bool(marked.all() if tensor.dtype in (torch.uint8, torch.int8, torch.int16) else marked.any())


def _has_nan(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
