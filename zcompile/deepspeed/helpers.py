"""This module holds small functions that DeepSpeed has in its deeper modules. `aliases.py` gives them their paths."""

from __future__ import annotations

import gc
import operator
from collections.abc import Iterable
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn

from zcompile import compat

_GIB = 2**30


def recursive_getattr(model: nn.Module, module_name: str) -> Any:
    return operator.attrgetter(module_name)(model)


def recursive_setattr(model: nn.Module, module_name: str, module: Any) -> None:
    path, _, name = module_name.rpartition(".")
    setattr(recursive_getattr(model, path) if path else model, name, module)


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """Copy each tensor in `item` to `device`. The copy of a sharded tensor is unsharded."""
    return compat.tensors.map_tensors(lambda tensor: tensor.detach().to(device, copy=True), item)


def see_memory_usage(message: str, force: bool = False) -> None:
    """If `force` is set, print the memory in use on the first rank, and start a new peak."""
    if not force or (dist.is_initialized() and dist.get_rank()):
        return
    gc.collect()
    print(message)
    if torch.cuda.is_available():
        cuda = torch.cuda
        figures = {"MA": cuda.memory_allocated(), "Max_MA": cuda.max_memory_allocated()}
        figures |= {"CA": cuda.memory_reserved(), "Max_CA": cuda.max_memory_reserved()}
        cuda.reset_peak_memory_stats()
    else:
        figures = {"MA": psutil.Process().memory_info().rss}
    print("  ".join(f"{name} {nbytes / _GIB:.2f} GB" for name, nbytes in figures.items()))
    host = psutil.virtual_memory()
    print(f"CPU Virtual Memory:  used = {(host.total - host.available) / _GIB:.2f} GB, percent = {host.percent}%")


# Only DeepSpeed's own MoE layer makes what it calls expert parameters. zcompile refuses that layer, and other experts
# need no groups of their own in an optimizer. So these functions answer as DeepSpeed's do for a model without it.


def is_moe_param(param: Tensor) -> bool:
    return not getattr(param, "allreduce", True)


def split_params_into_shared_and_expert_params(params: Iterable[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    params = list(params)
    return [param for param in params if not is_moe_param(param)], list(filter(is_moe_param, params))


def split_params_into_different_moe_groups_for_optimizer(param_groups: Any, max_group_size: float = 0) -> list[Any]:
    """Return the groups as a list. `max_group_size` applies only to the groups of expert parameters."""
    if not isinstance(param_groups, dict | list | tuple):
        raise ValueError(f"Expected a group of parameters or a list of groups, not {type(param_groups).__name__}.")
    groups = [param_groups] if isinstance(param_groups, dict) else list(param_groups)
    for group in groups:
        group["params"] = list(group["params"])
    return groups
