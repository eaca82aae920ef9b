"""This module keeps float32 master weights, for the trainers that are asked for mixed precision."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from zcompile.tensor.parameter import convert
from zcompile.tensor.subclass import weight_of


def keep_master_weights(model: nn.Module) -> None:
    """Widen the sharded parameters that train in 16 bits. All ranks call this together.

    In bfloat16 an update is lost if it is less than 1/256 of its weight, as most are at a fine-tuning rate.
    """
    for param in model.parameters():
        if param.requires_grad and param.dtype in (torch.bfloat16, torch.float16) and weight_of(param):
            convert(param, Tensor.float)
