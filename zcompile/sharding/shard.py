"""Shards a module in place, and keeps it sharded as it is extended."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.nn.parameter import is_lazy

from zcompile import compat, compiler
from zcompile.comm import calibrate, shared_memory
from zcompile.comm.layout import is_dense
from zcompile.comm.process_group import extend_timeouts, group_of
from zcompile.comm.routes import Routes
from zcompile.comm.shared_memory import Region
from zcompile.comm.topology import split_ranks
from zcompile.errors import ShardingError
from zcompile.optim.step import watch_optimizers
from zcompile.options import Options, checked
from zcompile.planning.buckets import Buckets, choose_buckets
from zcompile.runtime import meta_init, startup
from zcompile.runtime.context import Team
from zcompile.runtime.state import Model, Shard, Unit
from zcompile.sharding import groups
from zcompile.sharding.module_state import enrol, membership, model_of
from zcompile.tensor import checks
from zcompile.tensor.parameter import install, shard_from
from zcompile.tensor.subclass import ShardedTensor, shard_of, tensor_parallel, weight_of
from zcompile.transforms import precision, selection, tiled_loss, tiling

_Module = TypeVar("_Module", bound=nn.Module)
_REPLICATING = (nn.parallel.DistributedDataParallel, nn.DataParallel)


@compiler.disable
def shard(model: _Module, **options: Any) -> _Module:
    """Shard `model` in place over the ranks, starting from the first rank's values, and return it.

    All ranks call this together. Parameters keep their identity, so an optimizer may be built before or after.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"zcompile.shard takes a torch.nn.Module, not {type(model).__name__}.")
    root = compat.unwrap_compiled(model)
    if sharded := model_of(root):
        sharded.options.require_same(options)
        member = membership(root)
        _adopt(sharded, root, member.name if member else "", wraps=not member)
        if not member and "param_dtype" in options:
            precision.run_under_autocast(root, sharded.team.device.type, sharded.options.param_dtype)
        return model
    parsed = _with_whole_mesh(Options.parse(options), root)
    _check(root, parsed)
    selection.check_patterns(root, parsed)
    group = startup.process_group(parsed)
    device = startup.device_for(group, parsed, {param.device for param in root.parameters()})
    signature = [*parsed.describe(), f"device {device.type}", *_signature(root, "")]
    everyone = _join_whole_mesh(parsed, device, signature)
    with startup.join(group, device, parsed, signature) as team, team.writing("shard", "sharding a model"):
        if "timeout" in options:  # models on the same ranks share one
            team.link.set_timeout(parsed.timeout)
        sharded = _new_model(team, root, parsed)
        sharded.everyone = everyone
        team.part = split_ranks(parsed.mesh).index(dist.get_rank()) if everyone else team.part
        _shard_into(sharded, root, "")
    extend_timeouts(parsed.timeout)
    precision.run_under_autocast(root, device.type, parsed.param_dtype)
    team.budget.note_start()
    watch_optimizers()
    _watch_registrations()
    return model


def _with_whole_mesh(options: Options, root: nn.Module) -> Options:
    """A model that is split already says which mesh it is part of."""
    split: Any = next((param for param in root.parameters() if compat.is_dtensor(param)), None)
    if split is None or split_ranks(options.mesh):
        return options
    return dataclasses.replace(options, **checked({"mesh": compat.root_mesh(options.mesh or split.device_mesh)}))


def _join_whole_mesh(options: Options, device: torch.device, signature: list[str]) -> Shard | None:
    """Each part of a split model has a team of its own. One more, of all ranks, is for what they do together."""
    if options.mesh is None or len(split_ranks(options.mesh)) < 2:
        return None
    group = group_of(tuple(sorted(options.mesh.mesh.flatten().tolist())))
    with (
        startup.join(group, device, Options(timeout=options.timeout), signature) as team,
        team.writing("mesh", "sharding a model"),
    ):
        return _anchor(team)


def _anchor(team: Team) -> Shard:
    return team.new_shard("the model", torch.empty(0, device=team.device), (0,), (1,))


def _new_model(team: Team, root: nn.Module, options: Options) -> Model:
    total = groups.wire_bytes(root, options)
    with compat.plain_ops():
        team.machine = getattr(team, "machine", None) or calibrate.measure(team, total)
    anchor = _anchor(team)
    with compat.plain_ops():
        routes = Routes(team, options, {param.dtype for param in root.parameters()})
    model = Model(team, options, Buckets(0, 0, 0, 0), anchor, routes, shared_memory.is_wanted(team, options))
    limit = team.budget.limit_for([model])
    if limit is not None:  # what is free differs by rank
        limit = int(team.exchange(torch.tensor([limit], device=team.device), "the free memory", replicas=True).min())
    model.buckets = choose_buckets(
        total, groups.block_bytes(root, options), team.machine, limit, team.everyone.launches
    )
    return model


