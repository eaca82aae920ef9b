"""This module keeps a rank-local `.grad` that the user has stored, an *alias*, in step with the gradient.

DDP averages in place, into the tensor that `.grad` returned. So an alias goes through three states:

1. It is a plain tensor, from the read of `.grad` to the end of the next backward pass outside `no_sync`.
2. `redirect` then gives it the class `_AwaitingAverage`, whose next use starts the gradient sync.
3. The sync calls `release`, and turns the alias into the sharded average.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from zcompile import compat
from zcompile.runtime.state import ModelState, ShardedParam


def note(weight: ShardedParam, grad: Tensor) -> None:
    if weight.grad_aliases is None:
        weight.grad_aliases = weakref.WeakValueDictionary()
    weight.grad_aliases[id(grad)] = grad


def redirect(weights: Iterable[ShardedParam], model: ModelState, sync: Callable[[str], None]) -> None:
    for weight in [weight for weight in weights if weight.model is model and weight.grad_aliases]:
        # The deferred gradient may itself be an alias, and the runtime needs a tensor that stays plain.
        if (deferred := weight.grad_state.local_grad) is not None:
            weight.grad_state.replace_local_grad(deferred.detach())
        for tensor in (weight.grad_aliases or {}).values():
            tensor._sync_grads = functools.partial(sync, f"using the gradient of {weight.name}")
            tensor.__class__ = _AwaitingAverage


def release(weight: ShardedParam) -> list[Tensor]:
    """Forget the weight's aliases. Make those that were awaiting the average plain again, and return them."""
    aliases = list((weight.grad_aliases or {}).values())
    weight.grad_aliases = None
    return [_plain_again(tensor) for tensor in aliases if type(tensor) is _AwaitingAverage]


class _AwaitingAverage(Tensor):
    _sync_grads: Callable[[], None]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if compat.autograd.in_backward():
            with compat.tensors.without_torch_function():
                return func(*args, **kwargs or {})
        compat.tensors.map_tensors(_await_average, (args, kwargs))
        return func(*args, **kwargs or {})


def _await_average(tensor: Any) -> None:
    if type(tensor) is _AwaitingAverage:
        tensor._sync_grads()
    if type(tensor) is _AwaitingAverage:
        _plain_again(tensor)


def _plain_again(tensor: Any) -> Tensor:
    tensor.__class__ = Tensor
    del tensor._sync_grads
    return tensor
