"""This module implements `zcompile.save_checkpoint`."""

from __future__ import annotations

import functools
import hashlib
import json
import multiprocessing.util
import os
import shutil
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from zcompile import compat, compiler, exiting
from zcompile.checkpoint import disks, index, library_keys, names, objects, optimizers, randomness
from zcompile.checkpoint import folder as folders
from zcompile.checkpoint.group import CheckpointGroup, checkpoint_runtime, runtime_of_model
from zcompile.checkpoint.optimizers import Optimizers
from zcompile.checkpoint.state_dicts import StateDicts
from zcompile.compat import storage
from zcompile.compat.storage import LocalPart
from zcompile.control import exit_status
from zcompile.control.ballots import Votes
from zcompile.control.wire import raw_bytes
from zcompile.errors import CheckpointError, ShardingError
from zcompile.interrupts import uninterrupted
from zcompile.logs import log
from zcompile.optim import unsharded
from zcompile.runtime.context import Runtime
from zcompile.sharding.contexts import sharded_weights
from zcompile.tensor.dcp import is_first_copy, local_part
from zcompile.tensor.subclass import has_local_shard

_FILE_BYTES = 2**30  # torch's writer keeps host copies of a file's device tensors until the file is complete.
_Entries = dict[str, LocalPart | bytes]
_Folder = str | os.PathLike[str]


class _Saving(futures.Future[Path]):
    """A `_Saving` is the future of a background save. It records in `seen` whether anyone has read its outcome."""

    seen = False

    def result(self, timeout: float | None = None) -> Path:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.seen = True
        return error


_running: weakref.WeakKeyDictionary[Runtime, _Saving] = weakref.WeakKeyDictionary()


@overload
def save_checkpoint(
    folder: _Folder, model: nn.Module, optimizer: Optimizers = None, extra: Any = None, *,
    keep: int | None = None, background: Literal[False] = False,
) -> Path: ...  # fmt: skip
@overload
def save_checkpoint(
    folder: _Folder, model: nn.Module, optimizer: Optimizers = None, extra: Any = None, *,
    keep: int | None = None, background: Literal[True],
) -> futures.Future[Path]: ...  # fmt: skip
@compiler.disable
def save_checkpoint(
    folder: _Folder, model: nn.Module, optimizer: Optimizers = None, extra: Any = None, *,
    keep: int | None = None, background: bool = False,
) -> Path | futures.Future[Path]:  # fmt: skip
    """Add a checkpoint to `folder`. All ranks call this together, and must share the folder.

    Args:
        folder: Where checkpoints are kept, each in a numbered folder of its own.
        model: A sharded model.
        optimizer: One optimizer, or several in a list.
        extra: Anything else to store, such as the step and a scheduler's state dict.
        keep: How many of the newest checkpoints to leave. By default all stay.
        background: Return as soon as the state is copied to host memory, and write in a thread.

    Returns:
        The new checkpoint's path; with `background`, a future of it.

    Raises:
        ValueError: `keep` is not a positive whole number.
        ShardingError: `model` is not sharded.
        CheckpointError: On all ranks, if any could not write. Earlier checkpoints are untouched.
        RankMismatchError: Other ranks are doing something else.
    """
    if keep is not None and (type(keep) is not int or keep < 1):
        raise ValueError(f"keep must be a positive whole number or None, not {keep!r}.")
    return save(folder, model, optimizer, extra, keep, background)


@compiler.disable
@uninterrupted
def save(
    folder: _Folder, model: nn.Module, optimizer: Optimizers, extra: Any, keep: int | None, background: bool = False,
    node_local: bool = False, edited: StateDicts | None = None,
) -> Path | futures.Future[Path]:  # fmt: skip
    """Save a checkpoint, with the options that frameworks need.

    With `node_local`, hosts need not share `folder`. Such a save uses collectives, so it cannot run in the
    `background`. `edited` holds state dicts that a framework's hooks may have changed. If it is given, it is saved
    instead of the current state of the model and the optimizers.
    """
    place = Path(folder).absolute()
    runtime = runtime_of_model(model)
    if runtime is None:
        raise ShardingError(f"{type(model).__name__} is not sharded. Call zcompile.shard on it first.")
    everyone = checkpoint_runtime(model) or runtime
    unsharded.check_before_saving(runtime)
    group = join(everyone, "saving a checkpoint")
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

    def write(keeps_alive: object = model) -> Path:
        return _write(group, place, entries, facts, keep, node_local)

    return _in_background(everyone, write) if background else write()


def join(runtime: Runtime | None, what: str) -> CheckpointGroup:
    """Wait for any background save, and then form a checkpoint group with the other ranks.

    If that save failed and no rank has seen its error, raise the error now.
    """
    last = _running.pop(runtime, None) if runtime else None
    if last is not None:
        futures.wait([last])
    group = CheckpointGroup(runtime, what, Votes.of(any={"error seen": last is None or last.seen}))
    if last is not None and (error := last.exception()) and not group.votes.any("error seen"):
        raise CheckpointError(f"The last save, in the background, did not finish. {error}") from error
    return group


