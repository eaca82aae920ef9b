"""This module makes unsharded copies of shards: by an all-gather in lockstep, and otherwise by a peer fetch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.communicator import Communicator
from zcompile.comm.layout import Layout
from zcompile.comm.packing import BucketItem
from zcompile.comm.transport import Transport
from zcompile.comm.work import Work
from zcompile.control.agreement import Agreement
from zcompile.control.client import ControlClient
from zcompile.control.peer_transfers import PeerTransfers
from zcompile.control.write_phase import WritePhases
from zcompile.errors import Text
from zcompile.interrupts import uninterrupted
from zcompile.runtime.copies import Copy
from zcompile.runtime.offload import Offload
from zcompile.runtime.state import Shard, ShardedParam, names, sources_of


@dataclass(eq=False)
class Unsharder:
    _comm: Communicator
    _client: ControlClient
    _agreement: Agreement
    _phases: WritePhases
    _peers: PeerTransfers
    _offload: Offload
    _track: Callable[[Tensor], None]
    has_rank_local_values: bool = False  # Some shard has had a rank-local value.

    def gather(
        self, shards: Sequence[Shard], dtypes: Sequence[torch.dtype], lockstep: bool | None = None,
        for_compute: bool = False,
    ) -> Work:  # fmt: skip
        """Start making private, unsharded, contiguous copies. Pass `lockstep` if the ranks have already agreed.

        With `for_compute`, a copy may be quantized or come from secondary shards.
        The caller must be `uninterrupted` until it has stored the result.
        """
        self._client.active = True
        what = Text(names, shards)
        sources = sources_of(shards)
        weights = [shard.weight for shard in shards]
        if lockstep is None:
            key = ("gather", sources, tuple(dtypes), for_compute)
            training = for_compute and self._agreement.training

            def describe() -> tuple[str, int]:
                return f"reading {what}", sum(s.layout.numel * dtype.itemsize for s, dtype in zip(shards, dtypes))

            if for_compute and None not in weights:
                lockstep = self._agreement.decide(key, describe, training=training).lockstep
            else:
                lockstep = self._agreement.try_agree(key, *describe(), training=training).lockstep
        with compat.tensors.plain_ops():
            if lockstep:
                work = self._all_gather(shards, weights if for_compute else [None] * len(shards), dtypes, what)
                self._agreement.replay.started(functools.partial(self.lend, sources, dtypes, for_compute), weights)
            else:
                items = [BucketItem(shard.local, shard.layout, dtype) for shard, dtype in zip(shards, dtypes)]
                work = self._peers.fetch([shard.id for shard in shards], items, self._phases.version, str(what))
        return Work(functools.partial(_with_rank_local_values, work, shards)) if self.has_rank_local_values else work

    @uninterrupted
    def copy(self, shard: Shard, dtype: torch.dtype, lockstep: bool | None = None, for_compute: bool = False) -> Tensor:
        """Gather one shard, and wait for it."""
        return self.gather([shard], [dtype], lockstep, for_compute).wait()[0]

    def in_place(self, shard: Shard, in_phase: bool) -> Tensor | None:
        """Return the unsharded value if it needs no gather, because there is one rank or it is in shared memory."""
        self._client.active = True
        if shard.rank_local is not None and shard.reads_rank_local:
            return shard.rank_local.contiguous() if shard.in_place and not in_phase else None
        if self._comm.solo and not shard.on_host:
            return shard.local.view(shard.layout.shape)
        if in_phase or not shard.shared or (weight := shard.weight) is None:
            return None
        self.await_writes(shard.name)
        return shard.shared.unsharded(counted=not weight.pin_count)

    def await_writes(self, what: str) -> None:
        """Wait before a read in shared memory, since peers may still be in a write phase that this rank left."""
        version = self._phases.version
        if self._agreement.met_at < version:
            if not self._agreement.try_agree("read in place", f"reading {what}").lockstep:
                self._peers.await_version(version, what)
            self._agreement.met_at = version

    def detach_casts(self, shards: Iterable[Shard]) -> None:
        """Give autocast's lazy copies their own values, before the shards change."""
        for shard in [shard for shard in shards if shard.casts]:
            torch.clear_autocast_cache()  # The cache would hold a copy of every weight.
            for cast in list(shard.casts or ()):
                if cast.value is None:
                    cast.value = self.copy(shard, cast.dtype)
            shard.casts = None

    def lend(
        self, sources: Sequence[tuple[int, bool]], dtypes: Sequence[torch.dtype], for_compute: bool,
        weights: list[ShardedParam],
    ) -> None:  # fmt: skip
        """Join a gather only so that the peers can finish it, and discard the result.

        The gather takes the routes that `sources` recorded, even if this rank no longer has a secondary shard. That is
        safe, because peers read such a result only while they still have their secondary shards, and in that case this
        rank still has its secondary shard too.
        """
        shards = [weight.shard for weight in weights]
        borrowed = []
        for weight, shard, dtype, (_, had_secondary) in zip(weights, shards, dtypes, sources):
            if not had_secondary:
                shard.copies.pop("secondary", None)
            elif shard.cached("secondary") is None and (near := weight.model.routes.near):
                secondary = shard.copies.get("secondary") or self._begin_secondary(shard, dtype, near)
                secondary.version = compat.tensors.version(shard.local)
                borrowed.append(shard)
        self.gather(shards, dtypes, lockstep=True, for_compute=for_compute).wait()
        for shard in borrowed:
            shard.copies.pop("secondary", None)

    def _all_gather(
        self, shards: Sequence[Shard], weights: Sequence[ShardedParam | None], dtypes: Sequence[torch.dtype],
        what: object,
    ) -> Work:  # fmt: skip
        """Start the collective. `weights` has None for each copy that is not for compute, and so must be exact."""
        items = [
            BucketItem(s.local, s.layout, dtype, w and w.quantizer) for s, dtype, w in zip(shards, dtypes, weights)
        ]
        nears = [weight.model.routes.near if weight else None for weight in weights]
        if not any(nears) and not any([shard.on_host for shard in shards]):
            return self._comm.collectives.gather(items, what)
        secondaries = [_from_secondary(s, d, near) if near else None for s, d, near in zip(shards, dtypes, nears)]
        primary = [index for index, item in enumerate(secondaries) if item is None]
        uploaded = self._offload.on_device([shards[index] for index in primary], [dtypes[index] for index in primary])
        for index, local in zip(primary, uploaded):
            items[index] = items[index]._replace(tensor=local)
        begun = {n: (self._begin_secondary(shards[n], dtypes[n], near), near) for n in primary if (near := nears[n])}
        items = [secondary or item for secondary, item in zip(secondaries, items)]
        work = self._comm.collectives.gather(items, what, after=self._offload.uploaded)
        return _filling_secondaries(work, shards, begun) if begun else work

    def _begin_secondary(self, shard: Shard, dtype: torch.dtype, near: Transport) -> Copy:
        """Allocate a secondary shard as its gather starts.

        All ranks start a gather at the same point, whereas they may wait for it at different points.
        """
        shape = Layout(shard.layout.shape, near.world).local_shape(near.rank)
        secondary = shard.cache("secondary", torch.empty(shape, dtype=dtype, device=self._comm.device))
        self._track(secondary.tensor)
        return secondary


