"""This module finds a model's expert layers, checks that they can exchange, and replaces their `forward`.

An *expert layer* is a module of transformers' experts interface, recognized by its attributes. It is called with the
hidden states, the router's indices and the routing weights, and it treats each row separately.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from zcompile import compat, compiler
from zcompile.comm.layout import Layout
from zcompile.errors import ShardingError
from zcompile.parallel.experts.function import ExpertResults
from zcompile.parallel.experts.kernel import Adapter, Kernel, Task, operands_of, parameters_of
from zcompile.runtime.context import runtime_of
from zcompile.tensor import packed
from zcompile.tensor.subclass import ShardedTensor
from zcompile.timing import timer
from zcompile.transforms import wrap
from zcompile.transforms.param_dtype import narrow_for_recomputation

# `adapters.py` passes a layer its adapters under this keyword, each with its two factors.
ADAPTERS = "zcompile_adapters"
_SLOT = "_forward_inside_exchange"


def is_expert_layer(module: nn.Module) -> bool:
    return all(name in vars(module) for name in ("num_experts", "has_gate", "is_transposed"))


def check(root: nn.Module, shard_ranks: int, all_ranks: int) -> None:
    """Raise unless the model `root` has expert layers, and all of them can exchange."""
    if not any(map(is_expert_layer, root.modules())):
        raise ShardingError(
            f'experts="exchange" needs stacked experts of transformers\' experts interface, and {type(root).__name__} '
            "has none. Leave the option out, to gather its experts."
        )
    check_new(root, "", shard_ranks, all_ranks)


def check_new(root: nn.Module, prefix: str, shard_ranks: int, all_ranks: int) -> None:
    """Raise unless `shard_ranks` ranks can each own whole experts of every layer that does not exchange yet."""
    for name, layer in root.named_modules(prefix=prefix):
        if not is_expert_layer(layer) or _SLOT in vars(layer):
            continue
        if reason := _obstacle(layer):
            raise ShardingError(f'{name} cannot run with experts="exchange", because {reason}. Leave the option out.')
        if not divides(layer, shard_ranks):
            owners = math.gcd(layer.num_experts, shard_ranks)
            raise ShardingError(
                f'With experts="exchange" each rank owns whole experts, and the {layer.num_experts} experts of {name} '
                f"do not divide among {shard_ranks} ranks. Pass mesh=init_device_mesh(device, ({all_ranks // owners}, "
                f'{owners}), mesh_dim_names=("dp_replicate", "dp_shard")), or leave the option out.'
            )


def divides(layer: nn.Module, shard_ranks: int) -> bool:
    """Say whether each rank's local shards of `layer` are whole experts."""
    return all(Layout(tuple(operand.shape), shard_ranks).row_dims == 1 for operand in operands_of(layer))


def _obstacle(layer: Any) -> str | None:
    if any(map(compat.distributed.is_dtensor, parameters_of(layer).values())):
        return "tensor parallelism has split it"
    tensors = [*layer.parameters(), *layer.buffers()]
    is_stacked = all(operand.shape[:1] == (layer.num_experts,) for operand in operands_of(layer))
    if not is_stacked or len(tensors) != len(parameters_of(layer)) or any(map(packed.is_4bit, tensors)):
        return "some of its tensors are not stacked by expert"
    if any(map(_drops, layer.modules())):
        return "it has dropout, which the owner could not repeat in the backward pass"
    if "forward" in vars(layer):
        return "other code has replaced its forward method"
    return None


def install(layer: nn.Module, gather: Callable[[nn.Module], None]) -> None:
    """Make `layer` exchange. `gather` is the pre-hook that gathers its weights, which then runs only if it must."""
    compat.modules.remove_forward_pre_hook(layer, gather)
    wrap.wrap(layer, _SLOT, functools.partial(_forward, gather))


def can_exchange(layer: nn.Module) -> bool:
    """Say whether this call of `layer` would compute with the sharded parameters as they are.

    It would not under `functional_call`, a parametrization or a transform of `torch.func`. Nor could an owner stand in
    for this rank if a submodule, such as the activation function, has got a hook, a tensor or dropout.
    """
    if _SLOT not in vars(layer) or hasattr(layer, "parametrizations") or compat.tensors.under_func_transform():
        return False
    return all(map(is_weight, operands_of(layer))) and all(map(_is_pure, compat.modules.children(layer)))


def _is_pure(module: nn.Module) -> bool:
    has_tensors = compat.modules.own_parameters(module) or compat.modules.own_buffers(module)
    if has_tensors or compat.modules.has_hooks(module) or _drops(module):
        return False
    return all(map(_is_pure, compat.modules.children(module)))


def _drops(module: nn.Module) -> bool:
    return isinstance(module, nn.Dropout) and module.p > 0


def is_weight(tensor: Tensor) -> bool:
    return type(tensor) is ShardedTensor and tensor._weight is not None


@compiler.disable
def _forward(gather: Callable[[nn.Module], None], layer: Any, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    adapters = kwargs.pop(ADAPTERS, ())
    if not can_exchange(layer):
        gather(layer)
        return inner(*args, **kwargs)
    if kwargs:
        args = inspect.signature(type(layer).forward).bind(layer, *args, **kwargs).args[1:]
    hidden, index, routing_weights = args
    results = _results(layer, adapters, hidden, index).unflatten(0, index.shape)
    return (results * routing_weights[..., None]).sum(1).to(hidden.dtype)


def _results(layer: nn.Module, adapters: Sequence[tuple[Adapter, Any]], hidden: Tensor, index: Tensor) -> Tensor:
    first: Any = operands_of(layer)[0]
    model = first._weight.model
    model.require_initialized()
    model.grads.note_forward()
    narrow_for_recomputation(model)
    runtime_of(model).agreement.note_call()
    timer.note_use(compat.autograd.in_backward())
    operands: list[Any] = operands_of(layer)
    operands += [factor.weight for _, factors in adapters for factor in factors]
    task = Task(
        tuple(operand.dtype for operand in operands),
        tuple(adapter for adapter, _ in adapters),
        hidden.dtype,
        hidden.shape[1],
        compat.tensors.autocast_dtype(hidden.device),
    )
    masters = [operand if operand._master is None else operand._master for operand in operands]
    return ExpertResults.apply(Kernel(layer), task, hidden, index, *masters)
