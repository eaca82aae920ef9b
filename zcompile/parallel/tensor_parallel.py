"""This module shards the parameters that tensor parallelism has split. They are DTensors, whose local part is sharded.

Each parameter stays the same Python object, so an optimizer built earlier stays valid. The model's operators go through
DTensor's own rules, which then read the local part like any sharded tensor. An optimizer's arithmetic and norms skip
those rules, because DTensor would refuse a list that mixes DTensors with plain parameters.

This module is the `Extension` for DTensors. It is slow to import, so it is imported only once a model has a DTensor.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor import Shard as ShardPlacement

from zcompile import compat, compiler
from zcompile.comm.topology import tp_ranks
from zcompile.compat.storage import LocalPart
from zcompile.errors import ShardingError
from zcompile.ops.traits import UNSCALE, Operator, describe, replace
from zcompile.options import Options
from zcompile.runtime.context import runtime_of
from zcompile.tensor import dcp, gradient
from zcompile.tensor.norms import combine
from zcompile.tensor.subclass import ShardedTensor, has_local_shard, shard_of, weight_of


class ShardedDTensor(DTensor):
    __slots__ = ()  # With no slots of its own, a DTensor can take this class.

    @classmethod
    @compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(describe(op), args, kwargs or {})

    @compiler.disable
    def _get_grad(self) -> Tensor | None:
        if (own := compat.tensors.engine_grad(self)) is not None or not weight_of(self):
            return own
        inner = gradient.get_grad(_inner(self))
        known = vars(self).get("_wrapped_grad")
        if inner is None or known is None or compat.distributed.local_of(known) is not inner:
            known = vars(self)["_wrapped_grad"] = None if inner is None else like(self, inner)
        return known

    @compiler.disable
    def _set_grad(self, value: Tensor | None = None) -> None:
        if compat.tensors.engine_grad(self) is not None or not weight_of(self):
            return compat.tensors.set_engine_grad(self, value)
        vars(self).pop("_wrapped_grad", None)
        gradient.set_grad(_inner(self), None if value is None else own_part(value, self))

    grad = _grad = property(_get_grad, _set_grad, _set_grad)  # type: ignore[assignment]

    @compiler.disable
    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        """Return the full value. The ranks that split it call this together."""
        return _FullTensor.apply(self, grad_placements or [Replicate()])

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return compat.tensors.engine_data(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        if not (has_local_shard(value) and shard_of(value) is shard_of(self)):
            name = shard_of(self).name
            raise ShardingError(f"{name} is split by tensor parallelism, so its .data cannot be replaced. Use copy_.")

    @compiler.disable
    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        handle = super().register_post_accumulate_grad_hook(hook)
        compat.tensors.run_last_after_accumulation(self, take_gradient_now)
        return handle

    def data_ptr(self) -> Any:
        return compat.distributed.local_of(self).data_ptr()

    const_data_ptr = data_ptr

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SplitTensor(size={tuple(self.shape)}, dtype={self.dtype}, placements={self.placements})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        raise ShardingError(
            f"{shard_of(compat.distributed.local_of(self)).name} is split by tensor parallelism, so it cannot be "
            "copied or pickled. On all ranks, call zcompile.full_state_dict, zcompile.export or "
            "zcompile.save_checkpoint."
        )

    __reduce_ex__ = __deepcopy__  # type: ignore[assignment]

    def __create_write_items__(self, fqn: str, object: Any) -> list[Any]:
        return dcp.write_items(self, fqn)

    def __create_chunk_list__(self) -> list[Any]:
        return dcp.chunk_list(self)

    def __get_tensor_shard__(self, index: Any) -> Any:
        return dcp.chunk_at(self, index)


compat.tensors.allow_foreach(ShardedDTensor)


class _FullTensor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedDTensor, grad_placements: Any) -> Tensor:
        ctx.like = tensor
        ctx.placements = grad_placements
        return full_tensor(tensor, compat.distributed.local_of(tensor).detach().full_tensor())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        placed = DTensor.from_local(grad, ctx.like.device_mesh, ctx.placements)
        return like(ctx.like, own_part(placed, ctx.like).contiguous()), None


def check(name: str, wrapper: Any, options: Options) -> None:
    ranks = tp_ranks(options.mesh)
    if not compat.distributed.DTENSOR_SUBCLASSES:
        raise ShardingError(f"{name} is a DTensor. Sharding a tensor-parallel model needs torch 2.13 or later.")
    plain = all(type(placement) in (ShardPlacement, Replicate) for placement in wrapper.placements)
    if wrapper.device_mesh.ndim != 1 or not plain or sorted(wrapper.device_mesh.mesh.tolist()) != list(ranks):
        raise ShardingError(
            f"{name} is a DTensor with {wrapper.placements} on {wrapper.device_mesh}. It must be a Shard or a "
            "Replicate on the 'tp' dimension of the mesh that is passed as mesh=, beside 'dp_shard'."
        )


def inner_parameter(wrapper: Tensor) -> nn.Parameter:
    return nn.Parameter(compat.distributed.local_of(wrapper).detach(), wrapper.requires_grad)


def adopt(wrapper: Tensor, inner: Any) -> None:
    """Make `inner`, now sharded, the local part of `wrapper`."""
    compat.distributed.set_local(wrapper, inner)
    inner._weight.configure(tp_sharded=is_tp_sharded(wrapper))
    wrapper.__class__ = ShardedDTensor
    compat.tensors.run_last_after_accumulation(wrapper, take_gradient_now)


@compiler.disable
def take_gradient_now(wrapper: Any) -> None:
    # First take any rank-local gradient that was assigned to `.grad`, which the local part holds.
    gradient.take_gradient_now(_inner(wrapper))
    if (grad := compat.tensors.engine_grad(wrapper)) is not None:
        compat.tensors.set_engine_grad(wrapper, None)
        weight = _inner(wrapper)._weight
        assert weight is not None
        with compat.tensors.plain_ops():
            runtime_of(weight).add_grad(weight, own_part(grad, wrapper).detach())


def like(wrapper: Tensor, inner: Tensor) -> Tensor:
    """Wrap `inner` as this rank's part of a tensor that is split as `wrapper` is."""
    return compat.distributed.dtensor_like(
        ShardedDTensor if isinstance(inner, ShardedTensor) else DTensor, wrapper, inner
    )


