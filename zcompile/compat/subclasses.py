"""Teaches a wrapper subclass to the parts of torch that `__torch_dispatch__` does not reach.

Each of these changes nothing for any other class.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.variables import higher_order_ops
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_leaves

# Those that only mark a region, as a checkpoint does, need no rule.
_HIGHER_ORDER = ("cond", "switch", "while_loop", "map_impl", "scan", "associative_scan", "flex_attention")


def add_higher_order_rule(cls: type[Tensor], rule: Callable[..., Any]) -> None:
    """For control flow and FlexAttention. `rule` takes the operator and its arguments."""

    def on_fakes(op: Any, own: Callable[..., Any], mode: Any, *args: Any, **kwargs: Any) -> Any:
        """A fake operand that comes first gets the call, and does not pass it on."""
        return rule(op, *args, **kwargs) if cls in map(type, tree_leaves(args)) else own(mode, *args, **kwargs)

    for name, op in torch._ops._higher_order_ops.items():
        if name.startswith(_HIGHER_ORDER):
            op.py_impl(cls)(functools.partial(rule, op))
            if own := op.python_key_table.get(FakeTensorMode):
                op.python_key_table[FakeTensorMode] = functools.partial(on_fakes, op, own)
    storages = higher_order_ops.get_tensor_storages  # Dynamo looks for aliases with it, and it refuses all wrappers

    def storages_of(tensor: Any) -> Any:
        inner = tensor.__tensor_flatten__()[0] if cls in type(tensor).__mro__ else None
        return storages(getattr(tensor, inner[0]) if inner else tensor)

    higher_order_ops.get_tensor_storages = storages_of


def parametrize_through_data(cls: type[Tensor]) -> None:
    """`parametrize` sets a wrapper's value with `swap_tensors`, which fails on any that Dynamo has seen."""
    swap = parametrize._maybe_set

    def assign(dest: Tensor, src: Tensor) -> None:
        if not isinstance(dest, cls):
            swap(dest, src)
        elif dest is not src:
            dest.data = src

    parametrize._maybe_set = assign
