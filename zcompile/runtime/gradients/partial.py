"""This module defines the `.grad` that code sees inside a backward pass, once a part of it has been sent."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from zcompile import compat
from zcompile.errors import ShardingError

WAY_OUT = "Shard with stage=1, which keeps unsharded gradients, or with a larger memory_budget."

# These operators lead to the same final gradient, whichever part is missing from their first operand.
_ADDING = {"add", "addmm", "addcmul", "sub", "index_add", "scatter_add", "__iadd__", "__isub__", "__radd__"}
_ALIASING = {"__get__", "detach", "view", "view_as", "reshape", "flatten", "t", "transpose", "narrow", "contiguous"}
_DESCRIBING = {"size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "element_size", "__len__"}


class PartialGradient(Tensor):
    """Code may add to this gradient, as fused backward kernels do. Any use that depends on its values is refused."""

    plain: Tensor
    _weight_name: str

    @classmethod
    def of(cls, plain: Tensor, weight_name: str) -> PartialGradient:
        partial = plain.as_subclass(cls)
        partial.plain = plain
        partial._weight_name = weight_name
        return partial

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = [value for value in compat.tensors.flatten((args, kwargs))[0] if isinstance(value, cls)]
        first = operands[0]
        name = function.__name__
        adds = (name in _ADDING or name.removesuffix("_") in _ADDING) and not (kwargs or {}).keys() - {"alpha", "value"}
        if len(operands) > 1 or not args or args[0] is not first or not (adds or name in _ALIASING | _DESCRIBING):
            raise ShardingError(
                f"Inside this backward pass, the .grad of {first._weight_name} lacks a part that has been sent to "
                f"other ranks already. It can be added to, but {name} needs all of it. {WAY_OUT}"
            )
        result = function(first.plain, *args[1:], **kwargs or {})
        if result is first.plain:
            return first
        return cls.of(result, first._weight_name) if isinstance(result, Tensor) else result