def own_part(value: Tensor, wrapper: Any) -> Tensor:
    """Return the part of `value` that lines up with the local part of `wrapper`. A plain `value` is a full tensor."""
    if isinstance(value, DTensor):
        if value.placements == wrapper.placements and value.shape == wrapper.shape:
            return compat.distributed.local_of(value)
        if value.shape == wrapper.shape:
            return compat.distributed.resolved(
                _as_dtensor(value).redistribute(placements=wrapper.placements).to_local()
            )
        value = value.full_tensor()
    (placement,) = wrapper.placements
    dim = placement.dim - wrapper.ndim if isinstance(placement, ShardPlacement) else None
    if dim is None or value.ndim < -dim or (value.shape[dim] == 1 and wrapper.shape[dim] != 1):
        return value
    return value.narrow(dim, _start(wrapper), compat.distributed.local_of(wrapper).shape[dim])


def full_tensor(wrapper: Any, inner: Tensor) -> Tensor:
    with compat.tensors.plain_ops():
        return compat.distributed.resolved(like(wrapper, inner).full_tensor())  # type: ignore[attr-defined]


def place_part(wrapper: Any, part: LocalPart) -> LocalPart:
    """Turn blocks of the DTensor's local part into blocks of the full tensor."""
    if not is_tp_sharded(wrapper):
        return LocalPart(part.blocks, wrapper.shape)
    dim = wrapper.placements[0].dim
    blocks = {}
    for offsets, block in part.blocks.items():
        if block.numel() or not wrapper.device_mesh.get_local_rank():
            blocks[(*offsets[:dim], offsets[dim] + _start(wrapper), *offsets[dim + 1 :])] = block
    return LocalPart(blocks, wrapper.shape)


def is_tp_sharded(wrapper: Any) -> bool:
    return isinstance(wrapper, DTensor) and isinstance(wrapper.placements[0], ShardPlacement)


