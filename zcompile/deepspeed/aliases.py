"""This module defines DeepSpeed's deeper import paths, such as `runtime.zero`, and stubs for unsupported names."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from zcompile.deepspeed import checkpointing, helpers, schedules, zero
from zcompile.deepspeed.engine import Engine
from zcompile.deepspeed.offloading import OffloadDeviceEnum, OffloadStateTypeEnum
from zcompile.deepspeed.optimizers import Lion
from zcompile.deepspeed.unsupported import explain_missing_names, way_out
from zcompile.errors import ConfigError


def _refused(name: str, way_out: str) -> type:
    """Return a class that scripts can import, subclass and pass to `isinstance`, but cannot instantiate."""

    def refuse(self: object, *args: Any, **kwargs: Any) -> None:
        raise ConfigError(f"zcompile has no {name}. {way_out}")

    return type(name, (), {"__init__": refuse})


def _all_refused(names: str, way_out: str) -> dict[str, Any]:
    return {name: _refused(name, way_out) for name in names.split()}


def _helpers(names: str) -> dict[str, Any]:
    return {name: getattr(helpers, name) for name in names.split()}


def _public(module: ModuleType) -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__all__}


_PIPELINES = _all_refused("PipelineModule PipelineEngine LayerSpec TiedLayerSpec", way_out("pipe"))
_MOE = _all_refused("MoE", way_out("moe"))
_INFERENCE = _all_refused("init_inference InferenceEngine", way_out("inference"))
_PATHS: dict[str, dict[str, Any]] = {
    "": _PIPELINES | _INFERENCE,
    "checkpoint.utils": _helpers("clone_tensors_for_torch_save"),
    "compression.helper": _helpers("recursive_getattr recursive_setattr"),
    "inference.engine": _INFERENCE,
    "moe.layer": _MOE,
    "moe.utils": _helpers(
        "is_moe_param split_params_into_different_moe_groups_for_optimizer split_params_into_shared_and_expert_params"
    ),
    "ops.lamb": _all_refused("FusedLamb", "Pass another library's LAMB as optimizer=."),
    "ops.lion": {"FusedLion": Lion, "DeepSpeedCPULion": Lion},
    "pipe": _PIPELINES,
    "runtime.activation_checkpointing.checkpointing": _public(checkpointing),
    "runtime.engine": {"DeepSpeedEngine": Engine},
    "runtime.lr_schedules": schedules.OURS,
    "runtime.pipe": _PIPELINES,
    "runtime.pipe.engine": _PIPELINES,
    "runtime.pipe.module": _PIPELINES,
    "runtime.utils": _helpers("see_memory_usage"),
    "runtime.zero": _public(zero),
    "runtime.zero.offload_config": {kind.__name__: kind for kind in (OffloadDeviceEnum, OffloadStateTypeEnum)},
    "runtime.zero.partition_parameters": _public(zero),
}


def _module(name: str) -> ModuleType:
    if name not in sys.modules:
        parent, _, child = name.rpartition(".")
        sys.modules[name] = module = ModuleType(name)
        module.__path__ = []
        setattr(_module(parent), child, module)
    return sys.modules[name]


def install() -> None:
    for path, names in _PATHS.items():
        vars(_module(f"{__package__}.{path}".rstrip("."))).update(names)
    explain_missing_names()
