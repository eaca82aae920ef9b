"""Loss scaling for float16, by DeepSpeed's rules. Ranks see the same gradient norm, so they decide alike."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass
class LossScale:
    scale: float = 1.0
    window: int = 0  # steps without overflow before the scale doubles; 0 keeps it fixed
    hysteresis: int = 1  # overflows before it halves
    consecutive: bool = False  # whether they must come in a row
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
            self.overflows, self.calm = self.overflows + 1, 0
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
