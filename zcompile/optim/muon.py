"""This module implements `zcompile.optim.Muon`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zcompile import compat, compiler
from zcompile.optim import matrices
from zcompile.tensor.subclass import covers_shard, shard_of


class Muon(torch.optim.Muon):
    """This optimizer is `torch.optim.Muon` with each matrix orthogonalized on one rank. All ranks step it together.

    It has the same arguments, state and results as `torch.optim.Muon`, so each can load the other's state dict. It also
    takes parameters of three dimensions, such as stacked experts, and treats each slice as a separate matrix.

    Raises:
        ValueError: An argument is out of range, or a parameter is neither a matrix nor a stack of them.
    """

    _most_dimensions: float = 3

    def __init__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        # The base class would refuse a stack of matrices.
        super().__init__([torch.empty(1, 1, device="cpu")], *args, **kwargs)
        torch.optim.Optimizer.__init__(self, params, self.defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for param in self.param_groups[-1]["params"] if self._takes(self.param_groups[-1]) else ():
            if not 2 <= param.ndim <= self._most_dimensions or param.is_complex():
                self.param_groups.pop()
                raise ValueError(
                    f"Muon takes real matrices and stacks of them, not {param.dtype}{list(param.shape)}. "
                    "Give other parameters to AdamW."
                )

    def _takes(self, group: dict[str, Any]) -> bool:
        return True

    @compiler.disable
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._update()
        return loss

    def _update(self) -> None:
        groups = filter(self._takes, self.param_groups)
        work = [
            (p, group, self._direction(p, group)) for group in groups for p in group["params"] if p.grad is not None
        ]
        sharded = {shard_of(update): group for _, group, update in work if covers_shard(update)}
        matrices.transform(list(sharded), lambda shard, matrix: _orthogonalized(matrix, sharded[shard]))
        for param, group, update in work:
            if not covers_shard(update):  # The update is not sharded, or tensor parallelism has split it.
                update = _orthogonalized(update, group)
            rate = float(group["lr"])
            param.mul_(1 - rate * group["weight_decay"])
            param.add_(
                update,
                alpha=-compat.optimizers.muon_rate(rate, group["adjust_lr_fn"], matrices.matrix_shape(param.shape)),
            )

    def _direction(self, param: Any, group: dict[str, Any]) -> Tensor:
        grad = param.grad
        state = self.state[param]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(grad)
        average = state["momentum_buffer"].lerp_(grad, 1 - group["momentum"])
        return (grad.lerp(average, group["momentum"]) if group["nesterov"] else average).to(torch.bfloat16, copy=True)


def _orthogonalized(update: Tensor, group: dict[str, Any]) -> Tensor:
    if update.ndim > 2:
        stack = update.reshape(-1, *matrices.matrix_shape(update.shape))
        return torch.stack([_orthogonalized(matrix, group) for matrix in stack]).view(update.shape)
    return compat.optimizers.newton_schulz(update, group["ns_coefficients"], group["ns_steps"], group["eps"])
