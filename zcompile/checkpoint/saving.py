"""This module implements `zcompile.save_checkpoint`."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from zcompile import compat, compiler, interrupts
from zcompile.checkpoint import background as backgrounds
from zcompile.checkpoint import library_keys, names, objects, optimizers, randomness, writing
from zcompile.checkpoint.group import CheckpointGroup, checkpoint_runtime, runtime_of_model
from zcompile.checkpoint.optimizers import Optimizers
from zcompile.checkpoint.state_dicts import StateDicts
from zcompile.checkpoint.writing import Entries
from zcompile.compat.storage import LocalPart
from zcompile.control.wire import raw_bytes
from zcompile.errors import CheckpointError, ShardingError
from zcompile.interrupts import uninterrupted
from zcompile.optim import unsharded
from zcompile.runtime.context import Runtime
from zcompile.sharding.contexts import sharded_weights
from zcompile.stores import places
from zcompile.stores.places import Place
from zcompile.tensor.dcp import is_first_copy, local_part
from zcompile.tensor.subclass import has_local_shard

_Saved = Path | str


@overload
def save_checkpoint(
    folder: places.Given, model: nn.Module, optimizer: Optimizers = None, extra: Any = None, *,
    keep: int | None = None, background: Literal[False] = False,
) -> _Saved: ...  # fmt: skip
@overload
def save_checkpoint(
    folder: places.Given, model: nn.Module, optimizer: Optimizers = None, extra: Any = None, *,
    keep: int | None = None, background: Literal[True],
) -> futures.Future[_Saved]: ...  # fmt: skip
@compiler.disable
def save_checkpoint(
    folder: places.Given, model: nn.Module, optimizer: Optimizers = None, extra: Any = None, *,
    keep: int | None = None, background: bool = False,
) -> _Saved | futures.Future[_Saved]:  # fmt: skip
    """Add a checkpoint to `folder`. All ranks call this together, and must share the folder.

    Args:
        folder: Where checkpoints are kept, each in a numbered folder of its own. It may be an fsspec URL.
        model: A sharded model.
        optimizer: One optimizer, or several in a list.
        extra: Anything else to store, such as the step and a scheduler's state dict.
        keep: How many of the newest checkpoints to leave. By default all stay.
        background: Return as soon as the state is copied to host memory, and write in a thread.

    Returns:
        The new checkpoint's `Path`, or its URL as a `str`. With `background`, a future of that.

    Raises:
        ValueError: `keep` is not a positive whole number.
        ShardingError: `model` is not sharded, or a signal handler has made this call in the middle of another.
        CheckpointError: On all ranks, if any could not write. Earlier checkpoints are untouched.
        RankMismatchError: Other ranks are doing something else.
    """
    if keep is not None and (type(keep) is not int or keep < 1):
        raise ValueError(f"keep must be a positive whole number or None, not {keep!r}.")
    return save(folder, model, optimizer, extra, keep, background)


@compiler.disable
@uninterrupted
def save(
    folder: places.Given | Place, model: nn.Module, optimizer: Optimizers, extra: Any, keep: int | None,
    background: bool = False, node_local: bool = False, edited: StateDicts | None = None,
    then: Callable[[Place], None] | None = None,
) -> _Saved | futures.Future[_Saved]:  # fmt: skip
    """Save a checkpoint, with the options that frameworks need.

    With `node_local`, hosts need not share `folder`. Such a save uses collectives, so it cannot run in the
    `background`. `edited` holds state dicts that a framework's hooks may have changed. If it is given, it is saved
    instead of the current state of the model and the optimizers. The first rank calls `then` with the finished
    checkpoint, as the last part of the save.
    """
    if interrupts.is_nested():
        raise ShardingError(
            "A checkpoint cannot be saved from a signal handler, which may interrupt a step or another save. "
            "Check zcompile.stop_requested() after each step, and save there."
        )
    place = places.locate(folder)
    place = place.absolute() if isinstance(place, Path) else place
    runtime = runtime_of_model(model)
    if runtime is None:
        raise ShardingError(f"{type(model).__name__} is not sharded. Call zcompile.shard on it first.")
    everyone = checkpoint_runtime(model) or runtime
    unsharded.check_before_saving(runtime)
    group = backgrounds.join(everyone, "saving a checkpoint")
    values: dict[str, Any] = {}
    facts: dict[str, Any] = {"ranks": group.world}

    def collect() -> None:
        names.require_filled(model)
        state = names.stored_state(model)
        facts.update(library_keys.export_facts(model, state), ties=names.ties(state), plan=runtime.budget.snapshot())
        facts["keeps_local"] = any(weight.model.grads.defers_all is not False for weight in sharded_weights(model))
        values.update({f"model.{key}": value for key, value in state.items() if key not in facts["ties"]})
        for prefix, each in optimizers.named(optimizer):
            values.update(optimizers.entries(prefix, model, each, each.state_dict()))

    group.each(collect)
    if edited is not None:
        values = edited.entries(group, values, facts)
    values.update(random=randomness.capture(runtime.comm.device), extra=extra)
    entries = _local_entries(group, everyone, values, background)

    def write(keeps_alive: object = model) -> _Saved:
        checkpoint = writing.write(group, place, entries, facts, keep, node_local)
        if then:
            group.first(lambda: then(checkpoint))
        return places.for_user(checkpoint)

    return backgrounds.start(everyone, write) if background else write()


def _local_entries(group: CheckpointGroup, runtime: Runtime, values: dict[str, Any], copy: bool) -> Entries:
    """Return the entries that this rank writes.

    Each rank writes its local shards, unless it is a replica of another rank. The first rank also writes every value
    that is not sharded. Another rank writes such a value, under the prefix `rank<N>.`, only if it differs from the
    first rank's. With `copy`, tensors are copied to the host, so that training can continue during the write.
    """
    entries: Entries = {}
    shared = [key for key, value in values.items() if not has_local_shard(value)]
    digests: list[int] = []

    def prepare() -> str:
        for key, value in values.items():
            if has_local_shard(value) and not is_first_copy(value):
                continue
            if compat.distributed.is_dtensor(value) and not has_local_shard(value):
                raise CheckpointError(
                    f"{key} is split but not sharded. Build the optimizer after sharding, or take a step."
                )
            dense = isinstance(value, Tensor) and value.layout == torch.strided and key != "extra"
            entry = entries[key] = local_part(value) if dense else objects.to_bytes(key, value)
            if isinstance(entry, LocalPart) and copy:
                entry.blocks.update({at: block.to("cpu", copy=True) for at, block in entry.blocks.items()})
        digests.extend(_digest(entries[key]) for key in shared)
        return hashlib.sha256(repr((list(values), shared)).encode()).hexdigest()

    if len(set(group.each(prepare))) > 1:
        raise CheckpointError("The ranks passed different models or optimizers to save_checkpoint.")
    with compat.tensors.plain_ops():
        firsts = runtime.comm.exchange(
            torch.tensor(digests, device=runtime.comm.device), "the digests of buffers", replicas=True
        )[0].tolist()
    for key, mine, first in zip(shared, digests, firsts) if group.rank else ():
        entry = entries.pop(key)
        if mine != first and values[key] is not None:
            entries[f"rank{group.rank}.{key}"] = entry
    return entries


def _digest(entry: LocalPart | bytes) -> int:
    data: Any = entry
    if isinstance(entry, LocalPart):
        (block,) = entry.blocks.values()
        host = block.to("cpu").contiguous()
        data = raw_bytes(host)
    return int.from_bytes(hashlib.sha256(data).digest()[:7], "big")
