"""Parameters that tensor parallelism has split: DTensors whose local part is sharded in turn.

Each keeps its identity, so an optimizer built earlier stays valid. The model's operators go through DTensor's own
rules, and reach the local part as reads. An optimizer's arithmetic and norms skip those rules, which would refuse a
list that also has parameters left whole. This module is slow to import, so it is imported where it is used.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor import Shard as Cut

from zcompile import compat, compiler
from zcompile.compat.storage import Piece
from zcompile.errors import ShardingError
from zcompile.ops.traits import UNSCALE, Operator, describe, is_tensor_list, replace
from zcompile.tensor import dcp, parameter
from zcompile.tensor.norms import combine
from zcompile.tensor.subclass import ShardedTensor, holds_rows, no_address, shard_of, weight_of


class SplitTensor(DTensor):
    __slots__ = ()  # so that a DTensor can take this class

    @classmethod
    @compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(describe(op), args, kwargs or {})

    @compiler.disable
    def _get_grad(self) -> Tensor | None:
        if (own := compat.engine_grad(self)) is not None or not weight_of(self):
            return own
        rows = parameter.get_grad(_rows(self))
        known = vars(self).get("_wrapped_grad")
        if rows is None or known is None or compat.local_of(known) is not rows:
            known = vars(self)["_wrapped_grad"] = None if rows is None else like(self, rows)
        return known

    @compiler.disable
    def _set_grad(self, value: Tensor | None = None) -> None:
        if compat.engine_grad(self) is not None or not weight_of(self):
            return compat.set_engine_grad(self, value)
        vars(self).pop("_wrapped_grad", None)
        parameter.set_grad(_rows(self), None if value is None else own_part(value, self))

    grad = _grad = property(_get_grad, _set_grad, _set_grad)  # type: ignore[assignment]

    @compiler.disable
    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        """The ranks that split it call this together."""
        return _Whole.apply(self, grad_placements or [Replicate()])

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return compat.engine_data(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        if not (holds_rows(value) and shard_of(value) is shard_of(self)):
            name = shard_of(self).name
            raise ShardingError(f"{name} is split by tensor parallelism, so its .data cannot be replaced. Use copy_.")

    @compiler.disable
    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        handle = super().register_post_accumulate_grad_hook(hook)
        compat.run_last_after_accumulation(self, take_gradient_now)
        return handle

    def data_ptr(self) -> int:
        if compat.caller_only_compares_pointers():
            return 0
        raise no_address(self)

    const_data_ptr = data_ptr

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SplitTensor(size={tuple(self.shape)}, dtype={self.dtype}, placements={self.placements})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        raise ShardingError(
            f"{shard_of(compat.local_of(self)).name} is split by tensor parallelism, so it cannot be copied or "
            "pickled. On all ranks, call zcompile.full_state_dict, zcompile.export or zcompile.save_checkpoint."
        )

    __reduce_ex__ = __deepcopy__  # type: ignore[assignment]

    def __create_write_items__(self, fqn: str, object: Any) -> list[Any]:
        return dcp.write_items(self, fqn)

    def __create_chunk_list__(self) -> list[Any]:
        return dcp.chunk_list(self)

    def __get_tensor_shard__(self, index: Any) -> Any:
        return dcp.piece_of(self).data


compat.allow_foreach(SplitTensor)


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: SplitTensor, grad_placements: Any) -> Tensor:
        ctx.like, ctx.placements = tensor, grad_placements
        return joined(tensor, compat.local_of(tensor).detach().full_tensor())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        placed = DTensor.from_local(grad, ctx.like.device_mesh, ctx.placements)
        return like(ctx.like, own_part(placed, ctx.like).contiguous()), None


def check(name: str, param: Any, ranks: Sequence[int]) -> None:
    if not compat.DTENSOR_SUBCLASSES:
        raise ShardingError(f"{name} is a DTensor. Sharding a tensor-parallel model needs torch 2.13 or later.")
    plain = all(type(placement) in (Cut, Replicate) for placement in param.placements)
    if param.device_mesh.ndim != 1 or not plain or sorted(param.device_mesh.mesh.tolist()) != list(ranks):
        raise ShardingError(
            f"{name} is a DTensor with {param.placements} on {param.device_mesh}. It must be a Shard or a Replicate "
            "on the 'tp' dimension of the mesh that is passed as mesh=, beside 'dp_shard'."
        )


def local_parameter(param: Tensor) -> nn.Parameter:
    return nn.Parameter(compat.local_of(param).detach(), param.requires_grad)


def adopt(param: Tensor, rows: Any) -> None:
    """Make `rows`, now sharded, the local part of `param`."""
    compat.set_local(param, rows)
    rows._weight.cut = is_cut(param)
    param.__class__ = SplitTensor
    compat.run_last_after_accumulation(param, take_gradient_now)


@compiler.disable
def take_gradient_now(param: Any) -> None:
    parameter.take_gradient_now(_rows(param))  # one that was assigned, and differs by rank
    if (grad := compat.engine_grad(param)) is not None:
        compat.set_engine_grad(param, None)
        weight = _rows(param)._weight
        assert weight is not None
        with compat.plain_ops():
            weight.team.inbox.collect(weight, own_part(grad, param).detach())


def like(model: Tensor, local: Tensor) -> Tensor:
    """`local` as this rank's part of a tensor that is split as `model` is."""
    return compat.dtensor_like(SplitTensor if isinstance(local, ShardedTensor) else DTensor, model, local)