def _check(root: nn.Module, options: Options) -> None:
    """Refuse what cannot be sharded, before anything has changed."""
    if wrapper := next((module for module in root.modules() if isinstance(module, _REPLICATING)), None):
        raise _replicated(wrapper)
    spans = []
    for name, param in root.named_parameters():
        if isinstance(param, ShardedTensor) or weight_of(param):
            continue
        if compat.is_dtensor(param):
            tensor_parallel().check(name, param, split_ranks(options.mesh))
            continue
        if is_lazy(param):
            raise ShardingError(f"{name} has no shape yet. Run the model once before sharding it.")
        if compat.is_wrapper(param) or param.layout != torch.strided or param.is_quantized:
            raise ShardingError(
                f"{name} is a {type(param).__name__} ({param.layout}); only dense tensors can be sharded."
            )
        if param.numel() and is_dense(param) and not param.is_meta:
            spans.append((str(param.device), param.data_ptr(), param.data_ptr() + param.nbytes, name))
    spans.sort()
    for (device, _, end, name), (next_device, start, _, other) in itertools.pairwise(spans):
        if device == next_device and start < end:
            raise ShardingError(
                f"{name} and {other} are different parameters over the same memory, which sharding would part. "
                "To tie them, assign the same Parameter to both."
            )


def _replicated(wrapper: nn.Module) -> ShardingError:
    return ShardingError(
        f"A sharded model averages its own gradients, and cannot be inside {type(wrapper).__name__}. Drop that "
        "wrapper. If a library added it, use zcompile.integrations.transformers.Trainer (or its TrainerMixin), or "
        "zcompile.integrations.accelerate.Accelerator."
    )


def _new_parameters(root: nn.Module, prefix: str) -> dict[str, nn.Parameter]:
    return {name: p for name, p in root.named_parameters(prefix) if not weight_of(p) and not is_lazy(p)}


def _new_buffers(root: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module, str]]:
    for name, module in root.named_modules(prefix=prefix):
        for key, buffer in compat.own_buffers(module).items():
            if buffer is not None and not membership(module) and not is_lazy(buffer):
                yield f"{name}.{key}".lstrip("."), module, key


def _signature(root: nn.Module, prefix: str) -> list[str]:
    params = _new_parameters(root, prefix).items()
    buffers = ((name, compat.own_buffers(module)[key]) for name, module, key in _new_buffers(root, prefix))
    return [
        f"{kind} {name} {tensor.dtype}{list(tensor.shape)}"
        for kind, tensors in (("parameter", params), ("buffer", buffers))
        for name, tensor in tensors
    ]


def _shard_into(model: Model, root: nn.Module, prefix: str) -> None:
    """One tensor at a time, so that the device never holds more than one whole."""
    assigned = groups.assign_units(root, prefix, model.options, model.buckets.nbytes)
    params = _new_parameters(root, prefix)
    _agree_with_other_parts(model, root, prefix)
    split = {name: param for name, param in params.items() if compat.is_dtensor(param)}
    params |= {name: tensor_parallel().local_parameter(param) for name, param in split.items()}
    assigned |= {params[name]: assigned[param] for name, param in split.items()}
    homes = shared_memory.regions(model, list(params.values()))
    buffers = [(name, module, key, compat.own_buffers(module)[key]) for name, module, key in _new_buffers(root, prefix)]
    blank = _without_values(model.team, [*params.values(), *(buffer for *_, buffer in buffers)])
    for name, param in params.items():
        _shard_parameter(model, assigned[param], name, param, param in blank, homes.get(param))
    for name, param in split.items():
        tensor_parallel().adopt(param, params[name])
    moved: dict[Tensor, Tensor] = {}
    for name, module, key, buffer in buffers:
        if buffer not in moved:
            moved[buffer] = _move_buffer(model.team, buffer, buffer in blank)
        compat.own_buffers(module)[key] = moved[buffer]
        if buffer in blank:
            model.blanks.append(meta_init.BlankBuffer(name, weakref.ref(module), key))
    for module in selection.tiled(root, model.options, prefix):
        tile = tiled_loss.install if tiled_loss.is_language_model(module) else tiling.install
        if not membership(module) and model.options.tile_tokens:
            tile(module, model.options.tile_tokens)
    precision.keep_in_fp32(root, prefix, model.options, model.team.device.type)
    enrol(model, root, prefix)


