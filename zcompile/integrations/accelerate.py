"""This module provides Accelerate's `Accelerator`, which here shards models in place of wrapping them in DDP."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import DistributedType, DynamoBackend, TorchDynamoPlugin
from torch import nn

from zcompile import compat
from zcompile.backend.compile import compile_with
from zcompile.checkpoint.exporting import full_state_dict
from zcompile.checkpoint.loading import load
from zcompile.checkpoint.saving import save
from zcompile.checkpoint.state_dicts import StateDicts
from zcompile.deepspeed.initializing import init_distributed
from zcompile.errors import ShardingError
from zcompile.integrations.hf.groups import GroupAccelerator, replaced
from zcompile.integrations.hf.recipe import Recipe, is_config
from zcompile.integrations.hf.saving import SUBFOLDER
from zcompile.sharding.contexts import no_sync, sharded_weights
from zcompile.sharding.module_state import model_of
from zcompile.sharding.shard import shard
from zcompile.stores import places
from zcompile.tensor.packed import is_packed
from zcompile.transforms import param_dtype

__all__ = ["Accelerator"]

_PLAIN = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)


class Accelerator(GroupAccelerator):
    """This is Accelerate's `Accelerator`, except that `prepare` shards a model.

    All ranks construct it, prepare models and save together.

    Args:
        zcompile: The options of `zcompile.shard`. With `"compiler": None`, nothing is compiled.
        *args, **kwargs: The arguments of Accelerate's `Accelerator`.

    Raises:
        ValueError: An option is invalid, or Accelerate is set up for DeepSpeed, FSDP or another sharding.
        ShardingError: From `prepare`, if the model cannot be sharded.
    """

    _recipe: Recipe

    def __init__(self, *args: Any, zcompile: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        if is_config(zcompile):
            raise ValueError(
                "Accelerator takes zcompile's own options. For a DeepSpeed config use zcompile.initialize."
            )
        self._recipe = Recipe(zcompile or {})
        self._group_size = self._recipe.options.get("sequence_parallel", 1)
        super().__init__(*args, **kwargs)
        self._start()

    def _start(self) -> None:
        if self.distributed_type not in _PLAIN or getattr(self, "parallelism_config", None):
            raise ValueError(
                "zcompile does the sharding, so leave out deepspeed, fsdp and parallelism_config, also in Accelerate's "
                "own config file. A Trainer takes deepspeed and fsdp in arguments that are made after importing it."
            )
        if self.mixed_precision == "fp8":
            raise ValueError("mixed_precision='fp8' is not supported. Use 'bf16' or 'fp16'.")
        if (started := int(os.environ.get("WORLD_SIZE", 1))) > self.state.num_processes:
            raise ValueError(
                f"{started} ranks were started, but Accelerate sees {self.state.num_processes}, so all would train "
                "on the same data. On the CPU, pass cpu=True to Accelerator, or use_cpu=True to TrainingArguments."
            )
        init_distributed("nccl" if self.device.type == "cuda" else "gloo", verbose=False)

    def _shard(self, model: nn.Module, trains: bool) -> None:
        if (method := getattr(model, "quantization_method", None)) and not any(map(is_packed, model.parameters())):
            raise ShardingError(
                f"{type(model).__name__} is quantized by {getattr(method, 'value', method)} in a way that cannot be "
                "sharded. bitsandbytes' 4-bit weights can, and torchao's."
            )
        if self.device.type == "cuda" and "nccl" not in dist.get_backend_config():
            model.to(self.device)  # Without NCCL, sharding would leave the model on the CPU.
        self._recipe.shard(model, trains, mixed_precision=self.native_amp)
        if not getattr(self.ddp_handler, "broadcast_buffers", True) and "broadcast_buffers" not in self._recipe.options:
            shard(model, broadcast_buffers=False)
        sharded = sharded_weights(model)[0].model
        comm = sharded.comm
        self._group_size = max(self._group_size, sharded.options.sequence_parallel)
        if (comm.device.type, comm.topology.size) != (self.device.type, self.state.num_processes):
            raise ShardingError(
                f"{type(model).__name__} averages gradients over {comm.topology.size} ranks on {comm.device.type}, but "
                f"Accelerate deals data to {self.state.num_processes} on {self.device.type}. "
                "A mesh cannot have 'tp' here."
            )

    def prepare_model(self, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False) -> Any:
        plain = compat.dynamo.unwrap_compiled(model)
        if next(plain.parameters(), None) is None:
            return super().prepare_model(model, device_placement, evaluation_mode=True)
        self._shard(plain, trains=not evaluation_mode)
        if sharded := model_of(plain):  # TRL replaces `forward`, and with it the wrapper that sharding set up.
            param_dtype.install(plain, sharded.options.param_dtype)
        plugin = self.state.dynamo_plugin
        with replaced(self.state, dynamo_plugin=TorchDynamoPlugin(backend="no")):
            # In evaluation mode, Accelerate adds no DDP.
            super().prepare_model(plain, device_placement=False, evaluation_mode=True)
        return self._compiled(plain, plugin)

    def _compiled(self, model: nn.Module, plugin: TorchDynamoPlugin) -> Any:
        if plugin.backend == DynamoBackend.NO:
            return compile_with(model, self._recipe.options, {})
        arguments = {"dynamic": plugin.dynamic, "fullgraph": plugin.fullgraph, "mode": plugin.mode}
        return compile_with(model, {"compiler": plugin.backend.value.lower()} | self._recipe.options, arguments)

    def unwrap_model(self, model: Any, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = False) -> Any:
        """Return the model itself, and by default not its `torch.compile` wrapper.

        The caller did not compile the model, and so expects the model's own class and state dict keys.
        """
        return super().unwrap_model(model, keep_fp32_wrapper, keep_torch_compile)

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        with no_sync(model):
            yield

    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> NoReturn:
        raise ShardingError(
            "join_uneven_inputs is DDP's. Ranks may run different numbers of backward passes without it, but must step "
            "their optimizers together. Keep even_batches=True for training."
        )

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Return the unsharded weights, on the CPU."""
        return full_state_dict(model)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """Save the models and optimizers sharded, and have Accelerate save the rest.

        Hooks that were registered with Accelerate still receive the models.
        """
        places.require_local(
            next(iter(args), kwargs.get("output_dir")) or self.project_dir or "", "Accelerate's folder"
        )
        state = self._sharded_state()
        if state is None:
            return super().save_state(*args, **kwargs)
        models = self._models
        hooks = list(self._save_model_state_pre_hook.values())
        edited = StateDicts(state[0])
        edited.optimizer_states = [(optimizer, optimizer.state_dict()) for optimizer in state[1]]

        def run_hooks(_models: object, _weights: object, folder: str) -> None:
            plain = [compat.dynamo.unwrap_compiled(model) for model in models]
            lent = [edited.lend(model.state_dict(), model) for model in plain]
            weights = list(lent)
            for hook in hooks:
                hook(list(models), weights, folder)
            for place, own in _places(lent, weights):
                edited.model_state.update({_prefix(place, models) + key: value for key, value in own.items()})

        with replaced(self, _models=[], _optimizers=[], _save_model_state_pre_hook={0: run_hooks}):
            folder = super().save_state(*args, **kwargs)
        save(Path(folder, SUBFOLDER), *state, None, keep=1, edited=edited)
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        state = self._sharded_state()
        if state is None:
            return super().load_state(*args, **kwargs)
        models = self._models
        hooks = list(self._load_model_state_pre_hook.values())

        def run_hooks_and_load(_models: object, folder: str) -> None:
            """Run the user's hooks, and load the sharded models and optimizers.

            This runs before Accelerate loads its own state, so a refused checkpoint leaves that state unchanged.
            """
            left = list(models)
            for hook in hooks:
                hook(left, folder)
            taken = tuple(_prefix(place, models) for place, model in enumerate(models) if model not in left)
            load(Path(folder, SUBFOLDER), *state, strict=kwargs.get("strict", True), skipped=taken)

        with replaced(self, _models=[], _optimizers=[], _load_model_state_pre_hook={0: run_hooks_and_load}):
            super().load_state(*args, **kwargs)

    def _sharded_state(self) -> tuple[nn.Module, list[torch.optim.Optimizer]] | None:
        if not self._models:
            return None
        model = self._models[0] if len(self._models) == 1 else nn.ModuleList(self._models)
        return model, [unwrapped(optimizer) for optimizer in self._optimizers]


