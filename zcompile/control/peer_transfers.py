"""This module makes the peer fetches and pushes of a rank that is not in lockstep.

This rank's GPU may be in an NCCL kernel that waits for a peer, while that peer waits for this rank's serving threads.
Pinning memory, or a copy that blocks on the GPU, could hold up the copies that those threads make. So this module pins
no memory, and waits for the GPU on an event before it copies.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from zcompile.comm.communicator import Communicator
from zcompile.comm.packing import BucketItem
from zcompile.comm.work import Work, WorkQueue
from zcompile.control.client import ControlClient
from zcompile.control.shard_server import ShardServer
from zcompile.control.wire import Message
from zcompile.profiling import logged
from zcompile.timing import TRANSFERS, waiting

_WORKERS = 8


class PeerTransfers:
    def __init__(self, client: ControlClient, server: ShardServer, comm: Communicator) -> None:
        self._device = comm.device
        self._streams = comm.streams
        # These are the ranks of this replica that really exist.
        group = comm.topology.shard_group if len(client.names) > 1 else (0,)
        self._client = client
        self._server = server
        self._group = group
        self._rank = group.index(client.rank)
        world = len(group)
        self._peers = [(self._rank + step) % world for step in range(1, world)]
        self._workers = ThreadPoolExecutor(min(_WORKERS, world), "zcompile-request")
        self.pushes = WorkQueue()

    def fetch(self, ids: Sequence[int], parts: Sequence[BucketItem], version: int, what: str) -> Work:
        locals_ = [part.tensor for part in parts if part.tensor is not None]
        flats = [torch.empty(part.layout.numel, dtype=part.dtype, device="cpu") for part in parts]
        header = {
            "kind": "fetch",
            "version": version,
            "items": [(shard, str(part.dtype)) for shard, part in zip(ids, parts)],
        }
        with logged("fetch", sum(part.nbytes for part in parts)):
            arrived = self._ask_all(lambda peer: (header, [], _shards(parts, flats, peer)), f"the shards of {what}")
            self._await_device()
            for mine, local in zip(_shards(parts, flats, self._rank), locals_):
                mine.copy_(local.view(-1))

        def finish() -> list[Tensor]:
            with logged("fetch", count=0):
                arrived()
                self._await_device()
            all_unsharded = (flat.view(part.layout.shape) for flat, part in zip(flats, parts))
            return [unsharded.to(self._device) for unsharded in all_unsharded]

        return Work(finish)

    def await_version(self, version: int, what: str) -> None:
        """Wait until every peer has made the writes of `version`, so that this rank may read `what`."""
        finish = self._ask_all(
            lambda peer: ({"kind": "fetch", "version": version, "items": []}, [], []),
            f"the others to finish writing before it reads {what}",
        )
        finish()

    def push(self, ids: Sequence[int], parts: Sequence[BucketItem], sync_id: int, what: str) -> None:
        """Send each owner its part of some gradients.

        An owner with an empty shard gets a message too, to learn that the gradient exists.
        """
        flats = [part.tensor.to(part.dtype).contiguous().view(-1) for part in parts if part.tensor is not None]
        self._await_device()
        flats = [flat.cpu() for flat in flats]

        def request(peer: int) -> tuple[Message, list[Tensor], list[Tensor]]:
            shards = _shards(parts, flats, peer)
            items = [(weight, row.numel(), str(row.dtype)) for weight, row in zip(ids, shards)]
            return {"kind": "push", "sync": sync_id, "items": items}, shards, []

        with logged("push", sum(part.nbytes for part in parts)):
            taken = self._ask_all(request, f"the owners to take the gradients of {what}")
            self._server.add_pushed(sync_id, zip(ids, [row.clone() for row in _shards(parts, flats, self._rank)]))

        def finish() -> None:
            with logged("push", count=0), waiting(TRANSFERS):
                taken()

        self.pushes.append(finish)

    def close(self) -> None:
        self._workers.shutdown()

    def _await_device(self) -> None:
        self._streams.hold_host(self._streams.record())

    def _ask_all(
        self, request: Callable[[int], tuple[Message, list[Tensor], list[Tensor]]], what: str
    ) -> Callable[[], None]:
        # A worker thread holds its arguments until after its future is done. So `send` takes the tensors out of this
        # dict instead. They are then freed as soon as the caller drops them, and not whenever the worker next runs.
        requests = {peer: request(peer) for peer in self._peers}

        def send(peer: int) -> None:
            self._client.request(self._group[peer], *requests.pop(peer))

        futures = {peer: self._workers.submit(send, peer) for peer in self._peers}

        def finish() -> None:
            for peer, future in futures.items():
                try:
                    future.result()
                except OSError as error:
                    raise self._client.blame(what, self._group[peer]) from error

        return finish


def _shards(parts: Sequence[BucketItem], flats: Sequence[Tensor], rank: int) -> list[Tensor]:
    return [flat[part.layout.elements(rank)] for part, flat in zip(parts, flats)]
