"""This module implements `zcompile.from_pretrained`, which also chooses the model's class and takes a URL."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from zcompile.errors import nearest
from zcompile.integrations.hf.loading import loader, sources
from zcompile.integrations.hf.loading.filling import Request
from zcompile.options import Options, parse_dtype
from zcompile.runtime.context import Runtime, runtime_of
from zcompile.sharding.contexts import sharded_weights
from zcompile.sharding.shard import shard
from zcompile.stores import places
from zcompile.stores.urls import Url

_OPTIONS = [field.name for field in dataclasses.fields(Options)]


def load(name: str, model_class: Any, given: dict[str, Any]) -> Any:
    options = {key: value for key, value in given.items() if key in _OPTIONS}
    arguments = {key: value for key, value in given.items() if key not in _OPTIONS}
    arguments.setdefault("trust_remote_code", False)  # Otherwise every rank would ask on its terminal.
    for key in ("revision", "config", "quantization_config"):
        if arguments.get(key) is None:
            arguments.pop(key, None)
    param_dtype = Options.parse(options).param_dtype
    dtype = (
        arguments.pop("dtype", None) or arguments.pop("torch_dtype", None) or (torch.float32 if param_dtype else "auto")
    )
    arguments["dtype"] = parse_dtype("dtype", dtype) if isinstance(dtype, str) and dtype != "auto" else dtype
    request = Request(lambda model: shard_with(model, options), param_dtype)
    place = places.locate(name)
    remote = place / arguments.pop("subfolder", "") if isinstance(place, Url) else None
    with contextlib.ExitStack() as stack:
        if remote:
            name = stack.enter_context(tempfile.TemporaryDirectory(prefix="zcompile-"))
            sources.copy_without_values(remote, Path(name))
            if not Path(name, "config.json").exists():
                raise FileNotFoundError(f"{remote} has no config.json.")
        elif places.is_url(name):
            name = str(place)
        chosen = model_class or _stored_class(name, arguments)
        try:
            return loader.load(chosen.from_pretrained, name, arguments, request, remote)
        except TypeError as error:
            found = re.search(r"__init__\(\) got an unexpected keyword argument '(\w+)'", str(error))
            if not found or found[1] not in arguments:
                raise
            if arguments.get("config"):
                raise ValueError(f"{found[1]} cannot be given beside config. Set it in that config.") from error
            hint = nearest(found[1], _OPTIONS) or "."
            raise ValueError(
                f"Neither zcompile, transformers nor the config has an option {found[1]!r}{hint}"
            ) from error


def shard_with(model: nn.Module, options: Mapping[str, Any]) -> Runtime:
    return runtime_of(sharded_weights(shard(model, **options))[0])


def _stored_class(name: str, arguments: dict[str, Any]) -> Any:
    """Return the class that the config names, or the Auto class that leads to the model's own code."""
    config = arguments.get("config")
    if isinstance(config, transformers.PreTrainedConfig):
        stored = config.to_dict()
    else:
        stored = transformers.PreTrainedConfig.get_config_dict(config or name, **arguments)[0]
    if not stored:
        raise FileNotFoundError(f"{name} has no config.json.")
    architectures = stored.get("architectures") or []
    own_code = [
        auto for auto, path in stored.get("auto_map", {}).items() if str(path).rpartition(".")[2] in architectures
    ]
    names = [*own_code, *architectures] if arguments["trust_remote_code"] else architectures
    if chosen := next(filter(None, (getattr(transformers, each, None) for each in names)), None):
        return chosen
    way_out = "To run the model's own code, pass trust_remote_code=True." if own_code else "Pass model_class."
    raise ValueError(f"The config of {name} names no class that transformers has. {way_out}")
