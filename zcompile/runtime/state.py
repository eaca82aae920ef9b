"""The records behind sharded tensors. They hold state, and leave moving it to the runtime's parts."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import random
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.communicator import Communicator
from zcompile.comm.layout import Layout
from zcompile.comm.routes import Routes
from zcompile.comm.shared_memory import Region
from zcompile.comm.transport import AllGather, ReduceScatter
from zcompile.comm.work import Work
from zcompile.errors import ShardingError, some
from zcompile.options import Options, narrower
from zcompile.planning.buckets import Buckets
from zcompile.planning.trace import Sizes, least
from zcompile.runtime.grad_state import Average, GradState, GradTable, ModelGrads

_serials = itertools.count()
live_weights: weakref.WeakValueDictionary[int, ShardedParam] = weakref.WeakValueDictionary()


class _Residency:
    """A number that is the same whenever the same weights are kept whole, under the same plan and in the same dtypes.

    What is decided from those can then be looked up, in place of being worked out again.
    """

    signature = 0

    def toggle(self, token: int) -> None:
        self.signature ^= token

    def change(self) -> None:
        """For good."""
        self.signature ^= self.new_token()

    new_token = staticmethod(functools.partial(random.Random(0).getrandbits, 60))


residency = _Residency()


@dataclasses.dataclass
class PrefetchDepth:
    """How many buckets may be in flight each way. Only the budget changes it."""

    least: int

    def __post_init__(self) -> None:
        self.buckets = self.least


@dataclasses.dataclass
class Secondary:
    """This rank's part of a gathered weight, among its neighbours. It lasts until the weight is written."""

    local: Tensor
    version: int
    pending: Work | None = None  # the gather that will fill it


class Uninitialized(Protocol):
    """A tensor that was built on the meta device."""

    @property
    def name(self) -> str: ...

    def is_filled(self) -> bool: ...


@dataclasses.dataclass(eq=False)
class Shard:
    """This rank's rows of one tensor, contiguous. It plays the part of a storage: views share it."""

    comm: Communicator
    id: int  # the same on every rank
    name: str
    local: Tensor
    layout: Layout
    stride: tuple[int, ...]  # of the whole tensor
    on_host: bool = False  # `local` is offloaded
    unclaimed: bool = False  # of a parameter that no model has yet. Each write to it is the first rank's
    version: int = 0  # counts the writes that autograd would count
    writes: int = 0  # counts all of them
    shared: Region | None = None  # where the whole value lies, if `local` is a part of that
    secondary: Secondary | None = None
    _retained: tuple[Tensor, int] | None = None
    _on_device: tuple[Tensor, int] | None = None
    _narrowed: tuple[Tensor, int] | None = None
    owner: weakref.ref[ShardedParam] | None = None
    gradient_of: weakref.ref[ShardedParam] | None = None
    edits: tuple[Any, ...] = ()  # fingerprints of writes outside a step that may have differed by rank, with no `own`
    rank_local: Tensor | None = None  # this rank's whole value, with the true strides, while the ranks' values differ
    reads_rank_local: bool = False  # all reads give that. Otherwise only writes and collectives use it
    casts: weakref.WeakSet[Cast] | None = None
    lent: weakref.WeakSet[Any] | None = None  # the whole copies whose addresses kernels have
    on_drop: Callable[[int], None] | None = None  # hears its id once this rank no longer has it
    _token: int = 0  # of the kept copy, in `residency`

    def __del__(self) -> None:
        if self.on_drop:
            self.on_drop(self.id)

    @property
    def weight(self) -> ShardedParam | None:
        """The parameter whose current value this is."""
        weight = self.owner() if self.owner else None
        return weight if weight is not None and weight.shard is self else None

    @property
    def parameter(self) -> ShardedParam | None:
        """The one whose current value or gradient this is."""
        weight = self.gradient_of() if self.gradient_of else None
        return weight if weight and weight.grad is self else self.weight

    @property
    def in_place(self) -> bool:
        """Whether the whole value can be read without gathering it."""
        return (self.comm.solo and not self.on_host) or self.shared is not None

    @property
    def valid_secondary(self) -> Secondary | None:
        return (
            self.secondary if self.secondary and self.secondary.version == compat.tensors.version(self.local) else None
        )

    def cache_on_device(self, rows: Tensor) -> None:
        self._on_device = (rows, compat.tensors.version(self.local))

    def on_device(self, dtype: torch.dtype) -> Tensor | None:
        """The rows, if they are on the device, and as exact as `dtype`."""
        return self._current(self._on_device, dtype) if self.on_host else self.local

    def keep_narrowed(self, rows: Tensor) -> None:
        self._narrowed = (rows, compat.tensors.version(self.local))

    def narrowed(self, dtype: torch.dtype) -> Tensor | None:
        """A host copy of offloaded rows in `dtype`."""
        return self._current(self._narrowed, dtype)

    def _current(self, copy: tuple[Tensor, int] | None, dtype: torch.dtype) -> Tensor | None:
        return copy[0] if copy and copy[0].dtype == dtype and copy[1] == compat.tensors.version(self.local) else None

    def retain(self, unsharded: Tensor | None) -> None:
        if self._retained is not None:
            self._toggle()
        self._retained = None if unsharded is None else (unsharded, compat.tensors.version(self.local))
        if unsharded is not None:
            self._toggle()

    @property
    def retained_bytes(self) -> int:
        return 0 if self._retained is None else self._retained[0].nbytes

    def _toggle(self) -> None:
        self._token = self._token or residency.new_token()
        residency.toggle(self._token)

    def retained(self, dtype: torch.dtype) -> Tensor | None:
        """The kept value, if it is as exact as `dtype`, and the rows were not written through `to_local` since."""
        if self._retained is None:
            return None
        if self._retained[1] != compat.tensors.version(self.local):
            self.retain(None)
        return self._retained[0] if self._retained and self._retained[0].dtype in (dtype, self.local.dtype) else None

    def note_write(self, versioned: bool) -> None:
        self.version += versioned
        self.writes += 1
        if self._retained is not None:
            self.retain(None)
        self._on_device = self._narrowed = self.secondary = self.rank_local = None
        self.reads_rank_local = False

    def drop_copies(self) -> None:
        """All that could be made again from the rows."""
        self.retain(None)
        self._on_device = self._narrowed = self.secondary = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Shard:
        """Only code that copies a tensor's attributes and leaves out its values gets here."""
        raise ShardingError(
            f"{self.name} is sharded, and cannot be staged as dcp.async_save does it. "
            "Use zcompile.save_checkpoint(..., background=True), or dcp.save."
        )


