"""This module saves and restores the global random generators of Python, NumPy and torch."""

from __future__ import annotations

import importlib.util
import random
from typing import Any

import torch


def capture(device: torch.device) -> dict[str, Any]:
    state = {"python": random.getstate(), "cpu": torch.get_rng_state()}
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    if numpy := _numpy():
        kind, keys, *rest = numpy.random.get_state()
        state["numpy"] = (kind, keys.tolist(), *rest)
    return state


def restore(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)
    if "numpy" in state and (numpy := _numpy()):
        numpy.random.set_state(state["numpy"])


def _numpy() -> Any:
    return importlib.util.find_spec("numpy") and importlib.import_module("numpy")