def own_part(value: Tensor, model: Any) -> Tensor:
    """What lines up with the local part of `model`. A plain `value` is whole."""
    if isinstance(value, DTensor):
        if value.placements == model.placements and value.shape == model.shape:
            return compat.local_of(value)
        if value.shape == model.shape:
            return compat.resolved(_as_dtensor(value).redistribute(placements=model.placements).to_local())
        value = value.full_tensor()
    (placement,) = model.placements
    dim = placement.dim - model.ndim if isinstance(placement, Cut) else None
    if dim is None or value.ndim < -dim or (value.shape[dim] == 1 and model.shape[dim] != 1):
        return value
    return value.narrow(dim, _start(model), compat.local_of(model).shape[dim])


def joined(model: Any, local: Tensor) -> Tensor:
    with compat.plain_ops():
        return compat.resolved(like(model, local).full_tensor())  # type: ignore[attr-defined]


def placed(model: Any, piece: Piece) -> Piece:
    """A piece of the local part, as a piece of the whole."""
    (placement,) = model.placements
    offsets = list(piece.offsets)
    if piece.data is not None and isinstance(placement, Cut):
        offsets[placement.dim] += _start(model)
        if not piece.data.numel() and model.device_mesh.get_local_rank():
            return Piece(None, (), model.shape)
    return Piece(piece.data, offsets, model.shape)


def is_cut(tensor: Any) -> bool:
    return isinstance(tensor, DTensor) and isinstance(tensor.placements[0], Cut)


