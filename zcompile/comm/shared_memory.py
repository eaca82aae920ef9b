"""This module keeps the shards of CPU ranks on one host side by side in shared memory, so a gather copies nothing.

The memory has no name in any file system. Only processes of the same user can open it, and it is freed when the last
process that maps it exits.
"""

from __future__ import annotations

import contextlib
import functools
import math
import mmap
import os
import secrets
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from zcompile.comm.communicator import Communicator
from zcompile.comm.layout import Layout
from zcompile.comm.transport import Finish, ReduceScatter
from zcompile.profiling import logged

ALIGNMENT = 64
SLOT_BYTES = 2**22
_DEPTH = 4
AnyFailed = Callable[[bool], bool]  # This is a barrier that returns whether any rank passed True.
# A piece is some columns of a buffer, the same columns of the buffer's sum, and the piece's offset in a slot.
_Piece = tuple[Tensor, Tensor, int]


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def allocate(comm: Communicator, any_failed: AnyFailed, nbytes: int) -> mmap.mmap:
    """Return memory that all ranks map. If any rank cannot map it, all raise OSError."""
    token = secrets.randbits(62)
    descriptor = -1
    memory = None
    fault = None
    try:
        if comm.shard_rank == 0:
            descriptor = _create(token, max(nbytes, 1))
    except OSError as error:
        fault = error
    try:
        where = torch.tensor([os.getpid(), descriptor, token], device="cpu")
        pid, number, token = comm.exchange(where, "the place of the shared memory")[0].tolist()
        try:
            memory = _open(f"/proc/{pid}/fd/{number}", token, max(nbytes, 1))
        except OSError as error:
            fault = fault or error
        failed = any_failed(fault is not None)
    finally:
        if descriptor >= 0:
            os.close(descriptor)
    if failed or memory is None:
        raise OSError(f"{nbytes} bytes of shared memory cannot be had on all ranks: {fault or 'another rank failed'}")
    return memory


def _create(token: int, nbytes: int) -> int:
    if not hasattr(os, "memfd_create"):
        raise OSError("it needs Linux")
    descriptor = os.memfd_create(f"zcompile-{token}")
    try:
        os.fchmod(descriptor, 0o600)
        os.posix_fallocate(descriptor, 0, nbytes)  # A shortage found only on first touch would be a bus error.
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _open(path: str, token: int, nbytes: int) -> mmap.mmap:
    if f"zcompile-{token}" not in os.readlink(path):
        raise OSError("the first rank is on another host, or in another container")
    with open(path, "r+b") as file:
        return mmap.mmap(file.fileno(), nbytes)


def _tensor(memory: mmap.mmap, offset: int, count: int, dtype: torch.dtype) -> Tensor:
    if not count:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=offset)


@dataclass(frozen=True)
class Region:
    """A `Region` is the place of one unsharded weight in shared memory. Each rank writes only its local shard."""

    memory: mmap.mmap
    offset: int
    layout: Layout
    dtype: torch.dtype

    def rows(self, rank: int) -> Tensor:
        span = self.layout.elements(rank)
        offset = self.offset + span.start * self.dtype.itemsize
        return _tensor(self.memory, offset, span.stop - span.start, self.dtype).view(self.layout.local_shape(rank))

    def unsharded(self, counted: bool) -> Tensor:
        with logged("shared_read", self.layout.numel * self.dtype.itemsize) if counted else contextlib.nullcontext():
            return _tensor(self.memory, self.offset, self.layout.numel, self.dtype).view(self.layout.shape)


class SharedTransport(ReduceScatter):
    """This reduce-scatter copies the peers' parts of a gradient into this rank's outbox, where the peers sum them.

    The *outbox* is a ring of *slots* in shared memory. Owners add in a fixed order, so the result is the same on every
    run.

    A rank signals that it has filled slot n by all-gathering one byte on the inner transport. Before it fills slot n,
    it waits for all ranks' signals for slot n - `_DEPTH`, and sums that slot. Those signals show that all ranks have
    summed slot n - 2 * `_DEPTH`. So a ring of 2 * `_DEPTH` slots can be reused without any reply.
    """

    def __init__(self, comm: Communicator, any_failed: AnyFailed) -> None:
        self._comm = comm
        self._inner = comm.collectives.transport
        self._rank = comm.shard_rank
        self._world = comm.world
        self.divisor = comm.world
        self._cell = max(SLOT_BYTES // (comm.world - 1) // ALIGNMENT, 1) * ALIGNMENT
        shape = (comm.world, 2 * _DEPTH, comm.world - 1, self._cell)
        nbytes = math.prod(shape)
        self._outboxes = _tensor(allocate(comm, any_failed, nbytes), 0, nbytes, torch.uint8).view(shape)
        self._pending: deque[tuple[int, list[_Piece], Finish]] = deque()
        self._count = 0

    def reduce_scatter(self, buffers: Sequence[Tensor], sums: Sequence[Tensor]) -> Finish:
        for pieces in self._cut(buffers, sums):
            self._comm.complete(functools.partial(self._add_up, self._count - _DEPTH + 1), "gradients in shared memory")
            for rows, _, offset in pieces:
                for step in range(1, self._world):
                    theirs = rows[(self._rank + step) % self._world]
                    torch.mul(theirs, 1 / self._world, out=self._place(self._rank, self._count, step, offset, theirs))
            signal = torch.zeros(self._world, 1, dtype=torch.uint8, device="cpu")
            self._pending.append((self._count, pieces, self._inner.all_gather([signal])))
            self._count += 1
        return functools.partial(self._add_up, self._count)

    def _add_up(self, count: int, timeout: float) -> None:
        """Finish the sums of the first `count` slots."""
        while self._pending and self._pending[0][0] < count:
            slot, pieces, filled = self._pending.popleft()
            filled(timeout)
            for rows, total, offset in pieces:
                for step in range(1, self._world):
                    theirs = self._place((self._rank - step) % self._world, slot, step, offset, total)
                    known, scale = (rows[self._rank], 1 / self._world) if step == 1 else (total, 1)
                    torch.add(theirs, known, alpha=scale, out=total)

    def _place(self, sender: int, slot: int, step: int, offset: int, like: Tensor) -> Tensor:
        return self._outboxes[sender, slot % (2 * _DEPTH), step - 1, offset : offset + like.nbytes].view(like.dtype)

    def _cut(self, buffers: Sequence[Tensor], sums: Sequence[Tensor]) -> Iterator[list[_Piece]]:
        """Yield the columns that go into each slot."""
        pieces: list[_Piece] = []
        offset = 0
        for rows, total in zip(buffers, sums):
            done = 0
            while done < len(total):
                if offset == self._cell:
                    yield pieces
                    pieces = []
                    offset = 0
                columns = slice(done, done + (self._cell - offset) // total.itemsize)
                pieces.append((rows[:, columns], total[columns], offset))
                done = columns.stop
                offset = offset + aligned(total[columns].nbytes)
        if pieces:
            yield pieces