def _prefix(place: int, models: list[nn.Module]) -> str:
    """Return the prefix of one model's keys in the checkpoint."""
    return f"{place}." if len(models) > 1 else ""


def _places(lent: list[dict[str, Any]], left: list[dict[str, Any]]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each state dict that the hooks have left, after the index of its model.

    `lent` has the state dicts that the hooks were given, one for each model. If a hook has rebuilt a dict, the model is
    recognized by a tensor that the dict still holds, or else by the dict's shapes and its position in `left`.
    """
    owners = {id(held): place for place, state_dict in enumerate(lent) for held in (state_dict, *state_dict.values())}
    place = -1
    for state_dict in left:
        known = (owners[id(held)] for held in (state_dict, *state_dict.values()) if id(held) in owners)
        alike = (later for later in range(place + 1, len(lent)) if _shapes(lent[later]) == _shapes(state_dict))
        place = next(itertools.chain(known, alike), place + 1)
        yield place, state_dict


def _shapes(state_dict: dict[str, Any]) -> dict[str, Any]:
    return {key: getattr(value, "shape", None) for key, value in state_dict.items()}


def unwrapped(optimizer: Any) -> torch.optim.Optimizer:
    return unwrapped(optimizer.optimizer) if isinstance(optimizer, AcceleratedOptimizer) else optimizer
