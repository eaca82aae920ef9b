"""This module saves and loads optimizer state, keyed by parameter names instead of positions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zcompile import compat
from zcompile.checkpoint.index import Checkpoint
from zcompile.comm.layout import Layout
from zcompile.compat.storage import Stored
from zcompile.errors import CheckpointError
from zcompile.optim import low_bit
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
        yield _prefix(number), optimizer


def _prefix(number: int) -> str:
    return f"optimizer{number or ''}"


def saved_prefixes(checkpoint: Checkpoint) -> Iterator[str]:
    prefixes = map(_prefix, itertools.count())
    return itertools.takewhile(lambda prefix: f"{prefix}.outline" in checkpoint.entries, prefixes)


def _group_names(model: nn.Module, optimizer: Optimizer) -> list[dict[str, Tensor]]:
    names: dict[Tensor, str] = {param: compat.dynamo.plain_key(name) for name, param in model.named_parameters()}
    if any(param not in names for group in optimizer.param_groups for param in group["params"]):
        raise CheckpointError(
            f"{type(optimizer).__name__} has a parameter that {type(model).__name__} does not, which would be lost. "
            "Pass a module that holds them all, such as a torch.nn.ModuleDict."
        )
    return [{names[param]: param for param in group["params"]} for group in optimizer.param_groups]


def entries(prefix: str, model: nn.Module, optimizer: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
    """Return the entries to save for `packed`, which is the optimizer's state dict."""
    groups = _group_names(model, optimizer)
    names = {n: name for group, keys in zip(packed["param_groups"], groups) for n, name in zip(group["params"], keys)}
    states = {names[number]: _flat(state) for number, state in packed["state"].items() if number in names}
    outline = {
        "class": type(optimizer).__name__,
        "param_groups": [group | {"params": list(keys)} for group, keys in zip(packed["param_groups"], groups)],
        "sharded": {
            name: {key: has_local_shard(value) for key, value in state.items()} for name, state in states.items()
        },
        "other_state": {key: value for key, value in packed["state"].items() if key not in names},
        "other": {key: value for key, value in packed.items() if key not in ("state", "param_groups")},
    }
    values = {_entry(prefix, name, key): value for name, state in states.items() for key, value in state.items()}
    return values | {f"{prefix}.outline": outline}


def _flat(state: dict[Any, Any]) -> dict[Any, Any]:
    """Flatten one parameter's state.

    A low-bit optimizer nests sharded tensors in a dict or a tensor subclass. Each item of such a value gets the key
    `(outer key, inner name)`.
    """
    flat: dict[Any, Any] = {}
    for key, value in state.items():
        wraps = hasattr(value, "__tensor_flatten__") and not has_local_shard(value)
        inner = {name: getattr(value, name) for name in value.__tensor_flatten__()[0]} if wraps else value
        nested = isinstance(inner, dict) and any(map(has_local_shard, inner.values()))
        flat |= {(key, name): item for name, item in inner.items()} if nested else {key: value}
    return flat


def _entry(prefix: str, name: str, key: Any) -> str:
    return f"{prefix}.state.{name}.{'.'.join(key) if isinstance(key, tuple) else key}"


