"""This module keeps a full fine-tuning from quietly leaving out the encoded weights, which cannot be trained."""

from __future__ import annotations

import weakref
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from zcompile import compiler
from zcompile.encoded.tensor import Encoded
from zcompile.errors import ShardingError, some
from zcompile.logs import log_on_first_rank

_unchecked: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_hooks: list[Any] = []


def _awaiting(model: nn.Module) -> dict[str, Encoded]:
    return {name: p for name, p in model.named_parameters() if isinstance(p, Encoded) and p.awaits_training}


def decode_unfrozen(model: nn.Module) -> None:
    """Decode the weights that nobody has frozen, for a trainer. All ranks call this together."""
    if weights := _awaiting(model):
        log_on_first_rank(f"zcompile decodes {len(weights)} fp8 or MXFP4 weights, since they are to be trained.")
    for weight in weights.values():
        weight.requires_grad_()


def check_at_first_step(model: nn.Module) -> None:
    """Have the first step of an optimizer over `model` raise if an encoded weight is neither frozen nor decoded."""
    _unchecked.add(model)
    if not _hooks:
        _hooks.append(register_optimizer_step_pre_hook(_check))


@compiler.disable
def _check(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for model in list(_unchecked):
        stepped = {param for group in optimizer.param_groups for param in group["params"]}
        if stepped.isdisjoint(model.parameters()):
            continue
        if weights := _awaiting(model):
            raise ShardingError(
                f"{some(list(weights))} would not be trained, since fp8 and MXFP4 weights stay packed. To train them, "
                "load the model with a quantization_config that has dequantize=True, or call model.requires_grad_() "
                "before building the optimizer. To leave them as they are, call requires_grad_(False) on them."
            )
        _unchecked.discard(model)
