"""This module runs a module on a few tokens at a time, so that only one tile's activations exist at once.

A *tile* is one such batch of tokens. The backward pass recomputes each tile. The loop over the tiles is a single
operator that takes the weights as arguments. So each weight is gathered once and has one gradient, and a compiled graph
does not depend on the number of tiles.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from zcompile import compat, compiler
from zcompile.errors import ShardingError, some
from zcompile.ops.library import define, library
from zcompile.transforms import tiling_checks, wrap
from zcompile.transforms.snapshot import generators

SLOT = "_forward_inside_tiling"
_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_serials = itertools.count()


class Tiling:
    """This class holds a tiled module's state, and is stored as an attribute of the module.

    `key` tells the operator which module to run. It is a tensor and not a constant, so that equal blocks share a graph.
    """

    def __init__(self, module: nn.Module, tokens: int) -> None:
        self.tokens = tokens
        self.key = torch.tensor(next(_serials), device="cpu")
        self.deferring = False
        self.has_run = self.has_run_again = False
        _modules[int(self.key)] = module

    def __deepcopy__(self, memo: dict[int, Any]) -> Tiling:
        return Tiling(copy.deepcopy(_modules[int(self.key)], memo), self.tokens)

    def __reduce__(self) -> Any:
        """Leave this out of a pickle, so that a pickled model is plain."""
        return tuple, ()


def install(module: nn.Module, tokens: int, around: Callable[..., Any] | None = None) -> None:
    if not isinstance(vars(module).get("_tiling"), Tiling):  # The operator calls what is in SLOT, so tiles cannot nest.
        vars(module).pop(SLOT, None)  # That attribute outlives pickling.
        wrap.wrap(module, SLOT, around or _token_by_token)
    vars(module)["_tiling"] = Tiling(module, tokens)


def _token_by_token(module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Tensor:
    given = [*args, *kwargs.values()]
    if len(given) != 1 or not isinstance(given[0], Tensor):
        tiling_checks.refuse(module, "does not take exactly one tensor")
    return run(module, given[0].reshape(-1, given[0].shape[-1]), autocast_dtype(given[0])).view(given[0].shape)


def autocast_dtype(rows: Tensor) -> torch.dtype | None:
    kind = rows.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def run(
    module: Any, rows: Tensor, dtype: torch.dtype | None, labels: Tensor | None = None, ignored: int = -100
) -> Tensor:
    """Return the module's result for each row; or, with `labels`, that result's cross entropy.

    `dtype` is the dtype of autocast, or None if autocast is off.
    """
    tiling = module._tiling
    weights = list(module.parameters())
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
            tiling_checks.refuse(module, "does not keep its input's shape")
        return result.to(dtype or rows.dtype)

    with compat.autograd.autograd_inside_operator(), compat.modules.with_parameters(module, weights):
        yield compute


def _tiles(rows: Tensor, labels: Tensor | None, tokens: int) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    for start in range(0, len(rows), tokens):
        part = slice(start, start + tokens)
        yield part, rows[part].detach(), None if labels is None else labels[part]


def _results(
    rows: Tensor, weights: list[Tensor], labels: Tensor | None, key: Tensor, tokens: int, ignored: int,
    dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Allocate the operator's three outputs, without filling them.

    The first is the result. The other two are for the backward pass, which runs the module again: the random
    generator's state, so that dropout repeats, and a sample of the result, to check the second run against.
    """
    shape, kind = (rows.shape, dtype or rows.dtype) if labels is None else (rows.shape[:1], torch.float32)
    result = rows.new_empty(shape, dtype=kind)
    return result, key.new_empty(_STATE_BYTES, dtype=torch.uint8), result.new_empty(_sampled(result).shape)


