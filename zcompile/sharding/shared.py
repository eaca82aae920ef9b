"""This module decides whether a model's shards go into shared memory, and finds each parameter its place there."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from torch import Tensor

from zcompile import compat
from zcompile.comm.layout import Layout
from zcompile.comm.shared_memory import Region, SharedTransport, aligned, allocate
from zcompile.errors import ShardingError
from zcompile.logs import log
from zcompile.options import Options
from zcompile.runtime.context import Runtime, runtime_of
from zcompile.runtime.state import ModelState


def is_wanted(runtime: Runtime, options: Options) -> bool:
    comm = runtime.comm
    possible = comm.device.type == "cpu" and not comm.streams.has_queues
    if options.transport == "shared_memory" and not possible:
        raise ValueError(f"transport='shared_memory' is for ranks on the CPU, and this model is on {comm.device}.")
    shape = comm.topology
    if len(shape.groups) > 1 or options.secondary_shards or options.quantize_weights or options.quantize_gradients:
        if options.transport == "shared_memory":
            raise ValueError("transport='shared_memory' has no replicas, secondary shards or quantization. Use 'auto'.")
        return False
    near = shape.one_host or options.transport == "shared_memory"
    return possible and near and options.transport != "collective" and len(runtime.client.names) > 1


def regions(model: ModelState, params: Sequence[Tensor]) -> dict[Tensor, Region]:
    """Return a place in shared memory for each parameter. Call this in a write phase.

    The result is empty if the model does not use shared memory, or if the mapping fails and `transport` allows a
    fallback.
    """
    comm = model.comm
    agreement = runtime_of(model).agreement
    if not model.shares_memory:
        return {}

    def any_failed(failed: bool) -> bool:
        return agreement.any_rank(failed, "shared memory", "mapping shared memory")

    *offsets, total = itertools.accumulate((aligned(param.nbytes) for param in params), initial=0)
    try:
        with compat.tensors.plain_ops():
            comm.outbox = comm.outbox or SharedTransport(comm, any_failed)
            memory = allocate(comm, any_failed, total)
    except OSError as error:
        if model.options.transport == "shared_memory":
            raise ShardingError(f"transport='shared_memory' cannot be used: {error}. Use 'auto'.") from error
        log.info("Using the process group, because %s.", error)
        model.shares_memory = False
        return {}
    return {p: Region(memory, at, Layout(tuple(p.shape), comm.world), p.dtype) for p, at in zip(params, offsets)}
