"""This module implements `zcompile.load_checkpoint`."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zcompile import compat, compiler
from zcompile.checkpoint import names, optimizers, randomness
from zcompile.checkpoint.background import join
from zcompile.checkpoint.group import checkpoint_runtime, runtime_of_model
from zcompile.checkpoint.index import Checkpoint
from zcompile.checkpoint.opening import open_any
from zcompile.checkpoint.optimizers import Optimizers
from zcompile.errors import CheckpointError, some
from zcompile.interrupts import uninterrupted
from zcompile.sharding.contexts import sharded_weights
from zcompile.stores import places
from zcompile.stores.places import Place
from zcompile.tensor import packed
from zcompile.tensor.dcp import note_loaded
from zcompile.tensor.subclass import has_local_shard, is_wrapper_weight, shard_of, weight_of


@compiler.disable
def load_checkpoint(folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None) -> Any:
    """Load a checkpoint into `model`. All ranks call this together.

    The number of ranks may differ from the number that saved the checkpoint.

    Args:
        folder: One checkpoint, or a folder of them, of which the newest intact one is taken. It may be DeepSpeed's,
            and it may be an fsspec URL.
        model: A sharded model, or in a single process a plain one.
        optimizer: One optimizer or a list, as it was saved. Without it, only the model is loaded.

    Returns:
        The `extra` that was saved.

    Raises:
        FileNotFoundError: There is no checkpoint in `folder`.
        CheckpointError: On all ranks, if the checkpoint is damaged or does not suit the model. Nothing is changed then.
        RankMismatchError: Other ranks are doing something else.
    """
    return load(places.locate(folder), model, optimizer)


class _Opened:
    """An `_Opened` is this rank's view of a checkpoint that all ranks have checked."""

    def __init__(self, folder: Place, model: nn.Module) -> None:
        self._model = model
        self.runtime = runtime = runtime_of_model(model)
        self.group = group = join(checkpoint_runtime(model), "loading a checkpoint")
        self.state = names.stored_state(model)
        self.ties = names.ties(self.state)
        by_shard = runtime.comm if runtime and runtime is group.runtime else None
        self.checkpoint = open_any(group, folder, by_shard, self.ties)
        self._same_ranks = self.checkpoint.facts["ranks"] == group.world
        self.extra: Any = None
        self._random: Any = None

    def entry_for(self, key: str, anyway: bool = False) -> str:
        """Return the entry that this rank reads for `key`: its rank-local entry if any, or else the shared entry.

        If the number of ranks has changed since the save, rank-local entries are ignored unless `anyway` is set.
        """
        first = self.checkpoint.facts["ties"].get(key.removeprefix("model."))
        mine = f"rank{self.group.rank}.{f'model.{first}' if first else key}"
        return mine if (self._same_ranks or anyway) and mine in self.checkpoint.entries else key

    def read_small(self, own_extra: bool = True) -> None:
        self.extra = self.checkpoint.read(self.entry_for("extra") if own_extra else "extra")
        self._random = self.checkpoint.read(self.entry_for("random", anyway=True))

    def writing(self, tensors: Iterable[Tensor]) -> contextlib.AbstractContextManager[Any]:
        if self.runtime is None:
            return contextlib.nullcontext()
        return self.runtime.writing("load", "loading a checkpoint", map(shard_of, tensors))

    def fill(self, targets: dict[str, Tensor]) -> None:
        for value in targets.values():
            note_loaded(shard_of(value))
        self.checkpoint.fill(targets)

    def resume(self, trains: bool) -> None:
        """Restore the random generators, and also the plan if training continues on the same number of ranks.

        `trains` says whether training continues. The plan matters because it fixes the order in which gradients are
        summed.
        """
        facts = self.checkpoint.facts
        runtime = self.runtime
        if self.group.rank < facts["ranks"]:  # A new rank must not repeat another rank's random numbers.
            randomness.restore(self._random, runtime.comm.device if runtime else torch.device("cpu"))
        if runtime and self._same_ranks and trains:
            runtime.budget.restore(facts["plan"])
            for weight in () if facts.get("keeps_local") else sharded_weights(self._model):
                weight.model.grads.defers_all = bool(weight.model.grads.defers_all and weight.model.grads.was_read)


class Loaded(NamedTuple):
    """`Loaded` is a checkpoint's contents before they are applied. Call `resume` before training continues."""

    state_dict: dict[str, Any]
    optimizer_states: list[dict[str, Any]]
    optimizer_names: list[list[str]]  # For each optimizer, the name of each numbered parameter.
    extra: Any
    resume: Callable[[], None]


