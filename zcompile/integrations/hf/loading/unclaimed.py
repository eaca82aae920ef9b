"""This module loads a model in shards for a script that calls transformers' own `from_pretrained`.

The parameters stay unclaimed, as under `zero.Init`, since the script may still change the model before it trains.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from zcompile.deepspeed.settings import Settings
from zcompile.deepspeed.zero import note_shape
from zcompile.integrations.hf import trainer_settings
from zcompile.integrations.hf.arguments import recipe_for
from zcompile.integrations.hf.loading import by_name, loader
from zcompile.integrations.hf.loading.filling import Request
from zcompile.options import Options
from zcompile.runtime.context import Runtime
from zcompile.sharding.building import Builder


def load(
    from_pretrained: Callable[..., Any], name: Any, arguments: dict[str, Any], taken: Mapping[str, Any], args: Any
) -> Any:
    """Load a model for the settings `taken`. `args` are the training arguments, if there are any yet."""
    arguments.pop("device_map", None)  # Trainers put the whole model on the rank's GPU when they see no DeepSpeed.
    has_arguments = hasattr(type(args), "device")

    def shard(model: nn.Module) -> Runtime:
        if request.four_bit:  # A 4-bit weight is sharded as it is assigned, which needs a sharded model.
            return by_name.shard_with(model, options_for(model))
        device = args.device if has_arguments else None
        return Builder(Options(), None, trainer_settings.offloads(taken), note_shape, device).shard_empty(model)

    def options_for(model: nn.Module) -> Mapping[str, Any]:
        if "deepspeed" not in taken or has_arguments:
            return recipe_for(trainer_settings.as_given(taken), args, model).options
        return Settings(taken["deepspeed"], model, {}, ("optimizer", "scheduler")).options(model)

    request = Request(shard)
    return loader.load(from_pretrained, name, arguments, request)
