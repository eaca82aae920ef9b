"""This module runs transformers' own `from_pretrained`, and takes over the steps that would hold the whole model.

Those steps are replaced only during the call, and only for the calling thread.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedModel, modeling_utils

from zcompile.errors import CheckpointError, some
from zcompile.files import MIB, read_json, stays_inside
from zcompile.integrations.hf.loading import filling, scales, sources
from zcompile.integrations.hf.loading.filling import Request
from zcompile.integrations.hf.loading.four_bit import FourBit
from zcompile.stores.urls import Url

_MAX_INDEX_BYTES = 128 * MIB
# These arguments ask transformers to place or to split the model, or to read files that have no rows to choose from.
_REFUSED = ("device_map", "device_mesh", "distributed_config", "gguf_file", "tp_plan", "tp_size")
_running = threading.local()


def is_loading() -> bool:
    return getattr(_running, "is_loading", False)


def load(
    from_pretrained: Callable[..., Any],
    name: Any,
    arguments: dict[str, Any],
    request: Request,
    remote: Url | None = None,
) -> Any:
    """Return `from_pretrained(name, **arguments)`, loaded as `request` says.

    With `remote`, the folder `name` is a copy of that folder without the weights' values.
    """
    if refused := [key for key in _REFUSED if arguments.get(key) is not None]:
        raise ValueError(
            f"zcompile shards the model over the ranks, and loads it in parts, so leave out {some(refused)}."
        )
    steps = _Steps(str(remote or name), request, remote)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_taking_over(modeling_utils, "get_hf_quantizer", steps.choose_quantization))
        stack.enter_context(_taking_over(modeling_utils, "get_checkpoint_shard_files", _check_index))
        stack.enter_context(_taking_over(PreTrainedModel, "get_init_context", _with_real_buffers))
        stack.enter_context(_taking_over(PreTrainedModel, "_load_pretrained_model", steps.load_weights))
        stack.enter_context(_taking_over(PreTrainedModel, "_finalize_model_loading", _keep_report))
        _running.is_loading = True
        stack.callback(setattr, _running, "is_loading", False)
        return from_pretrained(name, **arguments)


@contextlib.contextmanager
def _taking_over(owner: Any, name: str, instead: Callable[..., Any]) -> Iterator[None]:
    """Send this thread's first call of a function to `instead`, with the original as a further first argument.

    Later calls, such as those that load an adapter, go to the original.
    """
    original = inspect.getattr_static(owner, name)
    function = getattr(original, "__func__", original)
    waiting = {threading.get_ident()}

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() not in waiting:
            return function(*args, **kwargs)
        waiting.clear()
        return instead(function, *args, **kwargs)

    setattr(owner, name, call if function is original else type(original)(call))
    try:
        yield
    finally:
        setattr(owner, name, original)


class _Steps:
    def __init__(self, name: str, request: Request, remote: Url | None) -> None:
        self._name = name
        self._request = request
        self._remote = remote

    def choose_quantization(self, _: Any, config: Any, asked: Any, *args: Any, **kwargs: Any) -> tuple[None, Any, None]:
        """Note how the weights are quantized, and give transformers no quantizer and no device map."""
        holders = [
            each
            for each in (config, config.get_text_config(decoder=True))
            if getattr(each, "quantization_config", None)
        ]
        stored = holders[0].quantization_config if holders else None
        settings = _as_dict(stored or asked)
        wants_dense = bool(_as_dict(asked).get("dequantize") or settings.get("dequantize"))
        method = settings.get("quant_method", "another method")
        if settings.get("load_in_4bit"):
            self._request.four_bit = FourBit(self._name, stored, asked)
        elif stored and method in scales.METHODS:
            if asked and _as_dict(asked).get("quant_method") != method:
                raise ValueError(
                    f"{self._name} is quantized by {method} already, and cannot be quantized in another way."
                )
            self._request.encoding = settings | {"dequantize": wants_dense}
            for holder in holders:  # The model keeps its ordinary layers, and is exported with dense weights.
                vars(holder).pop("quantization_config", None)
        elif stored or (asked and not wants_dense):
            raise CheckpointError(
                f"{self._name} {'is' if stored else 'would be'} quantized by {method}. Only dense weights, "
                "bitsandbytes' 4-bit weights and files in fp8 or mxfp4 can be loaded sharded."
            )
        return None, config, None

    def load_weights(
        self, _: Any, model: Any, state_dict: Any, checkpoint_files: list[str] | None, load_config: Any
    ) -> tuple[Any, None]:
        stored = dict(state_dict or {})
        for path in map(Path, checkpoint_files or ()):
            if not path.is_file():
                raise FileNotFoundError(f"{self._name} lacks {path.name}, which its index lists.")
            stored |= sources.open_file(path, self._remote and self._remote / path.name)
        if self._remote:
            model.config.name_or_path = model.name_or_path = self._name
        missing, unused = filling.fill(model, stored, self._request, load_config)
        kind = type(model).__name__
        if missing and not dist.get_rank():
            warnings.warn(f"{self._name} has no {some(missing)}, which {kind} has initialized anew.", stacklevel=2)
        if unused and not dist.get_rank():
            warnings.warn(f"{kind} does not use {some(unused)} of {self._name}.", stacklevel=2)
        report = modeling_utils.LoadStateDictInfo
        found = {
            "missing_keys": set(missing),
            "unexpected_keys": set(unused),
            "error_msgs": [],
            "conversion_errors": {},
        }
        return report(**{key: found.get(key, set()) for key in inspect.signature(report).parameters}), None  # type: ignore[arg-type]


def _as_dict(settings: Any) -> dict[str, Any]:
    found = settings.to_dict() if hasattr(settings, "to_dict") else dict(settings or {})
    found |= {key: getattr(settings, key) for key in ["dequantize"] if hasattr(settings, key)}  # `to_dict` may omit it.
    return {key: getattr(value, "value", value) for key, value in found.items()}


def _check_index(original: Any, name: Any, index: str, *args: Any, **kwargs: Any) -> Any:
    try:
        files = set(read_json(index, _MAX_INDEX_BYTES)["weight_map"].values())
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{index} is not an index of a model's files: {error!r}") from error
    if outside := [str(file) for file in files if not stays_inside(file)]:
        raise CheckpointError(f"{index} names {some(outside)}, which is outside its folder.")
    return original(name, index, *args, **kwargs)


def _with_real_buffers(original: Any, *args: Any, **kwargs: Any) -> list[Any]:
    """Return contexts that put only parameters on the meta device, so a buffer that no file holds has its value."""
    contexts = [context for context in original(*args, **kwargs) if not isinstance(context, torch.device)]
    return [*contexts, _parameters_on_meta()]


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, param: nn.Parameter) -> nn.Parameter | None:
        if param.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(param.detach().to("meta"), param.requires_grad)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def _keep_report(_: Any, model: Any, load_config: Any, loading_info: Any) -> Any:
    """Stand in for the step that initializes and ties weights, since `filling.fill` has done both."""
    return loading_info
