"""This module handles frozen weights that a library has quantized. They are sharded and gathered in packed form.

Such a weight has *parts*: further tensors that its library reads to decode it. Each part becomes a separate frozen
sharded parameter, which is in the weight's `ParamGroup` but in no module. A packed weight has one of two forms, and
both are recognized by their attributes:

- bitsandbytes' `Params4bit` is itself the packed bytes, and its parts are the scales in its `quant_state`.
- A *wrapper weight*, such as torchao's tensors, is not sharded itself. Its parts are all the tensors that its
  `__tensor_flatten__` names.
"""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch
from torch import Tensor

from zcompile import compat, compiler
from zcompile.tensor.subclass import ShardedTensor, is_wrapper_weight


def is_4bit(param: Tensor) -> bool:
    return hasattr(param, "quant_state") and hasattr(param, "bnb_quantized")


def is_packed(param: Tensor) -> bool:
    return type(param) is not ShardedTensor and (is_4bit(param) or is_wrapper_weight(param))


def places(param: Any) -> dict[str, tuple[Any, str]]:
    """Map the suffix of each part's state-dict key to the object and the attribute name that hold the part."""
    if not is_packed(param):
        return {}
    if not is_4bit(param):
        return {name: (param, name) for name in param.__tensor_flatten__()[0]}
    states = {"absmax": param.quant_state, "nested_absmax": param.quant_state and param.quant_state.state2}
    return {name: (state, "absmax") for name, state in states.items() if state is not None}


def parts(param: Tensor) -> dict[str, Tensor]:
    return {name: getattr(*place) for name, place in places(param).items()}


def with_parts(param: Any, values: dict[str, Tensor], data: Tensor | None = None) -> Tensor:
    """Build an unsharded weight like `param`, of the library's own class, from the parts in `values`.

    A 4-bit weight also needs its packed bytes, as `data`.
    """
    if not is_4bit(param):
        return type(param).__tensor_unflatten__(values, param.__tensor_flatten__()[1], param.shape, param.stride())
    memo = {id(part): values[name] for name, part in parts(param).items()}
    names = ("blocksize", "compress_statistics", "quant_type", "quant_storage")
    settings = {name: getattr(param, name) for name in names}
    return param._plain_class(data, quant_state=copy.deepcopy(param.quant_state, memo), bnb_quantized=True, **settings)


class _Sharded4bit(ShardedTensor):
    """This is a base class of each sharded 4-bit weight.

    The weight keeps the library's class as another base, so that other code does not mistake its bytes for values.
    """

    _plain_class: type

    @compiler.disable
    def to(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        with compat.tensors.plain_ops():
            probe = torch.empty(0, dtype=self.dtype, device=self.device)
            unchanged = probe.to(*args, **kwargs) is probe
        return self if unchanged else self._plain().to(*args, **kwargs)

    @compiler.disable
    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copied = memo[id(self)] = self._behavior.copy_parameter(self, memo)
        vars(copied).update(copy.deepcopy({k: v for k, v in vars(self).items() if not k.startswith("_")}, memo))
        copied.__class__ = type(self)
        return copied

    def _plain(self, device: str | None = None) -> Tensor:
        all_unsharded = {name: part.full_tensor().to(device) for name, part in parts(self).items()}  # type: ignore[attr-defined]
        return with_parts(self, all_unsharded, self.full_tensor().to(device))


@functools.cache
def sharded_class(kind: Any) -> type:
    """Return the class for a sharded 4-bit weight whose library class is `kind`.

    The new class has the same name as `kind`, because some code checks only the name.
    """
    if issubclass(kind, _Sharded4bit):
        return kind
    return type(kind)(kind.__name__, (_Sharded4bit, kind), {"__module__": __name__, "_plain_class": kind})
