"""This module defines `Communicator`, which moves tensors between the ranks that shard a model together."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from zcompile.comm.collectives import Collectives
from zcompile.comm.compute_stream import ComputeStream
from zcompile.comm.layout import Layout
from zcompile.comm.packing import BucketItem
from zcompile.comm.side_streams import SideStreams
from zcompile.comm.streams import Streams
from zcompile.comm.topology import Topology
from zcompile.comm.transport import Finish, ReduceScatter, SoloTransport, Transport
from zcompile.planning.trace import HardwareProfile


class Communicator:
    """A `Communicator` moves plain tensors among one set of ranks.

    When a wait for a transfer fails, `blame` takes a description of the transfer and returns the error to raise.
    """

    hardware: HardwareProfile  # It is measured when the first model is sharded.

    def __init__(
        self, group: dist.ProcessGroup, device: torch.device, transport: Transport, streams: Streams,
        topology: Topology, timeout: Callable[[], float], blame: Callable[[str], Exception],
    ) -> None:  # fmt: skip
        self.group = group
        self.device = device
        self.streams = streams
        self.topology = topology
        self._timeout = timeout
        self._blame = blame
        self.shard_rank = topology.shard_rank
        self.world = len(topology.shard_group)  # This counts only the ranks of this replica.
        self.tp_rank = 0
        # `dp_group`, `replicate_group` and `shard_group` are transports. Only `group` is a torch process group.
        self.dp_group = transport  # This transport joins all the ranks that average gradients.
        # This transport joins the ranks that hold the same shards.
        self.replicate_group = transport.among(topology.replicate_group)
        shard_group = transport if len(topology.groups) == 1 else transport.among(topology.shard_group)
        self.solo = isinstance(shard_group, SoloTransport)  # Each local shard is then the unsharded tensor.
        self.compute = ComputeStream(streams)
        self.side = SideStreams(streams, device, timeout)
        self.collectives = Collectives(shard_group, self.side, self.complete)
        self.outbox: ReduceScatter | None = None  # It carries the gradients of models in shared memory.

    @property
    def all_to_all_slowdown(self) -> float:
        """Return how many times as long a byte of an all-to-all takes as a byte of a gather.

        NCCL's ring takes a gathered byte out of a host once, whereas each rank of the host sends its own rows.
        """
        per_host = self.topology.per_host
        if per_host == self.world or not self.dp_group.launches:
            return 1.0
        return per_host * (self.world - per_host) / (self.world - 1)

    def complete(self, finish: Finish, what: object) -> None:
        try:
            finish(self._timeout())
        # A stage of a reduction could not allocate scratch memory, which is no peer's fault.
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise self._blame(str(what)) from error

    def exchange(self, values: Tensor, what: object, replicas: bool = False) -> Tensor:
        """Return every rank's `values`, stacked.

        The ranks are those of this replica, or of all replicas if `replicas` is set. They must have agreed to make this
        exchange.
        """
        via = self.dp_group if replicas else self.collectives.transport
        layout = Layout((via.world, *values.shape), via.world)
        item = BucketItem(values.reshape(layout.local_shape(via.rank)), layout, values.dtype, via)
        return self.collectives.gather([item], what).wait()[0]

    def close(self) -> None:
        self.side.close()
        del self.collectives, self.outbox, self.dp_group, self.replicate_group  # These hold buffers and gloo's threads.
