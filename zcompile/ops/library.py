"""This module defines the `zcompile::` operators that scheduled graphs call. `runtime/kernels.py` has their kernels.

`begin` returns a *token*. The schemas of `allgather`, `wait`, `release` and `reduce_scatter` declare a write to the
token, and that chain of dependencies keeps a compiler from reordering them. `release` also declares a write to its
weights, which keeps every use of a weight before its release. `take` returns one of the weights that a `wait` has
waited for. It is a separate operator because Inductor does not let an operator that writes return a list.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

library = torch.library.Library("zcompile", "FRAGMENT")


def define(schema: str, real: Callable[..., Any] | None, fake: Callable[..., Any] | None, *tags: torch.Tag) -> Any:
    library.define(schema, tags=tags)
    op = getattr(torch.ops.zcompile, schema.partition("(")[0]).default
    implement(op, real, fake)
    return op


def implement(op: Any, real: Callable[..., Any] | None, fake: Callable[..., Any] | None = None) -> None:
    if real:
        library.impl(op, real, "CompositeExplicitAutograd")
    if fake:
        torch.library.register_fake(op, fake, lib=library)


def new_token(handle: Tensor, *args: Any) -> Tensor:
    return handle.new_empty(1)


def fake_weight(source: Tensor, index: int, size: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=dtype, device=device)


def _nothing(*args: Any) -> None:
    """Do nothing. This is the fake kernel of an operator with no result."""


begin = define("begin(Tensor handle, str schedule, str profile, SymInt[] sizes) -> Tensor", None, new_token)
allgather = define("allgather(Tensor(a!) token, int number) -> ()", None, _nothing)
wait = define("wait(Tensor(a!) token, int number) -> ()", None, _nothing)
take = define("take(Tensor token, int index, int[] size, ScalarType dtype, Device device) -> Tensor", None, fake_weight)
release = define("release(Tensor(a!) token, Tensor(b!)[] weights) -> ()", None, _nothing)
reduce_scatter = define("reduce_scatter(Tensor(a!) token, int number, Tensor[] grads) -> ()", None, None)
# `product` computes `left @ right + bias`. A forward graph may keep the result for its backward graph. See
# `transforms/products.py`.
product = define(
    "product(Tensor handle, int number, Tensor left, Tensor right, Tensor? bias) -> Tensor",
    None,
    lambda handle, number, left, right, bias: left.new_empty(left.shape[0], right.shape[1]),
)
# `exchange` is an all-to-all among the ranks that split a sequence. `parallel/sequence/slices.py` has its kernel.
# `derivative` is 0 in a forward pass, 1 in its backward pass, 2 in a double backward pass, and so on.
exchange = define(
    "exchange(Tensor parts, Tensor key, Tensor? token, int derivative) -> Tensor",
    None,
    lambda parts, *_: parts.new_empty(parts.shape),
)
