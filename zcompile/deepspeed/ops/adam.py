"""`deepspeed.ops.adam`: torch's fused Adam, with DeepSpeed's arguments and defaults."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


class _Adam(torch.optim.Adam):
    def __init__(
        self, params: Any, lr: float, bias_correction: bool, betas: Sequence[float], eps: float, weight_decay: float,
        amsgrad: bool, decoupled: bool,
    ) -> None:  # fmt: skip
        if not bias_correction:
            raise ValueError("bias_correction cannot be turned off.")
        first, second = map(float, betas)
        super().__init__(
            params, lr, (first, second), eps, weight_decay, amsgrad, fused=True, decoupled_weight_decay=decoupled
        )


class FusedAdam(_Adam):
    def __init__(
        self, params: Any, lr: float = 1e-3, bias_correction: bool = True, betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8, adam_w_mode: bool = True, weight_decay: float = 0.0, amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:  # fmt: skip
        super().__init__(params, lr, bias_correction, betas, eps, weight_decay, amsgrad, adam_w_mode)
        self.set_grad_none = set_grad_none

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(getattr(self, "set_grad_none", True) if set_to_none is None else set_to_none)


class DeepSpeedCPUAdam(_Adam):
    """It steps where the state is. The config's `offload_optimizer` puts that on the host."""

    def __init__(
        self, model_params: Any, lr: float = 1e-3, bias_correction: bool = True, betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8, weight_decay: float = 0.0, amsgrad: bool = False, adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:  # fmt: skip
        if not fp32_optimizer_states:
            raise ValueError("fp32_optimizer_states cannot be turned off. The state has the master weights' dtype.")
        super().__init__(model_params, lr, bias_correction, betas, eps, weight_decay, amsgrad, adamw_mode)
