"""This module shards modules: all modules of a new model, or the modules that are later added to a sharded model."""

from __future__ import annotations

import ctypes
import platform
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from zcompile import compat, compiler
from zcompile.comm.layout import is_dense
from zcompile.comm.shared_memory import Region
from zcompile.parallel.experts import adapters as expert_adapters
from zcompile.parallel.experts import layers as expert_layers
from zcompile.runtime import meta_init
from zcompile.runtime.context import Runtime, runtime_of
from zcompile.runtime.state import ModelState, ParamGroup, ShardedParam
from zcompile.sharding import broadcast, four_bit, groups, shared
from zcompile.sharding import buffers as buffer_sync
from zcompile.sharding.module_state import mark_modules, module_state_of
from zcompile.sharding.record_order import record_module
from zcompile.tensor import checks, packed
from zcompile.tensor.extension import extension_of
from zcompile.tensor.making import shard_from
from zcompile.tensor.parameter import install
from zcompile.tensor.subclass import ShardedTensor, is_wrapper_weight, shard_of, weight_of
from zcompile.transforms import (
    activations,
    float8,
    input_gradients,
    param_dtype,
    precision,
    selection,
    tiled_loss,
    tiling,
    wrap,
)

_WORTH_TRIMMING = 2**16


def apply_all(model: ModelState, root: nn.Module, prefix: str) -> None:
    """Shard `root` and apply every transform. The caller must have opened a write phase.

    `prefix` is the name of `root` in the model. Add a new transform to this function.
    """
    if prefix and model.options.experts == "exchange":
        expert_layers.check_new(root, prefix, model.comm.world, model.comm.topology.size)
    apply_sharding(model, root, prefix)
    apply_tiling(model, root, prefix)
    precision.mark_cast_by_autocast(root)
    precision.keep_in_fp32(root, prefix, model.options, model.comm.device.type)
    activations.install(root, prefix, model.options)
    apply_marks(model, root, prefix)
    apply_exchange(model, root)
    # This pre-hook must run after the pre-hook that `apply_marks` adds, which may narrow the weight.
    param_dtype.prepare_layers(model, root)


def adopt(model: ModelState, root: nn.Module, prefix: str, wraps: bool = False) -> None:
    """Shard whatever is new in `root`, as a part of the sharded `model`.

    `wraps` says that `root` wraps the model. New buffers are then moved and broadcast even if no parameter is new.
    """
    float8.unwrap_weights(root)
    added = signature(root, prefix)
    if not (added if wraps else _new_parameters(root, prefix)):
        return apply_marks(model, root, prefix)
    with runtime_of(model).writing(("add", added), f"adding {added[0]}", new=True):
        apply_all(model, root, prefix)


def signature(root: nn.Module, prefix: str) -> list[str]:
    """Return the tensors that are not yet part of a sharded model, as text for the ranks to compare."""
    params = _new_parameters(root, prefix).items()
    buffers = ((name, buffer) for name, _, _, buffer in _new_buffers(root, prefix))
    return [
        f"{kind} {name} {tensor.dtype}{list(tensor.shape)}"
        for kind, tensors in (("parameter", params), ("buffer", buffers))
        for name, tensor in tensors
    ]


def apply_sharding(model: ModelState, root: nn.Module, prefix: str) -> None:
    """Shard the new parameters, and move the new buffers to the device.

    They are handled one at a time, so that sharding adds at most one unsharded parameter to the device's memory.
    """
    for module in root.modules():
        four_bit.prepare_layer(module, compat.modules.own_parameters(module).get("weight"))
    runtime = runtime_of(model)
    params = _new_parameters(root, prefix)
    buffers = list(_new_buffers(root, prefix))
    assigned = groups.assign_groups(root, prefix, model.options, model.buckets.nbytes)
    broadcast.from_first_tp_rank(model, [*params.values(), *(buffer for *_, buffer in buffers)])
    wrappers = {name: (param, found) for name, param in params.items() if (found := extension_of(param))}
    for name, (wrapper, extension) in wrappers.items():
        params[name] = extension.inner_parameter(wrapper)
        params[name].grad_dtype = wrapper.grad_dtype
        assigned[params[name]] = assigned[wrapper]
    homes = shared.regions(model, [param for param in params.values() if not packed.is_packed(param)])
    meta = broadcast.without_values(runtime, [*params.values(), *(buffer for *_, buffer in buffers)])
    for name, param in params.items():
        shard_parameter(model, assigned[param], name, param, param in meta, homes.get(param))
    for name, (wrapper, extension) in wrappers.items():
        extension.adopt(wrapper, params[name])
    moved: dict[Tensor, Tensor] = {}
    for name, module, key, buffer in buffers:
        if buffer not in moved:
            moved[buffer] = _move_buffer(runtime, buffer, buffer in meta)
        compat.modules.own_buffers(module)[key] = moved[buffer]
        if buffer in meta:
            model.uninitialized.append(meta_init.UninitializedBuffer(name, weakref.ref(module), key))


def apply_tiling(model: ModelState, root: nn.Module, prefix: str) -> None:
    for module in selection.tiled(root, model.options, prefix):
        tile = tiled_loss.install if tiled_loss.is_language_model(module) else tiling.install
        if not module_state_of(module) and model.options.tile_tokens:
            tile(module, model.options.tile_tokens)


