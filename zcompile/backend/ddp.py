"""This module gives the result of `torch.compile` the attributes that scripts use on DDP's wrapper.

Dynamo needs the wrapper to keep torch's class, so `require_backward_grad_sync` cannot be a property. A pre-hook reads
it at each call instead.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from torch import nn

from zcompile import compat, compiler
from zcompile.sharding.contexts import no_sync

_FLAG = "require_backward_grad_sync"  # The wrapper passes an assignment on to the model.


def add_attributes(wrapper: nn.Module, model: nn.Module) -> None:
    """Add DDP's attributes to a new wrapper. An attribute that the model has itself takes precedence."""
    model = compat.dynamo.unwrap_compiled(model)
    compat.wrapper.give_wrappers_a_truth_value()
    vars(model).setdefault(_FLAG, True)
    ours = {"module": model, "no_sync": functools.partial(no_sync, model)}
    vars(wrapper).update({name: value for name, value in ours.items() if not hasattr(model, name)})
    wrapper.register_forward_pre_hook(_FollowFlag(model))


class _FollowFlag:
    """This pre-hook makes the model follow `require_backward_grad_sync`.

    A call with the flag off enters a `no_sync` block, and the model stays in that block until a call with the flag on.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._block = contextlib.ExitStack()

    @compiler.disable
    def __call__(self, wrapper: nn.Module, args: Any) -> None:
        with self._block.pop_all():
            if not vars(self._model).get(_FLAG, True):
                self._block.enter_context(no_sync(self._model))
