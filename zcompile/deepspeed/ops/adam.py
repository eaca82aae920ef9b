"""This module is `deepspeed.ops.adam`: torch's fused Adam, with DeepSpeed's arguments and defaults."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from zcompile.deepspeed.optimizers import adam_settings


class FusedAdam(torch.optim.Adam):
    def __init__(
        self, params: Any, lr: float = 1e-3, bias_correction: bool = True, betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8, adam_w_mode: bool = True, weight_decay: float = 0.0, amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:  # fmt: skip
        settings = adam_settings(lr, betas, eps, weight_decay, amsgrad, bias_correction)
        super().__init__(params, *settings, fused=True, decoupled_weight_decay=adam_w_mode)
        self.set_grad_none = set_grad_none

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(getattr(self, "set_grad_none", True) if set_to_none is None else set_to_none)


class DeepSpeedCPUAdam(torch.optim.Adam):
    """Despite its name, this optimizer steps on whichever device holds its state.

    The config's `offload_optimizer` is what puts the state on the host.
    """

    def __init__(
        self, model_params: Any, lr: float = 1e-3, bias_correction: bool = True, betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8, weight_decay: float = 0.0, amsgrad: bool = False, adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:  # fmt: skip
        settings = adam_settings(lr, betas, eps, weight_decay, amsgrad, bias_correction, fp32_optimizer_states)
        super().__init__(model_params, *settings, fused=True, decoupled_weight_decay=adamw_mode)