def _start(model: Any) -> int:
    mesh, size = model.device_mesh, model.shape[model.placements[0].dim]
    return min(-(-size // mesh.size()) * mesh.get_local_rank(), size)


def _rows(param: Tensor) -> ShardedTensor:
    return compat.local_of(param).requires_grad_(param.requires_grad)


def _as_dtensor(tensor: Tensor) -> Any:
    return compat.dtensor_like(DTensor, tensor, compat.local_of(tensor))


def _dispatch(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    bound = operator.bind(args, kwargs)
    first = next(iter(bound.values()))
    if operator.name in ("detach", "alias"):
        return like(first, compat.local_of(first).detach())
    if operator.name in ("linalg_vector_norm", "_foreach_norm") and not bound.get("dim") and not bound.get("keepdim"):
        return _norms(operator, bound, len(args))
    found: list[Tensor] = []
    replace(list(bound.values()), found.append, SplitTensor)
    stepping = shard_of(compat.local_of(found[0])).team.section
    if operator.pointwise and (stepping or operator.written) and _targets_are_sharded(operator, bound):
        return _on_parts(operator, bound, len(args), found[0])
    return operator.call_through(bound, len(args), _as_dtensor, SplitTensor)


def _targets_are_sharded(operator: Operator, bound: dict[str, Any]) -> bool:
    """A plain or partial tensor that is written must get the whole result, which only DTensor's rules give."""
    return not operator.written or operator.listwise or _has_parts(bound[_target(operator, bound)])


def _target(operator: Operator, bound: dict[str, Any]) -> str:
    return next(name for name in bound if name in operator.written)


def _has_parts(tensor: Any) -> bool:
    return isinstance(tensor, DTensor) and not tensor.placements[0].is_partial()


def _layout_for(operands: Sequence[Any]) -> Tensor | None:
    """An operand that is split as the result will be. Without one, the result is computed whole."""
    shape = torch.broadcast_shapes(*(item.shape for item in operands if isinstance(item, Tensor)))
    return next((item for item in operands if _has_parts(item) and item.shape == shape), None)


def _on_parts(operator: Operator, bound: dict[str, Any], positional: int, any_split: Any) -> Any:
    lists = [name for name, value in bound.items() if operator.listwise and is_tensor_list(value)]
    columns = list(zip(*(bound[name] for name in lists))) or [tuple(bound.values())]
    target = [(lists or list(bound)).index(_target(operator, bound))] if operator.written else None
    models = [_layout_for([column[index] for index in target] if target else column) for column in columns]

    def part(value: Any, model: Tensor | None) -> Any:
        if model is None:
            return compat.resolved(value.full_tensor()) if isinstance(value, DTensor) else value
        return own_part(value, model) if isinstance(value, Tensor) else value

    if lists:
        parts = bound | {name: list(map(part, bound[name], models)) for name in lists}
    else:
        parts = {name: part(value, models[0]) for name, value in bound.items()}
    result = operator.call(parts, positional)
    if operator.name == UNSCALE:
        dist.all_reduce(bound["found_inf"], dist.ReduceOp.MAX, any_split.device_mesh.get_group())
    if operator.written:
        return None if result is None else bound[_target(operator, bound)]
    if lists:
        return [item if model is None else like(model, item) for item, model in zip(result, models)]
    return replace(result, lambda item: item if models[0] is None else like(models[0], item), Tensor)


def _norms(operator: Operator, bound: dict[str, Any], positional: int) -> Any:
    tensors, order = bound["self"] if operator.listwise else [bound["self"]], bound.get("ord", 2)
    locals_ = [compat.local_of(tensor) for tensor in tensors]
    filled = [local if local.numel() else local.new_full((1,), torch.inf if order < 0 else 0) for local in locals_]
    found = operator.call(bound | {"self": filled if operator.listwise else filled[0]}, positional)
    norms = list(found) if operator.listwise else [found]
    if cut := [index for index, tensor in enumerate(tensors) if is_cut(tensor)]:
        group, mine = tensors[cut[0]].device_mesh.get_group(), torch.stack([norms[index] for index in cut])
        parts = mine.new_empty(group.size(), len(cut))
        compat.all_gather_single(parts.view(-1), mine, group)
        for index, total in zip(cut, combine(parts, order)):
            norms[index] = total.to(norms[index].dtype, copy=True)
    return norms if operator.listwise else norms[0]


def rebuilder(param: Any) -> Any:
    """For a compiled graph, which reads the local part: the function that makes the DTensor from it."""
    mesh, placements, shape, stride = param.device_mesh, param.placements, param.shape, param.stride()

    def from_local(local: Tensor) -> Tensor:
        return DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)

    return from_local
