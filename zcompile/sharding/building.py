"""This module shards parameters while a model is being built, so that no rank ever holds all of them unsharded.

Such a parameter is *unclaimed*: it is sharded, but belongs to no sharded model yet. `zcompile.shard` later claims it
without moving its values between ranks.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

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
from zcompile.runtime.context import Runtime
from zcompile.sharding.broadcast import from_first_rank
from zcompile.sharding.shard import keepalive_shard
from zcompile.tensor import packed
from zcompile.tensor.gradient import take_gradients
from zcompile.tensor.making import shard_from
from zcompile.tensor.subclass import ShardedTensor, is_wrapper_weight, wrap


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
                shard_unclaimed(self._runtime, name, param, value, self._on_host)

    def shard_empty(self, model: nn.Module) -> Runtime:
        """Give the parameters of `model`, which are on the meta device, shards for the caller to fill.

        The buffers move to the device.
        """
        made = [f"{name} {param.dtype}{list(param.shape)}" for name, param in model.named_parameters()]
        with self._runtime.writing(made, f"building {type(model).__name__}", new=True), compat.tensors.plain_ops():
            for name, param in model.named_parameters():
                if not is_wrapper_weight(param):
                    shard_unclaimed(self._runtime, name, param, param, self._on_host)
                    self._note(param)
                    continue
                parts = {key: nn.Parameter(part, requires_grad=False) for key, part in packed.parts(param).items()}
                for key, part in parts.items():
                    shard_unclaimed(self._runtime, f"{name}.{key}", part, part, self._on_host)
                compat.tensors.become(param, packed.with_parts(param, dict(parts)))
            for buffer in model.buffers():
                compat.tensors.become(buffer, buffer.to(self._runtime.comm.device, copy=True))
        for module in model.modules():
            vars(module)[compat.modules.APPLY] = _ConvertInShards(module)
        return self._runtime


class _ConvertInShards:
    """This replaces the `_apply` that methods like `.to()` call, which would leave each parameter unsharded.

    An unclaimed parameter takes a new dtype, and stays on its device until a model claims it.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)

    def __call__(self, change: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> nn.Module:
        module = self._module()
        assert module is not None
        for param in compat.modules.own_parameters(module).values():
            if isinstance(param, ShardedTensor) and (dtype := change(param.new_empty(0)).dtype) != param.dtype:
                param.data = param.detach().full_tensor().to(dtype)  # type: ignore[attr-defined]
        with compat.modules.hidden_from_apply(module, lambda p: isinstance(p, ShardedTensor) or is_wrapper_weight(p)):
            return compat.modules.apply_to_module(module, change, *args, **kwargs)

    def __reduce__(self) -> Any:
        """Leave this out of a copy or a pickle, whose parameters are plain."""
        return functools.partial, (compat.modules.apply_to_module, self._module())


def shard_unclaimed(runtime: Runtime, name: str, param: Tensor, value: Tensor, on_host: bool) -> None:
    """Turn `param` into an unclaimed parameter that has `value`. Call this in a write phase."""
    shard = shard_from(runtime, name, value, param, on_host=on_host)
    shard.unclaimed = True
    compat.tensors.become(param, wrap(shard))
    take_gradients(param)  # The hook refuses gradients until a model has claimed the parameter.
