"""This module keeps a compiled block's matrix products with weights for its backward pass, or recomputes them there.

`passes/selective.py` puts the nodes that call `product` into the block's forward graph and its backward graph.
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
    """This class holds the matrix products that one call of a graph has kept.

    It is an attribute of the handle's storage, because activation checkpointing detaches the handle, and a detached
    tensor shares the original's storage but not its attributes.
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
    """Compute a matrix product, or in the backward pass return the result that the forward pass has kept.

    A kept result is returned only once, so a second backward pass multiplies again. So does a backward pass whose
    handle was copied by a hook for saved tensors.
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
