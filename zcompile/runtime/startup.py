"""This module starts a runtime on all ranks when a model is sharded, and closes it when the last shard is gone."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
import os
import secrets
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from zcompile import compat, exiting
from zcompile.comm import choice, launchers, streams
from zcompile.comm import process_group as process_groups
from zcompile.comm.communicator import Communicator
from zcompile.comm.process_group import is_fake
from zcompile.comm.rendezvous import Rendezvous
from zcompile.comm.topology import Groups, Topology, per_host, shard_groups, tp_ranks
from zcompile.control import exit_status
from zcompile.control.address import own_address
from zcompile.control.agreement import leave_any_pass
from zcompile.control.client import ControlClient
from zcompile.control.shard_server import ShardServer
from zcompile.control.wire import join_threads
from zcompile.errors import PeerError, RankMismatchError, ShardingError
from zcompile.logs import announce
from zcompile.options import Options
from zcompile.runtime.context import Runtime
from zcompile.runtime.state import Shard

_NO_COMPILED_AUTOGRAD = (
    "Compiled autograd is off while a model is sharded. zcompile still compiles each backward graph."
)
# There is one runtime for each set of ranks and device, so that all models' collectives fall into one order.
_runtimes_by_ranks: dict[tuple[tuple[int, ...], Groups, torch.device], Runtime] = {}
_joining = threading.Lock()
Wrap = Callable[[Shard], torch.Tensor]


def process_group(options: Options) -> dist.ProcessGroup:
    if not dist.is_initialized():
        process_groups.start_process_group(patience=options.timeout)
    mesh = options.mesh
    if mesh is not None and mesh.ndim == 1 and not tp_ranks(mesh):
        return mesh.get_group()
    return process_groups.group_of(tuple(sorted(sum(shard_groups(mesh), ())) if mesh else range(dist.get_world_size())))


def device_for(group: dist.ProcessGroup, options: Options, devices: set[torch.device]) -> torch.device:
    """Return the device for the shards, given the devices that the parameters are on."""
    if is_fake(group) and len(devices) == 1:
        return devices.pop()
    accelerators = {device for device in devices if device.type not in ("cpu", "meta")}
    if len(accelerators) > 1 or any(device.type != "cuda" for device in accelerators):
        listed = ", ".join(sorted(map(str, accelerators)))
        raise ShardingError(f"The model is on {listed}. It must be on the CPU or on one CUDA device to be sharded.")
    if accelerators:
        return accelerators.pop()
    on_cpu = options.mesh is not None and options.mesh.device_type == "cpu"
    if on_cpu or "nccl" not in dist.get_backend_config(group) or not torch.cuda.is_available():
        return torch.device("cpu")
    device = launchers.own_gpu()
    torch.cuda.set_device(device)
    return device


@contextlib.contextmanager
def join(
    group: dist.ProcessGroup, device: torch.device, options: Options, signature: list[str], wrap: Wrap
) -> Iterator[Runtime]:
    """Join the other ranks, check that they bring the same `signature`, and hold a runtime open for new shards."""
    if device.type == "cpu":  # Accelerate calls it "cpu:0", and all models on it must share one runtime.
        device = torch.device("cpu")
    leave_any_pass()
    compat.wrapper.pass_over_compiled_autograd(_excludes_compiled_autograd)
    if compat.wrapper.stop_compiled_autograd():
        announce(_NO_COMPILED_AUTOGRAD)
    fake = is_fake(group)  # On a fake group the other ranks do not exist, so there is nobody to wait for.
    members = (dist.get_rank(),) if fake else tuple(dist.get_process_group_ranks(group))
    rendezvous = Rendezvous(members, 0 if fake else group.rank(), options.timeout)
    groups: Groups = (tuple(range(group.size())),)
    if options.mesh is not None:
        groups = tuple(tuple(dist.get_group_rank(group, rank) for rank in row) for row in shard_groups(options.mesh))
    signature = [f"replicas {groups if len(groups) > 1 else 'none'}", *signature]
    key = (members, groups, device)
    host = f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}"  # Containers on different hosts may share a name.

    def combine(hellos: list[Any]) -> Any:
        digests, hosts, states = zip(*hellos * (group.size() if fake else 1))
        places = (per_host(groups, hosts), len(set(hosts)) == 1)
        return len(set(digests)) == 1, all(states), places, secrets.token_hex(16)

    with _joining:
        runtime = _runtimes_by_ranks.get(key)
        digest = hashlib.sha256(json.dumps(signature).encode()).hexdigest()
        running = runtime is not None and not runtime.client.failure and runtime.comm.group is group
        same, running, places, token = rendezvous.reduce("hello", [digest, host, running], combine)
        if not same:
            difference = rendezvous.reduce("signature", signature, functools.partial(_first_difference, members))
            raise RankMismatchError(difference)
        if runtime is None or not running:
            topology = Topology(groups, group.rank(), *places)
            runtime = _runtimes_by_ranks[key] = _build(group, device, rendezvous, topology, token, wrap)
        yield runtime


def _excludes_compiled_autograd() -> bool:
    """Say whether compiled autograd must stay off. It would trace collectives that depend on what other ranks do."""
    if _runtimes_by_ranks:
        announce(_NO_COMPILED_AUTOGRAD)
    return bool(_runtimes_by_ranks)


def _build(
    group: dist.ProcessGroup, device: torch.device, rendezvous: Rendezvous, topology: Topology, token: str, wrap: Wrap
) -> Runtime:
    key = (rendezvous.members, topology.groups, device)
    device_streams = streams.streams_for(device)
    if rendezvous.rank == 0:
        launchers.warn_of_few_cores(on_gpu=device.type == "cuda")
    server = ShardServer(device_streams)
    address = own_address(topology.one_host, on_gpu=device.type == "cuda")
    client = ControlClient(rendezvous.rank, rendezvous.members, server, address, token, rendezvous.timeout)
    rendezvous.publish(client.address)
    carrier = choice.transport_for(group, rendezvous.store, device, rendezvous.timeout)
    comm = Communicator(group, device, carrier, device_streams, topology, lambda: client.timeout, client.blame)
    runtime = Runtime(comm, client, server, wrap)

    closed = threading.Event()

    def close() -> None:
        if closed.is_set():  # The heartbeat may close the runtime while the script ends.
            return
        closed.set()
        exiting.tasks.pop(at_exit, None)
        if _runtimes_by_ranks.get(key) is runtime:
            del _runtimes_by_ranks[key]
        runtime.close()

    def on_beat() -> None:
        runtime.on_heartbeat()
        if not server.shards and _joining.acquire(blocking=False):
            try:
                if not server.shards:
                    close()
            finally:
                _joining.release()

    def at_exit() -> None:
        if closed.is_set():
            return
        error = getattr(sys, "last_value", None)
        if error is None:
            try:
                runtime.checks.finish()
            except ShardingError as late:
                exit_status.fail(late)
                error = late
        if error is None:
            with contextlib.suppress(PeerError):  # The client has then failed, which `leave` reports.
                runtime.agreement.end_pass()
            # If no shard is left, the first rank may simply have closed its runtime.
            failed = not client.leave() and bool(server.shards)
        else:
            failed = True
            rank = rendezvous.members[rendezvous.rank]
            client.abort(f"rank {rank} raised {type(error).__name__}: {str(error)[:200]}")
        if failed:
            process_groups.abort()
        with _joining:
            close()

    client.start(rendezvous.address_of, on_beat)
    exiting.at_exit(exiting.Stage.LEAVE_RANKS, at_exit)
    exiting.at_exit(exiting.Stage.JOIN_THREADS, join_threads)
    return runtime


def _first_difference(members: Sequence[int], signatures: list[list[str]]) -> str:
    lines = next(lines for lines in itertools.zip_longest(*signatures, fillvalue="nothing more") if len(set(lines)) > 1)
    other = next(index for index, line in enumerate(lines) if line != lines[0])
    return (
        "The ranks were given different models or options. The first difference: "
        f"rank {members[0]} has {lines[0]}, and rank {members[other]} has {lines[other]}."
    )
