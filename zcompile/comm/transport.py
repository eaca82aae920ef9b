"""This module starts asynchronous collectives on a process group. Every buffer has one row for each rank."""

from __future__ import annotations

import abc
import contextlib
import copy
import itertools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zcompile import compat
from zcompile.comm import process_group

# This function makes the current stream, or on CPU the host, wait for a collective. It takes a timeout in seconds.
Finish = Callable[[float], None]

_CHANNELS = 2**12


class AllGather(abc.ABC):
    rank: int
    packs = True  # This says whether small tensors may share a buffer.

    @abc.abstractmethod
    def all_gather(self, buffers: Sequence[Tensor]) -> Finish:
        """Fill the other ranks' rows of each buffer."""


class ReduceScatter(abc.ABC):
    packs = True
    widens = False  # This says whether the sums are float32 even if the buffers are in 16 bits.
    divisor = 1  # The reduction divides the sums by this as it goes, which saves a separate kernel.
    copies = 0.0  # This is the scratch memory that a reduction holds, as a multiple of the size of its buffers.

    @abc.abstractmethod
    def reduce_scatter(self, buffers: Sequence[Tensor], sums: Sequence[Tensor]) -> Finish:
        """Add up this rank's row of each buffer over all ranks, divide by `divisor`, and write the result to `sums`."""


class Transport(AllGather, ReduceScatter):
    """A `Transport` starts collectives among some ranks, which must all start the same ones in the same order."""

    world: int
    # This is set if each collective costs a kernel launch and a ring's latency, so that few large collectives are best.
    launches = False

    @abc.abstractmethod
    def all_to_all(self, sent: Sequence[Tensor], received: Sequence[Tensor]) -> Finish:
        """Give each rank its row of every rank's buffers in `sent`, including its own."""

    @abc.abstractmethod
    def all_to_all_rows(self, sent: Tensor, received: Tensor, to_each: list[int], from_each: list[int]) -> Finish:
        """Send each rank the next `to_each[rank]` rows of `sent`, and receive `from_each[rank]` rows from it."""

    def among(self, ranks: Sequence[int], purpose: str = "") -> Transport:
        """Return a transport for some of the ranks. All ranks call this at the same point.

        NCCL runs a communicator's collectives one after another, whatever their streams. Each communicator also takes
        memory. So transports of the same ranks share an NCCL communicator, unless their `purpose`s differ.
        """
        return self._among(ranks, purpose) if len(ranks) > 1 else SoloTransport()

    @abc.abstractmethod
    def _among(self, ranks: Sequence[int], purpose: str) -> Transport: ...

    def usable(self) -> bool:
        return True


class NativeTransport(Transport):
    """This transport uses the process group's own collectives.

    They are the fastest choice on NCCL, and the only choice for CUDA tensors on gloo. On NCCL, an all-gather or an
    all-to-all takes one launch for all its buffers, and a reduce-scatter takes one for each dtype. NCCL queues a launch
    on the caller's stream, and so at that stream's priority.
    """

    launches = True

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self.rank = group.rank()
        self.world = group.size()
        self._nccl = compat.distributed.is_nccl(group)
        self._starting = contextlib.nullcontext if self._nccl else compat.distributed.unprofiled

    def _among(self, ranks: Sequence[int], purpose: str) -> Transport:
        members = tuple(dist.get_global_rank(self._group, rank) for rank in ranks)
        if self._nccl and not purpose:
            return NativeTransport(process_group.group_of(members))
        return NativeTransport(process_group.private_group(members, None if self._nccl else "gloo", purpose))

    def all_to_all(self, sent: Sequence[Tensor], received: Sequence[Tensor]) -> Finish:
        with self._starting():
            return _waiting_for(compat.distributed.start_all_to_alls(self._group, received, sent))

    def all_to_all_rows(self, sent: Tensor, received: Tensor, to_each: list[int], from_each: list[int]) -> Finish:
        with self._starting():
            work = compat.distributed.start_uneven_all_to_all(self._group, received, sent, from_each, to_each)
        return _waiting_for([work])

    def all_gather(self, buffers: Sequence[Tensor]) -> Finish:
        results = []
        sources = []
        for buffer in buffers:
            raw = buffer.view(torch.uint8)
            width = raw.shape[1]
            results.append(compat.tensors.reinterpret(raw, (self.world * width,), (1,), 0))
            sources.append(compat.tensors.reinterpret(raw, (width,), (1,), self.rank * width))
        with self._starting():
            return _waiting_for(compat.distributed.start_all_gathers(self._group, results, sources))

    def reduce_scatter(self, buffers: Sequence[Tensor], sums: Sequence[Tensor]) -> Finish:
        by_dtype: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
        for rows, total in zip(map(_real, buffers), map(_real, sums)):
            results, sources = by_dtype.setdefault(rows.dtype, ([], []))
            results.append(total)
            sources.append(rows)
        with self._starting():
            started = [compat.distributed.start_reduce_scatters(self._group, *lists) for lists in by_dtype.values()]
        return _waiting_for(list(itertools.chain(*started)))

    def usable(self) -> bool:
        return dist.is_initialized()


