"""Runs a module on a few tokens at a time, and again in the backward pass, so its activations never exist at once.

The loop is one operator that takes the weights. So each is gathered once and has one gradient, and a compiled graph
does not depend on the number of tiles.
"""

from __future__ import annotations

import contextlib
import copy
import hashlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from zcompile import compat, compiler
from zcompile.errors import ShardingError, some
from zcompile.ops.library import define, library
from zcompile.transforms import wrap
from zcompile.transforms.snapshot import generators

SLOT = "_forward_inside_tiling"
_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_serials = itertools.count()


class Tiling:
    """A module's attribute. Its `key` names the module to the operator, as a tensor, so equal blocks share a graph."""

    def __init__(self, module: nn.Module, tokens: int) -> None:
        self.tokens, self.key, self.deferring = tokens, torch.tensor(next(_serials), device="cpu"), False
        _modules[int(self.key)] = module

    def __deepcopy__(self, memo: dict[int, Any]) -> Tiling:
        return Tiling(copy.deepcopy(_modules[int(self.key)], memo), self.tokens)

    def __reduce__(self) -> Any:
        """A pickled model is plain."""
        return tuple, ()


def install(module: nn.Module, tokens: int, around: Callable[..., Any] | None = None) -> None:
    if not isinstance(vars(module).get("_tiling"), Tiling):  # the operator calls what is in SLOT, so tiles cannot nest
        vars(module).pop(SLOT, None)  # it outlives pickling
        wrap.wrap(module, SLOT, around or _token_by_token)
    vars(module)["_tiling"] = Tiling(module, tokens)


