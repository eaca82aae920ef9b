"""This module makes shards, and gives shards and parameters the ids by which all ranks know them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from zcompile.comm.communicator import Communicator
from zcompile.comm.layout import Layout
from zcompile.control.shard_server import ShardServer
from zcompile.control.write_phase import WritePhases
from zcompile.runtime.copies import WeightSets
from zcompile.runtime.grad_state import GradTable
from zcompile.runtime.state import ModelState, ParamGroup, Params, Shard, ShardedParam


class ShardRegistry:
    """The registry gives ids by counting, since all ranks make the same shards and parameters in the same order."""

    def __init__(
        self, comm: Communicator, server: ShardServer, phases: WritePhases, params: Params,
        track: Callable[[Tensor], None],
    ) -> None:  # fmt: skip
        self._comm = comm
        self._server = server
        self._phases = phases
        self._track = track
        self.params = params
        self.param_count = 0
        self.grads = GradTable()
        self._new: weakref.WeakSet[Shard] = weakref.WeakSet()  # These shards were made in the open write phase.
        self._new_count = 0
        self.sets = WeightSets()

    def new_param(self, model: ModelState, group: ParamGroup, shard: Shard) -> ShardedParam:
        self.param_count += 1
        weight = self.params[self.param_count] = ShardedParam(
            self.param_count, model, group, shard, self.grads, self.sets
        )
        return weight

    def weights(self, ids: Iterable[int]) -> list[ShardedParam]:
        """Return the weights with these ids that still exist."""
        return [weight for weight in map(self.params.get, ids) if weight]

    def new_shard(
        self, name: str, local: Tensor, shape: Sequence[int], stride: Sequence[int], on_host: bool = False
    ) -> Shard:
        return self._new_shard(name, local, Layout(tuple(shape), self._comm.world), tuple(stride), on_host)

    def state_like(self, like: Shard, local: Tensor, layout: Layout | None = None) -> Shard:
        """Return a new shard of optimizer state. It has the layout of `like`, unless `layout` is given."""
        name = like.name if like.name.startswith("optimizer state") else f"optimizer state for {like.name}"
        return self._new_shard(name, local, layout or like.layout, (layout or like).stride, like.on_host)

    def _new_shard(self, name: str, local: Tensor, layout: Layout, stride: tuple[int, ...], on_host: bool) -> Shard:
        assert self._phases.is_open
        self._new_count += 1
        local = local.contiguous() if on_host else local.to(self._comm.device).contiguous()
        shard = Shard(self._comm, self._phases.version << 32 | self._new_count, name, local, layout, stride, on_host)
        self._new.add(shard)
        self._track(local)
        return shard

    def share_new(self) -> None:
        """Let peers fetch the shards that a write phase has made. Most of a step's temporaries are gone by its end."""
        for shard in self._new:
            self.share(shard)
        self._new = weakref.WeakSet()
        self._new_count = 0

    def share(self, shard: Shard) -> None:
        """Let peers fetch `shard`, for as long as any rank has it."""
        self._server.shards[shard.id] = shard.local
        shard.on_drop = self._server.dropped.append
