"""This module starts process groups for zcompile, extends their timeouts, and destroys them at exit."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from zcompile import compat, exiting
from zcompile.comm import launchers
from zcompile.comm.rendezvous import Rendezvous

_RENDEZVOUS_SECONDS = 600
_own: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


def broadcast_copy(tensor: torch.Tensor, device: torch.device, source: int, group: dist.ProcessGroup) -> torch.Tensor:
    """Broadcast `tensor` from `source`, a rank within `group`, and return a contiguous copy on `device`.

    The tensor is sent as bytes, so any dtype works.
    """
    value = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    if group.rank() == source:
        value.copy_(tensor)
    if value.numel():
        dist.broadcast(value.view(-1).view(torch.uint8), group=group, group_src=source)
    return value


def is_fake(group: dist.ProcessGroup) -> bool:
    return dist.get_backend(group) == "fake"


def start_process_group(backend: str | None = None, patience: float = 0, **arguments: Any) -> None:
    """Start the default process group.

    Its timeout is `arguments["timeout"]` if given, or else the longer of torch's default and `patience` seconds.
    """
    backend = backend or ("nccl" if torch.cuda.is_available() else "gloo")
    rank = arguments.pop("rank", -1)
    world = arguments.pop("world_size", -1)
    if world < 0:
        found, world = launchers.rank_and_world(needs_address=not arguments.get("init_method"))
        rank = found if rank < 0 else rank
    if backend == "nccl":
        torch.cuda.set_device(launchers.own_gpu())
    timeout = arguments.pop("timeout", None) or max(
        compat.distributed.default_timeout(backend), timedelta(seconds=patience)
    )
    if world == 1:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    elif os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and _uses_environment(arguments):
        # torchrun keeps its store when it restarts a job, and torch would read the dead ranks' addresses from it.
        agents_store, rank, world = next(dist.rendezvous("env://", rank, world, timeout=timeout))
        store = Rendezvous(tuple(range(world)), rank, timeout.total_seconds(), agents_store).store
        store.set_timeout(timeout)
        arguments |= {"store": store, "init_method": None}
        dist.init_process_group(backend, rank=rank, world_size=world, timeout=timeout, **arguments)
    else:
        dist.init_process_group(backend, rank=rank, world_size=world, timeout=timeout, **arguments)
    group = dist.group.WORLD
    assert group is not None
    _own.add(group)
    exiting.at_exit(exiting.Stage.DESTROY_GROUP, functools.partial(_destroy, group))


def _uses_environment(arguments: dict[str, Any]) -> bool:
    return arguments.get("init_method") in (None, "env://") and arguments.get("store") is None


def _destroy(group: dist.ProcessGroup) -> None:
    if hasattr(sys, "last_value"):
        abort()
    if dist.group.WORLD is group:
        dist.destroy_process_group()


def abort() -> None:
    """Abort the NCCL groups as a failed rank exits. Destroying one would wait for kernels that no peer will join."""
    if compat.distributed.nccl_groups():
        compat.distributed.abort_process_groups()


def extend_timeouts(seconds: float) -> None:
    """Lengthen the timeouts of the groups that zcompile started to at least `seconds`.

    Otherwise NCCL's watchdog could end a wait that the `timeout` option allows.
    """
    for group in list(_own):
        compat.distributed.extend_timeout(group, timedelta(seconds=seconds))


def group_of(ranks: tuple[int, ...]) -> dist.ProcessGroup:
    """Return a process group of the global `ranks`. Only those ranks need to call this."""
    world = dist.group.WORLD
    assert world is not None
    return world if len(ranks) == world.size() else private_group(ranks)


def private_group(ranks: tuple[int, ...], backend: str | None = None, purpose: str = "") -> dist.ProcessGroup:
    """Return a group that the user's collectives never run on. Each `purpose` gets a different group."""
    return _new_group(dist.group.WORLD, ranks, backend, purpose)


@functools.cache
def _new_group(world: dist.ProcessGroup, ranks: tuple[int, ...], backend: str | None, purpose: str) -> Any:
    if is_fake(world):
        return dist.new_group(list(ranks), use_local_synchronization=True)
    # torch names the group from a counter that can differ between ranks, and members with different names would wait
    # forever. So each member first makes dummy groups until its counter equals the largest.
    rendezvous = Rendezvous(ranks, ranks.index(dist.get_rank()), _RENDEZVOUS_SECONDS)
    number = rendezvous.reduce("groups", compat.distributed.group_number(), max)
    with _without_bound_device(world):
        while compat.distributed.group_number() < number:
            dist.new_group([dist.get_rank()], backend="gloo", use_local_synchronization=True)
        group = dist.new_group(
            list(ranks), compat.distributed.timeout_of(world), backend, use_local_synchronization=True
        )
    _own.add(group)
    return group


@contextlib.contextmanager
def _without_bound_device(world: dist.ProcessGroup) -> Iterator[None]:
    """Hide the default group's `device_id`.

    With a `device_id`, torch makes groups by `ncclCommSplit`, which all ranks must call.
    """
    device = world.bound_device_id
    world.bound_device_id = None
    try:
        yield
    finally:
        world.bound_device_id = device
