"""`zcompile.save_checkpoint`."""

from __future__ import annotations

import hashlib
import json
import logging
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

from zcompile import compat, compiler
from zcompile.checkpoint import folder as folders
from zcompile.checkpoint import index, names, objects, optimizers, randomness
from zcompile.checkpoint.group import Crew, crew_team, team_of
from zcompile.checkpoint.optimizers import Optimizers
from zcompile.compat import storage
from zcompile.compat.storage import Piece
from zcompile.control.wire import raw_bytes
from zcompile.errors import CheckpointError, ShardingError
from zcompile.runtime.context import Team
from zcompile.tensor.dcp import is_first_copy, piece_of
from zcompile.tensor.subclass import holds_rows

_log = logging.getLogger("zcompile")
_FILE_BYTES = 2**30  # torch's writer holds host copies of a file's device tensors until the file is done
_Entries = dict[str, Piece | bytes]
_Folder = str | os.PathLike[str]


class _Saving(futures.Future[Path]):
    """It knows whether anyone has looked at its outcome."""

    seen = False

    def result(self, timeout: float | None = None) -> Path:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error, self.seen = super().exception(timeout), True
        return error


_running: weakref.WeakKeyDictionary[Team, _Saving] = weakref.WeakKeyDictionary()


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
    """Add a checkpoint to `folder`, and return its path. All ranks call this together, and must share the folder.

    With `keep`, only that many of the newest remain. With `background`, this returns a future of the path as soon as
    the state is copied to host memory.
    """
    if keep is not None and (type(keep) is not int or keep < 1):
        raise ValueError(f"keep must be a positive whole number or None, not {keep!r}.")
    place, team = Path(folder).absolute(), team_of(model)
    if team is None:
        raise ShardingError(f"{type(model).__name__} is not sharded. Call zcompile.shard on it first.")
    everyone = crew_team(model) or team
    crew = join(everyone, "saving a checkpoint")
    values: dict[str, Any] = {}
    facts: dict[str, Any] = {"ranks": crew.world}

    def collect() -> None:
        names.require_filled(model)
        state = names.model_state(model)
        facts.update(names.export_facts(model, state), ties=names.ties(state), plan=team.budget.snapshot())
        values.update({f"model.{key}": value for key, value in state.items() if key not in facts["ties"]})
        for prefix, own in optimizers.named(optimizer):
            values.update(optimizers.entries(prefix, model, own))
        values.update(random=randomness.capture(team.device), extra=extra)

    crew.each(collect)
    entries = _own_entries(crew, everyone, values, background)

    def write(keeps_alive: object = model) -> Path:
        return _write(crew, place, entries, facts, keep)

    return _in_background(everyone, write) if background else write()


def join(team: Team | None, what: str) -> Crew:
    """Meet the other ranks once any background save is done. Raise its error, if nobody has seen that."""
    last = _running.pop(team, None) if team else None
    if last is not None:
        futures.wait([last])
    crew = Crew(team, what, flags=int(last is None or last.seen))
    if last is not None and not crew.flags and (error := last.exception()):
        raise CheckpointError(f"The last save, in the background, did not finish. {error}") from error
    return crew


