"""The ranks that share sharded tensors, and the rules by which they act together or alone.

- A *read* is proposed to the others. If all want the same, it is a collective; if not, it is done on demand.
- A *write* happens in a section, which all ranks enter together. So no rank can still ask for the old values,
  and a rank that has left a section asks for the new ones by its number.
"""

from __future__ import annotations

import contextlib
import hashlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

from zcompile import compat
from zcompile.comm import routes
from zcompile.comm.collectives import Part, Scheduler, Transfer
from zcompile.comm.layout import Layout
from zcompile.comm.side_streams import Lane
from zcompile.comm.streams import Streams
from zcompile.comm.topology import Topology
from zcompile.comm.transport import Finish, Reducer, SoloTransport, Transport
from zcompile.control.client import Link
from zcompile.control.coordinator import Proposal, Verdict
from zcompile.control.fallbacks import Fallbacks
from zcompile.control.one_sided import OnDemand
from zcompile.control.shard_server import Holdings
from zcompile.errors import RankMismatchError
from zcompile.planning.trace import Machine
from zcompile.profiling import logged
from zcompile.runtime.budget import Budget
from zcompile.runtime.offload import Offload
from zcompile.runtime.prefetcher import Window
from zcompile.runtime.recorder import Recorder
from zcompile.runtime.reducer import Inbox
from zcompile.runtime.state import Shard, Weight, names

# A rank waits for silent peers about as long as going alone would cost it.
MIN_PATIENCE = 1.0
# Or this long, for work that they are expected to join: they are probably just waiting for data.
STRAGGLER_PATIENCE = 30.0
_ON_DEMAND_BYTES_PER_SECOND = 200e6
VOTE_BITS = 128


@dataclass
class Section:
    """A stretch of writes. For an optimizer step, it lasts as long as `frame` runs."""

    frame: FrameType | None
    thread: int = field(default_factory=threading.get_ident)
    made: weakref.WeakSet[Shard] = field(default_factory=weakref.WeakSet)
    count: int = 0

    @property
    def abandoned(self) -> bool:
        return self.frame is not None and not compat.find_frame(lambda frame: frame is self.frame, self.thread)


