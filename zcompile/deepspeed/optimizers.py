"""This module builds the optimizers that a config can name, with DeepSpeed's defaults."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from zcompile.errors import ConfigError, nearest
from zcompile.optim.muon import Muon
from zcompile.tensor.subclass import weight_of

_THEIRS = "it is not torch's, and zcompile has no copy of it. Pass your own as optimizer="
_REFUSED = {
    **dict.fromkeys(["lamb", "onebitadam", "onebitlamb", "zerooneadam", "muadam", "muadamw", "musgd"], _THEIRS),
    "lbfgs": "it needs a closure, and the engine passes none",
    "sparseadam": "sharded gradients are dense",
}


def adam(
    params: Any, lr: float = 1e-3, betas: Sequence[float] = (0.9, 0.999), eps: float = 1e-8,
    weight_decay: float | None = None, amsgrad: bool = False, adam_w_mode: bool = True, torch_adam: bool = False,
    bias_correction: bool = True, foreach: bool | None = None, fused: bool | None = None, set_grad_none: bool = True,
    fp32_optimizer_states: bool = True,
) -> Optimizer:  # fmt: skip
    """Build the optimizer that a config calls "Adam" or "AdamW".

    As in DeepSpeed, weight decay is decoupled unless `adam_w_mode` is false. The decay defaults to 0, or to torch's
    0.01 if `torch_adam` and `adam_w_mode` together select torch's AdamW.
    """
    if weight_decay is None:
        weight_decay = 0.01 if torch_adam and adam_w_mode else 0.0
    kind = torch.optim.AdamW if adam_w_mode else torch.optim.Adam
    settings = adam_settings(lr, betas, eps, weight_decay, amsgrad, bias_correction, fp32_optimizer_states)
    return kind(params, *settings, foreach=foreach, fused=not foreach if fused is None else fused)


def adam_settings(
    lr: float, betas: Sequence[float], eps: float, weight_decay: float, amsgrad: bool, bias_correction: bool,
    fp32_optimizer_states: bool = True,
) -> tuple[float, tuple[float, float], float, float, bool]:  # fmt: skip
    """Convert DeepSpeed's arguments to the positional arguments of torch's Adam. Refuse settings that torch lacks."""
    if not (bias_correction and fp32_optimizer_states):
        raise ValueError("bias_correction and fp32_optimizer_states cannot be turned off")
    first, second = map(float, betas)
    return lr, (first, second), eps, weight_decay, amsgrad


class Lion(Optimizer):
    """Lion (Chen et al., 2023) steps by the sign of a blend of the gradient and its moving average."""

    def __init__(
        self, params: Any, lr: float = 1e-3, betas: Sequence[float] = (0.9, 0.999), weight_decay: float = 0.0
    ) -> None:
        first, second = betas
        if not (min(lr, weight_decay) >= 0 and 0 <= first < 1 and 0 <= second < 1):
            raise ValueError("lr and weight_decay must be 0 or more, and betas from 0 up to 1")
        super().__init__(params, {"lr": lr, "betas": (first, second), "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                if not self.state[param]:
                    self.state[param]["exp_avg"] = torch.zeros_like(param)
                average = self.state[param]["exp_avg"]
                (first, second) = group["betas"]
                param.mul_(1 - group["lr"] * group["weight_decay"])
                param.add_(average.lerp(param.grad, 1 - first).sign_(), alpha=-group["lr"])
                average.lerp_(param.grad, 1 - second)
        return loss


class MuonWithAdamW(Muon):
    """This is DeepSpeed's "Muon". Embeddings, heads and vectors go to AdamW, in groups of their own."""

    _most_dimensions = math.inf

    def __init__(
        self, params: Any, lr: float | None = None, momentum: float = 0.95, weight_decay: float = 0.0,
        muon_lr: float | None = None, adam_lr: float | None = None, betas: Sequence[float] = (0.9, 0.95),
        eps: float = 1e-10, ns_method: str = "gram",
    ) -> None:  # fmt: skip
        if ns_method not in ("gram", "standard"):  # These are two ways to compute one result.
            raise ValueError(f"ns_method must be 'gram' or 'standard', not {ns_method!r}")
        muon_lr, adam_lr = (
            next(r for r in rates if r is not None) for rates in ((muon_lr, lr, 0.02), (adam_lr, lr, 3e-4))
        )
        for_adam = adam([torch.empty(0, device="cpu")], adam_lr, betas, eps, weight_decay, fused=False).defaults
        given = list(params)
        groups = []
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            members = list(group["params"])
            for use_muon, defaults in ((True, {}), (False, for_adam)):
                if half := [param for param in members if _is_hidden_matrix(param) is use_muon]:
                    groups.append(defaults | group | {"params": half, "use_muon": use_muon})
        super().__init__(groups, lr=muon_lr, momentum=momentum, weight_decay=weight_decay)

    @functools.cached_property
    def _adam(self) -> Optimizer:
        """Return an AdamW that steps this optimizer's state and groups. A copy of this optimizer makes its own."""
        return adam([torch.empty(0, device="cpu")], fused=False)

    @staticmethod
    def may_change_group(param: torch.Tensor) -> bool:
        """Say whether a checkpoint may hold `param` in a different group than this optimizer chose for it.

        Checkpoints of version 0.2 have convolution weights in an AdamW group. After loading, those weights stay in that
        group, with their state.
        """
        return param.ndim > 3

    def _takes(self, group: dict[str, Any]) -> bool:
        return group.get("use_muon", True)

    def _update(self) -> None:
        super()._update()
        self._adam.state = self.state
        self._adam.param_groups = [g for g in self.param_groups if not self._takes(g)]
        self._adam.step()


def _is_hidden_matrix(param: torch.Tensor) -> bool:
    name = weight.name.lower() if (weight := weight_of(param)) else ""
    return param.ndim >= 2 and "embed" not in name and "lm_head" not in name


def find(name: str) -> Callable[..., Optimizer]:
    torchs = {key: kind for key, kind in vars(torch.optim).items() if isinstance(kind, type) and kind is not Optimizer}
    known: dict[str, Any] = torchs | {"Adam": adam, "AdamW": adam, "Lion": Lion, "Muon": MuonWithAdamW}
    found = {key.lower(): kind for key, kind in known.items()}.get(name.lower())
    if name.lower() in _REFUSED or found is None:
        raise ConfigError(
            _REFUSED.get(
                name.lower(),
                f"there is no such optimizer{nearest(name, [key for key in known if key.lower() not in _REFUSED])}",
            )
        )
    return found


def build(name: str, arguments: dict[str, Any], params: Any) -> Optimizer:
    make = find(name)
    try:
        return make(params, **arguments | ({"adam_w_mode": True} if name.lower() == "adamw" else {}))
    except Exception as error:  # torch's constructors raise many kinds of error for a bad value.
        raise ConfigError(f"{name} cannot be built from optimizer.params: {error}") from error