def _start(wrapper: Any) -> int:
    mesh = wrapper.device_mesh
    size = wrapper.shape[wrapper.placements[0].dim]
    return min(-(-size // mesh.size()) * mesh.get_local_rank(), size)


def _inner(param: Tensor) -> ShardedTensor:
    return compat.distributed.local_of(param).requires_grad_(param.requires_grad)


def _as_dtensor(tensor: Tensor) -> Any:
    return compat.distributed.dtensor_like(DTensor, tensor, compat.distributed.local_of(tensor))


def _dispatch(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    bound = operator.bind(args, kwargs)
    first = next(iter(bound.values()))
    if operator.name in ("detach", "alias"):
        return like(first, compat.distributed.local_of(first).detach())
    if operator.norm and not bound.get("dim") and not bound.get("keepdim"):
        return _norms(operator, bound, len(args))
    found: list[Tensor] = []
    replace(list(bound.values()), found.append, ShardedDTensor)
    stepping = runtime_of(shard_of(compat.distributed.local_of(found[0]))).write_phase
    target = next((name for name in bound if name in operator.written), None)
    # A plain or partial tensor that is written must get the full result, which only DTensor's rules give.
    if operator.pointwise and ((operator.listwise or _has_parts(bound[target])) if target else stepping):
        return _on_parts(operator, bound, len(args), target, found[0])
    return operator.call_through(bound, len(args), _as_dtensor, ShardedDTensor)


def _has_parts(tensor: Any) -> bool:
    return isinstance(tensor, DTensor) and not tensor.placements[0].is_partial()


def _layout_for(operands: Sequence[Any]) -> Tensor | None:
    """Return an operand that is split as the result will be. Without one, the result is computed in full."""
    shape = torch.broadcast_shapes(*(item.shape for item in operands if isinstance(item, Tensor)))
    return next((item for item in operands if _has_parts(item) and item.shape == shape), None)


def _on_parts(operator: Operator, bound: dict[str, Any], positional: int, target: str | None, any_split: Any) -> Any:
    """Run a pointwise operator on this tp rank's part of each operand, and wrap the results as DTensors again."""
    lists, columns = operator.columns(bound)
    wrappers = [_layout_for([column[target]] if target else list(column.values())) for column in columns]

    def part(value: Any, wrapper: Tensor | None) -> Any:
        if wrapper is None:
            return compat.distributed.resolved(value.full_tensor()) if isinstance(value, DTensor) else value
        return own_part(value, wrapper) if isinstance(value, Tensor) else value

    def rewrap(item: Tensor, wrapper: Tensor | None) -> Tensor:
        return item if wrapper is None else like(wrapper, item)

    parts = [{name: part(value, like) for name, value in column.items()} for column, like in zip(columns, wrappers)]
    result = operator.call(operator.from_columns(bound, lists, parts), positional)
    if operator.name == UNSCALE:
        dist.all_reduce(bound["found_inf"], dist.ReduceOp.MAX, any_split.device_mesh.get_group())
    if target:
        return None if result is None else bound[target]
    if lists:
        return list(map(rewrap, result, wrappers))
    return replace(result, lambda item: rewrap(item, wrappers[0]), Tensor)


def _norms(operator: Operator, bound: dict[str, Any], positional: int) -> Any:
    tensors = bound["self"] if operator.listwise else [bound["self"]]
    order = bound.get("ord", 2)
    locals_ = [compat.distributed.local_of(tensor) for tensor in tensors]
    filled = [local if local.numel() else local.new_full((1,), torch.inf if order < 0 else 0) for local in locals_]
    found = operator.call(bound | {"self": filled if operator.listwise else filled[0]}, positional)
    norms = list(found) if operator.listwise else [found]
    if cut := [index for index, tensor in enumerate(tensors) if is_tp_sharded(tensor)]:
        group = tensors[cut[0]].device_mesh.get_group()
        mine = torch.stack([norms[index] for index in cut])
        parts = mine.new_empty(group.size(), len(cut))
        compat.distributed.all_gather_single(parts.view(-1), mine, group)
        for index, total in zip(cut, combine(parts, order)):
            norms[index] = total.to(norms[index].dtype, copy=True)
    return norms if operator.listwise else norms[0]


def rebuilder(wrapper: Any) -> Any:
    """Return the function that makes the DTensor from its local part, for a compiled graph to trace."""
    mesh = wrapper.device_mesh
    placements = wrapper.placements
    shape = wrapper.shape
    stride = wrapper.stride()

    def from_local(local: Tensor) -> Tensor:
        return DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)

    return from_local
