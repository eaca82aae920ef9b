"""This module defines the records behind sharded tensors: `Shard`, `ShardedParam` and `ModelState`.

These records only hold state. The other parts of the runtime move the data.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.communicator import Communicator
from zcompile.comm.layout import Layout
from zcompile.comm.routes import Routes
from zcompile.comm.shared_memory import Region
from zcompile.comm.transport import AllGather, ReduceScatter
from zcompile.errors import ShardingError, some
from zcompile.options import Options, narrower
from zcompile.planning.buckets import Buckets
from zcompile.planning.trace import Sizes, least
from zcompile.runtime.copies import Copy, CopyKind, WeightSets
from zcompile.runtime.grad_state import Average, GradState, GradTable, ModelGrads

_serials = itertools.count()
_EDITS_KEPT = 8
live_weights: weakref.WeakValueDictionary[int, ShardedParam] = weakref.WeakValueDictionary()  # The key is `serial`.


class Consistency(enum.Enum):
    """This enum says whether the ranks agree on a sharded tensor's value. Under DDP, each rank may hold its own.

        any --an edit whose operands differ by rank, or a collective that leaves them different--> RANK_LOCAL
        any --a random fill, such as an initializer--> AWAITING_COLLECTIVE
        any --either of those, with no memory for an unsharded copy on each rank--> MIXED
        any --an edit whose operands the ranks did not compare, such as clipping's scalar--> MIXED
        any --a collective or an edit that makes the values equal, an optimizer's step, or a load--> SAME

    Every move goes through `Shard.set_consistency`.
    """

    SAME = enum.auto()  # The local shards together are the value.
    RANK_LOCAL = enum.auto()  # Each rank reads its own unsharded value.
    # Reads use the local shards. Each rank also keeps its own unsharded value, in case a broadcast follows.
    AWAITING_COLLECTIVE = enum.auto()
    # Each rank kept only its shard of what it wrote. A collective is refused if the ranks wrote different values.
    MIXED = enum.auto()


@dataclass(eq=False)
class Shard:
    """A shard holds this rank's contiguous part of one tensor. Views share it, as plain tensors share a storage."""

    comm: Communicator
    id: int  # It is the same on every rank.
    name: str
    local: Tensor
    layout: Layout
    stride: tuple[int, ...]  # These are the strides of the unsharded tensor.
    on_host: bool = False  # The local shard is offloaded.
    unclaimed: bool = False  # Its parameter is in no model yet, so each write to it takes the first rank's values.
    version: int = 0  # It counts the writes that autograd would count.
    writes: int = 0  # It counts all writes.
    shared: Region | None = None  # The unsharded value lies here in shared memory, and `local` is a part of it.
    copies: dict[CopyKind, Copy] = field(default_factory=dict)
    consistency: Consistency = Consistency.SAME
    rank_local: Tensor | None = None  # This is the rank's own value, under RANK_LOCAL and AWAITING_COLLECTIVE.
    edits: tuple[Any, ...] = ()  # These are fingerprints of the operands of the edits that have made it MIXED.
    owner: weakref.ref[ShardedParam] | None = None
    gradient_of: weakref.ref[ShardedParam] | None = None
    casts: weakref.WeakSet[Cast] | None = None
    lent: weakref.WeakSet[Any] | None = None  # These unsharded copies were lent to kernels that take raw addresses.
    on_drop: Callable[[int], None] | None = None  # This is called with the id when this rank drops the shard.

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
        """The parameter whose current value or gradient this is."""
        weight = self.gradient_of() if self.gradient_of else None
        return weight if weight and weight.grad is self else self.weight

    @property
    def in_place(self) -> bool:
        """Say whether the unsharded value can be read with no gather: in shared memory, or as the only rank's shard."""
        return (self.comm.solo and not self.on_host) or self.shared is not None

    # Copies

    def cache(self, kind: CopyKind, tensor: Tensor) -> Copy:
        self.copies[kind] = Copy(tensor, compat.tensors.version(self.local))
        return self.copies[kind]

    def cached(self, kind: CopyKind, dtype: torch.dtype | None = None) -> Tensor | None:
        """Return the copy of this kind if it is current, and has `dtype` where that is given."""
        copy = self.copies.get(kind)
        is_current = copy is not None and copy.version == compat.tensors.version(self.local)
        return copy.tensor if copy and is_current and dtype in (None, copy.tensor.dtype) else None

    def retain(self, unsharded: Tensor | None) -> None:
        """Keep the unsharded value, or with None stop keeping it."""
        was_retained = self.copies.pop("retained", None) is not None
        if unsharded is not None:
            self.cache("retained", unsharded)
        if was_retained != (unsharded is not None) and (weight := self.weight):
            weight.sets.put("retained", weight.id, not was_retained)

    def retained(self, dtype: torch.dtype) -> Tensor | None:
        """Return the retained value, if it is current and at least as exact as `dtype`."""
        if (copy := self.copies.get("retained")) is None:
            return None
        if copy.version != compat.tensors.version(self.local):
            return self.retain(None)  # type: ignore[func-returns-value]
        return copy.tensor if copy.tensor.dtype in (dtype, self.local.dtype) else None

    def drop_copies(self) -> None:
        """Invalidate all copies. Each can be made again from the local shard."""
        self.retain(None)
        self.copies.clear()

    # Writes

    def note_write(self, versioned: bool) -> None:
        self.version += versioned
        self.writes += 1
        if self.copies:
            self.drop_copies()
        if self.rank_local is not None:
            self.set_consistency(Consistency.SAME)

    @property
    def reads_rank_local(self) -> bool:
        return self.rank_local is not None and self.consistency is Consistency.RANK_LOCAL

    def set_consistency(self, consistency: Consistency, rank_local: Tensor | None = None, edit: Any = None) -> None:
        """Change the shard's state to `consistency`.

        RANK_LOCAL and AWAITING_COLLECTIVE need the `rank_local` value. MIXED needs the fingerprint of the `edit`.
        """
        self.consistency = consistency
        self.rank_local = rank_local
        self.edits = (*self.edits[1 - _EDITS_KEPT :], edit) if consistency is Consistency.MIXED else ()

    def __deepcopy__(self, memo: dict[int, Any]) -> Shard:
        """Refuse the copy. Only code that copies a tensor's attributes without its values gets here."""
        raise ShardingError(
            f"{self.name} is sharded, and cannot be staged as dcp.async_save does it. "
            "Use zcompile.save_checkpoint(..., background=True), or dcp.save."
        )


