"""An optimizer's state, keyed by its parameters' names in place of their positions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zcompile import compat
from zcompile.checkpoint.index import Checkpoint
from zcompile.errors import CheckpointError
from zcompile.runtime.context import runtime_of
from zcompile.tensor.extension import wrap_like
from zcompile.tensor.subclass import has_local_shard, shard_of, wrap

Optimizers = Optimizer | Sequence[Optimizer] | None


def named(optimizers: Optimizers) -> Iterator[tuple[str, Optimizer]]:
    listed = [] if optimizers is None else optimizers if isinstance(optimizers, list | tuple) else [optimizers]
    for number, optimizer in enumerate(listed):
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"optimizer takes a torch.optim.Optimizer or a list of them, not {type(optimizer).__name__}."
            )
        yield f"optimizer{number or ''}", optimizer


def _group_names(model: nn.Module, optimizer: Optimizer) -> list[dict[str, Tensor]]:
    names: dict[Tensor, str] = {param: compat.plain_key(name) for name, param in model.named_parameters()}
    if any(param not in names for group in optimizer.param_groups for param in group["params"]):
        raise CheckpointError(
            f"{type(optimizer).__name__} has a parameter that {type(model).__name__} does not, which would be lost. "
            "Pass a module that holds them all, such as a torch.nn.ModuleDict."
        )
    return [{names[param]: param for param in group["params"]} for group in optimizer.param_groups]


def entries(prefix: str, model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    groups, packed = _group_names(model, optimizer), optimizer.state_dict()
    names = {n: name for group, own in zip(packed["param_groups"], groups) for n, name in zip(group["params"], own)}
    states = {names[number]: state for number, state in packed["state"].items() if number in names}
    outline = {
        "class": type(optimizer).__name__,
        "param_groups": [group | {"params": list(own)} for group, own in zip(packed["param_groups"], groups)],
        "sharded": {
            name: {key: has_local_shard(value) for key, value in state.items()} for name, state in states.items()
        },
        "other_state": {key: value for key, value in packed["state"].items() if key not in names},
        "other": {key: value for key, value in packed.items() if key not in ("state", "param_groups")},
    }
    values = {f"{prefix}.state.{name}.{key}": value for name, state in states.items() for key, value in state.items()}
    return values | {f"{prefix}.outline": outline}


class Restoration:
    """Checks that an optimizer suits the checkpoint, before anything changes."""

    def __init__(
        self, prefix: str, model: nn.Module, optimizer: Optimizer, checkpoint: Checkpoint, own: Callable[[str], str]
    ) -> None:
        if f"{prefix}.outline" not in checkpoint.entries:
            raise CheckpointError(f"{checkpoint.path} holds no {prefix}. Pass optimizer=None to load the model alone.")
        self._optimizer, self._checkpoint = optimizer, checkpoint
        self._outline = outline = checkpoint.read(own(f"{prefix}.outline"))
        self._groups = _group_names(model, optimizer)
        if outline["class"] != type(optimizer).__name__:
            raise CheckpointError(
                f"{checkpoint.path} holds the state of {outline['class']}, not {type(optimizer).__name__}."
            )
        saved, given = [set(group["params"]) for group in outline["param_groups"]], list(map(set, self._groups))
        if saved != given:
            odd = sorted(name for ours, theirs in zip(saved, given) for name in ours ^ theirs)
            cause = f"they differ in {odd[0]}" if odd else f"there were {len(saved)}, and are {len(given)}"
            raise CheckpointError(f"The optimizer's parameter groups are not those of {checkpoint.path}: {cause}.")
        params = {name: param for group in self._groups for name, param in group.items()}
        self._state: dict[str, dict[Any, Any]] = {
            name: dict.fromkeys(keys) for name, keys in outline["sharded"].items()
        }
        self._sharded: dict[str, tuple[str, Any, Tensor]] = {}
        for name, keys in outline["sharded"].items():
            for key, was_sharded in keys.items():
                entry, param = own(f"{prefix}.state.{name}.{key}"), params[name]
                stored = checkpoint.entries[entry]
                alike = stored.dtype and tuple(stored.shape) == param.shape and (param.ndim or was_sharded)
                if alike and has_local_shard(param):
                    self._sharded[entry] = (name, key, param)
                else:
                    self._state[name][key] = checkpoint.read(entry)

    def targets(self) -> dict[str, Tensor]:
        """In a write phase: the sharded tensors to fill. Those that the optimizer has already are used again."""
        targets = {}
        for entry, (name, key, param) in self._sharded.items():
            like, dtype = shard_of(param), self._checkpoint.entries[entry].dtype
            value = self._optimizer.state.get(param, {}).get(key)
            if not (has_local_shard(value) and (value.shape, value.dtype) == (param.shape, dtype)):
                value = wrap(runtime_of(like).registry.state_like(like, torch.empty_like(like.local, dtype=dtype)))
                value = wrap_like(param, value)
            self._state[name][key] = targets[entry] = value
        return targets

    def apply(self) -> None:
        numbers = {name: number for number, name in enumerate(name for group in self._groups for name in group)}
        groups = [
            saved | {"params": [numbers[name] for name in group]}
            for saved, group in zip(self._outline["param_groups"], self._groups)
        ]
        state = {numbers[name]: values for name, values in self._state.items()} | self._outline["other_state"]
        self._optimizer.load_state_dict(self._outline["other"] | {"state": state, "param_groups": groups})
