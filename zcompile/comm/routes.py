"""This module builds the routes for a model's weights and gradients, from its options and the topology."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from zcompile.comm import topology
from zcompile.comm.communicator import Communicator
from zcompile.comm.hierarchical import HostFirst, Replicated, WideningReduceScatter
from zcompile.comm.quantized import Codec, Float8AllGather, QuantizedAllGather, QuantizedReduceScatter
from zcompile.comm.transport import AllGather, ReduceScatter, Transport
from zcompile.options import Options


class Reductions(NamedTuple):
    """`Reductions` holds the routes for the gradients of one kind of weight."""

    usual: ReduceScatter  # It sends and adds in one dtype.
    widening: ReduceScatter | None  # It sends 16 bits and adds in float32. Some topologies have none.


class Routes:
    """`Routes` holds one model's transports for gathers and reductions. All ranks create it together."""

    def __init__(self, comm: Communicator, options: Options, dtypes: set[torch.dtype]) -> None:
        """Compose the routes.

        `dtypes` are the parameters' current dtypes. A dtype that first appears later is not quantized.
        """
        self._comm = comm
        self._replicated = len(comm.topology.groups) > 1
        size = topology.run_size(options.secondary_shards or comm.world, comm.world)
        # This transport joins the neighbours that share a copy of each weight under `secondary_shards`, if any do.
        self.near = self._among(topology.neighbours(comm.shard_rank, size)) if size < comm.world else None
        self.exact_reductions = self._exact_reductions()
        if options.experts == "exchange":
            # Tokens have a communicator of their own, so that they do not queue behind prefetches.
            self.to_experts = comm.dp_group.among(comm.topology.shard_group, "experts")
            self.to_replicas = comm.dp_group.among(comm.topology.replicate_group)
        self._float8_gathers: dict[tuple[torch.dtype, bool], AllGather] = {}
        self.quantized_gathers: dict[torch.dtype, AllGather] = {}
        self.quantized_reductions: dict[torch.dtype, Reductions] = {}
        floats = (dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize in (2, 4))
        compiled = options.compiler == "inductor"
        for dtype in sorted(floats, key=str):
            if options.quantize_weights and not comm.solo:
                wire = options.wire_dtype(dtype)
                codec = Codec(8, wire, comm.side, compiled)
                self.quantized_gathers[wire] = QuantizedAllGather(comm.collectives.transport, codec)
            summed = options.sum_dtype(dtype)
            if options.quantize_gradients and comm.topology.size > 1 and summed not in self.quantized_reductions:
                self.quantized_reductions[summed] = self._quantized_reductions(Codec(4, summed, comm.side, compiled))

    def float8_gather(self, dtype: torch.dtype, power_of_two: bool) -> AllGather:
        """Return the route for weights that torchao rounds to `dtype`. All ranks call this at the same point."""
        if (key := (dtype, power_of_two)) not in self._float8_gathers:
            self._float8_gathers[key] = Float8AllGather(self._among(range(self._comm.world)), self._comm.side, *key)
        return self._float8_gathers[key]

    def _exact_reductions(self) -> Reductions:
        comm = self._comm
        within = self._among(range(comm.world)) if self._replicated else comm.collectives.transport
        neighbours = comm.topology.per_host
        widening: ReduceScatter | None
        if comm.solo:
            widening = None
        elif neighbours == comm.world or not within.launches:  # The ranks share a host, or send pair by pair anyway.
            widening = WideningReduceScatter(within, comm.side)
        elif neighbours > 1:  # An all-to-all would cross the link between hosts once for each rank of a host.
            widening = self._host_first(neighbours, None).widening
        else:
            widening = None
        return self._with_replicas(Reductions(within, widening), None)

    def _quantized_reductions(self, codec: Codec) -> Reductions:
        comm = self._comm
        neighbours = self.near.world if self.near else comm.topology.per_host
        if self._replicated and neighbours == comm.world:
            within = self._among(range(comm.world))
            reductions = Reductions(within, None if comm.solo else WideningReduceScatter(within, comm.side))
        else:
            reductions = self._host_first(neighbours % comm.world or 1, codec)  # On one host, all links count as slow.
        return self._with_replicas(reductions, codec)

    def _host_first(self, neighbours: int, codec: Codec | None) -> Reductions:
        comm = self._comm
        near = self._among(topology.neighbours(comm.shard_rank, neighbours))
        counterparts = self._among(topology.counterparts(comm.shard_rank, neighbours, comm.world))
        far = QuantizedReduceScatter(counterparts, codec) if codec else counterparts
        usual, widening = (
            HostFirst(comm.side, first, neighbours, far, nested=self._replicated)
            for first in (near, WideningReduceScatter(near, comm.side))
        )
        return Reductions(usual, widening if neighbours > 1 else None)

    def _with_replicas(self, within: Reductions, codec: Codec | None) -> Reductions:
        if not self._replicated:
            return within
        comm = self._comm
        replicas = comm.dp_group.among(comm.topology.replicate_group)
        across = QuantizedReduceScatter(replicas, codec) if codec else replicas
        usual = Replicated(comm.side, within.usual, across, replicas)
        return Reductions(usual, within.widening and Replicated(comm.side, within.widening, across, replicas))

    def _among(self, shard_ranks: Sequence[int]) -> Transport:
        return self._comm.dp_group.among([self._comm.topology.shard_group[rank] for rank in shard_ranks])
