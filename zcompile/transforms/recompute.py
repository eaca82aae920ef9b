"""This module drops what autograd saved in one call of a block, and gets it back by running the block again.

torch's `checkpoint` would update buffers and run the user's hooks a second time, and cannot say what it has dropped.
Here the first run saves tensors as usual, and they are dropped only after that run has shown that the block can be
repeated. A `Snapshot` gives the second run the state that the first run had, and a `Witness` checks that the second run
computed the same tensors.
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
from zcompile.transforms.products import carries_products, kept_products
from zcompile.transforms.snapshot import Snapshot, copy_of
from zcompile.transforms.witness import Witness

_OTHER_VALUES = (
    "its second run gave other values than its forward pass, so its gradients are wrong. It reads state that has "
    "changed in between, such as a global variable, a generator or a tensor that was written through .data"
)


class Block:
    """This class holds a block's state for the `activations` option, and is stored as an attribute of the block.

    While `running` is set, the wrapper around the block's `forward` only calls the inner method.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.running = False
        self.current: Recomputation | None = None
        self.has_run_again = False

    def __reduce__(self) -> Any:
        """Leave this out of a pickle, so that a pickled model is plain."""
        return tuple, ()

    def __deepcopy__(self, memo: dict[int, Any]) -> Block:
        return Block(self.name)

    @contextlib.contextmanager
    def entered(self, current: Recomputation | None) -> Iterator[None]:
        before = (self.running, self.current)
        self.running = True
        self.current = current
        try:
            # Otherwise the second run could get a newer graph than the first, which saves other tensors.
            with compat.dynamo.oldest_graph_first():
                yield
        finally:
            self.running, self.current = before


class Hook:
    """This class wraps a user's forward hook inside a block, so that the second run need not call the hook again.

    Dynamo never traces it, so a block uses the same graphs whether it keeps or recomputes its activations.
    """

    def __init__(self, block: Block, hook: Callable[..., Any]) -> None:
        self._block = block
        self._hook = hook

    @compiler.disable
    def __call__(self, *args: Any) -> Any:
        current = self._block.current
        return current.run_hook(self._hook, args) if current else self._hook(*args)


class _Effects(NamedTuple):
    """This class records the effects of one call of a hook. The second run applies them instead of calling the hook."""

    result: Any
    written: dict[int, Tensor]  # The hook wrote these in place. Each key is an index into its tensor arguments.
    kwargs: dict[str, Any] | None  # The hook set these keyword arguments in the dict that it was given.
    after: Snapshot