def _waiting_for(works: list[dist.Work | None]) -> Finish:
    def finish(timeout: float) -> None:
        # `timeout` is not passed on, because NCCL would then block the host. NCCL's watchdog and the next agreement
        # detect a lost peer.
        for work in works:
            if work is not None:
                work.wait()

    return finish


def _real(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).view(-1)


class PairwiseTransport(Transport):
    """This transport sends and receives directly into place, on a private gloo group.

    gloo's all-gather copies through a temporary and its reduce-scatter is an all-reduce, so this takes under
    half their time.
    """

    def __init__(self, store: dist.Store, rank: int, world: int, timeout: float) -> None:
        self._group: Any = dist.ProcessGroupGloo(store, rank, world, timedelta(seconds=max(timeout, 60)))  # type: ignore[call-arg]
        self._channels = itertools.count()
        self._join(range(world), rank)

    def _join(self, members: Sequence[int], rank: int) -> None:
        self._members = members
        self.rank = rank
        self.world = len(members)
        self._peers = [(rank + step) % self.world for step in range(1, self.world)]
        self._channel = next(self._channels) % _CHANNELS
        self._tag = 0
        self.copies = (self.world - 2) / self.world

    def _among(self, ranks: Sequence[int], purpose: str) -> Transport:
        """Return a transport that shares this one's connections and uses different tags."""
        part = copy.copy(self)
        part._join([self._members[rank] for rank in ranks], list(ranks).index(self.rank))
        return part

    def all_to_all(self, sent: Sequence[Tensor], received: Sequence[Tensor]) -> Finish:
        pairs = list(zip(sent, received))
        arrived = self._exchange([(peer, rows[peer], into[peer]) for rows, into in pairs for peer in self._peers])
        for rows, into in pairs:
            into[self.rank].copy_(rows[self.rank])
        return arrived

    def all_to_all_rows(self, sent: Tensor, received: Tensor, to_each: list[int], from_each: list[int]) -> Finish:
        outgoing = sent.split(to_each)
        incoming = received.split(from_each)
        arrived = self._exchange([(peer, outgoing[peer], incoming[peer]) for peer in self._peers])
        incoming[self.rank].copy_(outgoing[self.rank])
        return arrived

    def all_gather(self, buffers: Sequence[Tensor]) -> Finish:
        return self._exchange([(peer, rows[self.rank], rows[peer]) for rows in buffers for peer in self._peers])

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
                for part in (rows[self.rank], *others):
                    total.add_(part)

        return finish

    def _exchange(self, pairs: list[tuple[int, Tensor, Tensor]]) -> Finish:
        # Messages between two ranks pair up by tag. gloo sends only once the matching receive is posted, so the
        # receives are posted first.
        tags = [
            (self._tag + index // len(self._peers)) % 2**18 * _CHANNELS + self._channel for index in range(len(pairs))
        ]
        pairs = [(self._members[peer], data, into) for peer, data, into in pairs]
        self._tag += len(pairs)
        with compat.distributed.unprofiled():
            works = [self._group.recv([into.view(torch.uint8)], to, tag) for (to, _, into), tag in zip(pairs, tags)]
            works += [self._group.send([data.view(torch.uint8)], to, tag) for (to, data, _), tag in zip(pairs, tags)]

        def finish(timeout: float) -> None:
            for work in works:
                work.wait(timedelta(seconds=timeout))

        return finish


class FakeTransport(Transport):
    """This transport serves torch's fake process group.

    The other ranks do not exist. A gather fills their rows with copies of this rank's shard.
    """

    launches = True  # The fake group stands for a job on GPUs.

    def __init__(self, rank: int = 0, world: int = 1) -> None:
        self.rank = rank
        self.world = world

    def _among(self, ranks: Sequence[int], purpose: str) -> Transport:
        return FakeTransport(list(ranks).index(self.rank), len(ranks))

    def all_to_all(self, sent: Sequence[Tensor], received: Sequence[Tensor]) -> Finish:
        for rows, into in zip(sent, received):
            into.copy_(rows)
        return lambda timeout: None

    def all_to_all_rows(self, sent: Tensor, received: Tensor, to_each: list[int], from_each: list[int]) -> Finish:
        received.zero_()
        return lambda timeout: None

    def all_gather(self, buffers: Sequence[Tensor]) -> Finish:
        for rows in buffers if self.world > 1 else ():
            rows.copy_(rows[self.rank].clone())
        return lambda timeout: None

    def reduce_scatter(self, buffers: Sequence[Tensor], sums: Sequence[Tensor]) -> Finish:
        for rows, total in zip(buffers, sums):
            total.copy_(rows[0])
        return lambda timeout: None


class SoloTransport(FakeTransport):
    """This transport serves a world of one rank."""

    launches = False
