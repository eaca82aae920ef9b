"""This module takes the `deepspeed` and `fsdp` settings out of a trainer's arguments, and translates those of FSDP.

The settings that were taken are a dict of plain values, since Trainer pickles its arguments into each checkpoint.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from zcompile.deepspeed.reading import read_config
from zcompile.deepspeed.review import Review
from zcompile.errors import ConfigError
from zcompile.logs import announce
from zcompile.options import REPLICATE, SHARD

KEYS = ("deepspeed", "fsdp", "fsdp_config")
ATTRIBUTE = "zcompile_settings"
_STAGES = {"full_shard": 3, "hybrid_shard": 3, "shard_grad_op": 2, "hybrid_shard_zero2": 2, "no_shard": 1}
_STAGES |= {"true": 3, "false": 2}  # These are the values of `reshard_after_forward` under FSDP2.


def take(values: dict[str, Any]) -> dict[str, Any]:
    """Return the settings among `values`, and leave None in their place."""
    deepspeed, fsdp, fsdp_config = (values.get(key) for key in KEYS)
    if deepspeed and fsdp:
        raise ConfigError("Both deepspeed and fsdp are set. Keep one of them.")
    if not (deepspeed or fsdp):
        return {}
    values.update(dict.fromkeys(values.keys() & KEYS))
    if deepspeed:
        return {"deepspeed": _as_dict(deepspeed)}
    words = fsdp.split() if isinstance(fsdp, str) else fsdp if isinstance(fsdp, list) else []
    config = {key.removeprefix("fsdp_"): value for key, value in _as_dict(fsdp_config or {}).items()}
    return {"fsdp": [str(getattr(word, "value", word)).lower() for word in words], "fsdp_config": config}


def _as_dict(given: Any) -> dict[str, Any]:
    """Read a config that is given as a dict, as a file's path, or as JSON on the command line."""
    if isinstance(given, str) and given.lstrip().startswith("{"):
        try:
            return json.loads(given)
        except ValueError as error:
            raise ConfigError(f"The config on the command line is not JSON: {error}.") from error
    return dict(read_config(given))


def loads_sharded(settings: Mapping[str, Any]) -> bool:
    """Say whether all ranks are sure to load each model together. Below stage 3, DeepSpeed needs no such rule."""
    return "deepspeed" not in settings or Review(settings["deepspeed"]).values.get("zero_optimization.stage") == 3


def offloads(settings: Mapping[str, Any]) -> bool:
    if "deepspeed" in settings:
        values = Review(settings["deepspeed"]).values
        return "cpu" in (values.get(f"zero_optimization.offload_{part}.device") for part in ("param", "optimizer"))
    config = settings.get("fsdp_config", {})
    return bool("offload" in settings.get("fsdp", ()) or config.get("cpu_offload") or config.get("offload_params"))


def as_given(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the value for a trainer's `zcompile=` that has the same meaning. All ranks call this together."""
    if "fsdp" not in settings:
        return settings.get("deepspeed", {})
    config = dict(settings["fsdp_config"])
    named = [config.pop(key) for key in ("sharding_strategy", "reshard_after_forward") if key in config]
    words = [word for word in settings["fsdp"] if word not in ("auto_wrap", "offload", "true")]
    strategies = [*words, *(str(name).lower() for name in named if name is not None), "full_shard"]
    if unknown := [strategy for strategy in strategies if strategy not in _STAGES]:
        raise ConfigError(f"FSDP has no strategy {unknown[0]!r}. Use one of {', '.join(_STAGES)}.")
    options: dict[str, Any] = {"stage": min(map(_STAGES.__getitem__, strategies))}
    if offloads(settings):
        options["offload"] = "parameters"
    if config.pop("activation_checkpointing", False):
        options["activations"] = "recompute"
    on_a_host = int(os.environ.get("LOCAL_WORLD_SIZE", 0))
    if strategies[0].startswith("hybrid") and 0 < on_a_host < int(os.environ["WORLD_SIZE"]):
        device = "cuda" if "nccl" in dist.get_backend_config() else "cpu"
        sizes = (dist.get_world_size() // on_a_host, on_a_host)
        options["mesh"] = init_device_mesh(device, sizes, mesh_dim_names=(REPLICATE, SHARD))
    options |= config.pop("zcompile", {})
    if others := sorted(config.keys() - {"cpu_offload", "offload_params"}):
        announce(
            f"zcompile decides by itself what these keys of fsdp_config would, and ignores them: {', '.join(others)}."
        )
    return options
