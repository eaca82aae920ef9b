"""This module holds every patch that zcompile makes to transformers and to the trainers that are built on it.

Importing zcompile makes none of them. A process asks for them in one of three ways:

- `zcompile launch --trainer` calls `switch`, which makes all of them.
- Importing zcompile's own `Trainer` calls `take_settings_from_arguments`.
- Importing `zcompile.deepspeed` under DeepSpeed's name calls `follow_hf_deepspeed_config`.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import re
import weakref
from collections.abc import Callable
from typing import Any

from zcompile.errors import ConfigError
from zcompile.integrations.hf import trainer_settings
from zcompile.integrations.hf.imports import after_import
from zcompile.logs import announce

# With these variables, `accelerate launch` or a trainer would still turn DeepSpeed or FSDP on.
_VARIABLES = ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP", "FSDP_CPU_RAM_EFFICIENT_LOADING")


@dataclasses.dataclass
class _State:
    sharded_class: Callable[[type], type] | None = None  # Under the switch, this adds zcompile's mixin to a trainer.
    has_switched: bool = False
    latest: dict[str, Any] = dataclasses.field(default_factory=dict)  # These settings were the last to be taken.
    # From their construction until training starts, these arguments make `from_pretrained` load sharded.
    arguments: Any = None
    hf_deepspeed_config: Callable[[], Any] = lambda: None  # This is a weak reference, as in transformers.


state = _State()


def switch(sharded_class: Callable[[type], type]) -> None:
    state.sharded_class = sharded_class
    take_settings_from_arguments()
    follow_hf_deepspeed_config()
    _load_sharded()
    after_import("transformers.utils.versions", _need_no_deepspeed)
    after_import("axolotl.cli.config", _take_settings_from_axolotl)


@functools.cache
def take_settings_from_arguments() -> None:
    after_import("transformers.training_args", _patch_arguments)
    after_import("transformers.trainer", _patch_trainer)


@functools.cache
def follow_hf_deepspeed_config() -> None:
    after_import("transformers.integrations.deepspeed", _patch_hf_deepspeed_config)


@functools.cache
def _load_sharded() -> None:
    after_import("transformers.modeling_utils", _patch_from_pretrained)


def _patch_arguments(module: Any) -> None:
    """Take the settings before transformers acts on them, which would need DeepSpeed or would start FSDP."""
    original = module.TrainingArguments.__post_init__

    @functools.wraps(original)
    def __post_init__(self: Any, *args: Any, **kwargs: Any) -> None:
        taken = trainer_settings.take(vars(self)) or getattr(self, trainer_settings.ATTRIBUTE, {})
        if state.sharded_class:
            # Trainers copy their arguments field by field, and the fields no longer hold the settings.
            taken = state.latest = taken or state.latest
            state.arguments = self
            if (started := [name for name in _VARIABLES if os.environ.pop(name, "").lower() == "true"]) and not taken:
                announce(f"zcompile shards with its defaults, and ignores {started[0]} and Accelerate's config.")
        if taken:
            vars(self)[trainer_settings.ATTRIBUTE] = taken
        original(self, *args, **kwargs)

    module.TrainingArguments.__post_init__ = __post_init__


def _patch_trainer(module: Any) -> None:
    """Give each trainer zcompile's mixin. Without the switch, keep a stock trainer from dropping the settings."""

    @functools.wraps(module.Trainer.__init__, assigned=())  # Axolotl reads the signature of the class.
    def __new__(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if state.sharded_class:
            state.has_switched = True
            return object.__new__(state.sharded_class(cls))
        if settings_among(args, kwargs) and not hasattr(cls, "_shard_model"):
            raise ConfigError(
                f"This process has imported zcompile's Trainer, so the deepspeed and fsdp settings are zcompile's, and "
                f"{cls.__name__} would ignore them. Add TrainerMixin to it, or leave out that import."
            )
        return object.__new__(cls)

    module.Trainer.__new__ = staticmethod(__new__)


def settings_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that were taken from the training arguments of a trainer's constructor."""
    given = [value for value in (*args, *kwargs.values()) if dataclasses.is_dataclass(value)]
    return next(filter(None, (getattr(value, trainer_settings.ATTRIBUTE, None) for value in given)), state.latest)


def _patch_hf_deepspeed_config(module: Any) -> None:
    """Keep the config from transformers, whose loader would enter DeepSpeed's own `zero.Init`."""
    kind = module.HfDeepSpeedConfig
    original = kind.__init__

    @functools.wraps(original)
    def __init__(self: Any, config_file_or_dict: Any) -> None:
        if type(self) is not kind:  # The stock Trainer has a subclass, for the real DeepSpeed.
            return original(self, config_file_or_dict)
        from accelerate.utils.deepspeed import HfDeepSpeedConfig as Parsed

        self.__class__ = type(kind.__name__, (kind, Parsed), {})  # It has that base only if DeepSpeed is installed.
        Parsed.__init__(self, config_file_or_dict)
        state.hf_deepspeed_config = weakref.ref(self)
        _load_sharded()

    kind.__init__ = __init__


def _patch_from_pretrained(module: Any) -> None:
    original = inspect.getattr_static(module.PreTrainedModel, "from_pretrained").__func__

    @functools.wraps(original)
    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        from zcompile.integrations.hf.loading import loader, unclaimed

        def stock(name: Any, **arguments: Any) -> Any:
            return original(cls, name, *args, **arguments)

        config = state.hf_deepspeed_config()
        taken = {"deepspeed": config.config} if config else state.latest
        if loader.is_loading() or not (config or state.sharded_class):
            return stock(pretrained_model_name_or_path, **kwargs)
        if (config or state.arguments) and trainer_settings.loads_sharded(taken):
            return unclaimed.load(stock, pretrained_model_name_or_path, kwargs, taken, state.arguments)
        if not config and not state.has_switched:
            announce(
                "Each rank loads the whole model. It loads sharded only if the training arguments are made first, and "
                "a DeepSpeed config has stage 3."
            )
            kwargs.pop("device_map", None)  # The trainer then moves only shards to the GPU.
        return stock(pretrained_model_name_or_path, **kwargs)

    module.PreTrainedModel.from_pretrained = classmethod(from_pretrained)


def _need_no_deepspeed(module: Any) -> None:
    """ms-swift demands the package before it makes the training arguments."""
    original = module.require_version

    @functools.wraps(original)
    def require_version(requirement: str, *args: Any, **kwargs: Any) -> None:
        if not re.match(r"deepspeed\b(?!-)", requirement):
            original(requirement, *args, **kwargs)

    module.require_version = require_version


def _take_settings_from_axolotl(module: Any) -> None:
    """Axolotl acts on the settings before it makes training arguments, and loads its model before that too."""
    original = module.prepare_plugins

    @functools.wraps(original)
    def prepare_plugins(config: Any) -> None:
        if config.get("fsdp_config") and not config.get("fsdp"):
            config["fsdp"] = True
        state.latest = trainer_settings.take(config)
        config.pop("fsdp_version", None)
        state.arguments = config
        original(config)

    module.prepare_plugins = prepare_plugins
