"""This module implements `zcompile.initialize`, and the two helpers that DeepSpeed scripts call before it."""

from __future__ import annotations

import argparse
import functools
import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from zcompile import compat
from zcompile.comm import process_group
from zcompile.deepspeed import optimizers, schedules
from zcompile.deepspeed.engine import Engine
from zcompile.deepspeed.reading import read_config
from zcompile.deepspeed.settings import Settings
from zcompile.deepspeed.zero import note_shape
from zcompile.encoded.training import decode_unfrozen
from zcompile.errors import ConfigError
from zcompile.logs import log
from zcompile.options import Options, parse_dtype
from zcompile.runtime import startup
from zcompile.sharding.contexts import sharded_weights
from zcompile.sharding.module_state import model_of
from zcompile.sharding.shard import shard
from zcompile.tensor.parameter import convert
from zcompile.tensor.subclass import weight_of
from zcompile.transforms.precision import run_under_autocast


def initialize(
    args: Any = None, model: nn.Module | None = None, optimizer: Any = None, model_parameters: Any = None,
    training_data: Any = None, lr_scheduler: Any = None, *, collate_fn: Callable[..., Any] | None = None,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None, config_params: Any = None,
    dist_init_required: bool | None = None, mpu: None = None, distributed_port: int | None = None,
) -> tuple[Engine, Optimizer | None, DataLoader[Any] | None, Any]:  # fmt: skip
    """Shard `model` as a DeepSpeed config says. All ranks call this together.

    Args:
        args: An object whose `deepspeed_config` names the config file, if `config` does not.
        model: The module to train.
        optimizer: An optimizer, or a function that builds one from the parameters. It replaces the config's optimizer.
        model_parameters: The parameters or groups to optimize. By default, all that are trainable.
        training_data: A dataset to make a data loader for.
        lr_scheduler: A scheduler, or a function that builds one from the optimizer. It replaces the config's scheduler.
        collate_fn: The data loader's `collate_fn`.
        config: A file's path, or a dict.
        config_params: Another name for `config`.
        dist_init_required: False to demand that a process group has been started.
        mpu: Must be None. A mesh goes in the config's `zcompile` section.
        distributed_port: The port of the first rank's store, unless MASTER_PORT is set.

    Returns:
        The engine, the optimizer, the data loader and the scheduler. All but the engine may be None.

    Raises:
        ConfigError: The config cannot be read, or asks for what cannot be done. The message names the key.
        TypeError: `model` is not a module with parameters.
        ShardingError: As `zcompile.shard` raises it.
    """
    sources = [
        source for source in (config, config_params, getattr(args, "deepspeed_config", None)) if source is not None
    ]
    if len(sources) != 1:
        raise ConfigError(f"initialize needs one config, as config= or args.deepspeed_config, and got {len(sources)}.")
    if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
        raise TypeError(f"initialize needs a torch.nn.Module with parameters as model=, not {type(model).__name__}.")
    if dist_init_required is False and not dist.is_initialized():
        raise ConfigError("dist_init_required is False, but no process group has been started.")
    refuse_mpu(mpu)
    init_distributed(distributed_port=distributed_port)
    model = compat.dynamo.unwrap_compiled(model)
    replaced = tuple(key for key, own in (("optimizer", optimizer), ("scheduler", lr_scheduler)) if own is not None)
    settings = Settings(read_config(sources[0]), model, {}, replaced)
    options = settings.options(model)
    group = startup.process_group(parsed := Options.parse(options))
    size = (sharded.options if (sharded := model_of(model)) else parsed).sequence_parallel
    readers = max(group.size() // size, 1)
    reader = group.rank() // size  # The ranks of a sequence-parallel group read the same samples.
    _, micro_batch, _ = settings.batch_sizes(readers)
    trains = optimizer is not None or settings.get("optimizer.type") is not None
    if not dist.get_rank():
        settings.report(clips=trains)
    shard_as(settings, model, options | settings.mesh_option(), trains)
    for param in model.parameters():
        note_shape(param)

    if not isinstance(optimizer, Optimizer):
        params = [p for p in model.parameters() if p.requires_grad] if model_parameters is None else model_parameters
        if optimizer is not None:
            optimizer = optimizer(params)
        elif name := settings.get("optimizer.type"):
            optimizer = optimizers.build(name, settings.under("optimizer.params."), params)
    if optimizer and not all(weight_of(param) for own in optimizer.param_groups for param in own["params"]):
        raise ConfigError("The optimizer has a parameter that the model does not, which would train unsynchronized.")
    if optimizer is not None and callable(lr_scheduler):
        lr_scheduler = lr_scheduler(optimizer)
    elif optimizer is not None and (name := settings.get("scheduler.type")):
        lr_scheduler = schedules.build(name, settings.under("scheduler.params."), optimizer)
    engine = Engine(model, optimizer, lr_scheduler, settings)
    loader = None
    if training_data is not None:
        streamed = isinstance(training_data, IterableDataset)  # Such a dataset must split itself among the ranks.
        loader = DataLoader(
            training_data,
            micro_batch,
            sampler=None if streamed else DistributedSampler(training_data, readers, reader),
            collate_fn=collate_fn,
            pin_memory=engine.device.type == "cuda",
            drop_last=settings.get("dataloader_drop_last", False),
        )
        loader.data_sampler = loader.sampler  # type: ignore[attr-defined]  # This is DeepSpeed's name for it.
    return engine, optimizer, loader, lr_scheduler


def shard_as(settings: Settings, model: nn.Module, options: Mapping[str, Any], trains: bool = True) -> None:
    """Shard `model` as the config says, and give it master weights if `trains` is true.

    The weights are converted to the master dtype only after sharding, so each rank converts only its local shards.
    """
    if trains:
        decode_unfrozen(model)
    shard(model, **options)
    if settings.autocasts and settings.precision:
        run_under_autocast(model, sharded_weights(model)[0].comm.device.type, settings.precision)
    master = settings.master_dtype
    buffers = parse_dtype("data_types.buffer_dtype", settings.get("data_types.buffer_dtype"))
    for name, param in model.named_parameters():
        if (weight := weight_of(param)) and param.is_floating_point() and not hasattr(param, "quant_state"):
            weight.configure(exact=weight.exact or settings.keeps_in_fp32(name))
            if master and ((trains and param.requires_grad) or weight.exact):
                change = functools.partial(Tensor.to, dtype=torch.float32 if weight.exact else master)
                convert(param, change)
    for name, buffer in model.named_buffers() if buffers else ():
        if buffer.is_floating_point() and not settings.keeps_in_fp32(name):
            buffer.data = buffer.data.to(buffers)


def init_distributed(
    dist_backend: str | None = None, auto_mpi_discovery: bool = True, distributed_port: int | None = None,
    verbose: bool = True, timeout: timedelta | None = None, init_method: str | None = None,
    dist_init_required: bool | None = None, rank: int = -1, world_size: int = -1,
) -> None:  # fmt: skip
    """Start the process group, unless there is one. All ranks call this together.

    Args:
        dist_backend: By default NCCL where there is a GPU, and else gloo.
        auto_mpi_discovery: Whether to refuse ranks that mpirun started, which would each train alone.
        distributed_port: The port of the first rank's store, unless MASTER_PORT is set.
        verbose: Log the backend and the number of ranks.
        timeout: The timeout of the group's collectives.
        init_method: As `torch.distributed.init_process_group` takes it.
        dist_init_required: False to do nothing.
        rank: This rank. By default the launcher's.
        world_size: The number of ranks. By default the launcher's, or 1.

    Raises:
        ConfigError: mpirun started the ranks, and no world size is given.
        ShardingError: srun started the ranks without the first rank's address, or this rank has no GPU.
    """
    if dist.is_initialized() or dist_init_required is False:
        return
    if (
        auto_mpi_discovery
        and "OMPI_COMM_WORLD_SIZE" in os.environ
        and "WORLD_SIZE" not in os.environ
        and world_size < 0
    ):
        raise ConfigError("Ranks are not discovered through MPI. Launch with torchrun.")
    if distributed_port is not None:
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
    process_group.start_process_group(
        dist_backend, timeout=timeout, init_method=init_method, rank=rank, world_size=world_size
    )
    if verbose:
        log.info("Started %s on %d ranks.", dist.get_backend(), dist.get_world_size())


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add DeepSpeed's `--deepspeed` and `--deepspeed_config` flags. Any rank may call this alone.

    Args:
        parser: The script's parser.

    Returns:
        `parser` itself.

    Raises:
        argparse.ArgumentError: `parser` already has one of the two flags.
    """
    parser.add_argument("--deepspeed", action="store_true", help="for the script to read")
    parser.add_argument("--deepspeed_config", help="a DeepSpeed config file")
    return parser


def refuse_mpu(mpu: object) -> None:
    if mpu is not None:
        raise ConfigError("mpu is not supported. Give the ranks to shard over as the zcompile section's mesh.")