def _sampled(result: Tensor) -> Tensor:
    """Return a view of a few elements of each row."""
    return result if result.ndim == 1 else result[:, :: max(1, result.shape[1] // _SAMPLED_COLUMNS)]


_STATE_BYTES = 8192  # This is more than any generator's state takes, with a digest after it.
_SAMPLED_COLUMNS = 16


@compiler.disable
def _forward(
    rows: Tensor, weights: list[Tensor], labels: Tensor | None, key: Tensor, tokens: int, ignored: int,
    dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    result, state, sample = _results(rows, weights, labels, key, tokens, ignored, dtype)
    module = _modules[int(key)]
    drawn = generators(rows.device)[-1].get_state()
    state.zero_()[: len(drawn)] = drawn
    state[-tiling_checks.DIGEST_BYTES :] = tiling_checks.switches(module)
    # All of the operator's inputs are detached. So a result that requires a gradient shows that the module uses some
    # other tensor, whose gradient the operator would lose.
    detached = [weight.detach() for weight in weights]
    with _on_tiles(key, detached, ignored, dtype, rows.device) as compute, torch.enable_grad():
        for part, tile, targets in _tiles(rows, labels, tokens):
            value = compute(tile, targets)
            if value.requires_grad:
                tiling_checks.refuse(
                    module, "uses a tensor that needs a gradient, but is neither its input nor its parameter"
                )
            if not part.start and not torch.equal(state[-tiling_checks.DIGEST_BYTES :], tiling_checks.switches(module)):
                tiling_checks.refuse(module, "changes its own buffers or attributes, which each tile would do again")
            result[part] = value
            del value
        if labels is None and len(rows) and not rows.is_meta:
            tiling_checks.require_token_by_token(module, compute, rows)
    return result, state, sample.copy_(_sampled(result))


def _gradients(
    grad: Tensor, state: Tensor, sample: Tensor, wanted: list[bool], rows: Tensor, weights: list[Tensor], *_: Any
) -> list[Tensor]:
    return [tensor.new_zeros(tensor.shape) for tensor, needed in zip([rows, *weights], wanted) if needed]


@compiler.disable
def _backward(
    grad: Tensor, state: Tensor, sample: Tensor, wanted: list[bool], rows: Tensor, weights: list[Tensor],
    labels: Tensor | None, key: Tensor, tokens: int, ignored: int, dtype: torch.dtype | None,
) -> list[Tensor]:  # fmt: skip
    module = _modules[int(key)]
    tiling_checks.require_repeatable(module, state)
    sources = list(itertools.compress([rows, *weights], wanted))
    generator = generators(rows.device)[-1]
    # A weight's sum over many tiles would lose its later terms in a narrow dtype.
    sums = [t.new_zeros(t.shape, dtype=torch.float32 if t is not rows and t.itemsize < 4 else None) for t in sources]
    leaves = [weight.detach().requires_grad_(needed) for weight, needed in zip(weights, wanted[1:])]
    unused = {id(leaf): name for (name, _), leaf in zip(module.named_parameters(), leaves) if leaf.requires_grad}
    again = torch.empty_like(sample)
    present = generator.get_state()
    generator.set_state(state[: len(present)].clone())
    try:
        with _on_tiles(key, leaves, ignored, dtype, rows.device) as compute, torch.enable_grad():
            for part, tile, targets in _tiles(rows, labels, tokens):
                inputs = [tensor for tensor in (tile.requires_grad_(wanted[0]), *leaves) if tensor.requires_grad]
                value = compute(tile, targets)
                again[part] = _sampled(value.detach())
                found = torch.autograd.grad(value, inputs, grad[part].detach(), allow_unused=True)
                for source, total, share in zip(inputs, sums, found):
                    if share is not None:
                        (total[part] if source is tile else total).add_(share)
                        unused.pop(id(source), None)
                del found, value
    finally:
        generator.set_state(present)
    tiling_checks.require_same_results(module, sample, again, dtype)
    if unused and len(rows):  # An optimizer skips a None gradient, but decays a weight whose gradient is zero.
        tiling_checks.refuse(
            module, f"does not use {some(unused.values())}, whose gradient would be zero in place of None"
        )
    return [total.to(source.dtype) for total, source in zip(sums, sources)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    rows, weights, labels, key, *ctx.settings = inputs
    ctx.wanted = [tensor.requires_grad for tensor in (rows, *weights)]
    ctx.save_for_backward(*output[1:], labels, key, rows, *weights)


def _differentiate(ctx: Any, grad: Tensor, *_: Any) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        raise ShardingError("A tiled module has no second derivatives. Leave it out of tile_modules.")
    state, sample, labels, key, rows, *weights = ctx.saved_tensors
    found = iter(_tiled_backward(grad, state, sample, ctx.wanted, rows, weights, labels, key, *ctx.settings))
    first, *others = (next(found) if needed else None for needed in ctx.wanted)
    return first, others, *[None] * 5


_ARGUMENTS = "Tensor rows, Tensor[] weights, Tensor? labels, Tensor key, int tokens, int ignored, ScalarType? dtype"
# The operator is tagged as random, so that activation checkpointing repeats its dropout.
_tiled = define(
    f"tiled({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)", _forward, _results, torch.Tag.nondeterministic_seeded
)
_tiled_backward = define(
    f"tiled_backward(Tensor grad, Tensor state, Tensor sample, bool[] wanted, {_ARGUMENTS}) -> Tensor[]",
    _backward,
    _gradients,
)
torch.library.register_autograd("zcompile::tiled", _differentiate, setup_context=_save, lib=library)
