"""This module decides how each operator runs on sharded tensors, from the table at the end of this file.

Outside a write phase, a sharded tensor is only ever viewed, read unsharded, or written in place. `weight * x` is
never computed on the local shards there: `x` may differ by rank, and the peers would not hold the result.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.errors import ShardingError
from zcompile.ops.traits import Operator, describe, is_tensor_list, replace
from zcompile.runtime.context import runtime_of, runtimes_with_unfinished_grads
from zcompile.tensor import blockwise, casts, norms, pointwise, write
from zcompile.tensor.call import Call, replace_sharded, sharded_in
from zcompile.tensor.read import geometry, read
from zcompile.tensor.subclass import Geometry, ShardedTensor, Traced, covers_shard, shard_of, view_of, view_with

Handler = Callable[[Call], Any]  # It returns the operator's result, or NotImplemented to pass the call on.
# These are an operator, its handlers for real calls, and its handlers while Dynamo traces, which include `_trace`.
_Rules = tuple[Operator, list[Handler], list[Handler]]

_MOST_VIEWS = 4096
_rules: dict[int, _Rules] = {}  # The key is `id(op)`, since hashing an operator runs Python code.
_views: dict[object, Any] = {}


def dispatch(op: compat.tensors.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    operator, handlers, while_tracing = _rules.get(id(op)) or _rules_for(op)
    call = Call(operator, args, kwargs)
    for handler in while_tracing if type(call.sharded[0]._source) is Traced else handlers:
        if (result := handler(call)) is not NotImplemented:
            return result
    return _read(call)


def _rules_for(op: compat.tensors.OpOverload) -> _Rules:
    operator = describe(op)
    handlers = [handler for applies, handler in HANDLERS if applies(operator)]
    real = [handler for handler in handlers if handler is not _trace]
    return _rules.setdefault(id(operator.op), (operator, real, handlers))


def _trace(call: Call) -> Any:
    """Run the call while Dynamo traces. Only the results' geometry matters, and how each weight is used."""
    for target in call.targets if call.operator.written else ():
        assert isinstance(target._source, Traced)
        target._source.written = True
    result = call.run_on(_fake)
    if call.operator.view and isinstance(base := call.args[0], ShardedTensor):
        return replace(result, lambda like: view_of(base, like), Tensor)
    _note_reads(call.sharded)
    return result


def _note_reads(tensors: list[ShardedTensor]) -> None:
    for tensor in tensors:
        if isinstance(tensor._source, Traced) and not tensor._is_float8_operand:
            tensor._source.is_read_exactly = True


def _fake(tensor: ShardedTensor) -> Tensor:
    with compat.tensors.fake_mode_of(tensor._local):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _refuse_new_storage(call: Call) -> Any:
    raise ShardingError(
        f"{call.operator.name} cannot be applied to {shard_of(call.sharded[0]).name}, which is sharded. "
        "Assign the new value to the parameter's .data instead."
    )


def _view_in_place(call: Call) -> Any:
    """Run an operator like `transpose_`. A gradient, optimizer state or an alias becomes another view of its shard."""
    tensor, *others = call.args
    if not (call.operator.written and call.targets):
        return NotImplemented
    like = geometry(tensor)
    nbytes = like.untyped_storage().nbytes()
    call.operator.op(like, *replace_sharded(others, geometry), **call.kwargs)
    if tensor._weight or like.untyped_storage().nbytes() != nbytes:
        return _refuse_new_storage(call)
    compat.tensors.set_geometry(tensor, like)
    tensor._covers = tensor._geometry = None
    tensor._covers = tensor._source if covers_shard(tensor) else None
    return tensor


def _is_set_to(call: Call) -> bool:
    first, second = [(getattr(t, "_source", None), t.shape, t.stride(), t.storage_offset()) for t in call.args]
    return first == second


