"""`zcompile.load_checkpoint`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from zcompile import compat, compiler
from zcompile.checkpoint import names, optimizers, randomness
from zcompile.checkpoint.group import checkpoint_runtime, runtime_of_model
from zcompile.checkpoint.index import Checkpoint
from zcompile.checkpoint.opening import open_any
from zcompile.checkpoint.optimizers import Optimizers
from zcompile.checkpoint.saving import join
from zcompile.errors import CheckpointError, some
from zcompile.sharding.contexts import sharded_weights
from zcompile.tensor import packed
from zcompile.tensor.dcp import note_loaded
from zcompile.tensor.subclass import has_local_shard, shard_of, weight_of


@compiler.disable
def load_checkpoint(folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None) -> Any:
    """Load a checkpoint into `model`. All ranks call this together, and need not be as many as saved it.

    Args:
        folder: One checkpoint, or a folder of them, of which the newest whole one is taken. It may be DeepSpeed's.
        model: A sharded model, or in a single process a plain one.
        optimizer: One optimizer or a list, as it was saved. Without it, only the model is loaded.

    Returns:
        The `extra` that was saved.

    Raises:
        FileNotFoundError: There is no checkpoint in `folder`.
        CheckpointError: On all ranks, if it is damaged or does not suit the model. Nothing is changed then.
        RankMismatchError: Other ranks are doing something else.
    """
    return load(Path(folder), model, optimizer)


@compiler.disable
def load(folder: Path, model: nn.Module, optimizer: Optimizers, strict: bool = True) -> Any:
    """Unless it is `strict`, keys that only the model or only the checkpoint has are passed over."""
    runtime, given = runtime_of_model(model), list(optimizers.named(optimizer))
    group = join(checkpoint_runtime(model), "loading a checkpoint")
    state = names.stored_state(model)
    ties = names.ties(state)
    checkpoint = open_any(group, folder, runtime.comm if runtime and runtime is group.runtime else None, ties)
    same_ranks = checkpoint.facts["ranks"] == group.world

    def own(key: str, anyway: bool = False) -> str:
        first = checkpoint.facts["ties"].get(key.removeprefix("model."))
        mine = f"rank{group.rank}.{f'model.{first}' if first else key}"
        return mine if (same_ranks or anyway) and mine in checkpoint.entries else key

    held = {key: value for key, value in state.items() if strict or f"model.{key}" in checkpoint.entries}
    direct = {f"model.{key}": value for key, value in held.items() if key not in ties and has_local_shard(value)}
    restorations: list[optimizers.Restoration] = []
    small: dict[str, Any] = {}

    def prepare() -> None:
        _check_model(checkpoint, held, {a: b for a, b in ties.items() if a in held}, own, strict)
        restorations.extend(optimizers.Restoration(prefix, model, opt, checkpoint, own) for prefix, opt in given)
        state.update({key: checkpoint.read(own(f"model.{key}")) for key in held if not has_local_shard(held[key])})
        small.update(extra=checkpoint.read(own("extra")), random=checkpoint.read(own("random", anyway=True)))

    def overwrite() -> None:
        targets = direct | {key: value for restoration in restorations for key, value in restoration.targets().items()}
        for value in targets.values():
            note_loaded(shard_of(value))
        checkpoint.fill(targets)

    def finish() -> None:
        """Each sharded tensor is copied onto itself, and the modules' own hooks see a whole state dict."""
        keyed = model.state_dict(keep_vars=True)
        for key, value in keyed.items():
            name = compat.plain_key(key)
            if name in state:
                keyed[key] = state[name]
            elif not weight_of(value):  # a wrapper weight of a plain model
                keyed[key] = packed.with_parts(value, {part: state[f"{name}.{part}"] for part in packed.places(value)})
        model.load_state_dict(keyed)
        for restoration in restorations:
            restoration.apply()

    group.each(prepare)
    shards = map(shard_of, direct.values())
    with runtime.writing("load", "loading a checkpoint", shards) if runtime else contextlib.nullcontext():
        with compat.plain_ops():
            group.each(overwrite)
        group.each(finish)
    if group.rank < checkpoint.facts["ranks"]:  # a new rank must not draw another's numbers
        randomness.restore(small["random"], runtime.comm.device if runtime else torch.device("cpu"))
    if runtime and same_ranks and given:
        runtime.budget.restore(checkpoint.facts["plan"])
        if not checkpoint.facts.get("keeps_local"):  # like the plan, it decides the order in which gradients add up
            for weight in sharded_weights(model):
                weight.model.keeps_local = bool(weight.model.keeps_local and weight.model.reads_local)
    return small["extra"]


def _check_model(
    checkpoint: Checkpoint, state: dict[str, Any], ties: dict[str, str], own: Callable[[str], str], strict: bool
) -> None:
    saved, tied = checkpoint.keys("model."), checkpoint.facts["ties"]
    faults = [f"it lacks {key}" for key in state if f"model.{key}" not in checkpoint.entries]
    faults += [f"the model has no {key}" for key in saved if strict and key not in state]
    for key in (key for key in saved if isinstance(state.get(key), Tensor)):
        stored = checkpoint.entries[own(f"model.{key}")]
        if stored.dtype is None and has_local_shard(state[key]):
            faults.append(f"its {key} is not a dense tensor")
        elif state[key].is_meta:
            faults.append(f"{key} is on the meta device, so shard the model first")
        elif (
            stored.dtype
            and tuple(stored.shape) != state[key].shape
            and ".quant_state." not in key  # bitsandbytes' settings, as text
            and (state[key].numel() or has_local_shard(state[key]))
        ):
            # An empty buffer may take its shape as it is loaded.
            faults.append(f"its {key} has shape {list(stored.shape)}, and the model's {list(state[key].shape)}")
    faults += [
        f"the model ties {a} to {b}, and it does not" for a, b in ties.items() if tied.get(a, a) != tied.get(b, b)
    ]
    faults += ["they have no key in common"] * bool(saved and not state and not strict)
    if faults:
        raise CheckpointError(f"{checkpoint.path} does not suit the model: {some(faults, between='; ')}.")
