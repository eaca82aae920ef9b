"""This module makes every optimizer's step one write phase, in which its arithmetic and state stay sharded."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from zcompile import compat, compiler, interrupts
from zcompile.interrupts import uninterrupted
from zcompile.optim import low_bit, unsharded
from zcompile.runtime.context import Runtime, runtime_of
from zcompile.runtime.state import Consistency, ShardedParam, names
from zcompile.stopping import signals
from zcompile.tensor import checks, packed, sources
from zcompile.tensor.extension import extension_of, inner_of
from zcompile.tensor.gradient import take_gradient_now
from zcompile.tensor.making import shard_from
from zcompile.tensor.subclass import ShardedTensor, weight_of, wrap

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_Pairs = list[tuple[Tensor, ShardedParam]]


@functools.cache
def watch_optimizers() -> None:
    """Install global hooks around every optimizer's step, once.

    Sharding a model calls this function. So does the backend, to catch a script that compiles but shards no model.
    """
    register_optimizer_step_pre_hook(_before_step)  # type: ignore[arg-type]
    register_optimizer_step_post_hook(_after_step)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _is_ours(optimizer: Optimizer) -> bool:
    """Say whether the step needs zcompile's hooks. An eager step always does.

    Dynamo can trace this function, so the compiled step of an optimizer with no sharded parameter stays one graph.
    """
    return not compiler.is_compiling() or any(
        type(inner_of(param)) is ShardedTensor for param in _parameters(optimizer)
    )


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments | None:
    return _enter(optimizer, args, kwargs) if _is_ours(optimizer) else None


def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if _is_ours(optimizer):
        _leave(optimizer)


def _by_runtime(optimizer: Optimizer) -> dict[Runtime, _Pairs]:
    by_comm: dict[object, _Pairs] = {}
    for param in _parameters(optimizer):
        if type(param) is ShardedTensor:
            weight = param._weight
        else:
            weight = None if packed.is_packed(param) else weight_of(param)
        if weight is not None:
            by_comm.setdefault(weight.comm, []).append((param, weight))
    return {runtime_of(pairs[0][1]): pairs for pairs in by_comm.values()}


@compiler.disable
@uninterrupted
def _enter(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
    frame = compat.frames.optimizer_step_frame()
    # Skip runtimes that are in a write phase already, as when one optimizer's step calls another optimizer.
    runtimes = {runtime: weights for runtime, weights in _by_runtime(optimizer).items() if not runtime.write_phase}

    sources.check()
    unsharded.check(optimizer, _parameters(optimizer), list(runtimes))
    if runtimes and low_bit.is_bitsandbytes(optimizer):
        low_bit.unpage(optimizer)

    def begin() -> None:
        for runtime, weights in runtimes.items():
            _begin(runtime, weights, optimizer, frame)

    def outside_step(closure: Callable[[], Any]) -> Callable[[], Any]:
        """Wrap a closure so that it runs outside the write phase.

        A closure runs the model, and ranks may take different paths there.
        """

        def run() -> Any:
            for runtime in runtimes:
                runtime.end_phase()
            loss = closure()
            begin()
            return loss

        return run

    begin()
    if runtimes and low_bit.is_torchao(optimizer):
        args = (low_bit.stand_in_for(optimizer), *args[1:])
    if callable(kwargs.get("closure")):
        kwargs = kwargs | {"closure": outside_step(kwargs["closure"])}
    elif len(args) > 1 and callable(args[1]):
        args = (args[0], outside_step(args[1]), *args[2:])
    return args, kwargs


@compiler.disable
@uninterrupted
def _begin(runtime: Runtime, pairs: _Pairs, optimizer: Optimizer, frame: FrameType | None) -> None:
    weights = [weight for _, weight in pairs]
    what = f"stepping {type(optimizer).__name__} on {names(weights)}"
    checks.check_aliases(weights)
    runtime.checks.poll()
    for model in {weight.model for weight in weights}:
        model.require_initialized()
    for param, _ in pairs:
        # Autograd still holds a gradient if the user assigned one, or steps inside a post-accumulate hook.
        if type(param) is not ShardedTensor and (extension := extension_of(param)):
            extension.take_gradient_now(param)
        else:
            take_gradient_now(param)
    runtime.sync_grads_if_needed(f"{what}, with new gradients" if runtime.has_new_grads else what)
    with compat.tensors.plain_ops():
        runtime.detach_casts([weight.shard for weight in weights])
    # State that was loaded or made before the step is unsharded. It is sharded below, in the write phase.
    states = [state.values() for state in optimizer.state.values() if isinstance(state, dict)]
    any_unsharded = any([value.ndim for state in states for value in state if type(value) is Tensor])
    unsharded_state = {
        value: weight
        for param, weight in (pairs if any_unsharded else ())
        for value in optimizer.state.get(param, {}).values()
        if type(value) is Tensor and value.ndim and value.shape == param.shape and not compat.tensors.is_view(value)
        if type(param) is ShardedTensor
    }
    key = ("step", [weight.id for weight in weights], len(unsharded_state))
    runtime.begin_step(weights, key, what, frame)
    interrupts.forget()
    for weight in weights:
        if weight.shard.edits:
            weight.shard.set_consistency(Consistency.SAME)
        weight.grad_source = None
        if weight.grad and weight.may_be_resident:
            weight.shard.retain(None)  # The copy is about to be stale, and the step may need the memory.
    for value, weight in unsharded_state.items():  # Shard each tensor in place, since other code may hold it too.
        compat.tensors.become(
            value, wrap(shard_from(runtime, f"optimizer state for {weight.name}", value, on_host=weight.shard.on_host))
        )
    if not compat.autograd.in_backward():
        runtime.recorder.begin_update(weights)


@compiler.disable
@uninterrupted
def _leave(optimizer: Optimizer) -> None:
    frame = compat.frames.optimizer_step_frame()
    runtimes = _by_runtime(optimizer)
    if runtimes and low_bit.is_bitsandbytes(optimizer) and all(runtime.write_phase for runtime in runtimes):
        low_bit.shard_scales(optimizer)
    for runtime, pairs in runtimes.items():
        if runtime.write_phase and runtime.write_phase.frame is frame:
            runtime.end_phase()
        if not runtime.write_phase:
            weights = [weight for _, weight in pairs]
            _agree_on_stopping(weights)
            runtime.end_step(weights)


def _agree_on_stopping(weights: list[ShardedParam]) -> None:
    """Show the script any stop signal. Under tensor parallelism, the step's barrier joined only a part of the mesh."""
    keepalives = (weight.model.mesh_keepalive for weight in weights)
    if signals.is_listening() and (keepalive := next(filter(None, keepalives), None)):
        runtime_of(keepalive).agreement.barrier("stop", "ending a step, after calling zcompile.stop_requested")
    signals.end_step()
