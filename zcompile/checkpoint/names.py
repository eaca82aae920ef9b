"""A model's state under the names that the plain model has."""

from __future__ import annotations

import json
from typing import Any

from torch import Tensor, nn

from zcompile import compat
from zcompile.tensor import packed
from zcompile.tensor.subclass import is_wrapper_weight, weight_of


def model_state(model: nn.Module) -> dict[str, Any]:
    """Its parameters and buffers themselves, not copies."""
    return {compat.plain_key(key): value for key, value in model.state_dict(keep_vars=True).items()}


def stored_state(model: nn.Module) -> dict[str, Any]:
    """The same, with the parts of each wrapper weight in its place."""
    state: dict[str, Any] = {}
    for key, value in model_state(model).items():
        parts = packed.parts(value) if is_wrapper_weight(value) else {}
        state |= {f"{key}.{name}": part for name, part in parts.items()} or {key: value}
    return state


def require_filled(model: nn.Module) -> None:
    for sharded in dict.fromkeys(weight.model for param in model.parameters() if (weight := weight_of(param))):
        sharded.require_initialized()


def ties(state: dict[str, Any]) -> dict[str, str]:
    """For each further name of a tensor, its first one."""
    first: dict[int, str] = {}
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    return {key: name for key, value in tensors.items() if (name := first.setdefault(id(value), key)) != key}


def is_a(model: nn.Module, kind: str) -> bool:
    """By the name of a class, whose library need not be installed. A wrapper may show its attributes too."""
    return any(cls.__name__ == kind for cls in type(model).__mro__)


def export_facts(model: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """What an export needs beside the values."""
    model = compat.unwrap_compiled(model)
    pretrained = is_a(model, "PreTrainedModel")
    retied = getattr(model, "all_tied_weights_keys", None) or {} if pretrained else {}
    configs = {}
    for name in ("config", "generation_config") if pretrained else ():
        if hasattr(config := getattr(model, name, None), "to_json_string"):
            configs[f"{name}.json"] = json.loads(config.to_json_string())  # type: ignore[union-attr]
    if "config.json" in configs:
        own = next((cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers.models.")), None)
        configs["config.json"] |= {"architectures": [own.__name__]} if own else {}
    return {
        "trainable": [key for key, value in state.items() if isinstance(value, Tensor) and value.requires_grad],
        "retied": [key for key, source in retied.items() if key in state and state[key] is state.get(source)],
        "configs": configs,
        "quantized": any(map(packed.is_packed, model.parameters())),
    }
