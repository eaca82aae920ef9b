"""This module makes PEFT's LoRA on stacked experts, its `target_parameters`, take part in the exchange.

PEFT wraps the layer once for each adapted parameter, and each *wrapper* adds its update to the whole stack, which would
gather every expert. Here each wrapper only passes its factors down, and each owner updates its own experts.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from zcompile import compiler
from zcompile.parallel.experts import layers
from zcompile.parallel.experts.kernel import Adapter
from zcompile.transforms import wrap


def is_wrapper(module: Any) -> bool:
    is_lora = hasattr(module, "parameter_name") and hasattr(module, "lora_A")
    return is_lora and layers.is_expert_layer(module.get_base_layer())


def install(wrapper: nn.Module) -> None:
    wrap.wrap(wrapper, "_forward_inside_exchange", _forward)


@compiler.disable
def _forward(wrapper: Any, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    is_idle = wrapper.disable_adapters or wrapper.merged
    if is_idle or kwargs.get("adapter_names") or not _can_exchange(wrapper):
        return inner(*args, **kwargs)
    is_swapped = getattr(wrapper, "_did_swap_in_out_features", False)
    own = [
        (
            Adapter(wrapper.parameter_name, wrapper.scaling[name], is_swapped),
            (wrapper.lora_A[name], wrapper.lora_B[name]),
        )
        for name in wrapper.active_adapters
        if name in wrapper.lora_A
    ]
    kwargs.pop("adapter_names", None)
    return wrapper.base_layer(*args, **kwargs | {layers.ADAPTERS: [*kwargs.get(layers.ADAPTERS, ()), *own]})


def _can_exchange(module: Any) -> bool:
    """Say whether `module` and all that it wraps can exchange. If one cannot, PEFT's own code must run for all."""
    if not is_wrapper(module):
        return layers.can_exchange(module)
    factors = [*module.lora_A.parameters(), *module.lora_B.parameters()]
    is_stacked = module.get_param().ndim == 3
    return is_stacked and all(map(layers.is_weight, factors)) and _can_exchange(module.base_layer)