def _own_entries(crew: Crew, team: Team, values: dict[str, Any], copy: bool) -> _Entries:
    """This rank's rows. Of everything else, the first rank stores its own, and each other rank what differs."""
    entries: _Entries = {}
    shared = [key for key, value in values.items() if not holds_rows(value)]
    digests: list[int] = []

    def prepare() -> str:
        for key, value in values.items():
            if holds_rows(value) and not is_first_copy(value):
                continue
            if compat.is_dtensor(value) and not holds_rows(value):
                raise CheckpointError(
                    f"{key} is split but not sharded. Build the optimizer after sharding, or take a step."
                )
            dense = isinstance(value, Tensor) and value.layout == torch.strided and key != "extra"
            entry = entries[key] = piece_of(value) if dense else objects.to_bytes(key, value)
            if isinstance(entry, Piece) and entry.data is not None and copy:
                entries[key] = entry._replace(data=entry.data.to("cpu", copy=True))
        digests.extend(_digest(entries[key]) for key in shared)
        return hashlib.sha256(repr((list(values), shared)).encode()).hexdigest()

    if len(set(crew.each(prepare))) > 1:
        raise CheckpointError("The ranks passed different models or optimizers to save_checkpoint.")
    with compat.plain_ops():
        firsts = team.exchange(torch.tensor(digests, device=team.device), "the digests of buffers", replicas=True)[
            0
        ].tolist()
    for key, mine, first in zip(shared, digests, firsts) if crew.rank else ():
        entry = entries.pop(key)
        if mine != first and values[key] is not None:
            entries[f"rank{crew.rank}.{key}"] = entry
    return entries


def _digest(entry: Piece | bytes) -> int:
    data: Any = entry
    if isinstance(entry, Piece) and entry.data is not None:
        host = entry.data.to("cpu").contiguous()
        data = raw_bytes(host)
    return int.from_bytes(hashlib.sha256(data).digest()[:7], "big")


def _write(crew: Crew, place: Path, entries: _Entries, facts: dict[str, Any], keep: int | None) -> Path:
    unfinished = place / crew.first(lambda: folders.begin(place))

    def write_own() -> None:
        unfinished.mkdir(parents=True, exist_ok=True)
        stored: dict[str, storage.Stored] = {}
        for number, batch in enumerate(_batches(entries)):
            stored |= storage.write_file(unfinished, f"__{crew.rank}_{number}_", batch)
        entries.clear()
        written = {chunk.file for entry in stored.values() for chunk in entry.chunks}
        receipt = {"entries": index.encode(stored), "files": {n: folders.describe(unfinished / n) for n in written}}
        folders.write(unfinished / f"{crew.rank}.json", json.dumps(receipt).encode())

    def commit() -> str:
        receipts = [_take_receipt(unfinished, rank) for rank in range(crew.world)]
        stored = index.decode(receipt["entries"] for receipt in receipts)
        stored |= {f"model.{key}": stored[f"model.{source}"] for key, source in facts["ties"].items()}
        folders.write(unfinished / folders.INDEX, json.dumps(facts | {"entries": index.encode(stored)}).encode())
        folders.write(unfinished / folders.METADATA, storage.pickled_metadata(stored))
        files = {name: folders.describe(unfinished / name) for name in (folders.INDEX, folders.METADATA)}
        return folders.commit(unfinished, files | {n: f for receipt in receipts for n, f in receipt["files"].items()})

    try:
        crew.each(write_own)
        name = crew.first(commit)
    except CheckpointError:
        shutil.rmtree(unfinished, ignore_errors=True)  # the ranks race for it; the next save removes any rest
        raise
    finally:
        entries.clear()
    crew.first(lambda: folders.prune(place, keep) if keep else None)
    return place / name


def _batches(entries: _Entries) -> Iterator[_Entries]:
    batch: _Entries = {}
    nbytes = 0
    for key, entry in entries.items():
        if isinstance(entry, bytes) or entry.data is not None:
            batch[key] = entry
            nbytes += len(entry) if isinstance(entry, bytes) else entry.data.nbytes  # type: ignore[union-attr]
        if nbytes >= _FILE_BYTES:
            yield batch
            batch, nbytes = {}, 0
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


def _in_background(team: Team, write: Callable[[], Path]) -> _Saving:
    saving = _running[team] = _Saving()
    saving.set_running_or_notify_cancel()

    def run() -> None:
        try:
            saving.set_result(write())
        except Exception as error:
            _log.error("A checkpoint was not saved. %s", error)
            saving.set_exception(error)

    threading.Thread(target=run, name="zcompile-save").start()  # no daemon, so the script's end waits for it
    return saving
