"""The state behind sharded tensors."""

from __future__ import annotations

import dataclasses
import itertools
import math
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from zcompile.options import Options
from zcompile.runtime.layout import Layout

if TYPE_CHECKING:
    from zcompile.runtime.team import Team

_serials = itertools.count()
live_weights: weakref.WeakValueDictionary[int, Weight] = weakref.WeakValueDictionary()


@dataclasses.dataclass(eq=False)
class Shard:
    """This rank's rows of one tensor, contiguous. It plays the part of a storage: views share it."""

    team: Team
    id: int  # the same on every rank
    name: str
    local: Tensor
    layout: Layout
    stride: tuple[int, ...]  # of the whole tensor
    version: int = 0  # counts the writes that autograd would count
    kept: Tensor | None = None  # the whole value, while `gathered`
    owner: weakref.ref[Weight] | None = None
    gradient_of: weakref.ref[Weight] | None = None
    edits: tuple[Any, ...] = ()  # fingerprints of what was written outside a step, since the last one
    casts: weakref.WeakSet[Cast] | None = None

    @property
    def weight(self) -> Weight | None:
        """The parameter whose current value this is."""
        weight = self.owner() if self.owner else None
        return weight if weight is not None and weight.shard is self else None


@dataclasses.dataclass(eq=False)
class Cast:
    """A copy of a shard in another dtype that is not made until it is read, so autocast keeps no whole weights.

    It gets a `value` of its own before either it or the shard is written.
    """

    shard: Shard
    dtype: torch.dtype
    version: int
    value: Tensor | None = None


@dataclasses.dataclass(eq=False)
class Traced:
    """Stands for a shard while Dynamo traces."""

    facts: Any
    written: bool = False


@dataclasses.dataclass(eq=False)
class Model:
    """What the parameters of one sharded model have in common."""

    team: Team
    options: Options
    bucket_bytes: int
    anchor: Shard  # keeps the team running while the model lives
    live_gradients: int = 0
    first_used: float = math.inf  # the lowest id of a weight that the eager path has used

    def __deepcopy__(self, memo: dict[int, Any]) -> Model:
        return dataclasses.replace(self, live_gradients=0, first_used=math.inf)


@dataclasses.dataclass(eq=False)
class Unit:
    """Parameters that the eager path moves together. A leaf is moved whole even if a rank uses only part of it."""

    leaf: bool = False
    serials: list[int] = dataclasses.field(default_factory=list)

    @property
    def weights(self) -> list[Weight]:
        return [weight for serial in self.serials if (weight := live_weights.get(serial)) and weight.unit is self]

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights)

    def __deepcopy__(self, memo: dict[int, Any]) -> Unit:
        return Unit(self.leaf)


class Weight:
    """A sharded parameter's state, which outlives any one value of it."""

    def __init__(self, model: Model, unit: Unit, shard: Shard) -> None:
        self.model, self.team, self.unit, self.name = model, model.team, unit, shard.name
        self.id = self.team.add_weight(self)  # the same on every rank
        self.serial = next(_serials)  # unique in this process
        self.grad: Shard | None = None
        self.grad_tensor: Tensor | None = None  # so that `.grad` is the same object each time
        self.cleared_at = -1  # the fence after which the gradient was last dropped or zeroed
        self.live = False  # it counts in `model.live_gradients`
        self.pins = 0
        self.exact = False  # the model writes it as it runs, so a rounded read would end up in the shard
        self.showing_local_gradient = False  # to a post-accumulate hook
        self.twin: weakref.ref[Weight] | None = None
        self.hold(shard)
        live_weights[self.serial] = self
        unit.serials.append(self.serial)

    def hold(self, shard: Shard) -> None:
        self.shard, shard.owner = shard, weakref.ref(self)

    def set_live(self, live: bool) -> None:
        self.model.live_gradients += live - self.live
        self.live, self.cleared_at = live, -1 if live else self.team.inbox.fence
        if not live:
            self.team.inbox.settled = False

    @property
    def wire_dtype(self) -> torch.dtype:
        """What the model computes with. `param_dtype` only ever narrows."""
        own, asked = self.shard.local.dtype, None if self.exact else self.model.options.param_dtype
        return asked if asked and own.is_floating_point and asked.itemsize < own.itemsize else own

    @property
    def reduce_dtype(self) -> torch.dtype:
        asked = self.model.options.reduce_dtype
        return asked if asked and self.shard.local.is_floating_point() else self.wire_dtype

    @property
    def nbytes(self) -> int:
        return self.shard.layout.numel * self.wire_dtype.itemsize


def names(items: Iterable[Shard | Weight]) -> str:
    listed = list(dict.fromkeys(item.name for item in items))
    return ", ".join(listed if len(listed) <= 4 else [*listed[:3], f"{len(listed) - 4} more", listed[-1]])
