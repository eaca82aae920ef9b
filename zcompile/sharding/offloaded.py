"""This module implements `zcompile.offloaded`.

Each device storage is resized to zero and later refilled in place, so tensors that point at it are valid again
afterwards.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zcompile import compat
from zcompile.runtime.context import Runtime, runtime_of
from zcompile.runtime.state import Shard, ShardedParam
from zcompile.sharding.contexts import sharded_weights
from zcompile.tensor.subclass import has_local_shard, shard_of


@contextlib.contextmanager
def offloaded(model: nn.Module, optimizer: Optimizer | Sequence[Optimizer] | None = None) -> Iterator[None]:
    """Move weights, gradients and optimizer state to host memory for the block. All ranks enter and leave together.

    The device is then free for an inference engine. The model can still be read and run, from the host.

    Args:
        model: A sharded model.
        optimizer: One optimizer, or several in a list.

    Raises:
        TypeError: `model` is not a module, or `optimizer` is no optimizer.
        ShardingError: The model is not sharded.
        RankMismatchError: Other ranks are doing something else.
    """
    optimizers = [] if optimizer is None else list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    if wrong := [each for each in optimizers if not isinstance(each, Optimizer)]:
        raise TypeError(f"optimizer takes a torch.optim.Optimizer or a list of them, not {type(wrong[0]).__name__}.")
    with on_host(model, optimizers):
        yield


@contextlib.contextmanager
def on_host(
    model: nn.Module, optimizers: list[Optimizer], weights: bool = True, gradients: bool = True
) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for runtime in dict.fromkeys(map(runtime_of, sharded_weights(model))):
            find = functools.partial(_shards, runtime, model, optimizers, weights, gradients)
            stack.enter_context(_on_host(runtime, model, find))
        yield


@contextlib.contextmanager
def _on_host(runtime: Runtime, model: nn.Module, find: Callable[[], list[Shard]]) -> Iterator[None]:
    runtime.sync_grads_if_needed("offloading a model")
    nested = {weight for weight in _weights(runtime, model) if weight.shard.on_host}
    with runtime.writing("offload", "offloading a model", new=True), compat.tensors.plain_ops():
        for weight in _weights(runtime, model):
            weight.shard.drop_copies()
        shards = find() if runtime.comm.streams.has_queues else []
        mirrors = _to_host(runtime, [shard for shard in shards if not shard.on_host])
    runtime.comm.streams.empty_cache()
    try:
        with runtime.budget.lending_the_device():
            yield
    except BaseException:
        _to_device(runtime, mirrors, [])  # Skip the barrier, since the other ranks may never come.
        raise
    with runtime.writing("reload", "bringing an offloaded model back", new=True):
        made = find() if not nested else []
        _to_device(runtime, mirrors, [shard for shard in made if shard.on_host])


def _weights(runtime: Runtime, model: nn.Module) -> list[ShardedParam]:
    return [weight for weight in sharded_weights(model) if weight.comm is runtime.comm]


def _shards(
    runtime: Runtime, model: nn.Module, optimizers: list[Optimizer], weights: bool, gradients: bool
) -> list[Shard]:
    values: list[Any] = compat.tensors.flatten([list(each.state.values()) for each in optimizers])[0]
    values += [getattr(v, name) for v in values if hasattr(v, "codes") for name in v.__tensor_flatten__()[0]]
    shards = [weight.shard for weight in _weights(runtime, model) if weights]
    shards += [weight.grad for weight in _weights(runtime, model) if gradients and weight.grad]
    shards += [shard_of(value) for value in values if has_local_shard(value)]
    return [shard for shard in dict.fromkeys(shards) if shard.comm is runtime.comm]


class _Mirror:
    """This is a storage on the device, its copy on the host, and the shards that lie in it."""

    def __init__(self, runtime: Runtime, storage: torch.UntypedStorage) -> None:
        self.storage = storage
        self.device_shards = dict[Shard, Tensor]()
        self.host = runtime.comm.streams.pinned([storage.nbytes()], torch.uint8)
        self.host.copy_(self.on_device(), non_blocking=True)

    def on_device(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self.storage.device).set_(self.storage)


def _to_host(runtime: Runtime, shards: list[Shard]) -> list[_Mirror]:
    """Move the shards' storages to the host. A bucket's gradients share a storage, so another model's may move too."""
    storages = {id(storage := shard.local.untyped_storage()): storage for shard in shards if shard.local.numel()}
    mirrors = {key: _Mirror(runtime, storage) for key, storage in storages.items()}
    runtime.comm.streams.synchronize()
    others = [weight.grad for weight in runtime.registry.params.values() if weight.grad]
    for shard in dict.fromkeys([*shards, *others]):
        if mirror := mirrors.get(id(shard.local.untyped_storage())):
            device_shards = mirror.device_shards[shard] = shard.local
            on_host = mirror.host.view(device_shards.dtype).as_strided(
                device_shards.shape, device_shards.stride(), device_shards.storage_offset()
            )
            _move(runtime, shard, on_host, True)
        elif not shard.local.numel() and shard in shards:
            _move(runtime, shard, shard.local.cpu(), True)
    for mirror in mirrors.values():
        mirror.storage.resize_(0)
    return list(mirrors.values())


def _to_device(runtime: Runtime, mirrors: list[_Mirror], others: list[Shard]) -> None:
    """Move the mirrored shards back, and also `others`, which were made inside the block and have no mirror."""
    with compat.tensors.plain_ops():
        runtime.offload.before_writes()
        for mirror in mirrors:
            mirror.storage.resize_(mirror.host.nbytes)
            mirror.on_device().copy_(mirror.host, non_blocking=True)
        moves = {shard: device_shards for mirror in mirrors for shard, device_shards in mirror.device_shards.items()}
        moves |= {shard: shard.local.to(runtime.comm.device) for shard in others if shard not in moves}
        runtime.comm.streams.synchronize()  # The thread that serves peers reads on a stream of its own.
        for shard, device_shards in moves.items():
            _move(runtime, shard, device_shards, False)


def _move(runtime: Runtime, shard: Shard, local: Tensor, on_host: bool) -> None:
    shard.local = local
    shard.on_host = on_host
    shard.drop_copies()
    runtime.registry.share(shard)
    if weight := shard.weight:
        weight.assign(shard)
