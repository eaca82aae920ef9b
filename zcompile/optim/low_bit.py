"""This module keeps the quantized state of bitsandbytes' and torchao's optimizers sharded.

Both kinds of optimizer are recognized by their attributes. Their state has one scale for each *block* of elements. Each
rank holds the scales of its local shard, so the scales can be sharded only if every local shard starts at a block
boundary. A *moment* is one of Adam's running averages, such as `exp_avg`.
"""

from __future__ import annotations

import functools
import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zcompile import compat, compiler
from zcompile.runtime.context import runtime_of
from zcompile.runtime.state import Shard
from zcompile.tensor import blockwise
from zcompile.tensor.subclass import covers_shard, shard_of, wrap


def restore(optimizer: Optimizer, param: Tensor, nested: dict[str, dict[str, Tensor]]) -> None:
    """Restore a parameter's low-bit state, in a write phase.

    `nested` maps each key of the parameter's state to the saved inner tensors of that entry, by name.
    """
    for key, inner in nested.items():
        if is_bitsandbytes(optimizer):  # bitsandbytes nests these tensors only in its state dict.
            optimizer.state[param].update(inner)
        elif is_torchao(optimizer):
            moment = _wrapper(optimizer, param, key, inner)
            optimizer.state[param][key] = _as_moment(optimizer, param, key, moment) if covers_shard(param) else moment
        else:
            optimizer.state[param][key] = inner


# bitsandbytes. `tensor/blockwise.py` runs its kernels.


def is_bitsandbytes(optimizer: Optimizer) -> bool:
    return hasattr(optimizer, "name2qmap")


def unpage(optimizer: Any) -> None:
    if optimizer.is_paged:
        optimizer.is_paged = False
        warnings.warn(
            f"{type(optimizer).__name__} runs unpaged, since each rank would page the state of the whole model. "
            'To keep the state in host memory, pass offload="optimizer".',
            stacklevel=1,
        )


def shard_scales(optimizer: Optimizer) -> None:
    """Shard the scales that the optimizer has created. This runs at the end of a step, in its write phase."""
    for param, state in optimizer.state.items():
        unsharded_names = [name for name in blockwise.SCALES if type(state.get(name)) is Tensor]
        if (
            unsharded_names
            and covers_shard(state["state1"])
            and (blocks := shard_of(param).layout.in_blocks(blockwise.BLOCK))
        ):
            like = shard_of(param)
            for name in unsharded_names:
                local = blocks.take(state[name], like.comm.shard_rank).to(like.local.device, copy=True)
                state[name] = wrap(runtime_of(like).registry.state_like(like, local, blocks))


# torchao. Its step compiles each update for plain tensors, so it is given a stand-in optimizer over the local shards.


def is_torchao(optimizer: Optimizer) -> bool:
    return hasattr(optimizer, "_subclass_zeros")


def stand_in_for(optimizer: Any) -> Optimizer:
    stand_in: Any = object.__new__(_stand_in_class(optimizer.__class__))
    vars(stand_in).update(vars(optimizer), state=defaultdict(dict), _original=optimizer)
    del stand_in.param_groups
    return stand_in


@functools.cache
def _stand_in_class(kind: Any) -> type:
    """Return a subclass of `kind` that builds its parameter groups when the step first reads them.

    By then, the user's hooks and closure have run.
    """
    return type(kind)(kind.__name__, (kind,), {"param_groups": functools.cached_property(_local_groups)})


@compiler.disable
def _local_groups(stand_in: Any) -> list[dict[str, Any]]:
    """Return parameter groups of local shards, in the step's write phase.

    The real optimizer stores a quantized moment as a wrapper with the unsharded shape, whose inner tensors are sharded.
    The stand-in gets a wrapper over the local shards of those inner tensors.
    """
    optimizer = stand_in._original
    groups = []
    for group in optimizer.param_groups:
        groups.append(local_group := group | {"params": []})
        for param in (param for param in group["params"] if param.grad is not None):
            state = optimizer.state[param]
            local = param
            if covers_shard(param):
                state.setdefault("step", torch.tensor(0.0, device="cpu"))
                keys = ("exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"])
                state.update({key: _as_moment(optimizer, param, key, state.get(key)) for key in keys})
                (like := shard_of(param)).note_write(versioned=True)
                if not like.local.numel():
                    state["step"] += 1
                    continue
                local = like.local.detach()
                local.grad = param.grad.to_local()
                state = state | {key: _local(optimizer, like, key, state[key]) for key in keys}
            local_group["params"].append(local)
            stand_in.state[local] = state
    return groups


def _as_moment(optimizer: Any, param: Tensor, key: str, value: Any) -> Tensor:
    """Convert `value`, which is None or any tensor, to a sharded moment.

    The moment is quantized if torchao would quantize it without sharding, and every local shard starts at a block
    boundary.
    """
    like = shard_of(param)
    block = optimizer.block_size
    quantized = param.numel() >= 4096 and not param.numel() % block and like.layout.in_blocks(block)
    if value is not None and covers_shard(getattr(value, "scale", None) if quantized else value):
        return value
    with compat.tensors.plain_ops():
        if quantized and getattr(value, "block_size", None) == block:
            return _sharded(optimizer, param, key, value)
        moment = _sharded(optimizer, param, key) if quantized else torch.zeros_like(param)
        if value is not None:
            dense = value.dequantize() if hasattr(value, "codes") else value
            local = dense.to_local() if covers_shard(dense) else like.layout.take(dense, like.comm.shard_rank)
            if local.numel():
                _local(optimizer, like, key, moment).copy_(local.to(like.local.device))
    return moment


def _sharded(optimizer: Any, param: Tensor, key: str, value: Any = None) -> Tensor:
    """Return a sharded moment with this rank's part of the unsharded, quantized `value`, or with zeros."""
    like = shard_of(param)
    template = _template(optimizer, param, key)
    block = optimizer._subclass_zeros(
        like.local.new_empty(optimizer.block_size), key == "exp_avg", optimizer.block_size
    )
    inner = {}
    for name in template.__tensor_flatten__()[0]:
        part = getattr(template, name)
        if part.shape == getattr(block, name).shape:  # This part is a table, which has the same size for any tensor.
            inner[name] = getattr(block, name)
        else:
            layout = like.layout if part.shape == param.shape else like.layout.in_blocks(param.numel() // part.numel())
            assert layout is not None
            local = like.local.new_zeros(layout.local_shape(like.comm.shard_rank), dtype=part.dtype)
            if value is not None:
                local.copy_(layout.take(getattr(value, name), like.comm.shard_rank))
            inner[name] = wrap(runtime_of(like).registry.state_like(like, local, layout))
    return _wrapper(optimizer, param, key, inner)


def _local(optimizer: Any, like: Shard, key: str, moment: Any) -> Tensor:
    if covers_shard(moment):
        return moment.to_local()
    inner = {name: getattr(moment, name) for name in moment.__tensor_flatten__()[0]}
    local = {
        name: part.to_local() if covers_shard(part) else part.to(like.local.device) for name, part in inner.items()
    }
    return _wrapper(optimizer, like.local, key, local)


def _wrapper(optimizer: Any, like: Tensor, key: str, inner: dict[str, Tensor]) -> Tensor:
    template = _template(optimizer, like, key)
    return type(template).__tensor_unflatten__(inner, template.__tensor_flatten__()[1], like.shape, like.stride())


def _template(optimizer: Any, like: Tensor, key: str) -> Any:
    empty = torch.empty(like.shape, dtype=like.dtype, device="meta")
    return optimizer._subclass_zeros(empty, key == "exp_avg", optimizer.block_size)
