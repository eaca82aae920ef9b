"""This module implements `zcompile.stream_weights`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zcompile import compat
from zcompile.checkpoint import names
from zcompile.checkpoint.group import runtime_of_model
from zcompile.comm.work import Work
from zcompile.errors import ShardingError
from zcompile.interrupts import uninterrupted
from zcompile.options import parse_dtype
from zcompile.planning.buckets import cut
from zcompile.runtime.context import Runtime
from zcompile.runtime.state import Shard
from zcompile.tensor import packed
from zcompile.tensor.extension import extension_of, inner_of
from zcompile.tensor.subclass import ShardedTensor, shard_of, weight_of


class _Item(NamedTuple):
    name: str
    param: Tensor
    layers: list[Any]  # These are the PEFT layers whose adapters are to be merged into the weight.
    transposed: bool  # This is set if a 4-bit layer has replaced a GPT-2 `Conv1D`, whose weight is transposed.

    def sharded(self) -> list[Tensor]:
        """Return all the sharded tensors that this item is computed from."""
        adapters = [param for layer in self.layers for param in _adapter_parameters(layer)]
        tensors = map(inner_of, [self.param, *packed.parts(self.param).values(), *adapters])
        return [tensor for tensor in tensors if isinstance(tensor, ShardedTensor)]


def stream_weights(model: nn.Module, dtype: torch.dtype | str | None = None) -> Iterator[tuple[str, Tensor]]:
    """Yield each unsharded parameter, for an inference engine.

    Any rank may call this alone, unless the model is tensor-parallel.

    The parameters are gathered a bucket at a time, one bucket ahead. Ranks that loop together use collectives.

    Args:
        model: A sharded model. Active LoRA adapters are merged into the copies, and quantized weights are decoded.
        dtype: What floating-point tensors are cast to. By default each keeps its own.

    Returns:
        Pairs of a name and a plain tensor on the device. The name is the parameter's name in the model without
        adapters. The tensor is a copy that the caller may keep or change.

    Raises:
        ValueError: `dtype` is not a floating-point dtype.
        ShardingError: The model is not sharded, or has an adapter that cannot be merged.
    """
    cast = parse_dtype("dtype", dtype)
    runtime = runtime_of_model(model)
    if runtime is None:
        raise ShardingError(f"{type(model).__name__} is not sharded. Call zcompile.shard on it first.")
    names.require_filled(model)
    items = _items(compat.dynamo.unwrap_compiled(model))
    size = min(weight.model.buckets.nbytes for item in items if (weight := weight_of(item.param)))
    return _stream(runtime, cut(items, [sum(t.nbytes for t in item.sharded()) for item in items], size), cast)


def _stream(runtime: Runtime, buckets: list[list[_Item]], dtype: torch.dtype | None) -> Iterator[tuple[str, Tensor]]:
    following = _Gather(runtime, buckets[0])
    try:
        for bucket, later in zip(buckets, [*buckets[1:], []]):
            gathered = following.wait() if following.is_current else _Gather(runtime, bucket).wait()
            following = _Gather(runtime, later)
            for item in bucket:
                yield item.name, _value(item, gathered, dtype)
    finally:
        following.wait()


class _Gather:
    @uninterrupted
    def __init__(self, runtime: Runtime, bucket: list[_Item]) -> None:
        self._tensors = list({id(tensor): tensor for item in bucket for tensor in item.sharded()}.values())
        self._seen = self._state()
        shards = list(map(shard_of, self._tensors))
        with compat.tensors.plain_ops():
            self._work = runtime.start_gather(shards) if shards else Work(list)

    def _state(self) -> list[tuple[Shard, int]]:
        return [(shard, shard.writes) for shard in map(shard_of, self._tensors)]

    @property
    def is_current(self) -> bool:
        """Say whether the gathered values are still valid.

        The caller may have written a weight since the gather began.
        """
        self._work.wait()
        return self._state() == self._seen

    def wait(self) -> dict[int, Tensor]:
        with compat.tensors.plain_ops():
            return {id(tensor): self._work.take(index) for index, tensor in enumerate(self._tensors)}


@torch.no_grad()
def _value(item: _Item, gathered: dict[int, Tensor], dtype: torch.dtype | None) -> Tensor:
    def unsharded(tensor: Tensor, last_use: bool = True) -> Tensor:
        key = id(inner_of(tensor))
        extension = extension_of(tensor)
        if key not in gathered:
            return tensor.detach().clone()
        value = gathered.pop(key) if last_use else gathered[key]
        return extension.full_tensor(tensor, value) if extension else value

    value: Any
    parts = {name: unsharded(part) for name, part in packed.parts(item.param).items()}
    if packed.is_4bit(item.param):
        value = _dequantized(packed.with_parts(item.param, parts, unsharded(item.param)))
    elif parts:
        value = packed.with_parts(item.param, parts)
        value = value.get_original_weight() if hasattr(value, "get_original_weight") else value.dequantize()
    else:
        value = unsharded(item.param)
    stored = value.dtype
    for layer in item.layers:
        adapters = {id(param): unsharded(param, last_use=False) for param in _adapter_parameters(layer)}
        with compat.modules.with_parameters(layer, [adapters.get(id(param), param) for param in layer.parameters()]):
            value = _merged(layer, value)
    value = value.t().contiguous() if item.transposed else value
    value = value.to(dtype if dtype and value.is_floating_point() else stored)
    return value if value.untyped_storage().nbytes() == value.nbytes else value.clone()


def _dequantized(weight: Any) -> Tensor:
    # The weight comes from this library, so it is already imported.
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data, weight.quant_state)


# PEFT. Its layers are recognized by their attributes.


def _items(model: Any) -> list[_Item]:
    """Return the parameters to stream, under their names without PEFT's wrappers, each with its LoRA layers."""
    if names.is_a(model, "PeftModel"):
        if model.active_peft_config.is_prompt_learning:
            raise ShardingError("A learned prompt cannot be merged into weights, so this model cannot be streamed.")
        model = model.get_base_model()
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = dict[str, list[Any]]()
    hidden: list[str] = []  # These are the paths of adapters, and of modules that a copy has replaced.
    wrappers = {"base_layer"}
    for name, module in modules.items():
        if hasattr(module, "adapter_layer_names") and hasattr(module, "get_base_layer"):
            if not hasattr(module, "lora_A"):
                raise ShardingError(f"{name} has a {type(module).__module__} adapter, and only LoRA's can be merged.")
            key = f"{name.replace('.base_layer', '')}.{getattr(module, 'parameter_name', 'weight')}"
            layers.setdefault(key, []).append(module)
            hidden += [f"{name}.{holder}." for holder in module.adapter_layer_names]
        elif hasattr(module, "modules_to_save") and hasattr(module, "original_module"):
            active = () if module.disable_adapters else module.active_adapters
            used = next(
                (f"modules_to_save.{key}" for key in active if key in module.modules_to_save), "original_module"
            )
            copies = {"original_module", *(f"modules_to_save.{key}" for key in module.modules_to_save)}
            hidden += [f"{name}.{copy}." for copy in copies - {used}]
            wrappers.add(used)
    items: dict[tuple[int, ...], _Item] = {}  # A tied weight is yielded once, unless its adapters differ.
    skipped = tuple(hidden)
    wrapper = re.compile(rf"\.({'|'.join(map(re.escape, wrappers))})(?=\.)")
    for name, param in model.named_parameters(remove_duplicate=False):
        if not name.startswith(skipped):
            key = wrapper.sub("", name)
            replaced = getattr(modules[name.rpartition(".")[0]], "source_cls", type(None))
            item = _Item(compat.dynamo.plain_key(key), param, layers.get(key, []), replaced.__name__ == "Conv1D")
            items.setdefault(tuple(map(id, [param, *item.layers])), item)
    return list(items.values())


def _adapter_parameters(layer: Any) -> list[Tensor]:
    holders = (getattr(layer, name) for name in layer.adapter_layer_names)
    return [param for holder in holders for param in holder.parameters()]


def _merged(layer: Any, weight: Tensor) -> Tensor:
    for adapter in () if layer.disable_adapters else layer.active_adapters:
        if adapter in layer.merged_adapters or not (adapter in layer.lora_A or adapter in layer.lora_embedding_A):
            continue
        if layer.lora_bias.get(adapter):
            raise ShardingError("An adapter with lora_bias cannot be merged into a stream. Use merge_adapter first.")
        variant = layer.lora_variant.get(adapter)
        weight = variant.merge_safe(layer, adapter, weight) if variant else weight + layer.get_delta_weight(adapter)
    return weight
