"""This module gives a sharded tensor an address and a storage.

Code that only compares addresses or storages, to find tied weights, gets stand-ins and gathers nothing. A kernel gets
the address and the storage of an unsharded copy. That copy lives until the enclosing custom autograd Function, Triton
launch or module call has returned.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from zcompile import compat, compiler
from zcompile.control.fingerprints import sample
from zcompile.errors import ShardingError
from zcompile.runtime.context import runtime_of
from zcompile.runtime.state import Shard

_WATCHED_WHOLE = 2**20  # A copy with more elements than this is only sampled when it is checked for writes.
_storages: weakref.WeakKeyDictionary[object, Storage] = weakref.WeakKeyDictionary()


def no_address(name: str, reason: str) -> ShardingError:
    return ShardingError(
        f"{name} is sharded, so it has no address for a kernel {reason}. Pass the kernel its full_tensor(), through "
        "which gradients flow, or register the kernel as an operator with torch.library."
    )


@functools.total_ordering
class Address:
    """This is a stand-in for an address, which compares, hashes and adds as a pointer does.

    It is not an `int`. Converting it to an `int` gathers the weight, and returns the address of the unsharded copy.
    """

    def __init__(self, number: int, name: str, real: Callable[[], int] | None = None) -> None:
        self._number = number
        self._name = name
        self._real = real

    def __hash__(self) -> int:
        return hash(self._number)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Address) and self._number == other._number

    def __lt__(self, other: Address | int) -> bool:
        return self._number < (other._number if isinstance(other, Address) else other)

    def __add__(self, offset: int) -> Address:
        return Address(self._number + offset, self._name, lambda: self.__index__() + offset)

    __radd__ = __add__

    def __sub__(self, other: Address | int) -> Address | int:
        return self._number - other._number if isinstance(other, Address) else self + -other

    def __mod__(self, alignment: int) -> int:
        return self._number % alignment

    def __repr__(self) -> str:
        return str(self._number)

    def __format__(self, spec: str) -> str:
        return format(self._number, spec)

    @compiler.disable
    def __index__(self) -> int:
        if self._real is None:
            raise no_address(self._name, "in its storage")
        return self._real()

    _as_parameter_ = property(__index__)  # ctypes asks an argument for this.


class Storage(torch.UntypedStorage):
    """This storage has the unsharded size, and lies on the meta device."""

    address: Address

    def data_ptr(self) -> Any:
        return self.address

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ShardingError(f"{self.address._name} is sharded, so its storage has no bytes. Use its full_tensor().")

    resize_ = copy_ = fill_ = share_memory_ = clone = cpu = __getitem__ = __setitem__ = __reduce__ = _refuse


class LentCopy:
    """This is an unsharded copy of a weight, whose address a kernel has been given.

    A write to the copy would not reach the shard, so it is an error. The copy is checked for writes when its weight is
    next read, and when the copy is freed.
    """

    def __init__(self, shard: Shard, flat: Tensor) -> None:
        self._shard = shard
        self._runtime = runtime_of(shard)
        self._before: Tensor | None = None
        is_borrowed = flat.storage_offset() or shard.shared or shard.reads_rank_local
        self.memory = flat.clone() if is_borrowed else flat
        # With only one rank, `memory` may be the local shard itself, and then a write to it is not lost.
        if shard.comm.solo and self.memory.data_ptr() == shard.local.data_ptr():
            return
        rows = self.memory.view(shard.layout.shape) if flat.numel() == shard.layout.numel else self.memory
        self._watched = self.memory if flat.numel() <= _WATCHED_WHOLE else sample(rows)
        self._before = self._watched.clone()
        shard.lent = shard.lent or weakref.WeakSet()
        shard.lent.add(self)

    def check(self) -> None:
        """Check that the copy is unchanged.

        A later `DeviceChecks.poll` raises any error, since this method may be running in a finalizer.
        """
        if self._before is not None:
            with compat.tensors.plain_ops():
                written = self._watched.contiguous().view(torch.uint8).ne(self._before.view(torch.uint8)).any()
                self._runtime.checks.postpone(written, functools.partial(_refuse_write, self._shard))

    __del__ = check


def _refuse_write(shard: Shard) -> None:
    for lent in shard.lent or ():
        lent._before = None
    shard.retain(None)
    runtime_of(shard).drop_prefetched()
    raise ShardingError(
        f"A kernel has written to {shard.name} through its address, which is that of a copy, so the weight has not "
        "changed. Have the kernel write to its full_tensor(), and then copy_ that into the weight."
    )


def storage_of(source: object, nbytes: int, name: str) -> Storage:
    """Return the stand-in storage for `source`, which stays the same object for as long as `source` lives.

    The storage's address is higher than any real address.
    """
    if (storage := _storages.get(source)) is None:
        storage = _storages[source] = Storage(nbytes, device="meta")  # type: ignore[call-arg]
        storage.address = Address(id(source) << 48, name)
    return storage


def data_ptr(tensor: Any, name: str) -> Any:
    """Return a real address or a stand-in for `tensor`, depending on which library is asking.

    `tensor` must have the methods `full_tensor` and `_memory`, and its `untyped_storage` must return a `Storage`.
    """
    use = compat.frames.use_of_pointer()
    if use == "none":
        return 0
    if use == "safetensors" and not isinstance(tensor, torch.nn.Parameter):
        unsharded: Tensor = tensor.detach().full_tensor()
        tensor._saved_bytes = unsharded  # safetensors holds on to the tensor while it reads these bytes.
        return unsharded.data_ptr()
    offset = tensor.storage_offset() * tensor.itemsize

    def real() -> int:
        return tensor._memory().data_ptr() + offset

    if use == "safetensors":
        raise no_address(name, "or a writer to read")
    return Address(tensor.untyped_storage().data_ptr()._number + offset, name, real) if use == "comparing" else real()
