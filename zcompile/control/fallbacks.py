"""This module warns the user, once, if the ranks are often out of lockstep."""

from __future__ import annotations

import os
import warnings
from pathlib import Path

import torch

from zcompile import compat

_STEPS = 5
_READS = 2000
LIBRARY_FOLDERS = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")


class Fallbacks:
    def __init__(self) -> None:
        self._steps = self._steps_alone = self._reads = 0
        self._told = False

    def note(self, what: str, reason: str) -> None:
        self._steps_alone += not self._reads
        self._reads += 1
        often = self._steps_alone >= max(_STEPS, self._steps / 4) or self._reads > _READS
        if often and not self._told:
            self._told = True
            place = f" at {at[0]}:{at[1]}" if (at := compat.frames.first_place_outside((*LIBRARY_FOLDERS, "<"))) else ""
            warnings.warn(
                f"zcompile often fetches weights on demand, because the ranks do different things: here, {what}{place} "
                f"({reason}). The result is the same, but slower. If ranks use different parts of a module, name it "
                "in leaf_modules; to generate or evaluate, use zcompile.gathered(model).",
                stacklevel=2,
            )

    def next_step(self) -> None:
        self._steps += 1
        self._reads = 0
