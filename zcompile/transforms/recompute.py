"""Drops what autograd saved in one call of a block, and gets it back by running the block again.

torch's `checkpoint` would update buffers and run the user's hooks a second time, and cannot say what it has dropped.
Here the first run saves all as usual, so whether to drop it is decided once the block has been seen to allow that.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from zcompile import compat, compiler
from zcompile.errors import ShardingError
from zcompile.runtime.context import Runtime
from zcompile.runtime.offload import Parked
from zcompile.tensor.extension import inner_of
from zcompile.tensor.subclass import ShardedTensor, weight_of
from zcompile.transforms.param_dtype import narrow_for_recomputation
from zcompile.transforms.products import carries_products
from zcompile.transforms.snapshot import Snapshot, copy_of


class Block:
    """A block's attribute. While it is `running`, its `forward` has nothing to add."""

    def __init__(self, name: str) -> None:
        self.name, self.running = name, False
        self.current: Recomputation | None = None

    def __reduce__(self) -> Any:
        """A pickled model is plain."""
        return tuple, ()

    def __deepcopy__(self, memo: dict[int, Any]) -> Block:
        return Block(self.name)

    @contextlib.contextmanager
    def entered(self, current: Recomputation | None) -> Iterator[None]:
        before, self.running, self.current = (self.running, self.current), True, current
        try:
            yield
        finally:
            self.running, self.current = before


class Hook:
    """Stands in for a hook of the user's. No graph contains it, so keeping and recomputing share their graphs."""

    def __init__(self, block: Block, hook: Callable[..., Any]) -> None:
        self._block, self._hook = block, hook

    @compiler.disable
    def __call__(self, *args: Any) -> Any:
        current = self._block.current
        return current.run_hook(self._hook, args) if current else self._hook(*args)


class _Effects(NamedTuple):
    """Of one call of a hook. The second run has them again, and not the call."""

    result: Any
    written: dict[int, Tensor]  # by their place among its tensors
    kwargs: dict[str, Any] | None  # if it changed those in place
    after: Snapshot


