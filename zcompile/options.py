"""This module defines and checks the options of `zcompile.shard` and of the backend."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from zcompile import compat
from zcompile.errors import nearest
from zcompile.sizes import parse_bytes

REPLICATE = "dp_replicate"
SHARD = "dp_shard"
TP = "tp"
CHANGEABLE = {"compiler", "regions", "broadcast_buffers"}  # These options may change after a model is sharded.


@dataclasses.dataclass(frozen=True)
class Options:
    compiler: str | None = "inductor"
    stage: int = 3
    memory_budget: str | int = "auto"
    transport: str = "auto"
    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    mesh: DeviceMesh | None = None
    timeout: float = 600.0
    leaf_modules: tuple[type | str, ...] | None = None
    fp32_modules: tuple[type | str, ...] | None = None
    offload: str | None = None
    secondary_shards: int | None = None
    quantize_weights: bool = False
    quantize_gradients: bool = False
    tile_tokens: int | None = None
    tile_modules: tuple[type | str, ...] | None = None
    regions: bool = True
    activations: str = "keep"
    sequence_parallel: int = 1
    broadcast_buffers: bool = True
    experts: str = "gather"

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        return cls(**checked(given))

    def wire_dtype(self, stored: torch.dtype) -> torch.dtype:
        """Return the dtype that a weight of dtype `stored` travels in, unless it is read under autocast."""
        return narrower(stored, self.param_dtype or stored)

    def sum_dtype(self, stored: torch.dtype) -> torch.dtype:
        """Return the dtype in which the ranks' gradients of a weight of dtype `stored` are added up."""
        if not stored.is_floating_point or stored.itemsize < 2:
            return stored
        return self.reduce_dtype or torch.promote_types(stored, torch.float32)

    def describe(self) -> list[str]:
        """Describe each option that all ranks must share, as text that the ranks can compare."""
        shared = (field.name for field in dataclasses.fields(self) if field.name not in ("mesh", "regions"))
        return [f"option {name}={getattr(self, name)!r}" for name in shared]

    def require_same(self, given: Mapping[str, Any]) -> None:
        """Raise if `given` would change an option that was fixed when the model was sharded."""
        wanted = {name: value for name, value in checked(given).items() if name not in CHANGEABLE}
        if wanted.get("mesh") not in (None, self.mesh) and TP in (getattr(self.mesh, "mesh_dim_names", None) or ()):
            # A tensor-parallel model is sharded over its root mesh.
            wanted["mesh"] = compat.distributed.root_mesh(wanted["mesh"])
        if differing := [name for name, value in wanted.items() if value != getattr(self, name)]:
            current, asked = (", ".join(f"{name}={of[name]!r}" for name in differing) for of in (vars(self), wanted))
            raise ValueError(
                f"The model is already sharded with {current}, so {asked} cannot apply. Pass that where the model is "
                "first sharded."
            )


def narrower(stored: torch.dtype, read: torch.dtype) -> torch.dtype:
    """Return `read` if `stored` is a wider floating-point dtype, and otherwise `stored`.

    A weight is cast before it is gathered only if the cast saves bytes.
    """
    return read if stored.is_floating_point and read.itemsize < stored.itemsize else stored


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    for name in given:
        if name not in _CHECKS:
            hint = nearest(str(name), _CHECKS) or f". The options are {', '.join(_CHECKS)}."
            raise ValueError(f"Unknown zcompile option {name!r}{hint}")
    return {name: _check(name, value) for name, value in given.items()}


def _check(name: str, value: Any) -> Any:
    try:
        return _CHECKS[name](name, value)
    # Some values, such as arrays, raise when they are merely compared with the allowed values.
    except (ArithmeticError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, ValueError) and str(error).startswith(name):
            raise
        raise ValueError(f"{name}={value!r} is not supported: {error}") from error


def _one_of(*allowed: object) -> Callable[[str, Any], Any]:
    def check(name: str, value: Any) -> Any:
        if value not in allowed:
            raise ValueError(f"{name}={value!r} is not supported. Use {' or '.join(map(repr, allowed))}.")
        return value

    return check


def _stage(name: str, value: Any) -> int:
    if type(value) is not int or not 0 <= value <= 3:
        raise ValueError(f"{name}={value!r} is not supported. Use 3, 2 or 1.")
    return max(value, 1)


def _budget(name: str, value: Any) -> str | int:
    budget = value if value in ("auto", "min") else parse_bytes(value)
    if budget is None:
        raise ValueError(
            f"{name}={value!r} is not supported. Use 'auto', 'min', a number of bytes or a size like '20GiB'."
        )
    return budget


def parse_dtype(name: str, value: Any) -> torch.dtype | None:
    if value is None:
        return None
    names = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
    dtype = getattr(torch, names.get(value, value).removeprefix("torch."), None) if isinstance(value, str) else value
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise ValueError(f"{name}={value!r} is not supported. Use bfloat16, float16 or float32, or the name of one.")
    return dtype


def _mesh(name: str, value: Any) -> DeviceMesh | None:
    if value is not None and not isinstance(value, DeviceMesh):
        raise ValueError(f"{name} must be a DeviceMesh, not {value!r}.")
    if value is not None and value.ndim > 1 and not set(value.mesh_dim_names or [""]) <= {REPLICATE, SHARD, TP}:
        raise ValueError(
            f"{name} must have one dimension, or several named 'dp_replicate', 'dp_shard' or 'tp', "
            f"not {value.mesh_dim_names}."
        )
    return value


def _count(name: str, value: Any) -> int | None:
    if value is not None and (type(value) is not int or value < 1):
        raise ValueError(f"{name} must be a positive whole number or None, not {value!r}.")
    return value


def _seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive, finite number of seconds, not {value!r}.")
    return float(value)


def _modules(name: str, value: Any) -> tuple[type | str, ...] | None:
    if value is None:
        return None
    leaves = tuple(value) if isinstance(value, list | tuple) else (value,)
    for leaf in leaves:
        if not (isinstance(leaf, str) or (isinstance(leaf, type) and issubclass(leaf, torch.nn.Module))):
            raise ValueError(f"{name} takes module classes and name patterns, not {leaf!r}.")
    return leaves


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "compiler": _one_of("inductor", "aot_eager", None),
    "regions": _one_of(True, False),
    "broadcast_buffers": _one_of(True, False),
    "stage": _stage,
    "memory_budget": _budget,
    "transport": _one_of("auto", "collective", "shared_memory"),
    "param_dtype": parse_dtype,
    "reduce_dtype": parse_dtype,
    "mesh": _mesh,
    "timeout": _seconds,
    "leaf_modules": _modules,
    "fp32_modules": _modules,
    "secondary_shards": _count,
    "tile_tokens": _count,
    "tile_modules": _modules,
    "quantize_weights": _one_of(False, True),
    "quantize_gradients": _one_of(False, True),
    "offload": _one_of(None, "optimizer", "parameters"),
    "activations": _one_of("keep", "auto", "recompute"),
    "experts": _one_of("gather", "exchange"),
    "sequence_parallel": lambda name, value: _count(name, value) or 1,
}
