"""An optimizer's state, keyed by its parameters' names in place of their positions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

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
    states = {names[number]: _flat(state) for number, state in packed["state"].items() if number in names}
    outline = {
        "class": type(optimizer).__name__,
        "param_groups": [group | {"params": list(own)} for group, own in zip(packed["param_groups"], groups)],
        "sharded": {
            name: {key: has_local_shard(value) for key, value in state.items()} for name, state in states.items()
        },
        "other_state": {key: value for key, value in packed["state"].items() if key not in names},
        "other": {key: value for key, value in packed.items() if key not in ("state", "param_groups")},
    }
    values = {_entry(prefix, name, key): value for name, state in states.items() for key, value in state.items()}
    return values | {f"{prefix}.outline": outline}


def _flat(state: dict[Any, Any]) -> dict[Any, Any]:
    """Low-bit state is a dict or a wrapper with sharded tensors inside. Each of its items gets a pair for a key."""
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
    """Of state that is to be sharded: it is like its parameter, or has an entry for each block of that."""
    if not (stored.dtype and has_local_shard(param)):
        return None
    if tuple(stored.shape) == param.shape:
        return shard_of(param).layout if param.ndim or was_sharded else None
    in_blocks = was_sharded and len(stored.shape) == 1 and not param.numel() % stored.shape[0]
    return shard_of(param).layout.in_blocks(param.numel() // stored.shape[0]) if in_blocks else None


class Restoration:
    """Checks that an optimizer suits the checkpoint, before anything changes."""

    def __init__(
        self, prefix: str, model: nn.Module, optimizer: Optimizer, checkpoint: Checkpoint, own: Callable[[str], str]
    ) -> None:
        if f"{prefix}.outline" not in checkpoint.entries:
            raise CheckpointError(f"{checkpoint.path} holds no {prefix}. Pass optimizer=None to load the model alone.")
        self._optimizer, self._checkpoint = optimizer, checkpoint
        self._groups = _group_names(model, optimizer)
        self._outline = outline = checkpoint.outline(own(f"{prefix}.outline"), optimizer, self._groups)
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
        self._sharded: dict[str, tuple[str, Any, Tensor, Layout]] = {}
        for name, keys in outline["sharded"].items():
            for key, was_sharded in keys.items():
                entry, param = own(_entry(prefix, name, key)), params[name]
                if layout := _layout_for(param, checkpoint.entries[entry], was_sharded):
                    self._sharded[entry] = (name, key, param, layout)
                else:
                    self._state[name][key] = checkpoint.read(entry)

    def targets(self) -> dict[str, Tensor]:
        """In a write phase: the sharded tensors to fill. Those that the optimizer has already are used again."""
        targets = {}
        for entry, (name, key, param, layout) in self._sharded.items():
            like, dtype = shard_of(param), self._checkpoint.entries[entry].dtype
            value = self._optimizer.state.get(param, {}).get(key)
            if not (has_local_shard(value) and (value.shape, value.dtype) == (param.shape, dtype)):
                rows = like.local.new_empty(layout.local_shape(like.comm.shard_rank), dtype=dtype)
                own = None if layout is like.layout else layout
                value = wrap_like(param, wrap(runtime_of(like).registry.state_like(like, rows, own)))
            self._state[name][key] = targets[entry] = value
        return targets

    def apply(self) -> None:
        numbers = {name: number for number, name in enumerate(name for group in self._groups for name in group)}
        groups = [
            saved | {"params": [numbers[name] for name in group]}
            for saved, group in zip(self._outline["param_groups"], self._groups)
        ]
        state = {
            numbers[name]: {key: value for key, value in values.items() if not isinstance(key, tuple)}
            for name, values in self._state.items()
        }
        state |= self._outline["other_state"]
        self._optimizer.load_state_dict(self._outline["other"] | {"state": state, "param_groups": groups})
        for name, param in (item for group in self._groups for item in group.items()):
            nested: dict[str, dict[str, Tensor]] = {}
            for key, value in self._state.get(name, {}).items():
                if isinstance(key, tuple):
                    nested.setdefault(key[0], {})[key[1]] = value.to(param.device)
            if nested:  # `load_state_dict` would have cast these, or copied them whole
                low_bit.restore(self._optimizer, param, nested)
