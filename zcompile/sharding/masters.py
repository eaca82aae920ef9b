"""This module keeps float32 master weights, for the trainer integrations when the user asks for mixed precision."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from zcompile.tensor.parameter import convert
from zcompile.tensor.subclass import weight_of


def keep_master_weights(model: nn.Module) -> None:
    """Convert the trainable 16-bit sharded parameters to float32. All ranks call this together.

    bfloat16 rounds away an update of less than about 1/256 of its weight, and at a fine-tuning learning rate most
    updates are that small.
    """
    for param in model.parameters():
        if param.requires_grad and param.dtype in (torch.bfloat16, torch.float16) and weight_of(param):
            convert(param, Tensor.float)
