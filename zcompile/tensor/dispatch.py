"""Decides how each operator runs on sharded tensors.

Outside an optimizer step a sharded tensor is only ever viewed, read whole, or written in place. `weight * x` is
never computed on the shards there: `x` may differ by rank, and the peers would not hold the result.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.errors import ShardingError
from zcompile.ops.traits import Operator, describe, replace, sharded_in
from zcompile.runtime.state import Cast, Shard, Traced
from zcompile.tensor import norms, pointwise, write
from zcompile.tensor.read import cast_value, geometry, read, restride, view_onto
from zcompile.tensor.subclass import ShardedTensor, shard_of, view_of

_LAYERS = {"convolution", "embedding", "linear", "matmul", "tiled"}


def dispatch(op: compat.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    operator = describe(op)
    if operator.simple and (result := pointwise.on_rows(operator, args, kwargs)) is not NotImplemented:
        return result
    if operator.name in ("detach", "alias"):
        return view_of(args[0], args[0])
    if operator.view and compat.is_composite(op):  # such as `to` and `reshape`, whole only in inference mode
        return op.decompose(*args, **kwargs)
    if operator.name == "detach_":
        return args[0]
    bound = operator.bind(args, kwargs)
    sharded = list(sharded_in(list(bound.values())))
    targets = list(sharded_in([bound.get(name) for name in operator.written]))
    if isinstance(sharded[0]._source, Traced):
        return _trace(operator, bound, len(args), targets)
    if (torch.Tag.inplace_view in op.tags and targets) or operator.name in ("set_", "shallow_copy_data_"):
        raise ShardingError(
            f"{operator.name} cannot be applied to {shard_of(sharded[0]).name}, which is sharded. "
            "Assign the new value to the parameter's .data instead."
        )
    if operator.view and args[0] is sharded[0]:
        return replace(op(geometry(args[0]), *args[1:], **kwargs), lambda like: view_of(args[0], like), Tensor)
    for shard in map(shard_of, sharded):
        shard.team.inbox.before_use(shard)
    if any(isinstance(target._source, Cast) for target in targets):
        return _write_casts(operator, bound, len(args), targets)
    if targets:
        return write.write(operator, bound, len(args), targets)
    if operator.pointwise and not operator.written and write.stays_sharded(bound, sharded):
        return write.compute(operator, bound, len(args))
    if (result := norms.on_shards(operator, bound)) is not None:
        return result
    if operator.listwise and not operator.pointwise and not operator.written and len(args[0]) > 1:
        # A reduction of each tensor, such as the norms for clipping: only one of them need be whole at a time.
        return [op([tensor], *args[1:], **kwargs)[0] for tensor in args[0]]
    if operator.geometry_only:
        args = (replace(args[0], lambda tensor: _blank(operator, tensor)), *args[1:])
        return op(*args, **kwargs)
    autocast = compat.called_under_autocast(sharded[0].device)
    if autocast and operator.name == "_to_copy" and (cast := _lazy_cast(op, args[0], kwargs)) is not None:
        return cast
    computing = autocast or compat.backward_id() is not None
    multiplies = operator.name.endswith("mm")
    hidden_view = operator.name.startswith(("unsafe_", "_unsafe_view"))

    def value(tensor: ShardedTensor) -> Tensor:
        with compat.plain_ops():
            return read(tensor, hidden_view, computing, multiplies or operator.name in _LAYERS)

    result = operator.call({name: replace(argument, value) for name, argument in bound.items()}, len(args))
    largest = max(map(shard_of, sharded), key=lambda shard: shard.layout.numel)
    first = result[0] if isinstance(result, tuple | list) and result else result
    if largest.weight and isinstance(first, Tensor):
        largest.team.recorder.note_operator(largest.weight, args, first, multiplies)
    return result


def _blank(operator: Operator, tensor: ShardedTensor) -> Tensor:
    if operator.name.startswith("new_"):
        return torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return torch.empty_like(geometry(tensor), device=tensor.device)


def _lazy_cast(op: Any, tensor: ShardedTensor, kwargs: dict[str, Any]) -> ShardedTensor | None:
    shard = tensor._source
    if not isinstance(shard, Shard) or shard.weight is None or tensor.dtype != shard.local.dtype:
        return None
    if kwargs.get("dtype") not in (torch.bfloat16, torch.float16) or kwargs.get("device") not in (None, tensor.device):
        return None
    like = op(geometry(tensor), **kwargs | {"device": None})
    if like.stride() != tensor.stride() or not tensor.is_floating_point() or tensor.is_neg():
        return None
    cast = Cast(shard, like.dtype, shard.version)
    shard.casts = shard.casts or weakref.WeakSet()
    shard.casts.add(cast)
    like = torch.empty(shard.layout.numel, dtype=like.dtype, device="meta")
    return view_of(tensor, like.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()), cast)


def _write_casts(operator: Operator, bound: dict[str, Any], positional: int, targets: list[ShardedTensor]) -> Any:
    """A lazy copy is private to this rank, so once it has a value it is written as a plain tensor is."""

    def own_value(tensor: ShardedTensor) -> Tensor:
        cast = tensor._source
        if not isinstance(cast, Cast) or not any(tensor is target for target in targets):
            return tensor
        with compat.plain_ops():
            if cast.value is None:
                cast.value = cast_value(cast).clone()
            cast.value = restride(cast.value, cast.shard)
        return view_onto(cast.value, tensor)

    return operator.call_through(bound, positional, own_value)


def _trace(operator: Operator, bound: dict[str, Any], positional: int, targets: list[ShardedTensor]) -> Any:
    """Under Dynamo only the geometry of results matters, and whether a weight is written or a view of it kept."""

    def stand_in(tensor: ShardedTensor) -> Tensor:
        with compat.fake_mode_of(tensor._local):
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)

    for target in targets:
        assert isinstance(target._source, Traced)
        target._source.written = True
    result, first = operator.call_through(bound, positional, stand_in), next(iter(bound.values()))
    if operator.view and isinstance(first, ShardedTensor):
        return replace(result, lambda like: view_of(first, like), Tensor)
    return result
