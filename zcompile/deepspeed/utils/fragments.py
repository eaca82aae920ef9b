"""This module reads and writes a parameter's master weight, gradient and optimizer state, unsharded or as local shards.

A getter returns a float32 copy, or None if there is no such tensor. Any rank may call a getter alone, but all ranks
call a setter together. A local shard is flattened, as in DeepSpeed, but here it consists of whole rows and has no
padding.
"""

from __future__ import annotations

import weakref

import torch
from torch import Tensor
from torch.optim import Optimizer

from zcompile.tensor.dcp import write_local_shard
from zcompile.tensor.extension import inner_of
from zcompile.tensor.subclass import has_local_shard

optimizers = weakref.WeakSet[Optimizer]()  # These are the engines' optimizers.


def safe_get_full_fp32_param(param: Tensor) -> Tensor | None:
    return _full(param)


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """Return the gradient, between `backward` and `step`. It is not yet clipped, and under fp16 it is still scaled."""
    return _full(param.grad)


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    return _full(_state(param, optim_state_key))


def safe_get_local_fp32_param(param: Tensor) -> Tensor | None:
    return _local(param)


def safe_get_local_grad(param: Tensor) -> Tensor | None:
    return _local(param.grad)


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    return _local(_state(param, optim_state_key))


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    _set_full(param, value)


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    _set_full(param.grad, value)


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    _set_full(_state(param, optim_state_key), value)


def safe_set_local_fp32_param(param: Tensor, value: Tensor) -> None:
    _set_local(param, value)


def safe_set_local_grad(param: Tensor, value: Tensor) -> None:
    _set_local(param.grad, value)


def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    _set_local(_state(param, optim_state_key), value)


def _state(param: Tensor, key: str) -> Tensor | None:
    state = next((optimizer.state[param] for optimizer in optimizers if optimizer.state.get(param)), None)
    if state is not None and key not in state:
        raise ValueError(f"The optimizer keeps no {key!r}, only {', '.join(map(repr, state))}.")
    return None if state is None else state[key]


def _full(tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    tensor = tensor.detach()
    return tensor.full_tensor().float() if hasattr(tensor, "full_tensor") else tensor.to(torch.float32, copy=True)


def _local_shard(tensor: Tensor) -> Tensor:
    return inner_of(tensor).to_local() if has_local_shard(tensor) else tensor.detach()


def _local(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else _local_shard(tensor).to(torch.float32, copy=True).flatten()


def _existing(tensor: Tensor | None) -> Tensor:
    if tensor is None:
        raise ValueError("There is nothing to set. A gradient exists after backward, and optimizer state after a step.")
    return tensor


def _shaped(value: Tensor, like: Tensor) -> Tensor:
    if value.numel() != like.numel():
        raise ValueError(f"The value has {value.numel()} elements, and what it is to replace has {like.numel()}.")
    return value.detach().reshape(like.shape)


def _set_full(tensor: Tensor | None, value: Tensor) -> None:
    target = _existing(tensor)
    target.data.copy_(_shaped(value, target).to(target.device))


def _set_local(tensor: Tensor | None, value: Tensor) -> None:
    target = _existing(tensor)
    if not has_local_shard(target):
        return _set_full(target, value)
    write_local_shard(target, _shaped(value, _local_shard(target)))
