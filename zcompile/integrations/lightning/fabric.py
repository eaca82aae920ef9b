"""This module holds the strategy for Lightning's Fabric."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning.fabric.strategies import DDPStrategy
from torch import nn
from torch.optim import Optimizer

from zcompile import compat
from zcompile.checkpoint.loading import load
from zcompile.errors import CheckpointError
from zcompile.integrations.lightning.shared import Sharder, empty, save
from zcompile.sharding.contexts import no_sync
from zcompile.sharding.module_state import model_of
from zcompile.stores.places import locate


class _SyncControl:
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> contextlib.AbstractContextManager[None]:
        return no_sync(module) if enabled else contextlib.nullcontext()


class ZCompileFabricStrategy(DDPStrategy):
    """This strategy shards and compiles in `fabric.setup`: `Fabric(strategy=ZCompileFabricStrategy())`.

    All ranks construct this strategy.

    Args:
        **options: As for `ZCompileStrategy`.

    Raises:
        ValueError: An option is unknown or invalid, or is one that Lightning decides.
    """

    def __init__(self, **options: Any) -> None:
        self._sharder = Sharder(options)
        super().__init__(**self._sharder.lightnings)
        self._backward_sync_control = _SyncControl()

    @contextlib.contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with self._sharder.building(self.root_device), empty(empty_init), self.precision.module_init_context():
            yield

    def module_to_device(self, module: nn.Module) -> None:
        """Do nothing, since sharding moves the module, a tensor at a time."""

    def setup_module(self, module: nn.Module) -> nn.Module:
        if next(module.parameters(), None) is None:
            return module.to(self.root_device)
        self._sharder.shard(module, self.root_device, self.precision.precision)
        return self._sharder.compiled(module.to(self.root_device))

    def save_checkpoint(
        self, path: str | Path, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        """Save a sharded checkpoint.

        With a `filter`, the first rank writes one file of unsharded tensors, as under DDP.
        """
        model, optimizers, rest = _sorted(state)
        if model is None or filter:
            return super().save_checkpoint(path, state, storage_options, filter)
        extra = self._convert_stateful_objects_in_state(rest, {})
        save(locate(self.broadcast(path)), model, optimizers, extra, storage_options)

    def load_checkpoint(
        self, path: str | Path, state: Any = None, strict: bool = True, **kwargs: Any
    ) -> dict[str, Any]:
        """Load a sharded checkpoint.

        If `path` is a single file, as other strategies write, each rank reads all of it.
        """
        if not (folder := locate(self.broadcast(path))).is_dir():
            return super().load_checkpoint(path, state, strict, **kwargs)
        model, optimizers, rest = _sorted(state if isinstance(state, Mapping) else {"model": state})
        if model is None:
            raise CheckpointError(f"{folder} is sharded. Pass a state that has a model from fabric.setup.")
        saved = load(folder, model, optimizers, strict) or {}
        if strict and (missing := [key for key in rest if key not in saved]):
            raise KeyError(f"{folder} has no {missing[0]!r}. To load the rest, pass strict=False.")
        for key in rest.keys() & saved.keys():
            if hasattr(rest[key], "load_state_dict"):
                rest[key].load_state_dict(saved.pop(key))
            else:
                state[key] = saved.pop(key)
        return saved


def _sorted(state: Mapping[str, Any]) -> tuple[nn.Module | None, list[Optimizer], dict[str, Any]]:
    """Split `state` into a model, its optimizers in the order of their keys, and the remaining entries.

    The model is the sharded module in `state`, a `ModuleDict` if there are several, or None if there is none.
    """
    modules = {
        key: compat.dynamo.unwrap_compiled(value)
        for key, value in state.items()
        if isinstance(value, nn.Module) and model_of(value)
    }
    params = {param for module in modules.values() for param in module.parameters()}
    optimizers = {
        key: value
        for key, value in sorted(state.items())
        if isinstance(value, Optimizer) and all(p in params for group in value.param_groups for p in group["params"])
    }
    model = nn.ModuleDict(modules) if len(modules) > 1 else next(iter(modules.values()), None)
    rest = {key: value for key, value in state.items() if key not in modules and key not in optimizers}
    return model, list(optimizers.values()), rest
