"""The `zcompile::` operators that scheduled graphs call.

Each one writes to `run`, as far as its schema says. That chain of true dependencies is what keeps a compiler from
reordering them, and `release` writing to its weights is what keeps every use of them before it.
`take` hands over one weight that a `wait` brought, because Inductor lets no writing operator return a list.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.planning.profile import evaluate
from zcompile.runtime.executor import Run

library = torch.library.Library("zcompile", "FRAGMENT")


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag) -> Any:
    name = schema.partition("(")[0]
    library.define(schema, tags=tags)
    library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"zcompile::{name}", fake, lib=library)
    return getattr(torch.ops.zcompile, name).default


def _token(ticket: Tensor, *args: Any) -> Tensor:
    return ticket.new_empty(1)


def _begin(ticket: Tensor, program: str, profile: str, sizes: list[int]) -> Tensor:
    token = _token(ticket)
    with compat.plain_ops():
        token.run = Run(ticket, program, evaluate(profile, tuple(sizes)))  # type: ignore[attr-defined]
    return token


def _allgather(token: Any, step: int) -> None:
    with compat.plain_ops():
        token.run.allgather(step)


def _wait(token: Any, step: int) -> None:
    with compat.plain_ops():
        token.run.wait(step)


def _take(token: Any, index: int, size: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return token.run.arrived.pop(index)


def fake_weight(source: Tensor, index: int, size: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=dtype, device=device)


def _reduce_scatter(token: Any, step: int, grads: list[Tensor]) -> None:
    """Also the kernel for fake tensors, which have no run, because torch uses that one for real meta tensors."""
    if hasattr(token, "run"):
        with compat.plain_ops():
            token.run.reduce_scatter(step, grads)


def _nothing(*args: Any) -> None:
    """`release` is the last use of its weights, so the graph's own code drops them right after it."""


begin = define("begin(Tensor ticket, str program, str profile, SymInt[] sizes) -> Tensor", _begin, _token)
allgather = define("allgather(Tensor(a!) run, int step) -> ()", _allgather, _nothing)
wait = define("wait(Tensor(a!) run, int step) -> ()", _wait, _nothing)
take = define("take(Tensor run, int index, int[] size, ScalarType dtype, Device device) -> Tensor", _take, fake_weight)
release = define("release(Tensor(a!) run, Tensor(b!)[] weights) -> ()", _nothing, _nothing)
reduce_scatter = define(
    "reduce_scatter(Tensor(a!) run, int step, Tensor[] grads) -> ()", _reduce_scatter, _reduce_scatter
)