def _filling_secondaries(work: Work, shards: Sequence[Shard], begun: dict[int, tuple[Copy, Transport]]) -> Work:
    """Return a `Work` that waits for `work`, and copies this rank's part of its results into the `begun` shards."""

    def finish() -> list[Tensor]:
        results = work.wait()
        for index, (secondary, near) in begun.items():
            secondary.tensor.copy_(Layout(tuple(results[index].shape), near.world).take(results[index], near.rank))
            secondary.pending = None
        return results

    def discard(_: Work) -> None:
        for index in begun:
            shards[index].copies.pop("secondary", None)

    filling = Work(finish)
    filling.on_failure = discard
    for secondary, _ in begun.values():
        secondary.pending = filling
    return filling


def _from_secondary(shard: Shard, dtype: torch.dtype, near: Transport) -> BucketItem | None:
    if (secondary := shard.cached("secondary", dtype)) is None:
        return None
    if pending := shard.copies["secondary"].pending:
        pending.wait()
    return BucketItem(secondary, Layout(shard.layout.shape, near.world), dtype, near)


def _with_rank_local_values(work: Work, shards: Sequence[Shard]) -> list[Tensor]:
    """Overwrite the gathered results with this rank's rank-local values.

    Such a shard is gathered anyway, so that all ranks run the same collectives.
    """
    for result, shard in zip(work.wait(), shards):
        if shard.rank_local is not None and shard.reads_rank_local:
            result.copy_(shard.rank_local)
    return work.wait()
