"""This module watches each plain tensor that was assigned to a `.data` or a `.grad`. Such a tensor is a *source*.

In plain torch, the source then shares its memory with the parameter or the gradient. Sharding makes a copy instead, so
this module watches the source for as long as the user keeps it. A write to a source is an error. Before a weight's
`.data` is assigned again, the weight's current value is copied into its source, as if they had shared memory.
"""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

from zcompile import compat
from zcompile.control.fingerprints import sample
from zcompile.errors import ShardingError
from zcompile.runtime.state import ShardedParam

_watched: weakref.WeakSet[Source] = weakref.WeakSet()  # Each lives for as long as its weight refers to it.


class Source:
    """This watches one source. It holds the user's memory weakly."""

    def __init__(self, value: Tensor, weight: ShardedParam, attribute: str) -> None:
        self._weight = weakref.ref(weight)
        self._attribute = attribute
        self._storage = weakref.ref(value.untyped_storage())
        self._geometry = (value.storage_offset(), value.shape, value.stride())
        self._dtype = value.dtype
        self._base = weakref.ref(compat.tensors.view_base(value))
        self._version = compat.tensors.version(value)
        self._sample = _sample_of(value.detach())
        self._writes = weight.shard.writes
        _watched.add(self)

    def _tensor(self) -> Tensor | None:
        if (storage := self._storage()) is None or not storage.nbytes():
            return None
        return torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage, *self._geometry)

    def _differs(self, tensor: Tensor) -> bool:
        return not torch.equal(_sample_of(tensor), self._sample)

    def refuse_write(self) -> None:
        if weight := self._weight():
            raise ShardingError(
                f"A tensor was assigned to the .{self._attribute} of {weight.name}, and has been written to since. "
                f"Sharding made a copy of it, which has not changed. Write to the .{self._attribute} itself, or "
                "assign the tensor again after the write."
            )

    def catch_up(self, param: Tensor) -> None:
        """Copy the value of `param` into the source, before `param` gets other data.

        The user may later assign the source to `.data` again, and would expect it to have the updates made in the
        meantime.
        """
        weight = self._weight()
        tensor = self._tensor()
        base = self._base()
        if weight is None or tensor is None or weight.shard.writes == self._writes or 0 in tensor.stride():
            return
        is_rewritten = (
            base is not None and compat.tensors.version(base) != self._version and base.numel() == tensor.numel()
        )
        if (tensor.shape, tensor.dtype) == (param.shape, param.dtype) and not (is_rewritten or self._differs(tensor)):
            tensor.copy_(param.detach().full_tensor())  # type: ignore[attr-defined]


def _sample_of(tensor: Tensor) -> Tensor:
    """Sample the tensor as bytes, so that a NaN equals itself."""
    return sample(tensor).clone(memory_format=torch.contiguous_format).view(torch.uint8)


def watch(value: Tensor, weight: ShardedParam, attribute: str) -> Source | None:
    if type(value) not in (Tensor, torch.nn.Parameter) or value.layout != torch.strided or value.is_meta:
        return None
    shard = weight.shard if attribute == "data" else weight.grad
    if shard is None or shard.rank_local is not None or value.is_inference() or value.is_conj() or not value.numel():
        return None
    with compat.tensors.plain_ops():
        is_shared = shard.local.untyped_storage().data_ptr() == value.untyped_storage().data_ptr()
        return None if is_shared else Source(value, weight, attribute)


def check() -> None:
    """Raise if a source has been written to.

    This runs before each call of a model, each step and each save. It waits for the device only if a source is alive.
    It compares values, since a write through `.data` does not raise a tensor's version.
    """
    if not _watched or compat.autograd.in_backward():
        return
    with compat.tensors.plain_ops():
        alive: dict[torch.device, dict[Source, Tensor]] = {}
        for source in list(_watched):
            if (tensor := source._tensor()) is None:
                _watched.discard(source)
            else:
                alive.setdefault(tensor.device, {})[source] = tensor
        for tensors in alive.values():
            now = torch.cat([_sample_of(tensor) for tensor in tensors.values()])
            if not torch.equal(now, torch.cat([source._sample for source in tensors])):
                written = [source for source, tensor in tensors.items() if source._differs(tensor)]
                _watched.difference_update(written)
                written[0].refuse_write()
