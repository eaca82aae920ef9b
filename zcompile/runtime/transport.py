"""Asynchronous collectives on a process group. Every buffer has one row for each rank."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zcompile import compat

Finish = Callable[[float], None]
"""Orders the current stream (on CPU, the host) after a collective. It takes a timeout in seconds."""


class Transport(abc.ABC):
    """All ranks must start the same collectives in the same order."""

    landings = 0  # temporaries of the size of its sum, that a reduction holds

    @abc.abstractmethod
    def all_gather(self, buffers: Sequence[Tensor]) -> Finish:
        """Fill the other ranks' rows of each buffer."""

    @abc.abstractmethod
    def reduce_scatter(self, buffers: Sequence[Tensor], sums: Sequence[Tensor]) -> Finish:
        """Add up this rank's row of each buffer over all ranks, into `sums`."""

    def usable(self) -> bool:
        return True


class NativeTransport(Transport):
    """The process group's own collectives: the fastest on NCCL, and all that gloo has for CUDA tensors."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self._rank = group, group.rank()

    def all_gather(self, buffers: Sequence[Tensor]) -> Finish:
        raw = [buffer.view(torch.uint8) for buffer in buffers]
        return self._finish(
            [compat.all_gather_single(rows.view(-1), rows[self._rank], self._group, async_op=True) for rows in raw]
        )

    def reduce_scatter(self, buffers: Sequence[Tensor], sums: Sequence[Tensor]) -> Finish:
        return self._finish(
            [
                compat.reduce_scatter_single(_real(total), _real(rows), group=self._group, async_op=True)
                for rows, total in zip(buffers, sums)
            ]
        )

    def usable(self) -> bool:
        return dist.is_initialized()

    def _finish(self, works: list[Any]) -> Finish:
        def finish(timeout: float) -> None:
            # With a timeout NCCL would block the host. Its watchdog and our next exchange see a lost peer.
            for work in works:
                work.wait()

        return finish


def _real(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).view(-1)


class PairwiseTransport(Transport):
    """Sends and receives straight into place, on a gloo group of our own.

    gloo's all-gather copies through a temporary and its reduce-scatter is an all-reduce, so this takes under
    half their time.
    """

    def __init__(self, store: dist.Store, rank: int, world: int, timeout: float) -> None:
        self._group: Any = dist.ProcessGroupGloo(store, rank, world, timedelta(seconds=max(timeout, 60)))  # type: ignore[call-arg]
        self._rank, self._tag = rank, 0
        self._peers = [(rank + step) % world for step in range(1, world)]
        self.landings = world - 2

    def all_gather(self, buffers: Sequence[Tensor]) -> Finish:
        return self._exchange([(peer, rows[self._rank], rows[peer]) for rows in buffers for peer in self._peers])

    def reduce_scatter(self, buffers: Sequence[Tensor], sums: Sequence[Tensor]) -> Finish:
        parts = [[total, *(torch.empty_like(total) for _ in self._peers[1:])] for total in sums]
        arrived = self._exchange(
            [
                (peer, rows[peer], part)
                for rows, landing in zip(buffers, parts)
                for peer, part in zip(self._peers, landing)
            ]
        )

        def finish(timeout: float) -> None:
            arrived(timeout)
            for rows, (total, *others) in zip(buffers, parts):
                for part in (rows[self._rank], *others):
                    total.add_(part)

        return finish

    def _exchange(self, pairs: list[tuple[int, Tensor, Tensor]]) -> Finish:
        # Messages between two ranks pair up by tag. gloo sends only once the receive is posted, so post those first.
        tags = [(self._tag + index // len(self._peers)) % 2**30 for index in range(len(pairs))]
        self._tag += len(pairs)
        works = [self._group.recv([into.view(torch.uint8)], peer, tag) for (peer, _, into), tag in zip(pairs, tags)]
        works += [self._group.send([data.view(torch.uint8)], peer, tag) for (peer, data, _), tag in zip(pairs, tags)]

        def finish(timeout: float) -> None:
            for work in works:
                work.wait(timedelta(seconds=timeout))

        return finish


class FakeTransport(Transport):
    """For torch's fake process group, where the other ranks do not exist. Their rows are left as they are."""

    def all_gather(self, buffers: Sequence[Tensor]) -> Finish:
        return lambda timeout: None

    def reduce_scatter(self, buffers: Sequence[Tensor], sums: Sequence[Tensor]) -> Finish:
        for rows, total in zip(buffers, sums):
            total.copy_(rows[0])
        return lambda timeout: None


class SoloTransport(FakeTransport):
    """A world of one rank."""


def transport_for(group: dist.ProcessGroup, store: dist.Store, device: torch.device, timeout: float) -> Transport:
    if group.size() == 1:
        return SoloTransport()
    if device.type == "cpu":
        return PairwiseTransport(store, group.rank(), group.size(), timeout)
    return NativeTransport(group)
