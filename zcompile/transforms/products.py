"""This module keeps a compiled block's products with weights for its backward pass, or multiplies again there.

`passes/selective.py` puts the nodes that call `product` into both of a block's graphs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.ops import library
from zcompile.planning.trace import Activations
from zcompile.runtime.recorder import Recorder


@dataclass
class _Products:
    """These are the products of one call of a graph.

    They hang on its handle's storage, which a checkpoint's `detach` keeps.
    """

    recorder: Recorder | None  # It is None once the forward pass has ended.
    kept: dict[int, Tensor] = field(default_factory=dict)


@contextlib.contextmanager
def forward_pass(handle: Tensor, recorder: Recorder) -> Iterator[None]:
    storage: Any = handle.untyped_storage()
    products = storage.products = _Products(recorder)
    try:
        yield
    finally:
        products.recorder = None


def carries_products(tensor: Tensor) -> bool:
    return hasattr(compat.tensors.storage_of(tensor), "products")


def kept_products(handle: Tensor) -> list[Tensor]:
    storage: Any = handle.untyped_storage()
    return list(storage.products.kept.values())


def product(handle: Tensor, number: int, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply, or take the kept result.

    Nothing is kept for a second backward pass, or for a handle that a hook has copied.
    """
    products: _Products | None = getattr(handle.untyped_storage(), "products", None)
    if products and not products.recorder and number in products.kept:
        return products.kept.pop(number)
    result = torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)
    if products and products.recorder:
        block = products.recorder.block
        if block:
            block.products += result.nbytes
            block.note_flops(2 * result.numel() * left.shape[1], result.itemsize)
        if not block or block.mode is not Activations.SELECTIVE:
            products.kept[number] = result
            products.recorder.track(result)
    return result


library.implement(library.product, product)
