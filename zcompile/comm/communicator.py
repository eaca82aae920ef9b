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
    """A communicator moves plain tensors between one set of ranks. `blame` makes the error for a wait that failed."""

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
        self.world = len(topology.shard_group)  # It counts the ranks of this replica.
        self.tp_rank = 0
        # These three are transports. Only `group` is torch's process group.
        self.dp_group = transport  # It joins all the ranks that average gradients.
        # It joins the ranks that hold the same shards.
        self.replicate_group = transport.among(topology.replicate_group)
        shard_group = transport if len(topology.groups) == 1 else transport.among(topology.shard_group)
        self.solo = isinstance(shard_group, SoloTransport)  # Each local shard is then the unsharded tensor.
        self.compute = ComputeStream(streams)
        self.side = SideStreams(streams, device, timeout)
        self.collectives = Collectives(shard_group, self.side, self.complete)
        self.outbox: ReduceScatter | None = None  # It carries the gradients of models in shared memory.

    def complete(self, finish: Finish, what: object) -> None:
        try:
            finish(self._timeout())
        except torch.OutOfMemoryError:  # A stage had no scratch memory, which is no peer's fault.
            raise
        except RuntimeError as error:
            raise self._blame(str(what)) from error

    def exchange(self, values: Tensor, what: object, replicas: bool = False) -> Tensor:
        """Stack the `values` of each rank in this replica, or in all `replicas`.

        The ranks must have agreed to do so.
        """
        via = self.dp_group if replicas else self.collectives.transport
        layout = Layout((via.world, *values.shape), via.world)
        item = BucketItem(values.reshape(layout.local_shape(via.rank)), layout, values.dtype, via)
        return self.collectives.gather([item], what).wait()[0]

    def close(self) -> None:
        self.side.close()
        del self.collectives, self.outbox, self.dp_group, self.replicate_group  # These hold buffers and gloo's threads.
