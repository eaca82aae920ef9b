"""Decides how each operator runs on sharded tensors, from two tables at the end of this file.

Outside a write phase a sharded tensor is only ever viewed, read unsharded, or written in place. `weight * x` is
never computed on the local shards there: `x` may differ by rank, and the peers would not hold the result.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.errors import ShardingError
from zcompile.ops.traits import Operator, describe, is_tensor_list, replace
from zcompile.runtime.context import runtime_of
from zcompile.tensor import blockwise, casts, norms, pointwise, write
from zcompile.tensor.call import Call, replace_sharded, sharded_in
from zcompile.tensor.read import geometry, read
from zcompile.tensor.subclass import Geometry, ShardedTensor, Traced, covers_shard, shard_of, view_of, view_with

# Each returns the operator's result, or NotImplemented to pass the call on to the next.
Shortcut = Callable[[Operator, tuple[Any, ...], dict[str, Any]], Any]
Handler = Callable[[Call], Any]

_SIMPLE_VIEWS = {"t", "transpose", "permute", "unsqueeze", "expand"}


def dispatch(op: compat.tensors.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    operator, shortcuts, handlers = _rules.get(id(op)) or _rules_for(op)
    for shortcut in shortcuts:
        if (result := shortcut(operator, args, kwargs)) is not NotImplemented:
            return result
    call = Call(operator, args, kwargs)
    for handler in handlers:
        if (result := handler(call)) is not NotImplemented:
            return result
    return _read(call)


_rules: dict[int, tuple[Operator, list[Shortcut], list[Handler]]] = {}  # by id, since an operator's hash is Python code


def _rules_for(op: compat.tensors.OpOverload) -> tuple[Operator, list[Shortcut], list[Handler]]:
    operator = describe(op)
    shortcuts = [shortcut for applies, shortcut in SHORTCUTS if applies(operator)]
    handlers = [handler for applies, handler in HANDLERS if applies(operator)]
    return _rules.setdefault(id(operator.op), (operator, shortcuts, handlers))


def _trace(call: Call) -> Any:
    """Under Dynamo only the geometry of results matters, and whether a weight is written or a view of it kept."""
    if not isinstance(call.sharded[0]._source, Traced):
        return NotImplemented
    for target in call.targets:
        assert isinstance(target._source, Traced)
        target._source.written = True
    result, first = call.run_on(_fake), next(iter(call.bound.values()))
    if call.operator.view and isinstance(first, ShardedTensor):
        return replace(result, lambda like: view_of(first, like), Tensor)
    return result


def _fake(tensor: ShardedTensor) -> Tensor:
    with compat.tensors.fake_mode_of(tensor._local):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _refuse_new_storage(call: Call) -> Any:
    raise ShardingError(
        f"{call.operator.name} cannot be applied to {shard_of(call.sharded[0]).name}, which is sharded. "
        "Assign the new value to the parameter's .data instead."
    )


def _view_in_place(call: Call) -> Any:
    """As with `transpose_`. A gradient, a state or an alias becomes another view of its shard."""
    if not call.targets:
        return NotImplemented
    tensor, *others = call.args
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
    places = [(getattr(t, "_source", None), t.shape, t.stride(), t.storage_offset()) for t in call.args]
    return places[0] == places[1]


def on_whole_operands(op: Any, *args: Any, **kwargs: Any) -> Any:
    """For an operator that takes functions, such as `cond`. The weights that they read are among its operands."""

    if launch := compat.subclasses.triton_launch_of(op):
        operands = sharded_in(compat.tensors.flatten((args, kwargs))[0])
        if not any(isinstance(tensor._source, Traced) for tensor in operands):
            return launch(*args, **kwargs)  # The kernel asks for addresses, and a write through one is then found.

    def unsharded(tensor: Any) -> Tensor:
        if not isinstance(tensor, ShardedTensor):
            return tensor
        return _fake(tensor) if isinstance(tensor._source, Traced) else tensor.full_tensor()

    args, kwargs = compat.tensors.map_tensors(unsharded, (args, kwargs))
    return op(*args, **kwargs)


def _view(call: Call) -> Any:
    """Geometry only. Autograd saves that, and the backward pass gathers again."""
    base, *others = call.args
    if base is not call.sharded[0]:
        return NotImplemented
    return replace(call.operator.op(geometry(base), *others, **call.kwargs), lambda like: view_of(base, like), Tensor)


def _view_again(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The same, for the views that layers take in every step."""
    base = args[0]
    if kwargs or type(base._source) is Traced:
        return NotImplemented
    known = base._geometry
    if known is None and (base.is_conj() or base.is_neg()):
        return NotImplemented
    numbers = [tuple(other) if type(other) is list else other for other in args[1:]] if len(args) > 1 else ()
    geometry = _viewed(operator.name, known or (base.shape, base.stride(), base.storage_offset()), *numbers)
    view = view_with(base, *geometry, base.dtype)
    view._geometry = known and geometry
    return view


