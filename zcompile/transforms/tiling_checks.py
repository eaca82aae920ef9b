"""This module refuses to tile a module whose result would change in tiles, or when the backward pass recomputes it."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from zcompile import compat
from zcompile.errors import ShardingError
from zcompile.runtime.context import runtime_of
from zcompile.tensor.subclass import weight_of
from zcompile.transforms import float8, witness
from zcompile.transforms.noise import ConstantNoise
from zcompile.transforms.snapshot import Snapshot

DIGEST_BYTES = 8
_TRIED_TOKENS = 32


def switches(module: nn.Module) -> Tensor:
    """Return a digest of a module's state other than its parameters, such as `training`, adapters and buffers."""

    def mark(value: Any) -> Any:
        if isinstance(value, Tensor):
            return id(value), value.is_inference() or compat.tensors.version(value)
        names = type(value) is list and all(isinstance(item, str) for item in value)
        return value if names or type(value) in (bool, int, float, str) else None

    attributes = ((vars(part) | compat.modules.own_buffers(part)).items() for part in module.modules())
    found = [[(name, known) for name, value in own if (known := mark(value)) is not None] for own in attributes]
    digest = hashlib.blake2b(repr(found).encode(), digest_size=DIGEST_BYTES).digest()
    return torch.tensor(list(digest), dtype=torch.uint8, device="cpu")


def refuse(module: nn.Module, fault: str) -> NoReturn:
    raise ShardingError(f"{type(module).__name__} is tiled, and {fault}. Leave it out of tile_modules.")


def require_repeatable(module: nn.Module, state: Tensor) -> None:
    if not torch.equal(state[-DIGEST_BYTES:], switches(module)):
        refuse(module, "has been switched since its forward pass, as by eval(), set_adapter or a new attribute")
    if any(compat.modules.forward_hooks(part) for part in module.modules() if part is not module):
        refuse(module, "has a forward hook inside it, whose tensors have no gradients")


def require_token_by_token(module: Any, compute: Callable[..., Tensor], rows: Tensor) -> None:
    """Check at the first call that the module treats each token by itself.

    The module runs on copies of one token with NaN tokens between them. All copies must give the same finite result.
    """
    token = rows.detach()[:1]
    if module._tiling.has_run or not token.isfinite().all():
        return
    tokens = token.repeat(_TRIED_TOKENS, 1)
    tokens[1::2] = torch.nan
    with Snapshot(compat.modules.module_tables(module), rows.device).restored(), ConstantNoise(), torch.no_grad():
        float8.compute_unrounded(module)
        try:
            sequence = compute(tokens[None], None)[0]
            tile = compute(tokens, None)
        except (IndexError, RuntimeError) as error:
            if type(error) not in (IndexError, RuntimeError):
                raise
            sequence = tile = compute(tokens, None)  # The module takes only rows, so that is what it is always given.
    clean = torch.cat([sequence[::2], tile[::2]])
    tolerance = witness.tolerance_for([clean.dtype])
    if not clean.isfinite().all() or (clean - clean[0]).norm() > tolerance * clean.norm():
        refuse(module, "does not treat each token by itself")
    module._tiling.has_run = True


def require_same_results(module: Any, first: Tensor, second: Tensor, dtype: torch.dtype | None) -> None:
    tolerance = witness.tolerance_for([first.dtype, dtype or first.dtype])
    verdict = witness.differs(first.flatten(), second.flatten(), [first.numel()], tolerance)
    respond = functools.partial(refuse, module, "gave other values in the backward pass, where it runs again")
    is_first = not module._tiling.has_run_again
    module._tiling.has_run_again = True
    if weight := next(filter(None, map(weight_of, module.parameters())), None):
        runtime_of(weight).checks.add(verdict, respond, at_once=is_first)
    elif verdict:
        respond()