@dataclasses.dataclass(eq=False)
class Cast:
    """A copy of a shard in another dtype that is not made until it is read, so autocast keeps no whole weights.

    It gets a `value` of its own before either it or the shard is written.
    """

    shard: Shard
    dtype: torch.dtype
    version: int
    value: Tensor | None = None
    hooked: bool = False  # Its autograd node has been told to leave the gradient in this dtype.


class NarrowGradient(NamedTuple):
    """A 16-bit gradient that `tensor/gradient.py` has taken from autograd before it was widened."""

    backward: int | None  # the number of its pass
    value: Tensor
    version: int


@dataclasses.dataclass(eq=False)
class Narrowed:
    """A parameter as the model sees it under `param_dtype`. Unlike a `Cast` it is no copy: writes go to the shard."""

    weight: ShardedParam
    dtype: torch.dtype

    @property
    def shard(self) -> Shard:
        return self.weight.shard


@dataclasses.dataclass(eq=False)
class Traced:
    """Stands for a shard while Dynamo traces."""

    meta: Any
    written: bool = False


@dataclasses.dataclass(eq=False)
class ModelState:
    """What the parameters of one sharded model have in common."""

    comm: Communicator
    options: Options
    buckets: Buckets
    keepalive: Shard  # keeps the runtime running while the model lives
    routes: Routes
    shares_memory: bool = False
    mesh_keepalive: Shard | None = None  # under tensor parallelism, the same for the runtime of the whole mesh
    narrowed: int = 0  # It is not zero while its modules hold their parameters in `param_dtype`.
    narrowing: weakref.ref[Any] | None = None  # the root's `Narrowing`, once it has run under `param_dtype`
    first_used: float = math.inf  # the lowest id of a weight that the eager path has used
    uninitialized: list[Uninitialized] = dataclasses.field(default_factory=list)
    modules: list[weakref.ref[torch.nn.Module]] = dataclasses.field(default_factory=list)  # in the order of joining
    grads: ModelGrads = dataclasses.field(default_factory=ModelGrads)
    buffer_sync: Any = None  # `sharding/buffers.py` keeps its state here.

    @property
    def budget(self) -> str | int:
        """The option, with "auto" left only where the device can say what is free."""
        budget = self.options.memory_budget
        return "min" if budget == "auto" and not self.comm.streams.has_memory else budget

    @functools.cached_property
    def is_selective(self) -> bool:
        """Whether the plan may choose, for each compiled block, to recompute only some of its operators."""
        return self.options.activations == "auto" and self.budget != "min"

    @property
    def offloads(self) -> bool:
        return self.options.offload is not None and self.comm.streams.has_queues

    def require_initialized(self) -> None:
        """Called before the model runs or is saved."""
        if not self.uninitialized:
            return
        with compat.tensors.plain_ops():
            self.uninitialized = [tensor for tensor in self.uninitialized if not tensor.is_filled()]
        if missing := [tensor.name for tensor in self.uninitialized]:
            raise ShardingError(
                f"{some(missing)} {'was' if len(missing) == 1 else 'were'} built on the meta device and never filled. "
                "On all ranks, initialize or load every parameter and buffer, also those that no state dict holds."
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> ModelState:
        self.require_initialized()
        return dataclasses.replace(
            self,
            grads=ModelGrads(),
            narrowed=0,
            narrowing=None,
            first_used=math.inf,
            uninitialized=[],
            modules=[],
            buffer_sync=None,
        )


@dataclasses.dataclass(eq=False)
class ParamGroup:
    """Parameters that the eager path moves together. A leaf is moved whole even if a rank uses only part of it."""

    leaf: bool = False
    members: list[weakref.ref[ShardedParam]] = dataclasses.field(default_factory=list)
    watched: bool = False  # its module has backward hooks, which may read the gradients
    precision: tuple[bool, torch.dtype | None] | None = None  # `param_dtype` and autocast, at its module's last call
    uses: tuple[int, int] | None = None  # its numbers in the order of execution, forward and backward

    @property
    def weights(self) -> list[ShardedParam]:
        return [weight for member in self.members if (weight := member())]

    @property
    def nbytes(self) -> int:
        return sum([weight.nbytes for weight in self.weights])

    def __deepcopy__(self, memo: dict[int, Any]) -> ParamGroup:
        return ParamGroup(self.leaf)


class ShardedParam:
    """A sharded parameter's state, which outlives any one value of it."""

    def __init__(self, id: int, model: ModelState, group: ParamGroup, shard: Shard, grads: GradTable) -> None:
        self.grad_state = GradState(id, model.grads, grads)
        self.grad_aliases: weakref.WeakValueDictionary[int, Any] | None = None
        self.model, self.comm, self.group, self.name = model, model.comm, group, shard.name
        self.grad_name = f"the gradient of {self.name}"
        self.id = id  # the same on every rank
        self.serial = next(_serials)  # unique in this process
        self.grad: Shard | None = None
        self.grad_tensor: Tensor | None = None  # so that `.grad` is the same object each time
        self.pin_count = self.deferring = 0  # the `gathered` and `no_sync` blocks that it is in
        self.reshard, self.defer_reduce = least(model.options.stage)  # the plan's decisions
        self.planned_nbytes = math.inf  # The plan has room to keep a copy of at most this size.
        self.cast_by_autocast = False  # Only layers that autocast narrows hold it.
        self.narrow_grads: list[NarrowGradient] = []
        self.installs = 0  # It counts the times that the parameter has got new contents, and so a new autograd node.
        self._exact = self._tp_sharded = False
        self._asked_grad_dtype: torch.dtype | None = None
        self.showing_local_gradient = False  # to a post-accumulate hook
        self._pin_token = residency.new_token()
        self._wire_tokens: dict[torch.dtype, int] = defaultdict(residency.new_token)
        # The plain tensors that were last assigned to its `.data` and `.grad`. See `tensor/sources.py`.
        self.data_source: Any = None
        self.grad_source: Any = None
        self.twin: weakref.ref[ShardedParam] | None = None
        self.assign(shard)
        live_weights[self.serial] = self
        group.members.append(weakref.ref(self))
        group.uses = None

    def assign(self, shard: Shard) -> None:
        self.shard, shard.owner = shard, weakref.ref(self)
        self._derive()

    def _derive(self) -> None:
        """A step reads these many times."""
        own, routes, options = self.shard.local.dtype, self.model.routes, self.model.options
        self.in_place = self.shard.in_place
        self.usual_wire_dtype = self.wire_dtype = own if self._exact else options.wire_dtype(own)
        self.nbytes = self.shard.layout.numel * self.wire_dtype.itemsize
        self.grad_dtype = self._asked_grad_dtype or own
        self.sum_dtype = options.sum_dtype(self.grad_dtype)
        # What its working copies come through, if they are quantized. Every other read then needs its own gather.
        self.quantizer: AllGather | None = (
            routes.quantized_gathers.get(self.wire_dtype) if self._is_quantizable else None
        )
        quantized = routes.quantized_reductions.get(self.sum_dtype) if self._is_quantizable else None
        self._reductions = quantized or routes.exact_reductions
        self.sizes: Sizes | None = None  # the recorder's
        self.flattened: Any = None  # what Dynamo's guards compare at each call of a graph
        self.group.precision = None
        residency.change()

    def wire_dtype_for(self, read: torch.dtype) -> torch.dtype:
        """What it travels in for a reader that wants the dtype `read`. A quantizer has only one dtype."""
        return self.usual_wire_dtype if self.quantizer else narrower(self.shard.local.dtype, read)

    def set_wire_dtype(self, dtype: torch.dtype) -> None:
        """Only the prefetcher calls this, because its copies must stay as exact as the wire dtype."""
        residency.toggle(self._wire_tokens[self.wire_dtype] ^ self._wire_tokens[dtype])
        self.wire_dtype = dtype
        self.nbytes = self.shard.layout.numel * dtype.itemsize
        self.sizes = self.group.precision = None

    def ask_grad_dtype(self, dtype: torch.dtype | None) -> None:
        """From the parameter's `grad_dtype`. With None, or with its own dtype, the gradient follows the parameter."""
        asked = None if dtype == self.shard.local.dtype else dtype
        if asked != self._asked_grad_dtype:
            self._asked_grad_dtype = asked
            self._derive()

    def is_retained_after(self, backward: bool) -> bool:
        """Whether its unsharded copy outlasts a use in the forward pass, or in the `backward` pass."""
        return self.reshard > backward and (self.nbytes <= self.planned_nbytes or self.model.options.stage < 3)

    def gradient_route(self, computed: torch.dtype) -> tuple[torch.dtype, ReduceScatter]:
        """The dtype in which a gradient that was `computed` in some dtype travels, and the route that it takes."""
        if self.model.shares_memory and self.comm.outbox:
            return self.sum_dtype, self.comm.outbox
        if computed.itemsize == 2 and self.sum_dtype == torch.float32 and self._reductions.widening:
            return computed, self._reductions.widening
        return self.sum_dtype, self._reductions.usual

    @property
    def exact(self) -> bool:
        """`param_dtype` leaves it alone: it is in `fp32_modules`, or the model overwrites it as it runs."""
        return self._exact

    @exact.setter
    def exact(self, value: bool) -> None:
        if value != self._exact:
            self._exact = value
            self._derive()

    @property
    def tp_sharded(self) -> bool:
        """Under tensor parallelism, the other parts of the model hold other values of it."""
        return self._tp_sharded

    @tp_sharded.setter
    def tp_sharded(self, value: bool) -> None:
        self._tp_sharded = value
        self._derive()

    def pin(self, blocks: int) -> None:
        """Enter a `gathered` block, or with -1 leave one."""
        was, self.pin_count = self.pin_count, self.pin_count + blocks
        if not (was and self.pin_count):
            residency.toggle(self._pin_token)

    @property
    def may_be_resident(self) -> bool:
        return self.in_place or self.pin_count > 0 or self.shard._retained is not None

    @property
    def is_deferred(self) -> bool:
        """Whether the running backward pass leaves this weight's gradient for a later pass to send."""
        grads = self.model.grads
        unsynced = grads.no_sync or grads.no_sync_at_forward
        return bool((self.deferring or unsynced) and (self.defer_reduce or (unsynced and grads.defers_all)))

    def set_average(self, shard: Shard | None, tensor: Tensor | None = None) -> None:
        """Make `shard` the averaged gradient, and `tensor` the object that `.grad` returns for it."""
        self.grad = shard
        self.grad_tensor = tensor
        self.grad_state.set_average(Average.NONE if shard is None else Average.VALID)
        if shard is not None:
            shard.gradient_of = weakref.ref(self)

    @property
    def _is_quantizable(self) -> bool:
        """Biases and norms are few and sensitive, so they never are.

        Nor is what all `tp` ranks hold alike: one that went one-sided would not round it, and so drift.
        """
        return (
            len(self.shard.layout.shape) > 1 and not self.exact and (self.tp_sharded or not self.model.mesh_keepalive)
        )


Params = weakref.WeakValueDictionary[int, ShardedParam]  # by id


def names(items: Iterable[Shard | ShardedParam]) -> str:
    return some([item.name for item in items])


def sources_of(shards: Iterable[Shard]) -> tuple[tuple[int, bool], ...]:
    """Each one's id, and whether it has a secondary shard. Ranks can gather together only if these are the same."""
    return tuple([(shard.id, shard.secondary is not None and shard.valid_secondary is not None) for shard in shards])


def restride(unsharded: Tensor, shard: Shard) -> Tensor:
    """With the true strides."""
    if unsharded.stride() == shard.stride:
        return unsharded
    return torch.empty_strided(unsharded.shape, shard.stride, dtype=unsharded.dtype, device=unsharded.device).copy_(
        unsharded
    )