class _Saved:
    """This is what autograd holds in place of a tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.kind = (tensor.shape, tensor.dtype)
        self.dropped = False
        self.fetch: Callable[[], Tensor] | None = None  # It fetches the tensor, if that is kept somewhere else.
        self.hold(tensor)

    def hold(self, tensor: Tensor) -> None:
        # Detach, because a node that saves its own output would otherwise form a cycle that is never freed.
        self.value: Tensor | None = tensor if tensor.grad_fn is None or _is_weight(tensor) else tensor.detach()
        self.version = _version(tensor)


class _Enough(BaseException):
    """This exception ends the second run once that run has saved all the tensors that are needed.

    It is not an `Exception`, so that no error handler catches it.
    """


class Recomputation:
    """This class repeats one call of a block. It lives as long as autograd holds any tensor that the call saved."""

    def __init__(self, block: Block, runtime: Runtime, tables: compat.modules.ModuleTables, inputs: Any) -> None:
        self._block = block
        self._runtime = runtime
        self._leaves, self._structure = compat.tensors.flatten(inputs)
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
        self._before = Snapshot(tables, runtime.comm.device, self._leaves)
        self._witness: Witness | None = None
        self._witnessed: list[int] = []  # The witness has seen the tensors at these places in `_saved`.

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
        """Return why the call that has just run cannot be repeated, or an empty string if it can."""
        if any(_version(saved.value) != saved.version for saved in self._inputs.values()):  # type: ignore[arg-type]
            return "it changes its input in place"
        return "it writes its own parameters" if self._count_writes() != self._writes else ""

    def drop(self, parked: Parked | None, outer: tuple[Any, Any] | None) -> None:
        """Drop the saved activations, and keep only what the second run needs.

        An input that lies in the `parked` storage waits on the host. If the user has hooks for saved tensors, which are
        passed as `outer`, the other inputs go through those hooks.
        """
        inputs = {id(compat.tensors.storage_of(leaf)) for leaf in self._leaves if isinstance(leaf, Tensor)} - {id(None)}
        kept = list(self._inputs.values())
        dropped: list[Tensor] = []
        for place, saved in enumerate(ref() for ref in self._saved):
            if saved is None or saved.value is None or _is_weight(saved.value) or not _is_activation(saved.value):
                continue
            if id(compat.tensors.storage_of(saved.value)) in inputs:
                kept.append(saved)
            elif parts := self._parts_to_check(saved.value):
                dropped += parts
                self._witnessed.append(place)
                saved.value = None
                saved.dropped = True
        if dropped:
            with compat.tensors.plain_ops():
                self._witness = Witness(dropped)
            self._runtime.recorder.track(self._witness.values)
        for saved in kept:
            value = saved.value
            assert value is not None
            if parked and (fetch := parked.view_like(value)):
                saved.value = None
                saved.fetch = fetch
            elif outer and not _is_weight(value):
                saved.value = None
                saved.fetch = functools.partial(outer[1], outer[0](value))
        self._leaves = [_Input(id(x), x.requires_grad) if isinstance(x, Tensor) else x for x in self._leaves]

    def _parts_to_check(self, tensor: Any) -> list[Tensor]:
        """Return the plain tensors that hold the values of `tensor`.

        If there are none, the witness cannot check `tensor`, so it is never dropped.
        """
        if hasattr(tensor, "__tensor_flatten__"):
            parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
            return [plain for part in parts if isinstance(part, Tensor) for plain in self._parts_to_check(part)]
        if carries_products(tensor):
            return kept_products(tensor)
        is_dense = tensor.layout is torch.strided and not tensor.is_nested
        return [tensor] if is_dense and tensor.device == self._runtime.comm.device else []

    def run_hook(self, hook: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Call a user's hook and record its effects in the first run, or apply those effects in the second run."""
        tensors = [leaf for leaf in compat.tensors.flatten(args[1:])[0] if isinstance(leaf, Tensor)]
        kwargs = args[2] if len(args) > 2 and type(args[2]) is dict else {}
        if self._replayed is not None:
            effects = next(self._replayed, None) or self._refuse("called more hooks than in its forward pass")
            for index, value in effects.written.items():
                tensors[index].copy_(value)
            kwargs.update(compat.tensors.map_tensors(torch.clone, effects.kwargs or {}))
            effects.after.restore()
            return compat.tensors.map_tensors(torch.clone, effects.result)
        before = [(_version(t), t.requires_grad) for t in tensors]
        given = {k: id(v) for k, v in kwargs.items()}
        outer = self._in_hook
        self._in_hook = True
        try:
            result = hook(*args)
        finally:
            self._in_hook = outer
        if not outer:
            written = {n: copy_of(t) for n, t in enumerate(tensors) if (_version(t), t.requires_grad) != before[n]}
            changed = {key: value for key, value in kwargs.items() if id(value) != given.get(key)}
            copies = compat.tensors.map_tensors(self._remember, (result, changed))
            after = self._before.present()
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
        again = self._second_run()
        with compat.tensors.plain_ops():
            parts = [part for place in self._witnessed for part in self._parts_to_check(again[place])]
            assert self._witness is not None
            contradicted = self._witness.contradicts(parts)
        for place in self._witnessed:
            if saved := self._saved[place]():
                saved.hold(again[place])
        # Wait for the result of a block's first check, so that a block which always computes different values raises
        # before any optimizer step uses its gradients.
        is_first = not self._block.has_run_again
        self._block.has_run_again = True
        self._runtime.checks.add(contradicted, functools.partial(_refuse, self._block.name, _OTHER_VALUES), is_first)

    def _second_run(self) -> list[Tensor]:
        """Run the block again, and return what it saves, up to the last tensor that was dropped."""
        again: list[Tensor] = []
        wanted = self._witnessed[-1] + 1
        is_running = True

        def pack(tensor: Tensor) -> Tensor:
            saved = self._saved[len(again)]()
            if saved and saved.kind != (tensor.shape, tensor.dtype):
                self._refuse("computed something else than in its forward pass")
            again.append(tensor if _is_weight(tensor) else tensor.detach())
            if saved and saved.dropped:
                self._runtime.recorder.track(tensor)
            if len(again) == wanted:
                raise _Enough
            return again[-1]

        def unpack(tensor: Tensor) -> Tensor:
            if not is_running:
                self._refuse("the loss uses a tensor that its second run left behind, as in a global list")
            return tensor

        found = {x: self._unpack(self._inputs[x.key]) for x in self._leaves if isinstance(x, _Input)}
        found = {x: t if _is_weight(t) else t.detach().requires_grad_(x.requires_grad) for x, t in found.items()}
        args, kwargs = compat.tensors.unflatten(
            [found[x] if isinstance(x, _Input) else x for x in self._leaves], self._structure
        )
        with contextlib.ExitStack() as stack:
            for kind, dtype, enabled in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled, self._caches_casts))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(self._runtime.recorder.repeating())
            stack.enter_context(self._before.restored())
            stack.enter_context(self._block.entered(self))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, unpack))
            stack.enter_context(contextlib.suppress(_Enough))
            self._replayed = iter(self._effects)
            self._call(*args, **kwargs)
            self._refuse("computed less than in its forward pass")
        is_running = False
        result = again.copy()
        again.clear()  # An autograd graph that the block leaked would keep these tensors alive through `pack`.
        return result

    def _count_writes(self) -> list[tuple[int, int]]:
        return [(weight.shard.id, weight.shard.writes) for weight in self._weights]

    def _refuse(self, fault: str) -> NoReturn:
        _refuse(self._block.name, fault)


def _refuse(name: str, fault: str) -> NoReturn:
    raise ShardingError(f'{name} is recomputed, and {fault}. Use activations="keep" for this model.')


class _Input(NamedTuple):
    key: int
    requires_grad: bool


def _is_weight(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and isinstance(inner_of(tensor), ShardedTensor)


def _is_activation(tensor: Tensor) -> bool:
    """Say whether to drop `tensor`.

    Integer tensors are small, so they are kept. The exception is a graph's handle that carries matrix products.
    """
    return tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool or carries_products(tensor)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else compat.tensors.version(tensor)