def on_unsharded_operands(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a higher-order operator, such as `cond`, with its sharded operands gathered.

    A Triton launch is the exception: outside a trace, its operands stay sharded.
    """
    if launch := compat.subclasses.triton_launch_of(op):
        operands = sharded_in(compat.tensors.flatten((args, kwargs))[0])
        if not any(isinstance(tensor._source, Traced) for tensor in operands):
            # Triton asks each operand for its address, and `address.py` then detects a write through that address.
            return launch(*args, **kwargs)
        _note_reads(operands)

    def unsharded(tensor: Any) -> Tensor:
        if not isinstance(tensor, ShardedTensor):
            return tensor
        return _fake(tensor) if isinstance(tensor._source, Traced) else tensor.full_tensor()

    args, kwargs = compat.tensors.map_tensors(unsharded, (args, kwargs))
    return op(*args, **kwargs)


@dataclass
class _View:
    """This is the cached result of a view operator, which was run on a meta tensor."""

    like: Tensor
    geometry: Geometry
    dtype: torch.dtype
    is_plain: bool  # The view has its base's dtype, and neither a conjugate nor a negative bit.

    def of(self, base: ShardedTensor) -> ShardedTensor:
        view = view_with(base, *self.geometry, self.dtype)
        if not self.is_plain:
            return compat.tensors.with_sign_bits(view, self.like)  # type: ignore[return-value]
        view._geometry = base._geometry and self.geometry
        return view


def _view(call: Call) -> Any:
    """Make a lazy view, which is geometry only. Autograd saves that, and the backward pass gathers again."""
    base, *others = call.args
    if base is not call.sharded[0]:
        return NotImplemented
    known = base._geometry or (base.shape, base.stride(), base.storage_offset(), base.is_conj(), base.is_neg())
    numel = (base._covers or shard_of(base)).layout.numel
    key = (call.operator, known, base.dtype, numel, _text(call) if others or call.kwargs else "")
    if (views := _views.get(key)) is None:
        if len(_views) == _MOST_VIEWS:
            _views.clear()

        def describe_view(like: Tensor) -> _View:
            is_plain = like.dtype == base.dtype and not (like.is_conj() or like.is_neg())
            return _View(like, (tuple(like.shape), like.stride(), int(like.storage_offset())), like.dtype, is_plain)

        views = _views[key] = replace(call.operator.op(geometry(base), *others, **call.kwargs), describe_view, Tensor)
    return views.of(base) if type(views) is _View else type(views)([view.of(base) for view in views])


def _text(call: Call) -> str:
    """Describe a view's further arguments. Of a tensor among them, only the geometry can matter."""
    return f"{[(x.shape, x.stride()) if isinstance(x, Tensor) else x for x in call.args[1:]]}{call.kwargs}"


def _sync_gradients(call: Call) -> Any:
    """Complete each `.grad` among the operands, for the later handlers that use local shards, and pass the call on.

    `read` completes a gradient itself, so operators that only read skip this handler.
    """
    for runtime in runtimes_with_unfinished_grads():
        name = call.operator.name.removeprefix("_foreach_")
        scales = name in ("mul_", "div_") and isinstance(call.args[1], int | float)
        commutes_with_averaging = scales or name in ("zero_", "allreduce_") or call.operator.geometry_only
        gradients = [shard for shard in call.shards if shard.gradient_of and shard.comm is runtime.comm]
        runtime.before_grad_use(gradients, needs_values=not commutes_with_averaging)
    return NotImplemented


def _one_at_a_time(call: Call) -> Any:
    """Reduce each tensor of a list by itself, as for the norms in clipping, so that only one is unsharded at a time."""
    tensors, *others = call.args
    if len(tensors) < 2 or any(map(is_tensor_list, others)):
        return NotImplemented
    return [call.operator.op([tensor], *others, **call.kwargs)[0] for tensor in tensors]


def _without_values(call: Call) -> Any:
    def stand_in(tensor: ShardedTensor) -> Tensor:
        if call.operator.name.startswith("new_"):
            return torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return torch.empty_like(geometry(tensor), device=tensor.device)

    first, *others = call.args
    return call.operator.op(replace_sharded(first, stand_in), *others, **call.kwargs)


def _read(call: Call) -> Any:
    """Run a call that no handler took, on unsharded copies of its sharded arguments. The result is plain."""
    operator = call.operator
    for_compute = operator.is_layer or (not operator.collective and compat.autograd.in_backward())
    args = list(call.args)
    for place, arg in enumerate(args):
        if type(arg) is ShardedTensor:
            args[place] = read(arg, operator.hides_a_view, for_compute)
        elif type(arg) is not Tensor and isinstance(arg, (ShardedTensor, list)):
            args[place] = _read_argument(arg, operator.hides_a_view, for_compute)
    kwargs = call.kwargs and {name: _read_argument(value, False, False) for name, value in call.kwargs.items()}
    result = operator.op(*args, **kwargs)

    # The recorder estimates the memory and the time of eager code from the operators that read a weight.
    largest = call.sharded[0] if len(call.sharded) == 1 else max(call.sharded, key=lambda t: shard_of(t).layout.numel)
    first = result[0] if type(result) is not Tensor and isinstance(result, (tuple, list)) and result else result
    if (weight := shard_of(largest).weight) and isinstance(first, Tensor):
        recorder = runtime_of(weight).recorder
        if recorder.must_measure(first, largest.requires_grad):
            matrix = largest.shape[-2:].numel() * operator.name.endswith("mm")
            recorder.note_operator(weight, call.args, first, matrix)
    return result


def _read_argument(value: Any, private: bool, for_compute: bool) -> Any:
    if type(value) is list:
        return [_read_argument(item, private, for_compute) for item in value]
    return read(value, private, for_compute) if isinstance(value, ShardedTensor) else value


# Each row pairs a test of the operator, which is made once, with a handler to try on each call. The rows are tried in
# order, and `_read` takes whatever is left. A handler that uses local shards must come after `_sync_gradients`.
HANDLERS: list[tuple[Callable[[Operator], bool], Handler]] = [
    (lambda op: op.name in ("detach", "alias"), lambda call: view_of(call.args[0], call.args[0])),
    (lambda op: op.name == "detach_", lambda call: call.args[0]),
    # Views such as `to` and `reshape` arrive undecomposed, though only in inference mode.
    (
        lambda op: op.view and compat.tensors.is_composite(op.op),
        lambda call: call.operator.op.decompose(*call.args, **call.kwargs),
    ),
    (lambda op: True, _trace),
    (lambda op: op.name in ("set_", "shallow_copy_data_"), _refuse_new_storage),
    (lambda op: torch.Tag.inplace_view in op.op.tags, _view_in_place),
    (lambda op: op.name == "is_set_to", _is_set_to),
    (lambda op: op.view, _view),
    (lambda op: op.may_run_on_shards, _sync_gradients),
    (blockwise.is_update, blockwise.on_shards),
    (lambda op: bool(op.written), casts.write),
    (lambda op: bool(op.written), write.write),
    (lambda op: op.pointwise and not op.written, pointwise.in_phase),
    (lambda op: op.norm, norms.on_shards),
    (lambda op: op.listwise and not op.pointwise and not op.written, _one_at_a_time),
    (lambda op: op.geometry_only, _without_values),
    (lambda op: op.name == "_to_copy", casts.lazily),
]
