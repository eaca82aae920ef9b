"""This module defines the autograd function that maps each token to the results of its experts.

The function exchanges rows whenever that gives DDP's result. Otherwise this rank works *alone*: it gets all experts,
computes its own rows, and gives autograd its rank-local gradients, as under `experts="gather"`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zcompile import compat
from zcompile.errors import ShardingError
from zcompile.parallel.experts.exchange import Batch, try_exchange
from zcompile.parallel.experts.kernel import Kernel, Task
from zcompile.tensor.read import read_alone

_BEFORE_OPERANDS = 2  # The hidden states and the router's indices have the first edges of the autograd node.


class ExpertResults(torch.autograd.Function):
    """This function returns a row for each of a token's choices. Its operands are the sharded parameters themselves."""

    @staticmethod
    def forward(ctx: Any, kernel: Kernel, task: Task, hidden: Tensor, index: Tensor, *operands: Any) -> Tensor:
        ctx.kernel = kernel
        ctx.task = task
        # A hook for saved tensors would copy whole weights, so the operands are kept and checked here instead.
        ctx.operands = operands
        ctx.versions = [operand._weight.shard.version for operand in operands]
        ctx.save_for_backward(hidden, index)
        batch = Batch(hidden, index)
        may_exchange = _reads_local_shards(operands)
        if may_exchange and (result := try_exchange(kernel, task, _weights(operands), batch)) is not None:
            return result
        values = _unsharded(task, operands, by_fetch=may_exchange)
        rows, ids, is_routed = _rows(kernel, batch)
        return kernel.run(task, values, slice(0, kernel.experts), rows, ids).masked_fill(~is_routed, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        kernel = ctx.kernel
        operands = ctx.operands
        weights = _weights(operands)
        hidden, index = ctx.saved_tensors
        batch = Batch(hidden, index, grad)
        for weight, version in zip(weights, ctx.versions):
            if weight.shard.version != version:
                raise ShardingError(f"{weight.name} was modified by an inplace operation after its forward pass.")
        wanted, is_watched = _wanted_gradients(operands)
        task = ctx.task._replace(wanted=(ctx.needs_input_grad[2], *wanted))
        if not any(task.wanted):
            return (None,) * len(ctx.needs_input_grad)
        create_graph = torch.is_grad_enabled()
        may_exchange = _reads_local_shards(operands) and not is_watched and not create_graph
        scaled = task._replace(factor=weights[0].model.grads.factor_of_pass())
        of_operands: list[Tensor | None] = [None] * len(operands)
        if not may_exchange or (of_rows := try_exchange(kernel, scaled, weights, batch)) is None:
            values = _unsharded(task, operands, by_fetch=may_exchange)
            rows, ids, is_routed = _rows(kernel, batch)
            grad = grad.masked_fill(~is_routed, 0)
            experts = slice(0, kernel.experts)
            of_rows, *of_operands = kernel.gradients(task, values, experts, rows, ids, grad, create_graph)
        of_hidden = None
        if task.wanted[0] and of_rows is not None:
            of_hidden = of_rows.unflatten(0, batch.experts.shape).sum(1)
        return None, None, of_hidden, None, *of_operands


def _weights(operands: Sequence[Any]) -> list[Any]:
    return [operand._weight for operand in operands]


def _reads_local_shards(operands: Sequence[Any]) -> bool:
    """Say whether this rank computes with the owners' values, and not with a rank-local or a `gathered` copy."""
    return not any(weight.pin_count or weight.shard.reads_rank_local for weight in _weights(operands))


def _wanted_gradients(operands: Sequence[Tensor]) -> tuple[list[bool], bool]:
    """Say which operands' gradients this pass needs, and whether any code will see one of them while it is rank-local.

    Hooks see it, and so does the caller of `autograd.grad`. An exchange never computes a rank-local gradient.
    """
    edges = compat.autograd.running_edges()
    wanted = []
    is_watched = False
    for edge, operand in enumerate(operands, _BEFORE_OPERANDS):
        accumulates = edges[edge][0] is not None and compat.autograd.will_accumulate(edges[edge][0])
        wanted.append(accumulates is not False)
        if accumulates:
            is_watched |= compat.tensors.has_user_hooks(operand) or compat.accumulators.has_node_hooks(edges, edge)
        is_watched |= accumulates is None
    return wanted, is_watched


def _unsharded(task: Task, operands: Sequence[Any], by_fetch: bool) -> list[Tensor]:
    """Return the operands' values. `by_fetch` says that the ranks have just been found out of lockstep."""
    values = [
        read_alone(operand) if by_fetch and not operand._weight.in_place else operand.full_tensor()
        for operand in operands
    ]
    return [value.to(dtype) for value, dtype in zip(values, task.dtypes)]


def _rows(kernel: Kernel, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Return each slot's row and expert, and a column that says whether the slot has an expert at all."""
    ids = batch.experts.flatten()
    rows = batch.hidden.repeat_interleave(batch.experts.shape[1], 0)
    return rows, ids.clamp(max=kernel.experts - 1), (ids < kernel.experts)[:, None]