@dataclass(eq=False)
class Cast:
    """A cast is a lazy copy of a shard in another dtype.

    The copy is made only when it is read, so autocast's cache stays small. The cast gets a `value` of its own before
    either the cast or the shard is written.
    """

    shard: Shard
    dtype: torch.dtype
    version: int
    value: Tensor | None = None
    hooked: bool = False  # Its autograd node has been told to leave the gradient in this dtype.


class NarrowGradient(NamedTuple):
    """This is a 16-bit gradient that `tensor/gradient.py` has taken from autograd before it was widened."""

    backward: int | None  # This is the id of the backward pass that computed the gradient.
    value: Tensor
    version: int


class Uninitialized(Protocol):
    """This stands for a tensor that was built on the meta device."""

    @property
    def name(self) -> str: ...

    def is_filled(self) -> bool: ...


@dataclass
class PrefetchDepth:
    """The prefetch depth is how many `buckets` of gathers, and how many of reductions, may be in flight.

    Only `Budget` changes the depth, and never to less than `least`.
    """

    least: int
    buckets: int


@dataclass(eq=False)
class ModelState:
    """This holds what the parameters of one sharded model have in common."""

    comm: Communicator
    options: Options
    buckets: Buckets
    keepalive: Shard  # A runtime closes when it has no shard left, so this shard keeps it open for the model.
    routes: Routes
    shares_memory: bool = False
    mesh_keepalive: Shard | None = None  # Under tensor parallelism, this shard keeps the whole mesh's runtime open.
    # A deep copy of the model starts afresh in the fields below.
    grads: ModelGrads = field(default_factory=ModelGrads, init=False)
    narrowed: int = field(default=0, init=False)  # It is not zero while the modules hold `param_dtype` parameters.
    narrowing: weakref.ref[Any] | None = field(default=None, init=False)  # It is the root's `Narrowing`, once used.
    first_used: float = field(default=math.inf, init=False)  # It is the lowest weight id that eager code has used.
    uninitialized: list[Uninitialized] = field(default_factory=list, init=False)
    # The modules are listed in the order in which they joined the model.
    modules: list[weakref.ref[torch.nn.Module]] = field(default_factory=list, init=False)
    buffer_sync: Any = field(default=None, init=False)  # `sharding/buffers.py` keeps its state here.

    @property
    def budget(self) -> str | int:
        """The option `memory_budget`. "auto" becomes "min" on a device that cannot say how much memory is free."""
        budget = self.options.memory_budget
        return "min" if budget == "auto" and not self.comm.streams.has_memory else budget

    @functools.cached_property
    def is_selective(self) -> bool:
        """Say whether the plan may choose, for each compiled block, to recompute only some of its operators."""
        return self.options.activations == "auto" and self.budget != "min"

    @property
    def offloads(self) -> bool:
        return self.options.offload is not None and self.comm.streams.has_queues

    def require_initialized(self) -> None:
        """Raise if a tensor from the meta device was never filled. This runs before the model is used or saved."""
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
        return dataclasses.replace(self)


