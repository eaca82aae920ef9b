"""This module applies a DeepSpeed config beside Hugging Face's training arguments, which supply its "auto" values."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from zcompile.deepspeed import optimizers, schedules
from zcompile.deepspeed.initializing import shard_as
from zcompile.deepspeed.reading import read_config
from zcompile.deepspeed.review import Review
from zcompile.deepspeed.settings import Settings, group_size
from zcompile.errors import ConfigError
from zcompile.integrations.hf.recipe import Recipe, is_config
from zcompile.sharding.masters import keep_master_weights

_SCALING = ("loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis", "min_loss_scale")
_STEPS = "scheduler.params.total_num_steps"
_WARM_UP = "scheduler.params.warmup_num_steps"


class ConfigRecipe(Recipe):
    def __init__(
        self, config: Mapping[str, Any] | str | os.PathLike[str], args: Any, model: nn.Module, replaced: tuple[str, ...]
    ) -> None:
        """Read and resolve `config`. `replaced` names the sections that the trainer's own objects replace."""
        self._config = read_config(config)
        self._args = args
        self._model = model
        self._replaced = replaced
        self._settings = settings = self._resolve(steps=None)
        super().__init__(settings.options(model) | settings.mesh_option())
        if settings.get("fp16.enabled") and (keys := [key for key in _SCALING if key in settings.under("fp16.")]):
            settings.notes.append(f"torch's GradScaler scales the loss, so fp16's {', '.join(keys)} have no effect")

    def report(self) -> None:
        self._settings.report()

    def _shard_trained(self, model: nn.Module, mixed_precision: bool) -> None:
        shard_as(self._settings, model, self.options)
        if mixed_precision and self._settings.master_dtype is None:  # The config leaves precision to the arguments.
            keep_master_weights(model)

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer | None:
        name = self._settings.get("optimizer.type")
        params = [p for p in model.parameters() if p.requires_grad]
        return name and optimizers.build(name, self._settings.under("optimizer.params."), params)

    def scheduler(self, optimizer: torch.optim.Optimizer, steps: int) -> Any:
        name = self._settings.get("scheduler.type")
        return name and schedules.build(name, self._resolve(steps).under("scheduler.params."), optimizer)

    def _resolve(self, steps: int | None) -> Settings:
        """Resolve the config against the arguments.

        `steps` is None until the trainer has counted its training steps. A placeholder of 1 is used until then.
        """
        supplied = _from_arguments(self._args, group_size(Review(self._config).values))
        counted = {
            _STEPS: (steps or 1, "the number of steps"),
            _WARM_UP: (max(1, self._args.get_warmup_steps(steps or 1)), "warmup_steps"),
        }
        values = {key: value for key, (value, _) in (supplied | counted).items()}
        settings = Settings(self._config, self._model, values | {"scheduler.params.warmup_min_lr": 0}, self._replaced)
        clashes = [
            f"{key} is {settings.get(key)}, but {source} is {value}"
            for key, (value, source) in (supplied | (counted if steps else {})).items()
            if settings.get(key) is not None and not _agree(settings.get(key), value)
        ]
        if clashes:
            raise ConfigError(f'The config and the training arguments differ: {"; ".join(clashes)}. Use "auto".')
        return settings


def recipe_for(given: Any, args: Any, model: nn.Module, replaced: tuple[str, ...] = ()) -> Recipe:
    """Return the recipe for a value of a trainer's `zcompile=`."""
    return ConfigRecipe(given, args, model, replaced) if is_config(given) else Recipe(given or {})


def _from_arguments(args: Any, group: int) -> dict[str, tuple[Any, str]]:
    """Return the value of each config key that the training arguments decide, with the name of its source."""
    micro = args.per_device_train_batch_size
    accumulation = args.gradient_accumulation_steps
    return {
        "train_micro_batch_size_per_gpu": (micro, "per_device_train_batch_size"),
        "gradient_accumulation_steps": (accumulation, "gradient_accumulation_steps"),
        "train_batch_size": (micro * accumulation * args.world_size // group, "the batch of all ranks"),
        "gradient_clipping": (args.max_grad_norm, "max_grad_norm"),
        "optimizer.params.lr": (args.learning_rate, "learning_rate"),
        "optimizer.params.betas": ([args.adam_beta1, args.adam_beta2], "[adam_beta1, adam_beta2]"),
        "optimizer.params.eps": (args.adam_epsilon, "adam_epsilon"),
        "optimizer.params.weight_decay": (args.weight_decay, "weight_decay"),
        "scheduler.params.warmup_max_lr": (args.learning_rate, "learning_rate"),
        "bf16.enabled": (args.bf16, "bf16"),
        "fp16.enabled": (args.fp16, "fp16"),
    }


def _agree(first: Any, second: Any) -> bool:
    if isinstance(first, list | tuple):
        others = second if isinstance(second, list) else [second] * len(first)
        return len(first) == len(others) and all(map(_agree, first, others))
    return math.isclose(first, second)
