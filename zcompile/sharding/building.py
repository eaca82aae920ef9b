"""This module shards parameters while a model is being built, so that no rank ever holds all of them unsharded.

Such a parameter is *unclaimed*: it is sharded, but belongs to no sharded model yet. `zcompile.shard` later claims it
without moving its values between ranks.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from zcompile import compat
from zcompile.comm.layout import is_dense
from zcompile.options import Options
from zcompile.runtime import startup
from zcompile.sharding.broadcast import from_first_rank
from zcompile.sharding.shard import keepalive_shard
from zcompile.tensor.gradient import take_gradients
from zcompile.tensor.making import shard_from
from zcompile.tensor.subclass import wrap


class Builder:
    """This class shards the parameters of modules as they are built.

    All ranks make a builder together, and then build the same modules in the same order. The callback `note` is called
    with each parameter, including parameters that are left for `zcompile.shard`.
    """

    def __init__(
        self, options: Options, dtype: torch.dtype | None = None, on_host: bool = False,
        note: Callable[[Tensor], None] = lambda _: None, device: torch.device | None = None,
    ) -> None:  # fmt: skip
        group = startup.process_group(options)
        device = device or startup.device_for(group, options, set())
        with (
            startup.join(group, device, options, ["a model to build"], wrap) as runtime,
            runtime.writing("build", "starting to build a model"),
        ):
            self._keepalive = keepalive_shard(runtime)
        self._runtime = runtime
        self._dtype = dtype
        self._note = note
        self._on_host = on_host and runtime.comm.streams.has_queues
        self._latest: nn.Module | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Shard the modules that are built inside the `with` block.

        A module's parameters stay unsharded so that its constructor can initialize them. They are sharded when another
        module registers a parameter, when the module is registered as a child, or when the block ends.
        """
        with (
            register_module_parameter_registration_hook(self._on_parameter),
            register_module_module_registration_hook(self._on_module),
        ):
            try:
                yield
                self._move_on(None)
            finally:
                self._latest = None

    def _on_parameter(self, module: nn.Module, name: str, param: nn.Parameter | None) -> None:
        if module is not self._latest:
            self._move_on(module)

    def _on_module(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        """Shard a child as it is registered, since a deep copy of a module never runs the parameter hook."""
        if child is not None:
            self.shard(dict(child.named_parameters(name)))

    def _move_on(self, module: nn.Module | None) -> None:
        done = self._latest
        self._latest = module
        if done is not None:
            self.shard(dict(done.named_parameters(type(done).__name__, recurse=False)))

    def shard(self, params: Mapping[str, Tensor]) -> None:
        """Shard `params`. Those that are quantized, lazy or on the meta device are left for `zcompile.shard`."""
        plain = {
            name: param
            for name, param in params.items()
            if type(param) is nn.Parameter and not param.is_meta and param.layout == torch.strided and is_dense(param)
        }
        if plain:
            self._shard(plain)
        for param in params.values():
            self._note(param)

    def _shard(self, plain: Mapping[str, Tensor]) -> None:
        made = [f"{name} {param.dtype}{list(param.shape)}" for name, param in plain.items()]
        with self._runtime.writing(made, f"building {', '.join(made)}", new=True), compat.tensors.plain_ops():
            for name, param in plain.items():
                value = from_first_rank(self._runtime, param).to(self._dtype if param.is_floating_point() else None)
                shard = shard_from(self._runtime, name, value, param, on_host=self._on_host)
                shard.unclaimed = True
                compat.tensors.become(param, wrap(shard))
                take_gradients(param)  # The hook refuses gradients until a model has claimed the parameter.
