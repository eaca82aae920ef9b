"""This module presents a DeepSpeed checkpoint under the keys that a zcompile checkpoint has."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zcompile import compat
from zcompile.checkpoint.deepspeed.files import Files, Inert
from zcompile.checkpoint.deepspeed.layouts import MASTER, Contents, Spread, unpartitioned
from zcompile.checkpoint.group import CheckpointGroup
from zcompile.checkpoint.index import Checkpoint
from zcompile.compat.storage import Stored
from zcompile.errors import CheckpointError
from zcompile.stores.places import LocalCopy, Place
from zcompile.tensor.dcp import local_part

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
# Any other key in the model's file belongs to the script's `client_state`.
_DEEPSPEEDS = """module buffer_names optimizer param_shapes frozen_param_shapes frozen_param_fragments shared_params
lr_scheduler data_sampler random_ltd sparse_tensor_module_names csr_tensor_module_names dp_world_size mp_world_size
checkpoint_parallel_dimensions ds_config ds_version universal_checkpoint_info"""
# DeepSpeed does not record the optimizer's class. The presence of these keys in a parameter group tells Adam, Lion,
# SGD, Adagrad and Muon apart.
_TELLING = {"betas", "eps", "momentum", "use_muon"}
_NOT_SETTINGS = {"fused", "foreach", "capturable", "differentiable", "decoupled_weight_decay", "step"}


def open_checkpoint(group: CheckpointGroup, path: Place, ties: Mapping[str, str]) -> Checkpoint:
    """Open a DeepSpeed checkpoint. The ranks share out the work of checking that its files are complete.

    `ties` names the model's tied weights, which a stage 3 checkpoint may omit.
    """
    opened: list[Checkpoint] = []

    def inspect() -> None:
        files = Files(path)
        reading = "one of its files"
        try:
            contents = Contents(files, group.rank, group.world)
            opened.append(_Converted(files.copy, contents, ties))
            for reading in list(contents.checks)[group.rank :: group.world]:
                contents.checks[reading]()
        except (KeyError, TypeError, AttributeError, IndexError) as error:
            raise files.unreadable(f"{reading} is laid out in an unknown way ({error!r})") from error

    group.each(inspect)
    return opened[0]


class _Converted(Checkpoint):
    def __init__(self, copy: LocalCopy, contents: Contents, ties: Mapping[str, str]) -> None:
        self._contents = contents
        state = contents.model["module"]
        buffers = set(contents.model["buffer_names"])
        masters = {k: v[MASTER] for k, v in contents.trained.items()}
        tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
        hollow = {key for key, value in tensors.items() if contents.partitioned and not value.numel()} - buffers
        model = {
            key: unpartitioned(value) if key in tensors else value for key, value in state.items() if key not in hollow
        }
        model = _plain_keys(model | contents.frozen | masters)
        shared = (set(map(compat.dynamo.plain_key, hollow)) & ties.keys()) - model.keys()
        tied = {key: ties[key] for key in shared} | {
            compat.dynamo.plain_key(a): compat.dynamo.plain_key(b)
            for a, b in dict(contents.model.get("shared_params") or {}).items()
        }
        tied = {key: first for key, first in tied.items() if first in model}
        model |= {key: model[first] for key, first in tied.items()}
        self._states = {
            name: {key: value for key, value in values.items() if key != MASTER}
            for name, values in _plain_keys(contents.trained).items()
        }
        self._values: dict[str, Any] = {f"model.{key}": value for key, value in model.items()} | {"random": None}
        for name, values in self._states.items():
            self._values |= {f"optimizer.state.{name}.{key}": value for key, value in values.items()}
        entries = {
            key: Stored(value.dtype, value.shape, []) if isinstance(value, Spread) else Stored(None, (), [])
            for key, value in (self._values | dict.fromkeys(["extra", "optimizer.outline"])).items()
        }
        trainable = [key for key in model if tied.get(key, key) in self._states]
        facts = {"ranks": 0, "ties": tied, "trainable": trainable, "retied": [], "configs": {}}
        super().__init__(copy, facts, entries)

    def read(self, key: str) -> Any:
        if key == "extra":
            return self._extra()
        value = self._values[key]
        if isinstance(value, Spread):
            return super().read(key)
        # torch keeps the step count in a tensor, one for each parameter.
        if key.startswith("optimizer.") and key.endswith(".step"):
            return torch.tensor(float(value), dtype=torch.float32, device="cpu")
        if inert := _inert_in(value):
            raise CheckpointError(f"{key} in {self.path} holds {inert}, and reading that could run code.")
        return value.clone() if isinstance(value, Tensor) else value

    def fill(self, targets: Mapping[str, Tensor]) -> None:
        for key, target in targets.items():
            spread: Spread = self._values[key]
            strides = torch.empty(tuple(spread.shape), device="meta").stride()
            for offsets, block in local_part(target).blocks.items():
                start = sum(offset * stride for offset, stride in zip(offsets, strides))
                span = sum((size - 1) * stride for size, stride in zip(block.shape, strides)) + 1
                if block.numel():
                    block.copy_(spread.read(start, start + span).as_strided(block.shape, strides))

    def outline(self, key: str, optimizer: Optimizer, groups: list[dict[str, Tensor]]) -> dict[str, Any]:
        """Return the saved parameter groups, adapted to `optimizer`.

        DeepSpeed leaves out frozen parameters and empty groups, so they are taken from `optimizer`. The optimizer also
        keeps its own choice of kernel, such as `fused` or `foreach`.
        """
        if not self._contents.groups:
            raise CheckpointError(f"{self.path} was written at stage 0, of which only the weights can be loaded.")
        saved = [
            group | {"params": set(map(compat.dynamo.plain_key, group["params"]))} for group in self._contents.groups
        ]
        merged = []
        for ours, params in zip(optimizer.param_groups, groups):
            trained = {name for name, param in params.items() if param.requires_grad or name in self._states}
            theirs: dict[str, Any] = next(
                (group for group in saved if group["params"] & trained), ours | {"params": set()}
            )
            if odd := sorted(theirs["params"] ^ trained):
                raise CheckpointError(
                    f"The optimizer's parameter groups are not those of {self.path}: they differ in {odd[0]}."
                )
            if _TELLING & (theirs.keys() ^ ours.keys()) or "use_muon" in theirs:
                raise CheckpointError(
                    f"{self.path} does not hold a state that {type(optimizer).__name__} can take: its groups have "
                    f"{', '.join(sorted(theirs.keys() - {'params'}))}."
                )
            if not theirs.get("bias_correction", True):
                raise CheckpointError(f"{self.path} was trained without bias_correction, which cannot be turned off.")
            settings = {key: value for key, value in theirs.items() if key not in _NOT_SETTINGS}
            merged.append(ours | settings | {"params": list(params)})
        if lost := sorted(self._states.keys() - {name for params in groups for name in params}):
            raise CheckpointError(f"The optimizer lacks {lost[0]}, which has state in {self.path}.")
        sharded = {
            name: {key: isinstance(value, Spread) for key, value in values.items()}
            for name, values in self._states.items()
            if values
        }
        kind = type(optimizer).__name__
        return {"class": kind, "param_groups": merged, "sharded": sharded, "other_state": {}, "other": {}}

    def _extra(self) -> dict[str, Any]:
        """Return the engine's counters and the script's `client_state`, in the form that our engine saves them."""
        saved = self._contents.model
        scaler = self._contents.scaler
        scale = {}
        if getattr(scaler, "dynamic", False):
            scale = {
                "scale": scaler.cur_scale,
                "overflows": scaler.delayed_shift - scaler.cur_hysteresis,
                "calm": scaler.cur_iter - scaler.last_overflow_iter - 1,
            }
        if inert := _inert_in(saved.get("lr_scheduler")):
            raise CheckpointError(f"The scheduler in {self.path} holds {inert}. {_ALLOW}")
        client = {}
        for key in (key for key in saved if key not in (*_DEEPSPEEDS.split(), *_COUNTERS)):
            if inert := _inert_in(saved[key]):
                warnings.warn(f"client_state[{key!r}] is left out, because it holds {inert}. {_ALLOW}", stacklevel=2)
            else:  # The result must not be a view of the file.
                client[key] = compat.tensors.map_tensors(Tensor.clone, saved[key])
        counters = {name: saved[name] for name in _COUNTERS if name in saved}
        return {"counters": counters, "scale": scale, "scheduler": saved.get("lr_scheduler"), "client": client}


_ALLOW = "Reading that could run code. If you trust it, allow it with torch.serialization.add_safe_globals."


def _plain_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    return {compat.dynamo.plain_key(key): value for key, value in values.items()}


def _inert_in(value: Any) -> str | None:
    """Return the name of the first class or function in `value` that was not unpickled."""
    kind = value if isinstance(value, type) else type(value)
    if issubclass(kind, Inert):
        return kind.__name__
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    elif not isinstance(value, list | tuple | set):
        value = [] if isinstance(value, type) else [*getattr(value, "__dict__", {}).values()]
    return next(filter(None, map(_inert_in, value)), None)
