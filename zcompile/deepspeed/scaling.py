"""This module tracks what a loss is multiplied by: the loss scale of float16, and one over the accumulation steps.

The gradients of an engine's model must carry each of that engine's two factors exactly once. But the backward pass may
be started by the engine itself, by another engine whose model consumes this model's output, or by the script. So the
loss may carry other factors, or none. `gradient_factor` returns the multiplier that corrects the gradients.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from zcompile import compat
from zcompile.errors import ConfigError


class _Loss(NamedTuple):
    scale: float
    steps: int  # The engine or the script has divided the loss by this many accumulation steps.


# This lists the loss factors of each running backward pass whose loss an engine has prepared. Autograd's threads read
# the list too.
_running: list[_Loss] = []


@contextlib.contextmanager
def prepared_loss(scale: float, accumulation_steps: int) -> Iterator[None]:
    """Record the factors of the loss during a backward pass that an engine starts."""
    _running.append(loss := _Loss(scale, accumulation_steps))
    try:
        yield
    finally:
        _running.remove(loss)


def scaled(loss: Tensor, scale: float) -> Tensor:
    """Multiply `loss` by `scale`, and hook the result so that any backward pass through it records that scale."""

    def note_pass(_: Tensor) -> None:
        _running.append(running := _Loss(scale, steps=1))
        compat.autograd.when_backward_ends(lambda: _running.remove(running))

    result = loss.float() * scale
    if result.requires_grad:
        result.register_hook(note_pass)
    return result


def gradient_factor(scale: float, accumulation_steps: int) -> float:
    """Return the factor that the running backward pass's gradients lack, for an engine with these settings."""
    if not _running and scale != 1:
        raise ConfigError("fp16 needs a scaled loss. Call engine.backward(loss), or engine.scale(loss).backward().")
    loss = _running[0] if _running else _Loss(1, steps=1)
    return scale / loss.scale * loss.steps / accumulation_steps


@dataclass
class LossScale:
    """This class adjusts the loss scale by DeepSpeed's rules.

    Ranks see the same gradient norm, so they decide alike.
    """

    scale: float = 1.0
    window: int = 0  # The scale doubles after this many steps without overflow. 0 keeps it fixed.
    hysteresis: int = 1  # The scale halves after this many overflows.
    consecutive: bool = False  # This says whether those overflows must come in a row.
    least: float = 1.0
    overflows: int = 0
    calm: int = 0

    @classmethod
    def from_section(cls, fp16: dict[str, Any]) -> LossScale:
        if fp16.get("loss_scale"):
            return cls(fp16["loss_scale"])
        return cls(
            2.0 ** fp16.get("initial_scale_power", 16),
            fp16.get("loss_scale_window", 1000),
            fp16.get("hysteresis", 2),
            fp16.get("consecutive_hysteresis", False),
            fp16.get("min_loss_scale", 1.0),
        )

    def update(self, overflow: bool) -> None:
        if not self.window:
            return
        if overflow:
            self.overflows = self.overflows + 1
            self.calm = 0
            if self.overflows >= self.hysteresis:
                if self.scale <= self.least:
                    raise FloatingPointError(
                        f"Gradients overflow even at fp16.min_loss_scale={self.least:g}. Use bf16, or a lower rate."
                    )
                self.scale = max(self.scale / 2, self.least)
            return
        grows = self.calm > 0 and self.calm % self.window == 0
        self.calm += 1
        if grows or self.consecutive:
            self.overflows = 0
        if grows:
            self.scale *= 2