@functools.lru_cache(maxsize=4096, typed=True)
def _viewed(name: str, base: Geometry, *others: Any) -> Geometry:
    view = getattr(torch.ops.aten, name)(torch.empty(0, device="meta").as_strided(*base), *others)
    return tuple(view.shape), view.stride(), view.storage_offset()


def _sync_gradients(call: Call) -> Any:
    shards = [shard for shard in call.shards if shard.gradient_of]
    for runtime in map(runtime_of, {shard.comm: shard for shard in shards}.values()):
        runtime.before_grad_use(
            (shard for shard in shards if shard.comm is runtime.comm), not _commutes_with_averaging(call)
        )
    return NotImplemented


def _commutes_with_averaging(call: Call) -> bool:
    name = call.operator.name.removeprefix("_foreach_")
    scales = name in ("mul_", "div_") and isinstance(call.args[1], int | float)
    return scales or name in ("zero_", "allreduce_") or call.operator.geometry_only


def _one_at_a_time(call: Call) -> Any:
    """A reduction of each tensor in a list, such as the norms for clipping: only one need be unsharded at a time."""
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
    """Any other call: gather, compute, and drop. The result is a plain tensor."""
    operator = call.operator
    value = functools.partial(_read_for, operator)
    with compat.tensors.plain_ops():
        plain = {key: replace_sharded(argument, value) for key, argument in call.bound.items()}
    return _noted(operator, call.args, call.sharded, call.run(plain))


def _read_directly(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The same, for a layer's operator on weights, which no handler would take."""
    if kwargs:
        return NotImplemented
    places = []
    for place, arg in enumerate(args):
        if type(arg) is not Tensor and isinstance(arg, ShardedTensor):
            if type(arg._source) is Traced or (shard := shard_of(arg)).gradient_of:
                return NotImplemented
            places.append(place)
    if not places or (operator.pointwise and runtime_of(shard).write_phase):
        return NotImplemented
    plain, sharded = list(args), []
    for place in places:
        sharded.append(args[place])
        plain[place] = _read_for(operator, args[place])
    return _noted(operator, args, sharded, operator.op(*plain))


def _read_for(operator: Operator, tensor: ShardedTensor) -> Tensor:
    if operator.collective:
        return read(tensor)
    return read(tensor, operator.hides_a_view, operator.is_layer or compat.autograd.in_backward())


def _noted(operator: Operator, args: tuple[Any, ...], sharded: list[ShardedTensor], result: Any) -> Any:
    largest = sharded[0] if len(sharded) == 1 else max(sharded, key=lambda tensor: shard_of(tensor).layout.numel)
    first = result[0] if type(result) is not Tensor and isinstance(result, (tuple, list)) and result else result
    if (weight := shard_of(largest).weight) and isinstance(first, Tensor):
        runtime = runtime_of(weight)
        if runtime.recorder.must_measure(first, largest.requires_grad):
            multiplies = operator.name.endswith("mm")
            runtime.recorder.note_operator(weight, args, first, multiplies)
    return result


def _only_reads(op: Operator) -> bool:
    """Whether no handler applies to it, but those that `_read_directly` looks out for."""
    watched = (_trace, _sync_gradients, pointwise.in_phase)
    return op.flat and not any(applies(op) for applies, handler in HANDLERS if handler not in watched)


# Both tables pair a test of the operator, made once, with what to try on each call. They are tried in order, and a
# handler that looks at values must come after `_sync_gradients`.
# The shortcuts come before the arguments are looked through, because they take most of a step's calls.
SHORTCUTS: list[tuple[Callable[[Operator], bool], Shortcut]] = [
    (lambda op: op.simple, pointwise.quickly),
    (lambda op: op.name in ("detach", "alias"), lambda op, args, kwargs: view_of(args[0], args[0])),
    # Such as `to` and `reshape`, which arrive undecomposed only in inference mode.
    (
        lambda op: op.view and compat.tensors.is_composite(op.op),
        lambda op, args, kwargs: op.op.decompose(*args, **kwargs),
    ),
    (lambda op: op.name == "detach_", lambda op, args, kwargs: args[0]),
    (lambda op: op.name in _SIMPLE_VIEWS, _view_again),
    (_only_reads, _read_directly),
]
HANDLERS: list[tuple[Callable[[Operator], bool], Handler]] = [
    (lambda op: True, _trace),
    (lambda op: op.name in ("set_", "shallow_copy_data_"), _refuse_new_storage),
    (lambda op: torch.Tag.inplace_view in op.op.tags, _view_in_place),
    (lambda op: op.name == "is_set_to", _is_set_to),
    (lambda op: op.view, _view),
    (lambda op: True, _sync_gradients),
    (blockwise.is_update, blockwise.on_shards),
    (lambda op: bool(op.written), casts.write),
    (lambda op: bool(op.written), casts.write_to_master),
    (lambda op: bool(op.written), write.write),
    (lambda op: op.pointwise and not op.written, pointwise.in_phase),
    (lambda op: op.norm, norms.on_shards),
    (lambda op: op.listwise and not op.pointwise and not op.written, _one_at_a_time),
    (lambda op: op.geometry_only, _without_values),
    (lambda op: op.name == "_to_copy", casts.lazily),
]
