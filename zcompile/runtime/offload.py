"""This module copies offloaded tensors between pinned host memory and the device.

Offloaded local shards live on the host, where the optimizer updates them. They are uploaded on one stream as part of a
gather, so they are prefetched with that gather. Gradients are downloaded on another stream. The same two streams carry
*parked* inputs of blocks, which wait on the host for the backward pass.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.communicator import Communicator
from zcompile.comm.work import WorkQueue
from zcompile.profiling import logged
from zcompile.runtime.state import Shard

Deliver = Callable[[list[Tensor]], None]


class Offload:
    def __init__(self, comm: Communicator, track: Callable[[Tensor], None]) -> None:
        self._comm = comm
        self._track = track
        self.uploaded: Any = None  # This event follows the last upload.
        self.downloads = WorkQueue()
        self.last_parked: weakref.ref[Parked] | None = None  # It is the input of the block that was called last.

    def on_device(self, shards: Sequence[Shard], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
        """Return the local shards on the device. They are safe to read after the event `uploaded`."""
        streams = self._comm.streams
        local = [
            shard.cached("on_device", dtype) if shard.on_host else shard.local for shard, dtype in zip(shards, dtypes)
        ]
        fresh = {
            index: torch.empty_like(shard.local, dtype=dtype, device=self._comm.device)
            for index, (shard, dtype) in enumerate(zip(shards, dtypes))
            if local[index] is None
        }
        if fresh:
            sources = {index: self._on_host(shards[index], copy.dtype) for index, copy in fresh.items()}
            ready = streams.record()
            with logged("upload", sum(copy.nbytes for copy in fresh.values())), streams.on("upload"):
                streams.wait(ready)
                for index, copy in fresh.items():
                    copy.copy_(sources[index], non_blocking=True)
                self.uploaded = streams.record()
        for index, copy in fresh.items():
            weight = shards[index].weight
            if weight is None or weight.is_retained_after(backward=True):  # A retained weight needs no second upload.
                continue
            if weight.model.options.offload == "optimizer" and copy.dtype == weight.wire_dtype:
                shards[index].cache("on_device", copy)
                self._track(copy)
        return [fresh[index] if known is None else known for index, known in enumerate(local)]

    def _on_host(self, shard: Shard, dtype: torch.dtype) -> Tensor:
        """Return the local shard in `dtype`, pinned.

        Casting during the upload would send the wide values to the device.
        """
        if dtype == shard.local.dtype:
            return shard.local
        if (local := shard.cached("narrowed", dtype)) is None:
            local = self._comm.streams.pinned(shard.local.shape, dtype).copy_(shard.local)
            # With this option the shard is uploaded for every gather, so keep the cast.
            if shard.weight and shard.weight.model.options.offload == "parameters":
                shard.cache("narrowed", local)
        return local

    def before_writes(self) -> None:
        """Wait for the uploads, since the host must not change shards that are still on their way up."""
        if self.uploaded is not None:
            self._comm.streams.hold_host(self.uploaded)
            self.uploaded = None

    def download(self, local: list[Tensor], deliver: Deliver) -> None:
        """Start copying `local` to the host, and later pass the copies to `deliver`.

        The host waits only for the previous bucket.
        """
        streams = self._comm.streams
        copies = [streams.pinned(part.shape, part.dtype) for part in local]
        ready = streams.record()
        with logged("download", sum(part.nbytes for part in local)), streams.on("download"):
            streams.wait(ready)
            for copy, part in zip(copies, local):
                copy.copy_(part, non_blocking=True)
            done = streams.record()

        def finish(keep_alive: object = local) -> None:
            with logged("download", count=0):
                streams.hold_host(done)
            deliver(copies)

        self.downloads.append(finish)
        self.downloads.finish(keep=1)

    def park(self, tensor: Tensor | None) -> Parked | None:
        """Start to copy the storage of a block's input to the host.

        Return None if the input is not a plain tensor on the device, or is only a small part of its storage.
        """
        storage = (
            compat.tensors.storage_of(tensor) if type(tensor) is Tensor and tensor.device == self._comm.device else None
        )
        if tensor is None or storage is None or not 0 < storage.nbytes() <= 2 * tensor.nbytes:
            return None
        parked = Parked(
            self._comm, self._track, tensor.detach().as_strided([storage.nbytes() // tensor.itemsize], [1], 0)
        )
        self.last_parked = weakref.ref(parked)
        return parked


class Parked:
    """This is a storage that waits on the host between its block's forward and backward passes.

    It is downloaded during the forward pass, and uploaded one block before it is needed. The host waits for neither
    copy. The compute stream waits for the download before it frees the memory, and for the upload before it reads.
    """

    def __init__(self, comm: Communicator, track: Callable[[Tensor], None], flat: Tensor) -> None:
        self._compute = comm.compute
        self._streams = comm.streams
        self._track = track
        self._device = flat.device
        self._on_device: Tensor | None = None
        self._on_host = comm.streams.pinned(flat.shape, flat.dtype)
        self._copy("download", self._on_host, flat)
        self._on_device = flat

    def _copy(self, stream: str, target: Tensor, source: Tensor) -> None:
        ready = self._streams.record()
        with compat.tensors.plain_ops(), logged(stream, source.nbytes), self._streams.on(stream):
            self._streams.wait(ready)
            target.copy_(source, non_blocking=True)
            self._copied = self._streams.record()

    def view_like(self, tensor: Tensor) -> Callable[[], Tensor] | None:
        """Return a function that gives `tensor` back later, if it lies in this storage. Call this before `leave`."""
        flat = self._on_device
        if (
            flat is None
            or tensor.dtype != flat.dtype
            or compat.tensors.storage_of(tensor) is not compat.tensors.storage_of(flat)
        ):
            return None
        geometry = (tensor.shape, tensor.stride(), tensor.storage_offset())
        return lambda: self._compute.call(self._fetch).as_strided(*geometry)

    def leave(self) -> None:
        if self._on_device is not None:
            self._compute.run(self._streams.wait, self._copied)
            self._on_device = None

    __del__ = leave

    def prefetch(self) -> Tensor:
        if self._compute.is_on_other_stream():
            return self._compute.run(self.prefetch)
        if self._on_device is None:
            self._track(flat := torch.empty(self._on_host.shape, dtype=self._on_host.dtype, device=self._device))
            self._copy("upload", flat, self._on_host)
            self._on_device = flat
        return self._on_device

    def _fetch(self) -> Tensor:
        flat = self.prefetch()
        self._streams.wait(self._copied)
        return flat


def call_on_host(call: Callable[[dict[str, Any]], Any], arguments: dict[str, Any], written: frozenset[str]) -> Any:
    """Run an operator on the host. Its device tensors, such as a step count, are copied there and back."""
    back: list[tuple[Tensor, Tensor]] = []

    def moved(name: str, value: Any) -> Any:
        def move(tensor: Tensor) -> Tensor:
            copy = tensor.cpu()
            if name in written and copy is not tensor:
                back.append((tensor, copy))
            return copy

        return (
            torch.device("cpu") if name == "device" and value is not None else compat.tensors.map_tensors(move, value)
        )

    result = call({name: moved(name, value) for name, value in arguments.items()})
    originals = {id(copy): tensor.copy_(copy) for tensor, copy in back}
    return compat.tensors.map_tensors(lambda tensor: originals.get(id(tensor), tensor), result)