def apply_exchange(model: ModelState, root: nn.Module) -> None:
    if model.options.experts != "exchange" or model.comm.solo:  # The only rank of a replica owns every expert.
        return
    for module in root.modules():
        if expert_layers.is_expert_layer(module):
            expert_layers.install(module, record_module)
        elif expert_adapters.is_wrapper(module):
            expert_adapters.install(module)


def apply_marks(model: ModelState, root: nn.Module, prefix: str) -> None:
    for module in mark_modules(model, root, prefix):
        input_gradients.make_traceable(module)
        float8.install(model, module)
        if module is root and not prefix:
            buffer_sync.watch_calls(module)
        if any(map(is_lazy, compat.modules.own_parameters(module).values())):
            module.register_forward_pre_hook(_adopt_materialized)
            if hasattr(module, "initialize_parameters"):
                wrap.wrap(module, "_initialize_outside_dynamo", _outside_dynamo, "initialize_parameters")


def _outside_dynamo(module: nn.Module, initialize: Callable[..., None], args: Any, kwargs: Any) -> None:
    """Initialize a lazy module outside Dynamo. Dynamo would rewind the generator, and give all layers equal values."""
    if compat.dynamo.inside_dynamo():
        compat.dynamo.break_graph("a lazy module", "Its parameters are made and sharded outside the graph.")
    initialize(*args, **kwargs)


@compiler.disable
def _adopt_materialized(module: nn.Module, args: object) -> None:
    """Shard a lazy module's parameters, once torch's pre-hook has given them their shapes.

    All ranks get here together.
    """
    if not any(map(is_lazy, compat.modules.own_parameters(module).values())):
        compat.modules.remove_forward_pre_hook(module, _adopt_materialized)
    if state := module_state_of(module):
        adopt(state.model, module, state.name)


def shard_parameter(
    model: ModelState, group: ParamGroup, name: str, param: Tensor, meta: bool, home: Region | None = None
) -> None:
    """Shard one parameter, and its parts if it is quantized.

    `meta` says that the first rank has the parameter on the meta device. Its shard then gets memory but no values.
    """
    if packed.is_4bit(param):
        four_bit.share_constants(runtime_of(model), param)
    if not is_wrapper_weight(param):
        exact = hasattr(param, "quant_state")  # Packed bits may be stored in a float type.
        _shard_tensor(model, group, name, param, meta, home).configure(exact=exact)
    for key, (holder, attribute) in packed.places(param).items():
        part = nn.Parameter(getattr(holder, attribute).detach(), requires_grad=False)
        _shard_tensor(model, group, f"{name}.{key}", part, meta).configure(exact=True)
        setattr(holder, attribute, part)
    if param.is_meta and is_wrapper_weight(param):  # A wrapper reports the device that its parts had when it was made.
        compat.tensors.become(param, packed.with_parts(param, packed.parts(param)))


def _shard_tensor(
    model: ModelState, group: ParamGroup, name: str, param: Tensor, meta: bool, home: Region | None = None
) -> ShardedParam:
    runtime = runtime_of(model)
    grad = compat.tensors.engine_grad(param)
    source = shard_of(param).weight if isinstance(param, ShardedTensor) else None
    with compat.tensors.plain_ops():
        value = torch.empty_like(param, device="meta") if meta else broadcast.from_first_rank(runtime, param)
        unclaimed = shard_of(param).local if value is param else None
        weight = install(param, model, group, shard_from(runtime, name, value, param, home, model.offloads))
        if unclaimed is not None and unclaimed.device == weight.shard.local.device:
            _free_claimed(unclaimed, weight.shard.local)
        if meta:
            model.uninitialized.append(meta_init.UninitializedParam(name, weakref.ref(weight)))
        checks.note_alias(weight, source)
        if grad is not None:
            runtime.push_grad(weight, grad.detach().to_dense().to(runtime.comm.device))
    return weight


def _free_claimed(old: Tensor, new: Tensor) -> None:
    """Free the local shard that a parameter had while it was unclaimed, by pointing it at its copy `new`.

    Peers may fetch a shard until all have dropped it, so a model would otherwise take twice its share for a while.
    """
    old.set_(new.untyped_storage(), new.storage_offset(), new.shape, new.stride())
    if old.is_cpu and old.nbytes >= _WORTH_TRIMMING and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # glibc would keep the freed memory.


def _move_buffer(runtime: Runtime, buffer: Tensor, meta: bool) -> Tensor:
    with compat.tensors.plain_ops():
        if meta:
            return meta_init.mark(torch.empty_like(buffer, device=runtime.comm.device))
        value = broadcast.from_first_rank(runtime, buffer)
        in_place = buffer.device == value.device and is_dense(buffer) and not buffer.is_inference()
        return buffer.copy_(value) if in_place else value


def _new_parameters(root: nn.Module, prefix: str) -> dict[str, nn.Parameter]:
    return {name: p for name, p in root.named_parameters(prefix) if not weight_of(p) and not is_lazy(p)}


def _new_buffers(root: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    for name, module in root.named_modules(prefix=prefix):
        for key, buffer in compat.modules.own_buffers(module).items():
            if buffer is not None and not module_state_of(module) and not is_lazy(buffer):
                yield f"{name}.{key}".lstrip("."), module, key, buffer
