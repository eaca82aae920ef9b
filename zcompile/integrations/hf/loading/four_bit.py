"""This module loads a model's linear layers as bitsandbytes' 4-bit layers, one tensor at a time.

While the model is being sharded, each layer's weight is a placeholder of the packed size. The real weight is assigned
afterwards, and the assignment shards it from the first rank's bytes. So only the first rank reads the unquantized
values.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers import AutoHfQuantizer

from zcompile.checkpoint.group import CheckpointGroup
from zcompile.errors import CheckpointError


class FourBit:
    def __init__(self, name: str, stored: Any, asked: Any) -> None:
        """Choose the quantizer. `stored` is the quantization config of files that are quantized already."""
        self._packed = stored is not None
        settings = stored or asked
        if stored and asked:
            raise ValueError(f"{name} is quantized already, so leave out quantization_config.")
        self._quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=self._packed)
        self._quantizer.validate_environment(device_map=None)
        self._kind: Any = None  # This becomes bitsandbytes' class of 4-bit weights.
        # This maps each weight's key to its layer and the weight's quantization settings.
        self._layers: dict[str, tuple[Any, dict[str, Any]]] = {}

    def replace_layers(self, model: Any, dtype: torch.dtype) -> None:
        self._quantizer.preprocess_model(model, dtype=dtype, device_map=None)
        self._dtype = dtype
        for name, layer in model.named_modules():
            if hasattr(weight := getattr(layer, "weight", None), "bnb_quantized"):
                self._kind = type(weight)
                self._layers[f"{name}.weight"] = (layer, dict(vars(weight)))
                count = layer.in_features * layer.out_features
                storage = layer.quant_storage
                placeholder = torch.empty((count + 1) // (2 * storage.itemsize), 1, dtype=storage, device="meta")
                layer.weight = nn.Parameter(placeholder, requires_grad=False)
                if layer.bias is not None:
                    layer.bias.data = layer.bias.data.to(layer.compute_dtype or dtype)

    def take_scales(self, slices: dict[str, Any]) -> None:
        """Take the stored scales out of `slices`, because no key of the model would match them."""
        self._scales = {key: slices.pop(key) for key in list(slices) if self._packed and ".weight." in key}

    def take_sources(self, sources: dict[str, Any]) -> None:
        self._sources = {key: sources.pop(key) for key in self._layers if key in sources}

    def fill(self, model: Any, group: CheckpointGroup, read: Callable[[str, Any], dict[str, Any]]) -> set[int]:
        """Load the 4-bit weights, and return the `id()` of each.

        `read(key, source)` returns tensors by key, from a source or a conversion.
        """
        device = model.device
        pending = dict[str, Any]()
        made = list[Any]()
        for key, (layer, settings) in self._layers.items():

            def make(key: str = key, layer: Any = layer, settings: dict[str, Any] = settings) -> None:
                if not group.rank and key in self._sources:
                    pending.update(read(key, self._sources.pop(key)))
                if not group.rank and key not in pending:
                    raise CheckpointError(f"the files have no {key}, and a 4-bit weight cannot be initialized")
                value = pending.pop(key)[...] if key in pending else None
                made.append(self._weight(key, layer, settings, value, device))

            group.each(make)
            layer.weight = made.pop()
        model.hf_quantizer = self._quantizer
        self._quantizer.postprocess_model(model)
        return {id(layer.weight) for layer, _ in self._layers.values()}

    def _weight(self, key: str, layer: Any, settings: dict[str, Any], value: Tensor | None, device: Any) -> Tensor:
        """Make the 4-bit weight from `value`. With no `value`, make a placeholder of the same form."""
        shape = (layer.out_features, layer.in_features)
        if self._packed:
            scales = {name: part[...] for name, part in self._scales.items() if name.startswith(f"{key}.")}
            if not scales:
                raise CheckpointError(f"the files have no scales for {key}")
            data = torch.empty(layer.weight.shape, dtype=layer.weight.dtype) if value is None else value
            return self._kind.from_prequantized(data, scales, device=device, module=layer)
        if value is not None and layer.source_cls.__name__ == "Conv1D":
            value = value.T
        if value is not None and value.shape != shape:
            raise CheckpointError(f"{key} has shape {list(value.shape)} in the files, and {list(shape)} in the model")
        dense = torch.zeros(shape, device=device) if value is None else value.to(device)
        return self._kind(dense.to(self._dtype), requires_grad=False, **settings).to(device)