class Team:
    machine: Machine
    part = 0  # its place among the teams of a model that tensor parallelism has split

    def __init__(
        self, group: dist.ProcessGroup, device: torch.device, link: Link, holdings: Holdings,
        transport: Transport, streams: Streams, topology: Topology,
    ) -> None:  # fmt: skip
        self.group, self.device, self.link, self.holdings, self.streams = group, device, link, holdings, streams
        self.topology, self.rank, self.world = topology, topology.place, len(topology.own)
        self.everyone, self.twins = transport, transport.among(topology.twins)
        within = transport if len(topology.groups) == 1 else transport.among(topology.own)
        self.solo = isinstance(within, SoloTransport)
        self.lane = Lane(streams, device, lambda: link.timeout)
        self.scheduler = Scheduler(within, self.lane, self.complete)
        self.on_demand = OnDemand(link, holdings, self.lane, topology.own if len(link.names) > 1 else (0,))
        self.inbox, self.window, self.fallbacks = Inbox(self), Window(self), Fallbacks()
        self.recorder, self.budget, self.offload = Recorder(self), Budget(self), Offload(self)
        self.outbox: Reducer | None = None  # for the gradients of models in shared memory
        self.weights: weakref.WeakValueDictionary[int, Weight] = weakref.WeakValueDictionary()
        self.unfinished: Callable[[], None] | None = None  # starts what an interrupted graph still owes its peers
        self._grad_enabled = False  # when a model was last called
        self._shared_work: set[str] = set()  # what the ranks last did together, outside training
        self._version = self._awaited = self.weight_count = 0
        self._section: Section | None = None
        self._thread = threading.get_ident()

    # Agreement

    @property
    def bystander(self) -> bool:
        """Whether this is a thread beside the one that trains. It has no place in the order of collectives."""
        return threading.get_ident() != self._thread and compat.backward_id() is None

    def note_call(self) -> None:
        """The user's code calls a module or a graph. Our own code runs with gradients off, and so cannot tell later."""
        if not self.bystander:
            self._grad_enabled = torch.is_grad_enabled()

    @property
    def training(self) -> bool:
        return self._grad_enabled or compat.backward_id() is not None

    def agree(self, key: object, what: str, nbytes: int = 0, flags: int = 0, training: bool = False) -> Verdict:
        """Ask whether all ranks are about to run the collectives that `key` stands for.

        Silent peers are expected to come if this is part of `training`, or if they came the last time.
        """
        if self.section:
            return self.meet(key, what, flags=flags)
        if self.bystander or not self.everyone.usable():
            return Verdict(False)
        patience = min(MIN_PATIENCE + nbytes / _ON_DEMAND_BYTES_PER_SECOND, self.link.timeout / 2)
        straggling = STRAGGLER_PATIENCE if training or what in self._shared_work else 0
        verdict = self._propose(Proposal(_digest(key), what, "try", patience, flags, straggling=straggling))
        if not verdict.together:
            self._shared_work.discard(what)
            self.fallbacks.note(what, verdict.reason)
        elif not training:
            self._shared_work.add(what)
        return verdict

    def meet(self, key: object, what: str, need: Literal["must", "ask"] = "must", flags: int = 0) -> Verdict:
        """Wait for all ranks to arrive at `key`, having cleared the same gradients."""
        if self.bystander:
            self._thread = threading.get_ident()
        cleared = self.inbox.cleared
        if cleared:
            what += f", after clearing {len(cleared)} gradients"
        verdict = self._propose(Proposal(_digest((key, sorted(cleared))), what, need, flags=flags))
        if verdict.error == "order":
            raise RankMismatchError(
                f"The ranks start collectives in different orders: {verdict.reason} before a collective that other "
                "ranks have started already, which would hang on NCCL. Reading .grad after a backward pass, writing "
                "a parameter and stepping all wait for every rank, so do those at the same point on all of them, "
                "either before your own collective or after it."
            )
        if verdict.error:
            raise RankMismatchError(
                f"The ranks are at different operations ({verdict.reason}). All ranks must write parameters, "
                "read and clear gradients after a backward pass, and step optimizers together and in the same order. "
                "Look for code that runs on some ranks only."
            )
        if verdict.together:
            cleared.clear()
        return verdict

    def compare(self, value: object, what: str) -> bool:
        """Whether `value` is the same on all ranks."""
        return unanimous(self.meet(("compare", what), what, flags=vote(value)).flags)

    def _propose(self, proposal: Proposal) -> Verdict:
        if self.unfinished:
            self.unfinished()
        if len(self.link.names) == 1:
            return Verdict(True, proposal.flags)
        with logged("agreement"):
            if self.device.type == "cuda":
                proposal.started = compat.collectives_started("cuda:nccl")
            return self.link.propose(proposal)

    def complete(self, finish: Finish, what: str) -> None:
        try:
            finish(self.link.timeout)
        except RuntimeError as error:
            raise self.link.blame(what) from error

    # Reading

    def gather(
        self, shards: Sequence[Shard], dtypes: Sequence[torch.dtype], together: bool | None = None,
        working: bool = False,
    ) -> Transfer:  # fmt: skip
        """Start making private, whole, contiguous copies. `together` is the verdict, if there is one already."""
        parts = [Part(shard.local, shard.layout, dtype) for shard, dtype in zip(shards, dtypes)]
        ids, what, self.link.active = [shard.id for shard in shards], names(shards), True
        if together is None:
            key = ("gather", [shard.source for shard in shards], dtypes, working)
            nbytes = sum(part.nbytes for part in parts)
            together = self.agree(key, f"reading {what}", nbytes, training=working and self.training).together
        if together:
            return routes.gather(self, shards, dtypes, working, what)
        return self.on_demand.fetch(ids, parts, self._version, what)

    def await_writes(self, what: str) -> None:
        """Before a read in shared memory: peers may still be in the section that this rank has left."""
        version = self._version
        if self._awaited < version:
            if not self.agree("read in place", f"reading {what}").together:
                self.on_demand.await_version(version)
            self._awaited = version

    def exchange(self, values: Tensor, what: str, replicas: bool = False) -> Tensor:
        """The `values` of each rank in this replica, or in all `replicas`, stacked. The ranks must have agreed."""
        via = self.everyone if replicas else self.scheduler.transport
        part = Part(values.contiguous(), Layout((via.world, *values.shape), via.world), values.dtype, via)
        return self.scheduler.gather([part], what).wait()[0]

    # Writing

    @property
    def section(self) -> Section | None:
        if self._section is None or self.bystander:
            return None
        if self._section.abandoned:
            self.end_section()
        return self._section

    @contextlib.contextmanager
    def writing(self, key: object, what: str, shards: Iterable[Shard] = (), new: bool = False) -> Iterator[None]:
        """Make sure of a section. A `new` operation is checked against the other ranks also inside one."""
        if self.section:
            if new:
                self.meet(key, what)
            yield
            return
        self.detach_casts(shards)
        self.meet(key, what)
        self.begin_section()
        try:
            yield
        finally:
            self.end_section()

    def detach_casts(self, shards: Iterable[Shard]) -> None:
        """Give lazy copies their own values, before the shards change."""
        copied = [shard for shard in shards if shard.casts]
        if copied:
            torch.clear_autocast_cache()  # it would hold a copy of every weight
        for shard in copied:
            for cast in list(shard.casts or ()):
                if cast.value is None:
                    cast.value = self.gather([shard], [cast.dtype]).wait()[0]
            shard.casts = None

    def begin_section(self, frame: FrameType | None = None) -> None:
        """Call this straight after the ranks have met."""
        self.window.forget()
        self.offload.before_writes()
        self._version += 1
        self._section = Section(frame)

    def end_section(self) -> None:
        section, self._section = self._section, None
        for shard in section.made if section else ():
            self.share(shard)
        self.holdings.publish(self._version)

    def new_shard(
        self, name: str, local: Tensor, shape: Sequence[int], stride: Sequence[int], on_host: bool = False
    ) -> Shard:
        """Only in a section, where all ranks make the same shards in the same order."""
        return self._new_shard(name, local, Layout(tuple(shape), self.world), tuple(stride), on_host)

    def state_like(self, like: Shard, local: Tensor) -> Shard:
        name = like.name if like.name.startswith("optimizer state") else f"optimizer state for {like.name}"
        return self._new_shard(name, local, like.layout, like.stride, like.on_host)

    def _new_shard(self, name: str, local: Tensor, layout: Layout, stride: tuple[int, ...], on_host: bool) -> Shard:
        section = self._section
        assert section is not None
        section.count += 1
        local = local.contiguous() if on_host else local.to(self.device).contiguous()
        shard = Shard(self, self._version << 32 | section.count, name, local, layout, stride, on_host=on_host)
        section.made.add(shard)
        self.recorder.track(shard.local)
        return shard

    def share(self, shard: Shard) -> None:
        """Let peers fetch `shard`, for as long as any rank has it."""
        self.holdings.shards[shard.id] = shard.local
        weakref.finalize(shard, self.holdings.dropped.append, shard.id).atexit = False

    def add_weight(self, weight: Weight) -> int:
        self.weight_count += 1
        self.weights[self.weight_count] = weight
        return self.weight_count

    # Life

    def tend(self) -> None:
        """On the heartbeat's thread: peers must not wait for the end of a step that raised."""
        version, section = self._version, self._section
        if section and section.abandoned and section is self._section:
            self.holdings.publish(version)

    def close(self) -> None:
        self.link.close()
        self.on_demand.close()
        self.lane.close()
        # These refer back to the team, and hold buffers and gloo's threads.
        del self.inbox, self.window, self.scheduler, self.outbox, self.recorder, self.budget, self.offload
        del self.everyone, self.twins


def vote(value: object) -> int:
    """Flags whose union over the ranks is `unanimous` if all gave the same value: no bit is both set and clear."""
    bits = int(_digest(value), 16) % 2**64
    return bits << 64 | ~bits % 2**64


def unanimous(union: int) -> bool:
    return not union >> 64 & union % 2**64


def _digest(key: object) -> str:
    return hashlib.blake2b(repr(key).encode(), digest_size=12).hexdigest()