@compiler.disable
@uninterrupted
def read_state_dicts(folder: Place, model: nn.Module, with_optimizers: bool) -> Loaded:
    """Read a checkpoint into state dicts, for a framework whose hooks may edit them before it loads them.

    A weight that `model` also has is read into a new sharded tensor, and any other is read unsharded. Only quantized
    weights go straight into the model.
    """
    opened = _Opened(folder, model)
    checkpoint = opened.checkpoint
    state_dict = model.state_dict(keep_vars=True)  # Its `_metadata` carries the modules' versions.
    own_keys = {compat.dynamo.plain_key(key): key for key in state_dict}
    plain = {
        name for name, key in own_keys.items() if weight_of(state_dict[key]) and not packed.is_packed(state_dict[key])
    }
    values: dict[str, Any] = {}
    targets: dict[str, Tensor] = {}
    optimizer_states: list[dict[str, Any]] = []
    optimizer_names: list[list[str]] = []

    def read() -> None:
        opened.read_small(own_extra=False)  # As under DDP, all ranks get what the first rank's hooks have saved.
        keys = checkpoint.keys("model.")
        ties = checkpoint.facts["ties"]
        for key in (key for key in keys if key not in ties):
            entry = opened.entry_for(f"model.{key}")
            like = opened.state.get(key)
            stored = checkpoint.entries[entry]
            if like is None or not (has_local_shard(like) and stored.dtype and like.shape == tuple(stored.shape)):
                values[key] = checkpoint.read(entry)
            else:
                new = optimizers.empty_like(like, shard_of(like).layout, like.dtype) if key in plain else like
                values[key] = targets[entry] = new
        values.update({key: values[first] for key, first in ties.items()})
        for prefix in optimizers.saved_prefixes(checkpoint) if with_optimizers else ():
            optimizer_state, listed = optimizers.read_state_dict(prefix, model, checkpoint, opened.entry_for, targets)
            optimizer_states.append(optimizer_state)
            optimizer_names.append(listed)
        opened.fill(targets)

    in_place = [value for key, value in opened.state.items() if key not in plain and has_local_shard(value)]
    with opened.writing(in_place), compat.tensors.plain_ops():
        opened.group.each(read)
    for name, key in own_keys.items():
        weight = state_dict.pop(key)
        parts = [f"{name}.{part}" for part in packed.places(weight)] if is_wrapper_weight(weight) else []
        if name in values:
            state_dict[key] = values.pop(name)
        elif parts and all(values.pop(part, None) is opened.state[part] for part in parts):
            state_dict[key] = weight
    state_dict.update(values)
    return Loaded(
        state_dict, optimizer_states, optimizer_names, opened.extra, functools.partial(opened.resume, trains=True)
    )


@compiler.disable
@uninterrupted
def load(
    folder: Place, model: nn.Module, optimizer: Optimizers, strict: bool = True, skipped: tuple[str, ...] = ()
) -> Any:
    """Load a checkpoint. Unless `strict` is set, keys that only the model or only the checkpoint has are skipped.

    Keys that start with one of the `skipped` prefixes are always skipped.
    """
    given = list(optimizers.named(optimizer))
    opened = _Opened(folder, model)
    checkpoint = opened.checkpoint
    entry_for = opened.entry_for
    state = opened.state
    ties = opened.ties
    saved = [key for key in checkpoint.keys("model.") if not key.startswith(skipped)]
    expected = {key: value for key, value in state.items() if strict or f"model.{key}" in checkpoint.entries}
    expected = {key: value for key, value in expected.items() if not key.startswith(skipped)}
    ties = {key: first for key, first in ties.items() if key in expected and not first.startswith(skipped)}
    direct = {f"model.{key}": value for key, value in expected.items() if key not in ties and has_local_shard(value)}
    restorations: list[optimizers.Restoration] = []

    def prepare() -> None:
        _check_model(checkpoint, saved, expected, ties, entry_for, strict)
        restorations.extend(optimizers.Restoration(prefix, model, opt, checkpoint, entry_for) for prefix, opt in given)
        state.update(
            {key: checkpoint.read(entry_for(f"model.{key}")) for key in expected if not has_local_shard(expected[key])}
        )
        opened.read_small()

    def overwrite() -> None:
        targets = direct | {key: value for restoration in restorations for key, value in restoration.targets().items()}
        opened.fill(targets)

    def finish() -> None:
        """Call `load_state_dict`, so that the modules' hooks see a complete state dict.

        The sharded tensors are already filled, so this only copies them onto themselves.
        """
        keyed = model.state_dict(keep_vars=True)
        for key, value in keyed.items():
            name = compat.dynamo.plain_key(key)
            if name in state:
                keyed[key] = state[name]
            elif not weight_of(value):  # This is a wrapper weight of an unsharded model.
                keyed[key] = packed.with_parts(value, {part: state[f"{name}.{part}"] for part in packed.places(value)})
        model.load_state_dict(keyed)
        for restoration in restorations:
            restoration.apply()

    opened.group.each(prepare)
    with opened.writing(direct.values()):
        with compat.tensors.plain_ops():
            opened.group.each(overwrite)
        opened.group.each(finish)
    opened.resume(trains=bool(given))
    return opened.extra


def _check_model(
    checkpoint: Checkpoint, saved: list[str], state: dict[str, Any], ties: dict[str, str],
    entry_for: Callable[[str], str],
    strict: bool,
) -> None:  # fmt: skip
    tied = checkpoint.facts["ties"]
    faults = [f"it lacks {key}" for key in state if f"model.{key}" not in checkpoint.entries]
    faults += [f"the model has no {key}" for key in saved if strict and key not in state]
    for key in (key for key in saved if isinstance(state.get(key), Tensor)):
        stored = checkpoint.entries[entry_for(f"model.{key}")]
        if stored.dtype is None and has_local_shard(state[key]):
            faults.append(f"its {key} is not a dense tensor")
        elif state[key].is_meta:
            faults.append(f"{key} is on the meta device, so shard the model first")
        elif (
            stored.dtype
            and tuple(stored.shape) != state[key].shape
            and ".quant_state." not in key  # bitsandbytes stores its settings as text under this key.
            # An empty buffer may take its shape as it is loaded.
            and (state[key].numel() or has_local_shard(state[key]))
        ):
            faults.append(f"its {key} has shape {list(stored.shape)}, and the model's {list(state[key].shape)}")
    faults += [
        f"the model ties {a} to {b}, and it does not" for a, b in ties.items() if tied.get(a, a) != tied.get(b, b)
    ]
    faults += ["they have no key in common"] * bool(saved and not state and not strict)
    if faults:
        raise CheckpointError(f"{checkpoint.path} does not suit the model: {some(faults, between='; ')}.")