def _local_entries(group: CheckpointGroup, runtime: Runtime, values: dict[str, Any], copy: bool) -> _Entries:
    """Return the entries that this rank writes.

    Each rank writes its local shards, unless it is a replica of another rank. The first rank also writes every value
    that is not sharded. Another rank writes such a value, under the prefix `rank<N>.`, only if it differs from the
    first rank's. With `copy`, tensors are copied to the host, so that training can continue during the write.
    """
    entries: _Entries = {}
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


def _write(
    group: CheckpointGroup, place: Path, entries: _Entries, facts: dict[str, Any], keep: int | None, node_local: bool
) -> Path:
    """Write `entries` into a temporary folder, commit that folder as a checkpoint, and return the checkpoint's path.

    Each rank writes its data files and a *receipt*, a JSON file that lists them. The first rank then merges the
    receipts into the index and the manifest. With `node_local`, the first rank of each disk does so.
    """
    unfinished = place / group.first(lambda: folders.begin(place))

    def write_own() -> None:
        unfinished.mkdir(parents=True, exist_ok=True)
        common = disks.take_common(entries) if node_local and not group.rank else {}
        stored = storage.write_file(unfinished, disks.COMMON, common) if common else {}
        for number, batch in enumerate(_batches(entries)):
            stored |= storage.write_file(unfinished, f"__{group.rank}_{number}_", batch)
        entries.clear()
        written = {chunk.file for entry in stored.values() for chunk in entry.chunks}
        receipt = {"entries": index.encode(stored), "files": {n: folders.describe(unfinished / n) for n in written}}
        folders.write(unfinished / f"{group.rank}.json", json.dumps(receipt).encode())

    def commit(number: int) -> str:
        receipts = [_take_receipt(unfinished, rank) for rank in range(group.world)]
        stored = index.decode(receipt["entries"] for receipt in receipts)
        stored |= {f"model.{key}": stored[f"model.{source}"] for key, source in facts["ties"].items()}
        folders.write(unfinished / folders.INDEX, json.dumps(facts | {"entries": index.encode(stored)}).encode())
        folders.write(unfinished / folders.METADATA, storage.pickled_metadata(stored))
        files = {name: folders.describe(unfinished / name) for name in (folders.INDEX, folders.METADATA)}
        files |= {name: file for receipt in receipts for name, file in receipt["files"].items()}
        return folders.commit(unfinished, files, number)

    try:
        group.each(write_own)
        leads, facts = disks.spread(group, unfinished, facts) if node_local else (not group.rank, facts)
        number = max(group.each(lambda: folders.next_number(place) if leads else 0))
        name = group.each(lambda: commit(number) if leads else None)[0]
    except CheckpointError:
        # The ranks race to remove the folder. The next save removes anything that is left.
        shutil.rmtree(unfinished, ignore_errors=True)
        raise
    finally:
        entries.clear()
    group.each(lambda: folders.prune(place, keep) if leads else None)
    return place / name


def _batches(entries: _Entries) -> Iterator[_Entries]:
    batch: _Entries = {}
    nbytes = 0
    for key, entry in entries.items():
        if isinstance(entry, bytes) or entry.blocks:
            batch[key] = entry
            nbytes += len(entry) if isinstance(entry, bytes) else sum(block.nbytes for block in entry.blocks.values())
        if nbytes >= _FILE_BYTES:
            yield batch
            batch = {}
            nbytes = 0
    if batch:
        yield batch


def _take_receipt(unfinished: Path, rank: int) -> Any:
    path = unfinished / f"{rank}.json"
    if not path.exists():
        raise CheckpointError(
            f"the first rank cannot see what rank {rank} wrote. All ranks must pass the same folder, "
            f"on a file system that they share, which {unfinished.parent} is not."
        )
    receipt = json.loads(path.read_bytes())
    path.unlink()
    return receipt


def _in_background(runtime: Runtime, write: Callable[[], Path]) -> _Saving:
    saving = _running[runtime] = _Saving()
    saving.set_running_or_notify_cancel()

    # A process that multiprocessing has forked skips `atexit` handlers, and runs only multiprocessing's finalizers.
    in_child = multiprocessing.util.Finalize(None, _end_child_if_unseen, [saving], exitpriority=-1)

    def run() -> None:
        try:
            saving.set_result(write())
            in_child.cancel()
        except Exception as error:
            log.error("A checkpoint was not saved. %s", error)
            saving.set_exception(error)
            exiting.at_exit(exiting.Stage.CHECK_SAVES, functools.partial(_fail_if_unseen, saving))

    # The thread is not a daemon, so the script waits for it at exit.
    threading.Thread(target=run, name="zcompile-save").start()
    return saving


def _fail_if_unseen(saving: _Saving) -> None:
    """Fail the process if nobody saw that the save failed.

    A job scheduler would take exit status 0 to mean that the checkpoint was saved.
    """
    if not saving.seen:
        exit_status.fail(f"The last save, in the background, did not finish. {saving.exception()}")


def _end_child_if_unseen(saving: _Saving) -> None:
    if multiprocessing.parent_process() and not saving.seen and (error := saving.exception()):
        exit_status.fail_now(f"The last save, in the background, did not finish. {error}")