def _agree_with_other_parts(model: Model, root: nn.Module, prefix: str) -> None:
    """What tensor parallelism has left whole starts from the first part's values."""
    if len(ranks := split_ranks(model.options.mesh)) < 2:
        return
    buffers = (compat.own_buffers(module)[key] for _, module, key in _new_buffers(root, prefix))
    for tensor in (*_new_parameters(root, prefix).values(), *buffers):
        if not compat.is_wrapper(tensor) and tensor.numel() and not tensor.is_meta:
            with compat.plain_ops():
                value = tensor.to(model.team.device, copy=True, memory_format=torch.contiguous_format)
                dist.broadcast(value.view(-1).view(torch.uint8), ranks[0], group_of(tuple(ranks)))
                tensor.copy_(value)


def _without_values(team: Team, tensors: list[Tensor]) -> set[Tensor]:
    """Those that the first rank has on the meta device. In a rehearsal, all stay there."""
    if team.device.type == "meta":
        return set()
    mine = sum(1 << bit for bit, tensor in enumerate(tensors) if tensor.is_meta and not team.link.rank)
    flags = team.meet("meta", "sharding a model", flags=mine).flags
    return {tensor for bit, tensor in enumerate(tensors) if flags >> bit & 1}


def _move_buffer(team: Team, buffer: Tensor, blank: bool) -> Tensor:
    with compat.plain_ops():
        if blank:
            return meta_init.mark(torch.empty_like(buffer, device=team.device))
        value = _from_first_rank(team, buffer)
        in_place = buffer.device == value.device and is_dense(buffer) and not buffer.is_inference()
        return buffer.copy_(value) if in_place else value


def _shard_parameter(
    model: Model, unit: Unit, name: str, param: Tensor, blank: bool, home: Region | None = None
) -> None:
    team, grad = model.team, compat.engine_grad(param)
    source = shard_of(param).weight if isinstance(param, ShardedTensor) else None
    with compat.plain_ops():
        value = torch.empty_like(param, device="meta") if blank else _from_first_rank(team, param)
        install(param, model, unit, shard_from(team, name, value, param, home, model.offloads))
        weight = weight_of(param)
        assert weight is not None
        if blank:
            model.blanks.append(meta_init.BlankWeight(name, weakref.ref(weight)))
        checks.note_alias(weight, source)
        if grad is not None:
            team.inbox.send([weight], [grad.detach().to_dense().to(team.device)], together=False)


def _from_first_rank(team: Team, tensor: Tensor) -> Tensor:
    whole = tensor.full_tensor() if isinstance(tensor, ShardedTensor) else tensor.detach()
    if len(team.link.names) == 1 or whole.layout != torch.strided:
        return whole.to(team.device)
    value = torch.empty(whole.shape, dtype=whole.dtype, device=team.device)
    if not team.link.rank:
        value.copy_(whole)
    if value.numel():
        dist.broadcast(value.view(-1).view(torch.uint8), group=team.group, group_src=0)
    return value


def _adopt(model: Model, root: nn.Module, prefix: str, wraps: bool = False) -> None:
    """Shard what has been added to a sharded model. If `root` `wraps` it, its buffers follow too."""
    signature = _signature(root, prefix)
    if not (signature if wraps else _new_parameters(root, prefix)):
        return enrol(model, root, prefix)
    with model.team.writing(("add", signature), f"adding {signature[0]}", new=True):
        _shard_into(model, root, prefix)


@functools.cache
def _watch_registrations() -> None:
    def on_module(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if compiler.is_compiling() or child is None:
            return
        if isinstance(parent, _REPLICATING) and any(map(weight_of, child.parameters())):
            raise _replicated(parent)
        if member := membership(parent):
            _adopt(member.model, child, f"{member.name}.{name}".lstrip("."))

    def on_parameter(module: nn.Module, name: str, param: nn.Parameter) -> None:
        if compiler.is_compiling() or not (member := membership(module)):
            return
        if not weight_of(param) and not is_lazy(param):
            name = f"{member.name}.{name}".lstrip(".")
            if compat.is_dtensor(param):
                raise ShardingError(f"{name} cannot be split once it is sharded. Call parallelize_module first.")
            what = f"adding parameter {name} {param.dtype}{list(param.shape)}"
            with member.model.team.writing(what, what, new=True):
                _shard_parameter(member.model, Unit(), name, param, bool(_without_values(member.model.team, [param])))

    register_module_module_registration_hook(on_module)
    register_module_parameter_registration_hook(on_parameter)
