"""This module stores what a rank keeps for its peers: shards that they may fetch, and gradients that they pushed."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from zcompile.comm.streams import Streams
from zcompile.control.wire import Connection, Message

_STAGING_BYTES = 2**23


class ShardServer:
    """A shard stays here until every rank has dropped it, so a rank may read alone what its peers have deleted."""

    def __init__(self, streams: Streams) -> None:
        self.shards: dict[int, Tensor] = {}
        self.dropped: deque[int] = deque()  # Finalizers append to this, on any thread and under any lock.
        self._streams = streams
        self._staging = streams.pinned([_STAGING_BYTES], torch.uint8) if streams.has_queues else None
        self._staging_lock = threading.Lock()
        self._pushed: dict[int, dict[int, Tensor]] = {}
        self._version = 0
        self._written: Any = None
        self._open = True
        self._changed = threading.Condition()

    def publish(self, version: int) -> None:
        """Record that the write phase `version` has ended, so that peers may fetch the new values."""
        with self._changed:
            self._version = version
            self._written = self._streams.record()
            self._changed.notify_all()

    def take_dropped(self) -> list[int]:
        with self._changed:
            return [self.dropped.popleft() for _ in range(len(self.dropped))]

    def free(self, shards: Iterable[int]) -> None:
        for shard in shards:
            self.shards.pop(shard, None)

    def add_pushed(self, sync_id: int, shards: Iterable[tuple[int, Tensor]]) -> None:
        with self._changed:
            sums = self._pushed.setdefault(sync_id, {})
            for weight, part in shards:
                wide = torch.promote_types(part.dtype, torch.float32)
                sums[weight] = sums[weight].add_(part) if weight in sums else part.to(wide)

    def take_pushed(self, sync_id: int) -> dict[int, Tensor]:
        with self._changed:
            return self._pushed.pop(sync_id, {})

    def close(self) -> None:
        with self._changed:
            self._open = False
            self._changed.notify_all()

    def await_version(self, version: int) -> None:
        """Wait until this rank has finished the write phase `version`, which the asking peer may have left already."""
        with self._changed:
            self._changed.wait_for(lambda: self._version >= version or not self._open)

    def serve_fetch(self, connection: Connection, request: Message) -> None:
        self.await_version(request["version"])
        found = [self.shards.get(shard) for shard, _ in request["items"]]
        shards = [local for local in found if local is not None]
        if len(shards) < len(found) or not self._open:
            return connection.send({"missing": True})
        staged = [self.on_host(local).to(dtype_named(name)) for local, (_, name) in zip(shards, request["items"])]
        connection.send({"sizes": [tensor.nbytes for tensor in staged]}, staged)

    def on_host(self, local: Tensor) -> Tensor:
        """Return a local shard on the host.

        This rank may be in an NCCL kernel that waits for the peer that is asking. So this method only copies bytes,
        into memory that is already pinned. Pinning more memory, allocating on the device or launching a kernel could
        wait for the NCCL kernel.
        """
        if local.is_cpu or self._staging is None:
            return local
        streams = self._streams
        copy = torch.empty(local.numel(), dtype=local.dtype, device="cpu")
        pieces = (flat.view(torch.uint8).split(_STAGING_BYTES) for flat in (local.view(-1), copy))
        streams.claim_thread()
        with self._staging_lock, streams.on("serve"):
            streams.wait(self._written)
            for source, target in zip(*pieces) if local.numel() else ():
                staged = self._staging[: len(source)].copy_(source, non_blocking=True)
                streams.hold_host(streams.record())
                target.copy_(staged)
        return copy

    def serve_push(self, connection: Connection, request: Message) -> None:
        shards = [torch.empty(count, dtype=dtype_named(name), device="cpu") for _, count, name in request["items"]]
        connection.receive_into(shards)
        self.add_pushed(request["sync"], zip((item[0] for item in request["items"]), shards))
        connection.send({})


def dtype_named(name: str) -> torch.dtype:
    return getattr(torch, name.removeprefix("torch."))
