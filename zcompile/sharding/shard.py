"""This module implements `zcompile.shard`. It joins the other ranks, makes the model's state, and calls `apply.py`."""

from __future__ import annotations

import dataclasses
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from zcompile import compat, compiler, parallel
from zcompile.comm import calibrate
from zcompile.comm.process_group import extend_timeouts, group_of
from zcompile.comm.routes import Routes
from zcompile.comm.topology import shard_groups, tp_ranks
from zcompile.logs import log_on_first_rank
from zcompile.optim.step import watch_optimizers
from zcompile.options import CHANGEABLE, Options, checked
from zcompile.parallel.experts import layers as expert_layers
from zcompile.parallel.sequence import model as sequence
from zcompile.planning.buckets import Buckets, choose_buckets
from zcompile.runtime import startup
from zcompile.runtime.context import Runtime
from zcompile.runtime.state import ModelState, Shard
from zcompile.sharding import apply, buffers, groups, hooks, shared, validate
from zcompile.sharding.module_state import model_of, module_state_of
from zcompile.sharding.summary import summary
from zcompile.tensor.subclass import ShardedTensor, wrap
from zcompile.transforms import activations, float8, param_dtype, selection

_Module = TypeVar("_Module", bound=nn.Module)

parallel.register_extensions()


@compiler.disable
def shard(model: _Module, **options: Any) -> _Module:
    """Shard `model` in place over the ranks, starting from the first rank's values, without compiling it.

    All ranks call this together. It starts a process group if there is none. Parameters keep their identity, so an
    optimizer may be built before or after.

    Args:
        model: Any module, on the CPU, on one GPU or on the meta device.
        **options: The options of the "zero3" backend. docs/usage.md has their values and defaults.
            Memory: `memory_budget`, `stage`, `offload`, `tile_tokens`, `tile_modules`.
            Long sequences: `activations`, `sequence_parallel`.
            Mixtures of experts: `experts`.
            Precision: `param_dtype`, `reduce_dtype`, `fp32_modules`, `quantize_weights`, `quantize_gradients`.
            Ranks: `mesh`, `secondary_shards`, `transport`, `timeout`, `leaf_modules`, `broadcast_buffers`.
            For a later `torch.compile`: `compiler`, `regions`.

    Returns:
        `model` itself.

    Raises:
        TypeError: `model` is not a module.
        ValueError: An option is unknown or invalid, or differs from what the model is already sharded with.
        ShardingError: A parameter cannot be sharded, or the model is inside DDP.
        RankMismatchError: The ranks passed different models or options.
        PeerError: A rank did not come within `timeout`.
    """
    return shard_on(None, model, options)


