"""This module makes the weights of torchao's `Float8Linear` travel in 8 bits, where that changes no result.

Such a layer rounds its weight to float8 before each product. With one scale for the whole weight, the owners can round
it before the gather instead. Only the layer's own code may read that rounded copy, so the layer is given a marked view
of its weight, a *float8 operand*. Any other read gathers the exact value.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from zcompile import compat
from zcompile.runtime.context import runtime_of
from zcompile.runtime.state import ModelState
from zcompile.tensor.subclass import ShardedTensor, weight_of
from zcompile.transforms import wrap

_CONFIG = "_float8_config"  # The layer had this config when its weight's route was chosen.


def _is_torchaos(value: object, name: str) -> bool:
    return type(value).__name__ == name and type(value).__module__.startswith("torchao.")


def unwrap_weights(root: nn.Module) -> None:
    """Undo `enable_fsdp_float8_all_gather`, which wraps each weight in a class that only FSDP2 can shard."""
    params = functools.cache(lambda: {id(param): param for param in root.parameters()})  # Few models need them.
    for module in root.modules():
        table = compat.modules.own_parameters(module)
        if not _is_torchaos(wrapper := table.get("weight"), "WeightWithDynamicFloat8CastTensor"):
            continue
        parts = wrapper.__tensor_flatten__()[0]  # type: ignore[union-attr]
        inner = getattr(wrapper, parts[0])
        if weight_of(inner) or id(inner) in params():  # The latter is a tied weight.
            table["weight"] = inner
        else:
            compat.tensors.become(table["weight"], nn.Parameter(inner.detach(), table["weight"].requires_grad))
            vars(table["weight"]).pop(parts[0], None)


def compute_unrounded(root: nn.Module) -> None:
    """Make each `Float8Linear` an ordinary linear layer, inside a `Snapshot` that will undo that.

    This serves the checks that a layer treats each token by itself. A scale that all tokens share would fail them,
    although it changes only the rounding.
    """
    for module in root.modules():
        if _is_torchaos(module, "Float8Linear"):
            vars(module)["forward"] = functools.partial(_unrounded, module)


def _unrounded(layer: Any, input: Tensor) -> Tensor:
    bias = None if layer.bias is None else layer.bias.to(input.dtype)
    return nn.functional.linear(input, layer.weight.to(input.dtype), bias)


def install(model: ModelState, layer: Any) -> None:
    """Give the weight of `layer` an 8-bit route, if it is a `Float8Linear` that allows one. All ranks call this."""
    if not _is_torchaos(layer, "Float8Linear") or "forward" in vars(layer) or type(layer.weight) is not ShardedTensor:
        return
    config = layer.config
    cast = config.cast_config_weight
    is_per_tensor = (cast.scaling_type.name, cast.scaling_granularity.name) == ("DYNAMIC", "TENSORWISE")
    weight = weight_of(layer.weight)
    if not (weight and is_per_tensor and config.cast_config_weight_for_grad_input == cast):
        return
    if _is_tied(model, layer.weight):
        return
    with runtime_of(model).writing(("float8", weight.id), f"converting {weight.name} to float8"):
        weight.configure(float8_route=model.routes.float8_gather(cast.target_dtype, config.round_scales_to_power_of_2))
    vars(layer)[_CONFIG] = config
    wrap.wrap(layer, "_forward_inside_float8", _forward)


def _is_tied(model: ModelState, param: Tensor) -> bool:
    """Say whether an embedding holds `param` too. Its exact reads would double the weight's gathers."""
    holders = (module for ref in model.modules if isinstance(module := ref(), nn.Embedding))
    return any(compat.modules.own_parameters(module).get("weight") is param for module in holders)


@torch.compiler.allow_in_graph
def _as_operand(weight: Tensor) -> Tensor:
    view = weight.view(weight.shape)
    if type(view) is ShardedTensor:  # AOTAutograd traces with plain tensors.
        view._is_float8_operand = True
    return view


class _LayerView:
    """This view shows a layer to its own `forward`, with a float8 operand as its weight."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self.weight = _as_operand(layer.weight)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


def _forward(layer: Any, inner: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if layer.config is not getattr(layer, _CONFIG):
        return inner(*args, **kwargs)
    return type(layer).forward(_LayerView(layer), *args, **kwargs)
