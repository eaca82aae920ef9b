"""Chooses the way that each weight and gradient travels, from the options and the topology."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm import topology
from zcompile.comm.collectives import Part, Transfer
from zcompile.comm.hierarchical import HostFirst, Replicated
from zcompile.comm.layout import Layout
from zcompile.comm.quantized import Codec, QuantisedGather, QuantisedReduce
from zcompile.comm.transport import Gatherer, Reducer, Transport
from zcompile.options import Options
from zcompile.runtime.state import Shard, Weight

if TYPE_CHECKING:
    from zcompile.runtime.context import Team


@dataclass
class Secondary:
    """This rank's part of a gathered weight, among its neighbours. It lasts until the weight is written."""

    rows: Tensor
    version: int
    pending: Transfer | None = None  # the gather that will fill it


class Routes:
    """One model's. All ranks make them together."""

    def __init__(self, team: Team, options: Options, dtypes: set[torch.dtype]) -> None:
        """`dtypes` are those of the parameters. One that a parameter gets later is not quantised."""
        self._team, self._options = team, options
        size = topology.run_size(options.secondary_shards or team.world, team.world)
        self._near = self._among(topology.neighbours(team.rank, size)) if size < team.world else None
        self._exact = self._reducer(None)
        self._gatherers: dict[torch.dtype, Gatherer] = {}
        self._reducers: dict[torch.dtype, Reducer] = {}
        for dtype in sorted(
            (dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize in (2, 4)), key=str
        ):
            wire, compiled = options.wire_dtype(dtype), options.compiler == "inductor"
            if options.quantize_weights and not team.solo:
                self._gatherers[wire] = QuantisedGather(team.scheduler.transport, Codec(8, wire, team.lane, compiled))
            if options.quantize_gradients and team.topology.size > 1:
                sent = options.reduce_dtype or wire
                self._reducers[sent] = self._reducer(Codec(4, sent, team.lane, compiled))

    def _among(self, places: Sequence[int]) -> Transport:
        return self._team.everyone.among([self._team.topology.own[place] for place in places])

    def _reducer(self, codec: Codec | None) -> Reducer:
        team, shape, lane = self._team, self._team.topology, self._team.lane
        replicated = len(shape.groups) > 1
        if codec is None and not replicated:
            return team.scheduler.transport
        size = self._near.world if self._near else shape.per_host
        within: Reducer
        if codec is None or (replicated and size == team.world):
            within = self._among(range(team.world))
        else:
            size = size % team.world or 1  # on one host, every link counts as slow
            near = self._among(topology.neighbours(team.rank, size))
            far = QuantisedReduce(self._among(topology.counterparts(team.rank, size, team.world)), codec)
            within = HostFirst(lane, near, far, nested=replicated)
        if not replicated:
            return within
        twins = team.everyone.among(shape.twins)
        return Replicated(lane, within, QuantisedReduce(twins, codec) if codec else twins, twins)

    def reducer(self, weight: Weight) -> Reducer:
        if weight.model.shares_memory and self._team.outbox:
            return self._team.outbox
        return self._reducers.get(weight.reduce_dtype, self._exact) if _is_matrix(weight) else self._exact

    def quantiser(self, weight: Weight) -> Gatherer | None:
        return self._gatherers.get(weight.wire_dtype) if _is_matrix(weight) else None

    # Secondary shards

    def secondary_part(self, shard: Shard, dtype: torch.dtype) -> Part | None:
        secondary = shard.valid_secondary
        if secondary is None or self._near is None or secondary.rows.dtype != dtype:
            return None
        if secondary.pending:
            secondary.pending.wait()
        return Part(secondary.rows, Layout(shard.layout.shape, self._near.world), dtype, self._near)

    def begin_secondary(self, shard: Shard, dtype: torch.dtype) -> Secondary | None:
        """It exists from the start of the gather, which unlike its end is at the same point on all ranks."""
        if self._near is None:
            return None
        shape = Layout(shard.layout.shape, self._near.world).local_shape(self._near.rank)
        rows = torch.empty(shape, dtype=dtype, device=self._team.device)
        self._team.recorder.track(rows)
        shard.secondary = Secondary(rows, compat.version(shard.local))
        return shard.secondary

    def fill_secondary(self, secondary: Secondary, whole: Tensor) -> None:
        assert self._near is not None
        secondary.rows.copy_(Layout(tuple(whole.shape), self._near.world).take(whole, self._near.rank))
        secondary.pending = None


def _is_matrix(weight: Weight) -> bool:
    """Biases and norms are few and sensitive, so they are never quantised.

    Nor is what each part of a split model holds whole: a part that went alone would not round it, and so drift.
    """
    return len(weight.shard.layout.shape) > 1 and not weight.exact and (weight.cut or not weight.model.everyone)


def gather(team: Team, shards: Sequence[Shard], dtypes: Sequence[torch.dtype], working: bool, what: str) -> Transfer:
    """In step. A `working` copy is for the model to compute with, so it may be quantised, or come from neighbours."""
    weights = [shard.weight if working else None for shard in shards]
    parts = [
        weight and weight.model.routes.secondary_part(weight.shard, dtype) for weight, dtype in zip(weights, dtypes)
    ]
    first = [index for index, part in enumerate(parts) if part is None]
    rows = team.offload.on_device([shards[index] for index in first], [dtypes[index] for index in first])
    begun: dict[int, tuple[Routes, Secondary]] = {}
    for index, local in zip(first, rows):
        shard, dtype, weight = shards[index], dtypes[index], weights[index]
        parts[index] = Part(local, shard.layout, dtype, weight and weight.model.routes.quantiser(weight))
        if weight and (secondary := weight.model.routes.begin_secondary(shard, dtype)):
            begun[index] = (weight.model.routes, secondary)
    transfer = team.scheduler.gather([part for part in parts if part], what, after=team.offload.uploaded)
    if not begun:
        return transfer

    def finish() -> list[Tensor]:
        wholes = transfer.wait()
        for index, (routes, secondary) in begun.items():
            routes.fill_secondary(secondary, wholes[index])
        return wholes

    filling = Transfer(finish)
    for _, secondary in begun.values():
        secondary.pending = filling
    return filling
