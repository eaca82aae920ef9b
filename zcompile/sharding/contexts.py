"""Blocks of code in which a model's weights stay whole, or its gradients stay local."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import nn

from zcompile import compat, compiler
from zcompile.errors import ShardingError
from zcompile.runtime.state import Weight, names
from zcompile.tensor.subclass import weight_of


@contextlib.contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """Keep the weights of `model` whole on this rank, so that reading them needs no communication.

    Any rank may do this alone. Edits persist, and like all writes are made by all ranks.
    """
    weights = sharded_weights(model)
    for weight in weights:
        if weight.quantised and not weight.pins:
            weight.shard.keep(None)
        weight.pins += 1
    try:
        _keep_whole(weights)
        yield
    finally:
        for weight in weights:
            weight.pins -= 1
            if not weight.pins and not weight.keep.outlasts(backward=True):
                weight.shard.keep(None)


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Let the gradients of backward passes in this block wait for the next one outside it, to be reduced once.

    As many wait as `memory_budget` and `stage` allow. The result is the same either way.
    """
    weights = sharded_weights(model)
    for weight in weights:
        weight.deferring += 1
    try:
        yield
    finally:
        for weight in weights:
            weight.deferring -= 1


def sharded_weights(model: nn.Module) -> list[Weight]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a sharded torch.nn.Module, not {type(model).__name__}.")
    weights = [weight for param in model.parameters() if (weight := weight_of(param))]
    if not weights and any(True for _ in model.parameters()):
        raise ShardingError(f"{type(model).__name__} is not sharded. Call zcompile.shard on it first.")
    return weights


@compiler.disable
def _keep_whole(weights: list[Weight]) -> None:
    for team in dict.fromkeys(weight.team for weight in weights):
        shards = [weight.shard for weight in weights if weight.team is team]
        with compat.plain_ops():
            if any(shard.shared for shard in shards):
                team.await_writes(names(shards))
            lacking = [s for s in shards if not s.in_place and s.whole(s.local.dtype) is None]
            wholes = team.gather(lacking, [shard.local.dtype for shard in lacking]).wait() if lacking else []
        for shard, whole in zip(lacking, wholes):
            shard.keep(whole)