def _layout_for(param: Tensor, stored: Stored, was_sharded: bool) -> Layout | None:
    """Return the layout to shard a state tensor by, or None if it stays unsharded.

    Sharded state has the shape of its parameter, or has one element for each quantization block of the parameter.
    """
    if not (stored.dtype and has_local_shard(param)):
        return None
    if tuple(stored.shape) == param.shape:
        return shard_of(param).layout if param.ndim or was_sharded else None
    in_blocks = was_sharded and len(stored.shape) == 1 and not param.numel() % stored.shape[0]
    return shard_of(param).layout.in_blocks(param.numel() // stored.shape[0]) if in_blocks else None


def empty_like(param: Tensor, layout: Layout, dtype: torch.dtype | None) -> Tensor:
    """Return a new sharded tensor on the device of `param`. The caller is in a write phase."""
    like = shard_of(param)
    local = like.local.new_empty(layout.local_shape(like.comm.shard_rank), dtype=dtype)
    custom = None if layout is like.layout else layout
    return wrap_like(param, wrap(runtime_of(like).registry.state_like(like, local, custom)))


def read_state_dict(
    prefix: str, model: nn.Module, checkpoint: Checkpoint, entry_for: Callable[[str], str], targets: dict[str, Tensor]
) -> tuple[dict[str, Any], list[str]]:
    """Return an optimizer's state dict in torch's form, and the name of each numbered parameter.

    The caller is in a write phase, and the optimizer need not exist yet. The sharded tensors are added to `targets` for
    the caller to fill. The state of a parameter that `model` lacks is read unsharded.
    """
    outline = checkpoint.read(entry_for(f"{prefix}.outline"))
    params = {compat.dynamo.plain_key(name): param for name, param in model.named_parameters()}
    listed = [name for group in outline["param_groups"] for name in group["params"]]
    numbers = {name: number for number, name in enumerate(listed)}
    state: dict[Any, dict[Any, Any]] = {}
    for name, keys in outline["sharded"].items():
        values = state[numbers[name]] = {}
        for key, was_sharded in keys.items():
            entry = entry_for(_entry(prefix, name, key))
            stored = checkpoint.entries[entry]
            if name in params and (layout := _layout_for(params[name], stored, was_sharded)):
                values[key] = targets[entry] = empty_like(params[name], layout, stored.dtype)
            else:
                values[key] = checkpoint.read(entry)
    groups = [group | {"params": [numbers[name] for name in group["params"]]} for group in outline["param_groups"]]
    return outline["other"] | {"state": state | outline["other_state"], "param_groups": groups}, listed


def in_own_order(
    state_dict: dict[str, Any], names: list[str], model: nn.Module, optimizer: Optimizer
) -> dict[str, Any]:
    """Renumber `state_dict` to match the order of the optimizer's parameters, since torch matches state by position.

    `names` has the name of each numbered parameter. A group is reordered only if it has the same parameters as when it
    was saved, and its saved numbers are still in ascending order.
    """
    numbers = {name: number for number, name in enumerate(names)}
    by_param = {param: numbers.get(compat.dynamo.plain_key(name)) for name, param in model.named_parameters()}
    groups = list(state_dict["param_groups"])
    for place, (saved, current) in enumerate(zip(groups, optimizer.param_groups)):
        order = [by_param.get(param) for param in current["params"]]
        if set(order) == set(saved["params"]) and saved["params"] == sorted(saved["params"]):
            groups[place] = saved | {"params": order}
    return state_dict | {"param_groups": groups}


def load_state_dict(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """Load `state_dict` into `optimizer`.

    The nested items of low-bit state are restored separately, because torch's loading would cast or unshard them.
    """
    numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
    state = dict(state_dict["state"])
    for number in state.keys() & numbers:
        state[number] = {key: value for key, value in state[number].items() if not isinstance(key, tuple)}
    optimizer.load_state_dict(state_dict | {"state": state})
    for number, param in zip(numbers, (param for group in optimizer.param_groups for param in group["params"])):
        nested: dict[str, dict[str, Tensor]] = {}
        for key, value in state_dict["state"].get(number, {}).items():
            if isinstance(key, tuple):
                nested.setdefault(key[0], {})[key[1]] = value.to(param.device)
        if nested:
            low_bit.restore(optimizer, param, nested)


def _regrouped(optimizer: Optimizer, groups: list[dict[str, Tensor]], saved: list[Any]) -> list[dict[str, Tensor]]:
    """Return the optimizer's parameters, grouped as in `saved` if the optimizer allows that, and else as in `groups`.

    The saved grouping is allowed if it differs only in parameters that the optimizer's `may_change_group` accepts.
    """
    params = {name: param for group in groups for name, param in group.items()}
    may_change = getattr(optimizer, "may_change_group", None)
    if may_change is None or params.keys() != {name for group in saved for name in group["params"]}:
        return groups

    def fixed(lists: list[Any]) -> list[set[str]]:
        return list(filter(None, ({name for name in names if not may_change(params[name])} for names in lists)))

    theirs = [group["params"] for group in saved]
    if list(map(set, theirs)) == list(map(set, groups)) or fixed(theirs) != fixed(groups):
        return groups
    return [{name: params[name] for name in names} for names in theirs]


class Restoration:
    """A `Restoration` loads one optimizer's state from a checkpoint.

    The constructor checks that the optimizer suits the checkpoint, and changes nothing. The caller then fills the
    tensors from `targets`, and calls `apply`.
    """

    def __init__(
        self,
        prefix: str,
        model: nn.Module,
        optimizer: Optimizer,
        checkpoint: Checkpoint,
        entry_for: Callable[[str], str],
    ) -> None:
        if f"{prefix}.outline" not in checkpoint.entries:
            raise CheckpointError(f"{checkpoint.path} holds no {prefix}. Pass optimizer=None to load the model alone.")
        self._optimizer = optimizer
        self._checkpoint = checkpoint
        self._groups = _group_names(model, optimizer)
        self._outline = outline = checkpoint.outline(entry_for(f"{prefix}.outline"), optimizer, self._groups)
        if outline["class"] != type(optimizer).__name__:
            raise CheckpointError(
                f"{checkpoint.path} holds the state of {outline['class']}, not {type(optimizer).__name__}."
            )
        self._groups = _regrouped(optimizer, self._groups, outline["param_groups"])
        saved = [set(group["params"]) for group in outline["param_groups"]]
        given = list(map(set, self._groups))
        if saved != given:
            odd = sorted(name for ours, theirs in zip(saved, given) for name in ours ^ theirs)
            cause = f"they differ in {odd[0]}" if odd else f"there were {len(saved)}, and are {len(given)}"
            raise CheckpointError(f"The optimizer's parameter groups are not those of {checkpoint.path}: {cause}.")
        params = {name: param for group in self._groups for name, param in group.items()}
        self._state: dict[str, dict[Any, Any]] = {
            name: dict.fromkeys(keys) for name, keys in outline["sharded"].items()
        }
        self._sharded: dict[str, tuple[str, Any, Tensor, Layout]] = {}
        for name, keys in outline["sharded"].items():
            for key, was_sharded in keys.items():
                entry = entry_for(_entry(prefix, name, key))
                param = params[name]
                if layout := _layout_for(param, checkpoint.entries[entry], was_sharded):
                    self._sharded[entry] = (name, key, param, layout)
                else:
                    self._state[name][key] = checkpoint.read(entry)

    def targets(self) -> dict[str, Tensor]:
        """Return the sharded tensors to fill, reusing those that the optimizer has. The caller is in a write phase."""
        targets = {}
        for entry, (name, key, param, layout) in self._sharded.items():
            dtype = self._checkpoint.entries[entry].dtype
            value = self._optimizer.state.get(param, {}).get(key)
            if not (has_local_shard(value) and (value.shape, value.dtype) == (param.shape, dtype)):
                value = empty_like(param, layout, dtype)
            self._state[name][key] = targets[entry] = value
        return targets

    def apply(self) -> None:
        numbers = {name: number for number, name in enumerate(name for group in self._groups for name in group)}
        groups = [
            saved | {"params": [numbers[name] for name in group]}
            for saved, group in zip(self._outline["param_groups"], self._groups)
        ]
        state = {numbers[name]: values for name, values in self._state.items()} | self._outline["other_state"]
        members = [list(group.values()) for group in self._groups]
        if list(map(set, members)) != [set(group["params"]) for group in self._optimizer.param_groups]:
            self._optimizer.param_groups = [{"params": params} for params in members]
        load_state_dict(self._optimizer, self._outline["other"] | {"state": state, "param_groups": groups})