class _Saved:
    """What autograd holds in place of a tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.kind, self.dropped = (tensor.shape, tensor.dtype), False
        self.fetch: Callable[[], Tensor] | None = None  # if it is kept somewhere else
        self.hold(tensor)

    def hold(self, tensor: Tensor) -> None:
        # A node's own result would keep that node alive for ever.
        self.value: Tensor | None = tensor if tensor.grad_fn is None or _is_weight(tensor) else tensor.detach()
        self.version = _version(tensor)


class _Enough(BaseException):
    """Ends the second run once it has saved all that is needed. No handler of errors should see it."""


class Recomputation:
    """It lives for as long as autograd holds any tensor that the call saved."""

    def __init__(self, block: Block, runtime: Runtime, tables: compat.ModuleTables, inputs: Any) -> None:
        self._block, self._runtime, self._tables = block, runtime, tables
        self._leaves, self._structure = compat.flatten(inputs)
        self._inputs = {id(leaf): _Saved(leaf) for leaf in self._leaves if isinstance(leaf, Tensor)}
        self._weights = [weight for table in tables.parameters for p in table.values() if (weight := weight_of(p))]
        self._writes = self._count_writes()
        self._saved: list[weakref.ref[_Saved]] = []
        self._effects: list[_Effects] = []
        self._replayed: Iterator[_Effects] | None = None
        self._in_hook = False
        kinds = filter(torch.amp.is_autocast_available, {runtime.comm.device.type, "cpu"})
        self._autocast = [(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in kinds]
        self._caches_casts = torch.is_autocast_cache_enabled()
        self._before = Snapshot(tables, runtime.comm.device)

    # The forward pass

    def run(self, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self._call = call
        with self._block.entered(self), torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
            return call(*args, **kwargs)

    def _pack(self, tensor: Tensor) -> _Saved:
        saved = _Saved(tensor)
        self._runtime.recorder.track(tensor)
        if not self._in_hook:
            self._saved.append(weakref.ref(saved))
        return saved

    def obstacle(self) -> str:
        """Why the call that has just run cannot be repeated, if it cannot."""
        if any(_version(saved.value) != saved.version for saved in self._inputs.values()):  # type: ignore[arg-type]
            return "it changes its input in place"
        return "it writes its own parameters" if self._count_writes() != self._writes else ""

    def drop(self, parked: Parked | None, outer: tuple[Any, Any] | None) -> None:
        """Inputs go to the host if they are `parked`, or else to the user's `outer` hooks for saved tensors."""
        inputs = {id(compat.storage_of(leaf)) for leaf in self._leaves if isinstance(leaf, Tensor)} - {id(None)}
        kept = list(self._inputs.values())
        for saved in filter(None, (ref() for ref in self._saved)):
            assert saved.value is not None
            if _is_weight(saved.value) or not _is_activation(saved.value):
                continue
            if id(compat.storage_of(saved.value)) in inputs:
                kept.append(saved)
            else:
                saved.value, saved.dropped = None, True
        for saved in kept:
            value = saved.value
            assert value is not None
            if parked and (fetch := parked.view_like(value)):
                saved.value, saved.fetch = None, fetch
            elif outer and not _is_weight(value):
                saved.value, saved.fetch = None, functools.partial(outer[1], outer[0](value))
        self._leaves = [_Input(id(x), x.requires_grad) if isinstance(x, Tensor) else x for x in self._leaves]

    def run_hook(self, hook: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        tensors = [leaf for leaf in compat.flatten(args[1:])[0] if isinstance(leaf, Tensor)]
        kwargs = args[2] if len(args) > 2 and type(args[2]) is dict else {}
        if self._replayed is not None:
            effects = next(self._replayed, None) or self._refuse("called more hooks than in its forward pass")
            for index, value in effects.written.items():
                tensors[index].copy_(value)
            kwargs.update(compat.map_tensors(torch.clone, effects.kwargs or {}))
            effects.after.restore()
            return compat.map_tensors(torch.clone, effects.result)
        before, given = [(_version(t), t.requires_grad) for t in tensors], {k: id(v) for k, v in kwargs.items()}
        outer, self._in_hook = self._in_hook, True
        try:
            result = hook(*args)
        finally:
            self._in_hook = outer
        if not outer:
            written = {n: copy_of(t) for n, t in enumerate(tensors) if (_version(t), t.requires_grad) != before[n]}
            changed = {key: value for key, value in kwargs.items() if id(value) != given.get(key)}
            copies = compat.map_tensors(self._remember, (result, changed))
            after = Snapshot(self._tables, self._runtime.comm.device)
            self._effects.append(_Effects(copies[0], written, copies[1], after))
        return result

    def _remember(self, tensor: Tensor) -> Tensor:
        self._runtime.recorder.track(copy := copy_of(tensor))
        return copy

    # The backward pass

    def _unpack(self, saved: _Saved) -> Tensor:
        if saved.fetch:
            return saved.fetch()
        if saved.value is None:
            self._run_again()
        value = saved.value
        assert value is not None
        if _version(value) != saved.version:
            self._refuse(
                f"needs a tensor of shape {list(value.shape)}, which has been modified by an inplace operation"
            )
        if saved.dropped:
            saved.value = None
        return value

    @compiler.disable
    def _run_again(self) -> None:
        if self._count_writes() != self._writes:
            self._refuse("has a parameter that has been modified by an inplace operation since the forward pass")
        for model in {weight.model for weight in self._weights}:
            narrow_for_recomputation(model)
        wanted = [ref() for ref in self._saved]
        while not (wanted[-1] and wanted[-1].dropped):
            wanted.pop()
        wanted.reverse()

        def pack(tensor: Tensor) -> Tensor:
            saved = wanted.pop()
            if saved and saved.kind != (tensor.shape, tensor.dtype):
                self._refuse("computed something else than in its forward pass")
            if saved and saved.dropped:
                saved.hold(tensor)
                self._runtime.recorder.track(tensor)
            if not wanted:
                raise _Enough
            return tensor if _is_weight(tensor) else tensor.detach()

        found = {x: self._unpack(self._inputs[x.key]) for x in self._leaves if isinstance(x, _Input)}
        found = {x: t if _is_weight(t) else t.detach().requires_grad_(x.requires_grad) for x, t in found.items()}
        args, kwargs = compat.unflatten(
            [found[x] if isinstance(x, _Input) else x for x in self._leaves], self._structure
        )
        with contextlib.ExitStack() as stack:
            for kind, dtype, enabled in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled, self._caches_casts))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(self._runtime.recorder.repeating())
            stack.enter_context(self._before.restored())
            stack.enter_context(self._block.entered(self))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, _itself))
            stack.enter_context(contextlib.suppress(_Enough))
            self._replayed = iter(self._effects)
            self._call(*args, **kwargs)
            self._refuse("computed less than in its forward pass")

    def _count_writes(self) -> list[tuple[int, int]]:
        return [(weight.shard.id, weight.shard.writes) for weight in self._weights]

    def _refuse(self, fault: str) -> NoReturn:
        raise ShardingError(f'{self._block.name} is recomputed, and {fault}. Use activations="keep" for this model.')


class _Input(NamedTuple):
    key: int
    requires_grad: bool


def _is_weight(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and isinstance(inner_of(tensor), ShardedTensor)


def _is_activation(tensor: Tensor) -> bool:
    """Whole numbers are small and are kept, such as indices. A graph's handle is not, if it carries products."""
    return tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool or carries_products(tensor)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else compat.version(tensor)


def _itself(tensor: Tensor) -> Tensor:
    return tensor
