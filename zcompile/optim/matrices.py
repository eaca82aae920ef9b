"""This module applies a function to each unsharded matrix of some sharded tensors, once, on one rank.

The matrices are handled in *rounds*, with one matrix for each rank in a round. An all-to-all brings each rank its
matrix, and a second all-to-all returns the results to the owners. So a rank holds about one unsharded matrix at a time.
Each rank derives the rounds from the shapes alone, and the replicas of a mesh divide the rounds among themselves.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.communicator import Communicator
from zcompile.comm.hierarchical import all_reduce
from zcompile.profiling import logged
from zcompile.runtime.context import runtime_of
from zcompile.runtime.state import Shard, names

Function = Callable[[Shard, Tensor], Tensor]


class _Matrix(NamedTuple):
    shard: Shard
    start: int  # This is the matrix's offset in the flattened tensor.
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        """Return the largest number of the matrix's elements that one rank has."""
        return min(self.size, self.shard.layout.chunk)

    @property
    def holders(self) -> range:
        chunk = self.shard.layout.chunk
        return range(self.start // chunk, (self.start + self.size - 1) // chunk + 1)

    def local(self, rank: int) -> Tensor:
        """Return this rank's part of the matrix, flattened."""
        offset = self.start - self.shard.layout.elements(rank).start
        return self.shard.local.view(-1)[max(offset, 0) : max(offset + self.size, 0)]

    def spans(self) -> list[tuple[slice, int]]:
        """Return the runs of consecutive ranks that hold equally many of the matrix's elements, in order.

        Each run is a slice of ranks, paired with the number of elements that each of those ranks holds.
        """
        chunk = self.shard.layout.chunk
        holders = self.holders
        first = min((holders[0] + 1) * chunk - self.start, self.size)
        last = (self.size - first) - max(len(holders) - 2, 0) * chunk
        runs = [
            (holders[0], holders[0] + 1, first),
            (holders[0] + 1, holders[-1], chunk),
            (holders[-1], holders.stop, last),
        ]
        return [(slice(start, stop), count) for start, stop, count in runs if start < stop and count]


def matrix_shape(shape: Sequence[int]) -> torch.Size:
    """Return the shape of a tensor's matrices.

    A tensor of four dimensions is taken for a convolution's filters, and is one matrix with a row for each output
    channel. Any other tensor is a stack of matrices over its last two dimensions.
    """
    return torch.Size((shape[0], math.prod(shape[1:])) if len(shape) == 4 else shape[-2:])


def transform(shards: Sequence[Shard], function: Function) -> None:
    """Apply `function` to each matrix in place, in a write phase. All of `shards` have one dtype."""
    for comm in dict.fromkeys(shard.comm for shard in shards):
        on_comm = [shard for shard in shards if shard.comm is comm and shard.layout.numel]
        runtime_of(shards[0] if not on_comm else on_comm[0]).agreement.barrier(
            ("matrices", [shard.id for shard in on_comm]), f"orthogonalizing {names(on_comm)}"
        )
        with compat.tensors.plain_ops():
            _transform(comm, on_comm, function)


def _transform(comm: Communicator, shards: list[Shard], function: Function) -> None:
    rank = comm.shard_rank
    replicas = comm.replicate_group
    found = [
        _Matrix(shard, start, shape)
        for shard in shards
        for shape in [matrix_shape(shard.layout.shape)]
        for start in range(0, shard.layout.numel, math.prod(shape))
    ]
    # Sorting by cost gives each round matrices that take about equally long.
    found.sort(key=lambda matrix: -min(matrix.shape) * matrix.size)
    # A matrix that lies entirely on one rank, as an expert's matrix often does, need not travel.
    at_home = [[matrix] for matrix in found if matrix.holders == range(rank, rank + 1)]
    spread = [matrix for matrix in found if len(matrix.holders) > 1]
    rounds = [spread[start : start + comm.world] for start in range(0, len(spread), comm.world)]
    for number, matrices in itertools.chain(enumerate(rounds), enumerate(at_home)):
        if number % replicas.world != replicas.rank:
            for matrix in matrices:
                matrix.local(rank).zero_()
        elif len(matrices[0].holders) > 1:
            _run_round(comm, matrices, function)
        else:
            (matrix,) = matrices
            flat = matrices[0].local(rank)
            flat.view(matrix.shape).copy_(function(matrix.shard, flat.to(comm.device).view(matrix.shape)))
    rows = [shard.local.view(-1) for shard in shards if shard.local.numel() and replicas.world > 1]
    if flats := [flat.to(comm.device) for flat in rows]:  # Each element is zero on all replicas but one.
        comm.complete(
            functools.partial(all_reduce, flats, replicas, replicas, comm.side), "the other replicas' updates"
        )
        compat.tensors.foreach_copy_(rows, flats)


def _run_round(comm: Communicator, matrices: list[_Matrix], function: Function) -> None:
    rank = comm.shard_rank
    width = max(matrix.width for matrix in matrices)
    rows = torch.empty((comm.world, width), dtype=matrices[0].shard.local.dtype, device=comm.device)
    parts = [(matrix.local(rank), row) for matrix, row in zip(matrices, rows)]
    places = [row[: len(local)] for local, row in parts]
    locals_ = [local for local, _ in parts]
    compat.tensors.foreach_copy_(places, locals_)
    arrived = _exchange(comm, rows, torch.empty_like(rows))
    if rank < len(matrices):
        matrix = matrices[rank]
        pieces = [arrived[ranks, :count] for ranks, count in matrix.spans()]
        result = function(matrix.shard, torch.cat([piece.flatten() for piece in pieces]).view(matrix.shape))
        for piece, values in zip(pieces, result.flatten().split([piece.numel() for piece in pieces])):
            piece.copy_(values.view(piece.shape))
    _exchange(comm, arrived, rows)
    compat.tensors.foreach_copy_(locals_, places)


def _exchange(comm: Communicator, sent: Tensor, received: Tensor) -> Tensor:
    with logged("all_to_all", sent.nbytes):
        comm.complete(comm.collectives.transport.all_to_all([sent], [received]), "the shards of matrices")
    return received
