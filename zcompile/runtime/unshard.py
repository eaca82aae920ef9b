"""Makes unsharded copies of shards: by an all-gather if the ranks agree, and one-sided if they do not."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.communicator import Communicator
from zcompile.comm.layout import Layout
from zcompile.comm.packing import BucketItem
from zcompile.comm.transport import Transport
from zcompile.comm.work import Work
from zcompile.control.agreement import Agreement
from zcompile.control.ballots import NO_VOTES
from zcompile.control.client import ControlClient
from zcompile.control.peer_transfers import PeerTransfers
from zcompile.control.write_phase import WritePhases
from zcompile.errors import Text
from zcompile.interrupts import uninterrupted
from zcompile.runtime.offload import Offload
from zcompile.runtime.state import Secondary, Shard, ShardedParam, names, sources_of


class Unsharder:
    def __init__(
        self, comm: Communicator, client: ControlClient, agreement: Agreement, phases: WritePhases,
        peer_transfers: PeerTransfers, offload: Offload, track: Callable[[Tensor], None],
    ) -> None:  # fmt: skip
        self._comm, self._client, self._agreement, self._phases = comm, client, agreement, phases
        self._peer_transfers, self._offload, self._track = peer_transfers, offload, track
        self.has_rank_local_values = False  # some shard has had one

    @uninterrupted
    def gather(
        self, shards: Sequence[Shard], dtypes: Sequence[torch.dtype], lockstep: bool | None = None,
        for_compute: bool = False,
    ) -> Work:  # fmt: skip
        """Start making private, unsharded, contiguous copies. `lockstep` is the verdict, if there is one already.

        A `for_compute` copy is for the model to compute with, so it may be quantized, or come from secondary shards.
        """
        what, self._client.active = Text(names, shards), True
        sources, weights = sources_of(shards), [shard.weight for shard in shards]
        if lockstep is None:
            key, in_pass = ("gather", sources, tuple(dtypes), for_compute), for_compute and None not in weights
            if not (verdict := in_pass and self._agreement.replayed(key)):
                nbytes = sum(shard.layout.numel * dtype.itemsize for shard, dtype in zip(shards, dtypes))
                training = for_compute and self._agreement.training
                verdict = self._agreement.try_agree(key, f"reading {what}", nbytes, NO_VOTES, training, in_pass)
            lockstep = verdict.lockstep
        with compat.tensors.plain_ops():
            if lockstep:
                work = self._all_gather(shards, weights if for_compute else None, dtypes, what)
                self._agreement.replay.started(functools.partial(self._lend, sources, dtypes, for_compute), weights)
            else:
                items = [BucketItem(shard.local, shard.layout, dtype) for shard, dtype in zip(shards, dtypes)]
                work = self._peer_transfers.fetch(
                    [shard.id for shard in shards], items, self._phases.version, str(what)
                )
        return Work(functools.partial(_with_rank_local_values, work, shards)) if self.has_rank_local_values else work

    @uninterrupted
    def copy(self, shard: Shard, dtype: torch.dtype, lockstep: bool | None = None, for_compute: bool = False) -> Tensor:
        """Gather one shard, and wait for it."""
        return self.gather([shard], [dtype], lockstep, for_compute).wait()[0]

    def in_place(self, shard: Shard, in_phase: bool) -> Tensor | None:
        """The unsharded value, if it can be read where it lies: in a world of one, or in shared memory."""
        self._client.active = True
        if shard.reads_rank_local and shard.rank_local is not None and shard.in_place and not in_phase:
            return shard.rank_local.contiguous()
        if self._comm.solo and not shard.on_host and not shard.reads_rank_local:
            return shard.local.view(shard.layout.shape)
        if in_phase or not shard.shared or (weight := shard.weight) is None:
            return None
        self.await_writes(shard.name)
        return shard.shared.whole(counted=not weight.pin_count)

    def await_writes(self, what: str) -> None:
        """Before a read in shared memory: peers may still be in the write phase that this rank has left."""
        version = self._phases.version
        if self._agreement.met_at < version:
            if not self._agreement.try_agree("read in place", f"reading {what}").lockstep:
                self._peer_transfers.await_version(version)
            self._agreement.met_at = version

    def detach_casts(self, shards: Iterable[Shard]) -> None:
        """Give lazy copies their own values, before the shards change."""
        copied = [shard for shard in shards if shard.casts]
        if copied:
            torch.clear_autocast_cache()  # it would hold a copy of every weight
        for shard in copied:
            for cast in list(shard.casts or ()):
                if cast.value is None:
                    cast.value = self.copy(shard, cast.dtype)
            shard.casts = None

    def _lend(
        self, sources: Sequence[tuple[int, bool]], dtypes: Sequence[torch.dtype], for_compute: bool,
        weights: list[ShardedParam],
    ) -> None:  # fmt: skip
        """Take part in a gather for the peers' sake, by the routes that it took when it was recorded.

        Peers read the result only if they still have those secondary shards, and then so has this rank.
        """
        shards, borrowed = [weight.shard for weight in weights], []
        for weight, shard, dtype, (_, had_secondary) in zip(weights, shards, dtypes, sources):
            if not had_secondary:
                shard.secondary = None
            elif not shard.valid_secondary and (near := weight.model.routes.near):
                shard.secondary = shard.secondary or self._begin_secondary(shard, dtype, near)
                shard.secondary.version = compat.tensors.version(shard.local)
                borrowed.append(shard)
        self._client.active = True
        self._all_gather(shards, weights if for_compute else None, dtypes, names(shards)).wait()
        for shard in borrowed:
            shard.secondary = None

    def _all_gather(
        self, shards: Sequence[Shard], for_compute: Sequence[ShardedParam | None] | None, dtypes: Sequence[torch.dtype],
        what: object,
    ) -> Work:  # fmt: skip
        """If the copies are `for_compute` ones, that has each shard's weight."""
        weights = for_compute or [None] * len(shards)
        if not any([shard.on_host or (weight and weight.model.routes.near) for shard, weight in zip(shards, weights)]):
            plain = [
                BucketItem(s.local, s.layout, dtype, w and w.quantizer) for s, dtype, w in zip(shards, dtypes, weights)
            ]
            return self._comm.collectives.gather(plain, what)
        nears = [weight.model.routes.near if weight else None for weight in weights]
        items = [near and _from_secondary(shard, dtype, near) for shard, dtype, near in zip(shards, dtypes, nears)]
        primary = [index for index, item in enumerate(items) if item is None]
        locals_ = self._offload.on_device([shards[index] for index in primary], [dtypes[index] for index in primary])
        begun: dict[int, tuple[Secondary, Transport]] = {}
        for index, local in zip(primary, locals_):
            shard, dtype, weight = shards[index], dtypes[index], weights[index]
            items[index] = BucketItem(local, shard.layout, dtype, weight and weight.quantizer)
            if near := nears[index]:
                begun[index] = (self._begin_secondary(shard, dtype, near), near)
        work = self._comm.collectives.gather([item for item in items if item], what, after=self._offload.uploaded)
        if not begun:
            return work

        def finish() -> list[Tensor]:
            all_unsharded = work.wait()
            for index, (secondary, near) in begun.items():
                secondary.local.copy_(
                    Layout(tuple(all_unsharded[index].shape), near.world).take(all_unsharded[index], near.rank)
                )
                secondary.pending = None
            return all_unsharded

        def discard(_: Work) -> None:
            for index in begun:
                shards[index].secondary = None

        filling = Work(finish)
        filling.on_failure = discard
        for secondary, _ in begun.values():
            secondary.pending = filling
        return filling

    def _begin_secondary(self, shard: Shard, dtype: torch.dtype, near: Transport) -> Secondary:
        """It exists from the start of the gather, which unlike its end is at the same point on all ranks."""
        shape = Layout(shard.layout.shape, near.world).local_shape(near.rank)
        shard.secondary = Secondary(
            torch.empty(shape, dtype=dtype, device=self._comm.device), compat.tensors.version(shard.local)
        )
        self._track(shard.secondary.local)
        return shard.secondary


def _with_rank_local_values(work: Work, shards: Sequence[Shard]) -> list[Tensor]:
    """They take the place of what arrives, so that ranks still run the same collectives."""
    pairs = zip(work.wait(), shards)
    return [
        unsharded.copy_(shard.rank_local) if shard.reads_rank_local and shard.rank_local is not None else unsharded
        for unsharded, shard in pairs
    ]


def _from_secondary(shard: Shard, dtype: torch.dtype, near: Transport) -> BucketItem | None:
    secondary = shard.valid_secondary
    if secondary is None or secondary.local.dtype != dtype:
        return None
    if secondary.pending:
        secondary.pending.wait()
    return BucketItem(secondary.local, Layout(shard.layout.shape, near.world), dtype, near)
