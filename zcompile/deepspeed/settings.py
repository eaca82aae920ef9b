"""This module resolves every "auto" in a runnable config, and works out what the config asks of the sharding."""

from __future__ import annotations

import glob
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from zcompile.deepspeed.keys import NOT_RECOMPUTED, NOT_WRITTEN
from zcompile.deepspeed.reading import AUTO, as_pattern
from zcompile.deepspeed.review import BATCH_KEYS, UNKNOWN, Review
from zcompile.deepspeed.utils.leaves import get_z3_leaf_modules, is_of_class
from zcompile.errors import ConfigError
from zcompile.logs import announce, log
from zcompile.options import REPLICATE, SHARD, parse_dtype
from zcompile.transforms import selection
from zcompile.transforms.precision import listed_as_fp32

_LR = "optimizer.params.lr"
_PEAK = "scheduler.params.warmup_max_lr"
# An "auto" in one of these keys must get a value, because DeepSpeed's defaults for them suit no particular job.
_NEEDED = (
    _LR,
    _PEAK,
    "scheduler.params.warmup_num_steps",
    "scheduler.params.total_num_steps",
    "zero_optimization.stage",
)
_DEFAULT_CLIPPING = (
    "zcompile config: gradient_clipping is missing, so gradients are clipped to a norm of 1.0, as in DeepSpeed "
    "since June 2026. Earlier releases did not clip. Set the key, to 0 for no clipping."
)


def group_size(values: Mapping[str, Any]) -> int:
    """Return how many ranks share one batch, according to a config's values."""
    size = values.get("zcompile.sequence_parallel", values.get("sequence_parallel_size"))
    return max(size, 1) if isinstance(size, int) else 1