@dataclass(eq=False)
class ParamGroup:
    """A group holds parameters that the eager path moves together.

    A `leaf` group moves as a whole, even if a rank uses only part of it.
    """

    leaf: bool = False
    members: list[weakref.ref[ShardedParam]] = field(default_factory=list)
    watched: bool = False  # Its module has backward hooks, which may read the gradients.
    # This records the module's last call: whether it ran under `param_dtype`, and the autocast dtype.
    precision: tuple[bool, torch.dtype | None] | None = None
    uses: tuple[int, int] | None = None  # `ExecutionOrder` gave these numbers to its forward and backward use.

    @property
    def weights(self) -> list[ShardedParam]:
        return [weight for member in self.members if (weight := member())]

    @property
    def nbytes(self) -> int:
        return sum([weight.nbytes for weight in self.weights])

    def __deepcopy__(self, memo: dict[int, Any]) -> ParamGroup:
        return ParamGroup(self.leaf)


class ShardedParam:
    """This is a sharded parameter's state, which outlives any one `Shard`. The code calls it a *weight*."""

    grad: Shard | None = None  # This is the averaged gradient. `grad_state` says where the rest of the gradient is.
    grad_tensor: Tensor | None = None  # `.grad` returns this same object each time.
    grad_aliases: weakref.WeakValueDictionary[int, Any] | None = None  # See `gradients/aliases.py`.
    showing_local_gradient = False  # A post-accumulate hook has read the rank-local gradient.
    pin_count = 0  # The weight is inside this many `gathered` blocks.
    deferring = 0  # The weight is inside this many `no_sync` blocks, counting blocks on a part of the model.
    planned_nbytes = math.inf  # The plan has room to retain a copy of at most this size.
    cast_by_autocast = False  # Every layer that holds the weight runs in autocast's dtype.
    installs = 0  # The parameter has got new contents, and so a new autograd node, this many times.
    data_source: Any = None  # This plain tensor was last assigned to `.data`. See `tensor/sources.py`.
    grad_source: Any = None  # This plain tensor was last assigned to `.grad`.
    # One of this parameter and its twin was made from a view of the other.
    twin: weakref.ref[ShardedParam] | None = None
    # `param_dtype` does not apply to an exact weight, which is in `fp32_modules` or is overwritten as the model runs.
    exact = False
    tp_sharded = False  # Under tensor parallelism, each `tp` rank holds a different part of the weight.
    stays_with_owner = False  # The weight is a stack of experts to which tokens are sent. See `parallel/experts`.
    float8_route: AllGather | None = None  # The weight belongs to a `Float8Linear`. See `transforms/float8.py`.
    asked_grad_dtype: torch.dtype | None = None  # With None, the gradient's dtype follows the parameter's.

    def __init__(
        self, id: int, model: ModelState, group: ParamGroup, shard: Shard, grads: GradTable, sets: WeightSets
    ) -> None:
        self.id = id  # It is the same on every rank.
        self.serial = next(_serials)  # It is unique in this process.
        self.model = model
        self.comm = model.comm
        self.group = group
        self.sets = sets
        self.name = shard.name
        self.grad_name = f"the gradient of {self.name}"
        self.grad_state = GradState(id, model.grads, grads)
        self.narrow_grads: list[NarrowGradient] = []
        self.reshard, self.defer_reduce = least(model.options.stage)  # These are the plan's decisions.
        self.wire_dtype = shard.local.dtype
        self.assign(shard)
        live_weights[self.serial] = self
        group.members.append(weakref.ref(self))
        group.uses = None

    def assign(self, shard: Shard) -> None:
        self.shard = shard
        shard.owner = weakref.ref(self)
        self.sets.put("retained", self.id, "retained" in shard.copies)
        self._derive()

    def configure(self, **settings: Any) -> None:
        """Set attributes such as `exact` or `tp_sharded`, on which the dtypes, the routes and the sizes depend."""
        if any(getattr(self, name) != value for name, value in settings.items()):
            vars(self).update(settings)
            self._derive()

    def ask_grad_dtype(self, dtype: torch.dtype | None) -> None:
        """Follow the parameter's `grad_dtype`."""
        self.configure(asked_grad_dtype=None if dtype == self.shard.local.dtype else dtype)

    def _derive(self) -> None:
        """Compute the attributes that follow from the shard and the settings, since a step reads them many times."""
        dtype = self.shard.local.dtype
        routes = self.model.routes
        self.in_place = self.shard.in_place
        self.usual_wire_dtype = dtype if self.exact else self.model.options.wire_dtype(dtype)
        self.set_wire_dtype(self.usual_wire_dtype)
        self.grad_dtype = self.asked_grad_dtype or dtype
        self.sum_dtype = self.model.options.sum_dtype(self.grad_dtype)
        # Biases and norms are few and sensitive, so they are never quantized. Nor is a weight that is replicated over
        # the `tp` ranks: a peer fetch does not quantize, so a rank that made one would drift from the others.
        is_matrix = len(self.shard.layout.shape) > 1
        is_quantizable = is_matrix and not self.exact and (self.tp_sharded or not self.model.mesh_keepalive)
        # Compute copies come through the quantizer, if there is one. Every other read then needs its own gather.
        self.quantizer = routes.quantized_gathers.get(self.wire_dtype) if is_quantizable else None
        # A weight that is read in place does not travel, and float32 could not hold a float64 weight's scale.
        self.travels_in_float8 = bool(self.float8_route) and not self.in_place and dtype.itemsize <= 4
        if self.travels_in_float8:
            self.quantizer = self.float8_route
        quantized = routes.quantized_reductions.get(self.sum_dtype) if is_quantizable else None
        self._reductions = quantized or routes.exact_reductions
        self.flattened: Any = None  # Dynamo's guards compare this at each call of a graph.
        self.sets.invalidate()

    # The unsharded copy

    def wire_dtype_for(self, read: torch.dtype) -> torch.dtype:
        """Return the wire dtype for a reader that wants the dtype `read`. A quantized weight has a fixed wire dtype."""
        is_fixed = self.quantizer and not self.travels_in_float8
        return self.usual_wire_dtype if is_fixed else narrower(self.shard.local.dtype, read)

    def set_wire_dtype(self, dtype: torch.dtype) -> None:
        """Change the wire dtype. The caller must have dropped any prefetched copy that is less exact than `dtype`."""
        self.sets.put(self.wire_dtype, self.id, False)
        self.sets.put(dtype, self.id, True)
        self.wire_dtype = dtype
        self.nbytes = self.shard.layout.numel * dtype.itemsize
        self.sizes: Sizes | None = None  # The recorder caches its figures here.
        self.group.precision = None

    def is_retained_after(self, backward: bool) -> bool:
        """Say whether the plan keeps the unsharded copy after a use in the forward pass, or in the `backward` pass."""
        return self.reshard > backward and (self.nbytes <= self.planned_nbytes or self.model.options.stage < 3)

    def pin(self, blocks: int) -> None:
        """Enter a `gathered` block if `blocks` is 1, or leave the block if `blocks` is -1."""
        self.pin_count += blocks
        self.sets.put("pinned", self.id, self.pin_count > 0)

    @property
    def may_be_resident(self) -> bool:
        """Say whether the weight may need no gather. This is a quick check, and `Prefetcher.resident` is exact."""
        return self.in_place or self.pin_count > 0 or "retained" in self.shard.copies

    # The gradient

    def gradient_route(self, computed: torch.dtype) -> tuple[torch.dtype, ReduceScatter]:
        """Return the dtype that a gradient travels in and the route that it takes, given its `computed` dtype."""
        if self.model.shares_memory and self.comm.outbox:
            return self.sum_dtype, self.comm.outbox
        if computed.itemsize == 2 and self.sum_dtype == torch.float32 and self._reductions.widening:
            return computed, self._reductions.widening
        return self.sum_dtype, self._reductions.usual

    @property
    def is_deferred(self) -> bool:
        """Say whether the running backward pass leaves this weight's gradient for a later pass to send."""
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


Params = weakref.WeakValueDictionary[int, ShardedParam]  # The key is `id`.


def names(items: Iterable[Shard | ShardedParam]) -> str:
    return some([item.name for item in items])


def sources_of(shards: Iterable[Shard]) -> tuple[tuple[int, bool], ...]:
    """List each shard's id, and whether it has a secondary copy. Ranks need equal lists to gather together."""
    return tuple([(s.id, "secondary" in s.copies and s.cached("secondary") is not None) for s in shards])


def restride(unsharded: Tensor, shard: Shard) -> Tensor:
    """Return `unsharded` with the true strides of the shard's tensor."""
    if unsharded.stride() == shard.stride:
        return unsharded
    like = torch.empty_strided(unsharded.shape, shard.stride, dtype=unsharded.dtype, device=unsharded.device)
    return like.copy_(unsharded)
