"""This module implements the contexts `zcompile.gathered` and `zcompile.no_sync`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import nn

from zcompile import compat, compiler
from zcompile.errors import ShardingError
from zcompile.interrupts import uninterrupted
from zcompile.runtime.context import runtime_of
from zcompile.runtime.state import ModelState, ShardedParam, names
from zcompile.sharding.module_state import module_state_of
from zcompile.tensor import packed
from zcompile.tensor.extension import inner_of
from zcompile.tensor.subclass import ShardedTensor, weight_of


@contextlib.contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """Keep the model's weights unsharded on this rank inside the block, so that reading them needs no communication.

    Any rank may enter it alone. Edits inside the block persist. As with any write, all ranks must make them.

    Args:
        model: A sharded model, or a module of one.

    Raises:
        TypeError: `model` is not a module.
        ShardingError: It is not sharded.
    """
    with pinned(sharded_weights(model)):
        yield


@contextlib.contextmanager
def pinned(weights: list[ShardedParam]) -> Iterator[None]:
    for weight in weights:
        if weight.quantizer and not weight.pin_count:
            weight.shard.retain(None)
        weight.pin(1)
    try:
        if weights:
            weights[0].comm.compute.run(_retain_unsharded, weights)
        yield
    finally:
        for weight in weights:
            weight.pin(-1)
            if not weight.pin_count and not weight.is_retained_after(backward=True):
                weight.shard.retain(None)


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Defer the gradients of the block's backward passes, so that the next pass outside it reduces them once.

    Any rank may enter it alone. Only as many gradients are deferred as `memory_budget` and `stage` allow, which does
    not change their average. Until that next pass, `.grad` is rank-local, as under DDP. Using the `.grad` of a gradient
    that could not be deferred is an error.

    Args:
        model: A sharded model, or a module of one. Only for a whole model does `.grad` become rank-local.

    Raises:
        TypeError: `model` is not a module.
        ShardingError: It is not sharded.
    """
    with accumulating(model) as weights:
        whole = [state for state in {weight.model for weight in weights} if _is_all_of(model, state)]
        for state in whole:
            if state.grads.defers_all is None:
                state.grads.defers_all = runtime_of(state).budget.has_spare(state, _gradient_bytes(model))
            state.grads.no_sync += 1
        try:
            yield
        finally:
            for state in whole:
                state.grads.no_sync -= 1


@contextlib.contextmanager
def accumulating(model: nn.Module) -> Iterator[list[ShardedParam]]:
    """Defer gradients as the plan allows, like `no_sync`, for code that never looks at rank-local gradients."""
    weights = sharded_weights(model)
    for weight in weights:
        weight.deferring += 1
    try:
        yield weights
    finally:
        for weight in weights:
            weight.deferring -= 1


def _is_all_of(model: nn.Module, state: ModelState) -> bool:
    """Say whether `model` is the module that was sharded, or wraps it."""
    marks = filter(None, map(module_state_of, model.modules()))
    return any(mark.model is state and not mark.name for mark in marks)


def _gradient_bytes(model: nn.Module) -> int:
    return sum(inner_of(param).nbytes for param in model.parameters() if param.requires_grad)


def sharded_weights(model: nn.Module) -> list[ShardedParam]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a sharded torch.nn.Module, not {type(model).__name__}.")
    params = list(model.parameters())
    parts = [part for param in params if type(param) is not ShardedTensor for part in packed.parts(param).values()]
    weights = [weight for param in (*params, *parts) if (weight := weight_of(param))]
    weights = list(dict.fromkeys(weights)) if parts else weights
    if not weights and any(True for _ in model.parameters()):
        raise ShardingError(f"{type(model).__name__} is not sharded. Call zcompile.shard on it first.")
    return weights


@compiler.disable
@uninterrupted
def _retain_unsharded(weights: list[ShardedParam]) -> None:
    for runtime in dict.fromkeys(runtime_of(weight) for weight in weights):
        shards = [weight.shard for weight in weights if runtime_of(weight) is runtime]
        with compat.tensors.plain_ops():
            if any(shard.shared for shard in shards):
                runtime.await_writes(names(shards))
            lacking = [s for s in shards if not s.in_place and s.retained(s.local.dtype) is None]
            gathered = runtime.start_gather(lacking).wait() if lacking else []
        for shard, whole in zip(lacking, gathered):
            shard.retain(whole)
