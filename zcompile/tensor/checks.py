"""This module refuses the few things that would quietly give another result on shards than on unsharded tensors."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable

from zcompile import compat
from zcompile.control.fingerprints import as_numbers
from zcompile.errors import ShardingError
from zcompile.runtime.context import Runtime
from zcompile.runtime.state import Shard, ShardedParam, names


def check_write(name: str, shards: list[Shard]) -> None:
    if name == "embedding_renorm_":
        raise ShardingError(
            f"{names(shards)} is an embedding with max_norm, which rewrites different rows on each rank. "
            "Drop max_norm, and call weight.data.renorm_(2, 0, max_norm) after each step."
        )
    for weight in [shard.weight for shard in shards if shard.owner] if compat.autograd.in_backward() else ():
        if weight and weight.showing_local_gradient:
            raise ShardingError(
                f"{weight.name} is written in its post-accumulate hook, where .grad is this rank's alone. "
                "Step a torch.optim.Optimizer there instead: it gets the average."
            )


def check_collective(runtime: Runtime, name: str, shards: list[Shard]) -> None:
    """Raise if the user's collective `name` would need rank-local values that no longer exist.

    That happens if the ranks wrote different values to `shards`, and each rank kept only its local shard of the result.
    """
    marks = [[(shard.writes, shard.edits) for shard in shards], runtime.rank_local.step_operands]
    if not runtime.agreement.all_equal(as_numbers(marks), f"applying {name} to {names(shards)}"):
        raise ShardingError(
            f"The ranks wrote different values to {names(shards)}, and each kept only its local shard, so {name} "
            "cannot combine them. Combine the values first, and then write the result. In an optimizer's step, let "
            "every rank update every parameter."
        )


def note_alias(weight: ShardedParam, source: ShardedParam | None) -> None:
    """Note that `weight` was made from a view of `source`, although it now has its own copy of the values."""
    if source is not None and source is not weight:
        weight.twin, source.twin = weakref.ref(source), weakref.ref(weight)


def check_aliases(weights: Iterable[ShardedParam]) -> None:
    """Raise if one of `weights` and the parameter that `note_alias` paired it with are both alive.

    The two no longer share memory. That is harmless if only one of them is left, as after a parametrization.
    """
    for weight in weights:
        if weight.twin and weight.twin():
            gc.collect()
            if twin := weight.twin():
                raise ShardingError(
                    f"{weight.name} and {twin.name} are different parameters over the same memory, which sharding "
                    "parts. To tie them, assign the same Parameter to both; otherwise, clone the value."
                )
