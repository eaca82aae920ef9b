"""Composes the way that a model's weights and gradients travel, from its options and the topology."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from zcompile.comm import topology
from zcompile.comm.communicator import Communicator
from zcompile.comm.hierarchical import HostFirst, Replicated
from zcompile.comm.quantized import Codec, QuantizedAllGather, QuantizedReduceScatter
from zcompile.comm.transport import AllGather, ReduceScatter, Transport
from zcompile.options import Options


class Routes:
    """One model's transports for gathers and reductions. All ranks make them together."""

    def __init__(self, comm: Communicator, options: Options, dtypes: set[torch.dtype]) -> None:
        """`dtypes` are those of the parameters. One that a parameter gets later is not quantized."""
        self._comm = comm
        size = topology.run_size(options.secondary_shards or comm.world, comm.world)
        # The neighbours that share secondary shards, if there are any.
        self.near = self._among(topology.neighbours(comm.shard_rank, size)) if size < comm.world else None
        self.exact_reduce = self._reduce(None)
        self.quantized_gathers: dict[torch.dtype, AllGather] = {}
        self.quantized_reduces: dict[torch.dtype, ReduceScatter] = {}
        floats = (dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize in (2, 4))
        for dtype in sorted(floats, key=str):
            wire, compiled = options.wire_dtype(dtype), options.compiler == "inductor"
            if options.quantize_weights and not comm.solo:
                codec = Codec(8, wire, comm.side, compiled)
                self.quantized_gathers[wire] = QuantizedAllGather(comm.collectives.transport, codec)
            if options.quantize_gradients and comm.topology.size > 1:
                sent = options.reduce_dtype or wire
                self.quantized_reduces[sent] = self._reduce(Codec(4, sent, comm.side, compiled))

    def _among(self, shard_ranks: Sequence[int]) -> Transport:
        return self._comm.dp_group.among([self._comm.topology.own[rank] for rank in shard_ranks])

    def _reduce(self, codec: Codec | None) -> ReduceScatter:
        comm, replicated = self._comm, len(self._comm.topology.groups) > 1
        if codec is None and not replicated:
            return comm.collectives.transport
        size = self.near.world if self.near else comm.topology.per_host
        within: ReduceScatter
        if codec is None or (replicated and size == comm.world):
            within = self._among(range(comm.world))
        else:
            size = size % comm.world or 1  # on one host, every link counts as slow
            near = self._among(topology.neighbours(comm.shard_rank, size))
            far = self._among(topology.counterparts(comm.shard_rank, size, comm.world))
            within = HostFirst(comm.side, near, QuantizedReduceScatter(far, codec), nested=replicated)
        if not replicated:
            return within
        replicas = comm.dp_group.among(comm.topology.replicate_group)
        return Replicated(comm.side, within, QuantizedReduceScatter(replicas, codec) if codec else replicas, replicas)