def _token_by_token(module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Tensor:
    given = [*args, *kwargs.values()]
    if len(given) != 1 or not isinstance(given[0], Tensor):
        _refuse(module, "does not take exactly one tensor")
    return run(module, given[0].reshape(-1, given[0].shape[-1]), autocast_dtype(given[0])).view(given[0].shape)


def autocast_dtype(rows: Tensor) -> torch.dtype | None:
    kind = rows.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def run(
    module: Any, rows: Tensor, dtype: torch.dtype | None, labels: Tensor | None = None, ignored: int = -100
) -> Tensor:
    """The module's result for each row; or, with `labels`, that result's cross entropy. `dtype` is autocast's."""
    tiling, weights = module._tiling, list(module.parameters())
    return _tiled(rows, weights, labels, tiling.key, tiling.tokens, ignored, dtype)[0]


@contextlib.contextmanager
def _on_tiles(
    key: Tensor, weights: list[Tensor], ignored: int, dtype: torch.dtype | None, device: torch.device
) -> Iterator[Callable[[Tensor, Tensor | None], Tensor]]:
    module = _modules[int(key)]
    forward = wrap.inner(module, SLOT)

    def compute(rows: Tensor, labels: Tensor | None) -> Tensor:
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            result = forward(rows)
        if labels is not None:
            return nn.functional.cross_entropy(result.float(), labels, ignore_index=ignored, reduction="none")
        if not isinstance(result, Tensor) or result.shape != rows.shape:
            _refuse(module, "does not keep its input's shape")
        return result.to(dtype or rows.dtype)

    with compat.autograd_inside_operator(), compat.with_parameters(module, weights):
        yield compute


def _tiles(rows: Tensor, labels: Tensor | None, tokens: int) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    for start in range(0, len(rows), tokens):
        part = slice(start, start + tokens)
        yield part, rows[part].detach(), None if labels is None else labels[part]


def _results(
    rows: Tensor, weights: list[Tensor], labels: Tensor | None, key: Tensor, tokens: int, ignored: int,
    dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The second is the random generator's state, from which the backward pass draws the same dropout."""
    shape, kind = (rows.shape, dtype or rows.dtype) if labels is None else (rows.shape[:1], torch.float32)
    return rows.new_empty(shape, dtype=kind), key.new_empty(_STATE_BYTES, dtype=torch.uint8)


_STATE_BYTES = 8192  # more than any generator's, and a digest after it
_DIGEST_BYTES = 8


def _switches(module: nn.Module) -> Tensor:
    """A digest of what steers a module beside its parameters: `training`, the active adapter, buffers and so on."""

    def mark(value: Any) -> Any:
        if isinstance(value, Tensor):
            return id(value), value.is_inference() or compat.version(value)
        names = type(value) is list and all(isinstance(item, str) for item in value)
        return value if names or type(value) in (bool, int, float, str) else None

    attributes = ((vars(part) | compat.own_buffers(part)).items() for part in module.modules())
    found = [[(name, known) for name, value in own if (known := mark(value)) is not None] for own in attributes]
    digest = hashlib.blake2b(repr(found).encode(), digest_size=_DIGEST_BYTES).digest()
    return torch.tensor(list(digest), dtype=torch.uint8, device="cpu")


def _refuse(module: nn.Module, fault: str) -> NoReturn:
    raise ShardingError(f"{type(module).__name__} is tiled, and {fault}. Leave it out of tile_modules.")


def _require_repeatable(module: nn.Module, state: Tensor) -> None:
    if not torch.equal(state[-_DIGEST_BYTES:], _switches(module)):
        _refuse(module, "has been switched since its forward pass, as by eval(), set_adapter or a new attribute")
    if any(compat.forward_hooks(part) for part in module.modules() if part is not module):
        _refuse(module, "has a forward hook inside it, whose tensors have no gradients")


@compiler.disable
def _forward(
    rows: Tensor, weights: list[Tensor], labels: Tensor | None, key: Tensor, tokens: int, ignored: int,
    dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    result, state = _results(rows, weights, labels, key, tokens, ignored, dtype)
    module, drawn = _modules[int(key)], generators(rows.device)[-1].get_state()
    state.zero_()[: len(drawn)] = drawn
    state[-_DIGEST_BYTES:] = _switches(module)
    # All that the operator takes is detached, so autograd records only what it would miss.
    detached = [weight.detach() for weight in weights]
    with _on_tiles(key, detached, ignored, dtype, rows.device) as compute, torch.enable_grad():
        for part, tile, targets in _tiles(rows, labels, tokens):
            value = compute(tile, targets)
            if value.requires_grad:
                _refuse(module, "uses a tensor that needs a gradient, but is neither its input nor its parameter")
            if not part.start and not torch.equal(state[-_DIGEST_BYTES:], _switches(module)):
                _refuse(module, "changes its own buffers or attributes, which each tile would do again")
            result[part] = value
            del value
    return result, state


def _gradients(
    grad: Tensor, state: Tensor, wanted: list[bool], rows: Tensor, weights: list[Tensor], *_: Any
) -> list[Tensor]:
    return [tensor.new_zeros(tensor.shape) for tensor, needed in zip([rows, *weights], wanted) if needed]


@compiler.disable
def _backward(
    grad: Tensor, state: Tensor, wanted: list[bool], rows: Tensor, weights: list[Tensor], labels: Tensor | None,
    key: Tensor, tokens: int, ignored: int, dtype: torch.dtype | None,
) -> list[Tensor]:  # fmt: skip
    module = _modules[int(key)]
    _require_repeatable(module, state)
    sources, generator = list(itertools.compress([rows, *weights], wanted)), generators(rows.device)[-1]
    # A weight's sum over many tiles would lose its later terms in a narrow dtype.
    sums = [t.new_zeros(t.shape, dtype=torch.float32 if t is not rows and t.itemsize < 4 else None) for t in sources]
    leaves = [weight.detach().requires_grad_(needed) for weight, needed in zip(weights, wanted[1:])]
    unused = {id(leaf): name for (name, _), leaf in zip(module.named_parameters(), leaves) if leaf.requires_grad}
    present = generator.get_state()
    generator.set_state(state[: len(present)].clone())
    try:
        with _on_tiles(key, leaves, ignored, dtype, rows.device) as compute, torch.enable_grad():
            for part, tile, targets in _tiles(rows, labels, tokens):
                inputs = [tensor for tensor in (tile.requires_grad_(wanted[0]), *leaves) if tensor.requires_grad]
                found = torch.autograd.grad(compute(tile, targets), inputs, grad[part].detach(), allow_unused=True)
                for source, total, share in zip(inputs, sums, found):
                    if share is not None:
                        (total[part] if source is tile else total).add_(share)
                        unused.pop(id(source), None)
                del found
    finally:
        generator.set_state(present)
    if unused and len(rows):  # an optimizer passes over None, but decays a weight whose gradient is zero
        _refuse(module, f"does not use {some(unused.values())}, whose gradient would be zero in place of None")
    return [total.to(source.dtype) for total, source in zip(sums, sources)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    rows, weights, labels, key, *ctx.settings = inputs
    ctx.wanted = [tensor.requires_grad for tensor in (rows, *weights)]
    ctx.save_for_backward(output[1], labels, key, rows, *weights)


def _differentiate(ctx: Any, grad: Tensor, _: Any) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        raise ShardingError("A tiled module has no second derivatives. Leave it out of tile_modules.")
    state, labels, key, rows, *weights = ctx.saved_tensors
    found = iter(_tiled_backward(grad, state, ctx.wanted, rows, weights, labels, key, *ctx.settings))
    first, *others = (next(found) if needed else None for needed in ctx.wanted)
    return first, others, *[None] * 5


_ARGUMENTS = "Tensor rows, Tensor[] weights, Tensor? labels, Tensor key, int tokens, int ignored, ScalarType? dtype"
# Tagged as random, so that activation checkpointing repeats its dropout.
_tiled = define(f"tiled({_ARGUMENTS}) -> (Tensor, Tensor)", _forward, _results, torch.Tag.nondeterministic_seeded)
_tiled_backward = define(
    f"tiled_backward(Tensor grad, Tensor state, bool[] wanted, {_ARGUMENTS}) -> Tensor[]", _backward, _gradients
)
torch.library.register_autograd("zcompile::tiled", _differentiate, setup_context=_save, lib=library)
