"""This module holds the kernels of the operators in `ops/library.py`.

A graph's `begin` node returns a *token*, a tensor that carries the run's `GraphExecutor` to the other nodes.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import SAC_IGNORED_OPS

from zcompile import compat
from zcompile.ops import library
from zcompile.planning.profile import evaluate
from zcompile.runtime.context import runtime_of
from zcompile.runtime.executor import read_handle


def _begin(handle: Tensor, schedule: str, profile: str, sizes: list[int]) -> Tensor:
    with compat.tensors.plain_ops():
        token: Any = compat.tensors.allocator(handle.device)((1,), (1,), handle.dtype)
        call = read_handle(handle)
        token.compute = call.weights[0].comm.compute
        token.executor = token.compute.run(
            runtime_of(call.weights[0]).start_graph, call, schedule, evaluate(profile, tuple(sizes))
        )
    return token


def _allgather(token: Any, number: int) -> None:
    token.compute.run(token.executor.allgather, number)


def _wait(token: Any, number: int) -> None:
    with compat.tensors.plain_ops():
        token.executor.arrived |= token.compute.call(token.executor.wait, number)


def _take(token: Any, index: int, size: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return token.executor.arrived.pop(index)


def _reduce_scatter(token: Any, number: int, grads: list[Tensor]) -> None:
    """Pass a bucket of gradients to the executor.

    This is also the fake kernel, which torch uses for real meta tensors too. A fake token has no executor.
    """
    if hasattr(token, "executor"):
        with compat.tensors.plain_ops():
            token.executor.hand_over(token.compute.call(token.executor.reduce_scatter, number, grads))


def _release(token: Any, weights: list[Tensor]) -> None:
    """Do nothing. This node is the last use of its weights, so the graph's own code drops them right after it."""


def _is_running(token: Any) -> bool:
    return type(token) is Tensor and "executor" in token.__dict__


def install() -> None:
    library.implement(library.begin, _begin)
    compat.tensors.call_directly(
        library.begin, _begin, lambda handle: type(handle) is Tensor and "stands_for" in vars(handle)
    )
    kernels: dict[Any, Any] = {
        library.allgather: _allgather,
        library.wait: _wait,
        library.take: _take,
        library.release: _release,
        library.reduce_scatter: _reduce_scatter,
    }
    for op, kernel in kernels.items():
        library.implement(op, kernel, kernel if op is library.reduce_scatter else None)
        compat.tensors.call_directly(op, kernel, _is_running)
    # A selective checkpoint must run these operators again, whatever its policy saves.
    SAC_IGNORED_OPS.update([library.begin, *kernels])