class Settings:
    def __init__(
        self, config: Mapping[str, Any], model: nn.Module, supplied: Mapping[str, Any], replaced: tuple[str, ...] = ()
    ) -> None:
        """Check `config`, and resolve its "auto" values.

        `supplied` has values for "auto" keys. `replaced` names the sections to ignore, because the caller has passed
        its own optimizer or scheduler.
        """
        self.config = config
        self._review = review = Review({key: value for key, value in config.items() if key not in replaced})
        review.require_runnable()
        self.get = review.values.get
        self.under = review.under
        self.notes = [f"{key} is replaced by the one that was passed in" for key in replaced if config.get(key)]
        noteworthy = (UNKNOWN, NOT_WRITTEN, NOT_RECOMPUTED)
        self.notes += [f"ignoring {finding}" for finding in review.findings if finding.note.startswith(noteworthy)]
        self._resolve(model, supplied)
        self._fp32_patterns = self.get("data_types.keep_in_fp32_modules", listed_as_fp32(model, self.precision))

    def _resolve(self, model: nn.Module, supplied: Mapping[str, Any]) -> None:
        values = self._review.values
        dtypes = {param.dtype for param in model.parameters()}
        autos = [key for key, value in values.items() if value == AUTO and not key.startswith("zcompile.")]
        known = {key: value for key, value in values.items() if key not in autos}
        bf16 = torch.bfloat16 in dtypes and not known.get("fp16.enabled")
        implied = {
            "bf16.enabled": bf16,
            "fp16.enabled": torch.float16 in dtypes and not known.get("bf16.enabled", bf16),
            _LR: known.get(_PEAK),
            _PEAK: known.get(_LR, supplied.get(_PEAK)),
            **supplied,
        }
        for key in autos:
            if implied.get(key) is not None:
                values[key] = implied[key]
            else:
                del values[key]
        needed = [key for key in autos if key in _NEEDED and key not in values]
        needed += [f"{BATCH_KEYS[1]} (or {BATCH_KEYS[0]})"] * (not any(key in values for key in BATCH_KEYS[:2]))
        if needed:
            raise ConfigError(f'The config has "auto" where nothing here can supply a value. Set {", ".join(needed)}.')
        matter = ("gradient_", "optimizer.", "scheduler.", "bf16.", "fp16.")
        for key in (key for key in autos if key.startswith(matter) and key not in supplied):
            self.notes.append(f'{key} was "auto", and is {values.get(key, "left to its default")}')

    def report(self, clips: bool = False) -> None:
        """Log what the user should know of the config.

        `clips` says that the caller clips gradients by the config's value.
        """
        if clips and "gradient_clipping" not in self.config:
            announce(_DEFAULT_CLIPPING)
        for note in self.notes:
            log.warning("zcompile config: %s.", note.rstrip("."))

    def batch_sizes(self, world: int) -> tuple[int, int, int]:
        """Return the batch size, the micro-batch size and the accumulation steps.

        `world` is the number of ranks that read different data. A sequence-parallel group counts as one.
        """
        if self.get("data_parallel_size", world) != world:
            raise ConfigError(
                f"data_parallel_size={self.get('data_parallel_size')}, but the ranks make {world} groups."
            )
        total, micro, steps = (self.get(key, 0) for key in BATCH_KEYS)
        steps = steps or (total // (micro * world) if total and micro else 1)
        micro = micro or total // (steps * world)
        if total not in (0, micro * steps * world):
            given = ", ".join(f"{key}={self.get(key)}" for key in BATCH_KEYS if self.get(key))
            raise ConfigError(
                f"{given} cannot hold on {world} ranks: {BATCH_KEYS[0]} must be the other two times the ranks."
            )
        return micro * steps * world, micro, steps

    @property
    def precision(self) -> torch.dtype | None:
        if self.get("bf16.enabled") or self.get("fp16.enabled"):
            return torch.bfloat16 if self.get("bf16.enabled") else torch.float16
        if self.get("torch_autocast.enabled"):
            return parse_dtype("torch_autocast.dtype", self.get("torch_autocast.dtype", "fp16"))
        return None

    @property
    def autocasts(self) -> bool:
        """Say whether `precision` applies through autocast. The bf16 and fp16 sections cast the weights instead."""
        return self.precision is not None and not (self.get("bf16.enabled") or self.get("fp16.enabled"))

    @property
    def master_dtype(self) -> torch.dtype | None:
        """Return the dtype of the master weights, or None if each parameter keeps its own dtype."""
        if self.get("bf16.enabled") and self.get("bf16.bf16_master_weights_and_grads"):
            return torch.bfloat16
        return torch.float32 if self.get("bf16.enabled") or self.get("fp16.enabled") else None

    def options(self, model: nn.Module) -> dict[str, Any]:
        """Return the options of `zcompile.shard` that the config decides.

        The config's `zcompile` section overrides its other keys, unless the `compile` section turns compiling off.
        """
        get = self.get
        zero = self.under("zero_optimization.")
        parameters = (
            zero.get("offload_param.device") == "cpu" or zero.get("cpu_offload_param") or zero.get("cpu_offload_params")
        )
        state = (
            zero.get("offload_optimizer.device") == "cpu"
            or zero.get("cpu_offload")
            or get("compile.offload_opt_states")
        )
        split = get("sequence_parallel_size", 1) > 1
        options = {
            "stage": max(zero.get("stage", 0), 1),
            "compiler": {"eager": "aot_eager"}.get(get("compile.backend", ""), get("compile.backend")),
            "memory_budget": "min" if 0 in (zero.get("max_live_parameters"), zero.get("max_reuse_distance")) else None,
            "offload": "parameters"
            if parameters or get("compile.offload_parameters")
            else "optimizer"
            if state
            else None,
            "secondary_shards": size if (size := zero.get("zero_hpz_partition_size", 1)) > 1 else None,
            "quantize_weights": zero.get("zero_quantized_weights") or None,
            "quantize_gradients": zero.get("zero_quantized_gradients") or None,
            "param_dtype": None if self.autocasts else self.precision,
            "reduce_dtype": get("seq_parallel_communication_data_type" if split else "communication_data_type")
            or get("communication_data_type"),
            "sequence_parallel": get("sequence_parallel_size") if split else None,
            "broadcast_buffers": False,  # Under DeepSpeed, each rank keeps its own buffers.
            "leaf_modules": self._leaves(model),
            "fp32_modules": list(self._fp32_layers(model)) or None,
        }
        options = {name: value for name, value in options.items() if value is not None} | self.under("zcompile.")
        compiles = get("compile.deepcompile", True) and not get("compile.disable")
        return options if compiles else options | {"compiler": None}

    def mesh_option(self) -> dict[str, DeviceMesh]:
        """Return the `mesh` option for MiCS, if the config asks for that. All ranks call this together."""
        size = self.get("zero_optimization.mics_shard_size", 0)
        world = dist.get_world_size()
        if not 0 < size < world or self.get("zcompile.mesh"):
            return {}
        if world % size:
            raise ConfigError(f"zero_optimization.mics_shard_size={size} does not divide the {world} ranks.")
        device = "cuda" if "nccl" in dist.get_backend_config() else "cpu"
        return {"mesh": init_device_mesh(device, (world // size, size), mesh_dim_names=(REPLICATE, SHARD))}

    def _leaves(self, model: nn.Module) -> list[str] | None:
        """Return a name pattern for each leaf module, or None if neither the config nor the script chose any.

        As in DeepSpeed, the chosen modules are leaf modules in addition to the expert blocks, and an entry in the
        config need not match any module.
        """
        keys = ("leaf_module.classes", "leaf_module.names", "leaf_module.name_suffixes", "leaf_module_names")
        wanted = [item for key in keys for item in self.get(f"zero_optimization.{key}", ())]
        wanted += self.get("leaf_module_names", ())
        suffixes = self.get("zero_optimization.leaf_module.name_suffixes", ())
        leaves = []
        for item in wanted:
            found = [
                name
                for name, module in model.named_modules()
                if selection.matches(item, name, module)
                or (item in suffixes and name.endswith(item))
                or is_of_class(module, item)
            ]
            self.notes += [f"the leaf module {item!r} matches nothing"] * (not found)
            leaves += found
        marked = get_z3_leaf_modules(model)
        leaves += [name for name, module in model.named_modules() if module in marked]
        experts = [name for name, module in model.named_modules() if selection.holds_experts(name, module)]
        return [glob.escape(name) for name in dict.fromkeys(leaves + experts)] if leaves else None

    def keeps_in_fp32(self, name: str) -> bool:
        return self.precision is not None and any(as_pattern(pattern).search(name) for pattern in self._fp32_patterns)

    def _fp32_layers(self, model: nn.Module) -> Iterator[str]:
        """Yield a name pattern for each layer whose parameters are all kept in float32.

        Such a layer also computes in float32.
        """
        for name, module in model.named_modules():
            kept = [self.keeps_in_fp32(key) for key, _ in module.named_parameters(name)]
            if kept and all(kept) and next(module.children(), None) is None:
                yield glob.escape(name)