@compiler.disable
def shard_on(device: torch.device | None, model: _Module, options: dict[str, Any]) -> _Module:
    """Do as `shard` does, on `device`. A library passes the device that it has chosen for this rank, or else None."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"zcompile.shard takes a torch.nn.Module, not {type(model).__name__}.")
    root = compat.dynamo.unwrap_compiled(model)
    if state := model_of(root):
        _extend(state, root, options)
        return model
    parsed = _with_whole_mesh(Options.parse(options), root)
    float8.unwrap_weights(root)
    validate.check_model(root, parsed)
    selection.check_patterns(root, parsed)
    activations.check(root, parsed)
    group = startup.process_group(parsed)
    if parsed.sequence_parallel > 1:
        sequence.check(root, parsed, group.size())
    if parsed.experts == "exchange":
        expert_layers.check(root, len(shard_groups(parsed.mesh)[0]) if parsed.mesh else group.size(), group.size())
    device = device or startup.device_for(group, parsed, {param.device for param in root.parameters()})
    signature = [*parsed.describe(), f"device {device.type}", *apply.signature(root, "")]
    mesh_keepalive = _join_whole_mesh(parsed, device, signature)
    with startup.join(group, device, parsed, signature, wrap) as runtime, runtime.writing("shard", "sharding a model"):
        if "timeout" in options:  # Models on the same ranks share one timeout.
            runtime.client.set_timeout(parsed.timeout)
        if mesh_keepalive:
            runtime.comm.tp_rank = tp_ranks(parsed.mesh).index(dist.get_rank())
        with compat.tensors.plain_ops():
            state = _new_model(runtime, root, parsed, mesh_keepalive)
        apply.apply_all(state, root, "")
        buffers.prepare(state)
        if parsed.sequence_parallel > 1:
            sequence.install(state, root)
    extend_timeouts(parsed.timeout)
    param_dtype.install(root, parsed.param_dtype)
    runtime.budget.note_start()
    watch_optimizers()
    hooks.watch_registrations()
    if device.type != "meta":  # A dry run for `zcompile plan` shards many models, and trains none.
        log_on_first_rank(summary(root, state))
    return model


def _extend(model: ModelState, root: nn.Module, options: dict[str, Any]) -> None:
    """Shard what is new in `root`, which is part of a sharded model already, or wraps one."""
    model.options.require_same(options)
    model.options = dataclasses.replace(model.options, **{name: options[name] for name in CHANGEABLE & options.keys()})
    state = module_state_of(root)
    apply.adopt(model, root, state.name if state else "", wraps=not state)
    if not state and "param_dtype" in options:
        param_dtype.install(root, model.options.param_dtype)


def _with_whole_mesh(options: Options, root: nn.Module) -> Options:
    """Return the options with the root mesh that the model's DTensors belong to, if tensor parallelism has split it."""
    split: Any = next((param for param in root.parameters() if compat.distributed.is_dtensor(param)), None)
    if split is None or tp_ranks(options.mesh):
        return options
    return dataclasses.replace(
        options, **checked({"mesh": compat.distributed.root_mesh(options.mesh or split.device_mesh)})
    )


def _join_whole_mesh(options: Options, device: torch.device, signature: list[str]) -> Shard | None:
    """Under tensor parallelism, start a runtime over all ranks of the mesh, and return the shard that keeps it alive.

    That runtime serves the operations in which the whole mesh takes part. The weights are sharded in separate runtimes,
    one for each `tp` rank.
    """
    if options.mesh is None or len(tp_ranks(options.mesh)) < 2:
        return None
    group = group_of(tuple(sorted(options.mesh.mesh.flatten().tolist())))
    with (
        startup.join(group, device, Options(timeout=options.timeout), signature, wrap) as runtime,
        runtime.writing("mesh", "sharding a model"),
    ):
        return keepalive_shard(runtime)


def keepalive_shard(runtime: Runtime) -> Shard:
    """Make an empty shard that keeps the runtime alive, as a model's first shard.

    A runtime lasts for as long as any rank holds one of its shards.
    """
    compat.subclasses.wrap_torch_functions(ShardedTensor)
    return runtime.registry.new_shard("the model", torch.empty(0, device=runtime.comm.device), (0,), (1,))


def _new_model(runtime: Runtime, root: nn.Module, options: Options, mesh_keepalive: Shard | None) -> ModelState:
    comm = runtime.comm
    total = groups.wire_bytes(root, options)
    if not hasattr(comm, "hardware"):
        comm.hardware = calibrate.measure(comm, total)
    keepalive = keepalive_shard(runtime)
    routes = Routes(comm, options, {param.dtype for param in root.parameters()})
    model = ModelState(
        comm, options, Buckets(0, 0, 0, 0), keepalive, routes, shared.is_wanted(runtime, options), mesh_keepalive
    )
    limit = runtime.budget.limit_for([model])
    if limit is not None:  # The free memory differs by rank.
        limit = int(comm.exchange(torch.tensor([limit], device=comm.device), "the free memory", replicas=True).min())
    block = groups.block_bytes(root, options)
    model.buckets = choose_buckets(total, block, comm.hardware, limit, comm.dp_group.launches)
    return model
