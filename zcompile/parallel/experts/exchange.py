"""This module runs one exchange: rows go to the owners of their experts, and the results come back.

In a backward pass, each row travels with the gradient of its result, and the row's own gradient comes back. The owner's
gradients already are sums over all the senders, so they need no reduce-scatter.

An exchange counts as one collective of a replayed schedule. A rank that drains the schedule sends no rows, but still
computes for the ranks that do.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from zcompile import compat
from zcompile.comm.transport import Finish
from zcompile.interrupts import uninterrupted
from zcompile.parallel.experts.kernel import Kernel, Task
from zcompile.parallel.experts.routing import Round, Routing, count_rows, even_counts
from zcompile.profiling import logged
from zcompile.runtime.context import runtime_of
from zcompile.runtime.state import ShardedParam, names
from zcompile.timing import TRANSFERS, waiting

# A replayed schedule must not keep a model alive, so it finds a layer's kernel by the layer's first weight.
_kernels: weakref.WeakKeyDictionary[ShardedParam, Kernel] = weakref.WeakKeyDictionary()
# While an owner differentiates, about this many tensors as wide as each side of the layer's products are alive.
_TEMPORARIES = 4


class Batch(NamedTuple):
    hidden: Tensor  # It has a row for each token.
    experts: Tensor  # These are the experts that the router chose for each token.
    grad: Tensor | None = None  # In a backward pass, this has the gradient of each slot's result.


@uninterrupted
def try_exchange(kernel: Kernel, task: Task, weights: list[ShardedParam], batch: Batch) -> Tensor | None:
    """Exchange the rows of `batch` if the ranks are in lockstep, and otherwise return None.

    The result has a row for each slot: the expert's result or, in a backward pass, the gradient of the row.
    """
    runtime = runtime_of(weights[0])
    _kernels[weights[0]] = kernel

    def describe() -> tuple[str, int]:
        return f"exchanging {'gradients' if task.wanted else 'tokens'} for {names(weights)}", sum(
            weight.nbytes for weight in weights
        )

    _record(task, weights, batch.experts.numel())
    key = ("experts", tuple(weight.id for weight in weights), task)
    if not runtime.agreement.decide(key, describe, training=runtime.agreement.training).lockstep:
        return None
    result = runtime.comm.compute.call(functools.partial(_join, task, weights), batch)
    if trained := [weight for weight, wanted in zip(weights, task.wanted[1:]) if wanted]:
        runtime.note_grads_reduced(trained)
    return result


def _record(task: Task, weights: list[ShardedParam], rows: int) -> None:
    """Tell the planner what this exchange costs under even routing."""
    runtime = runtime_of(weights[0])
    if runtime.off_training_thread or runtime.write_phase:
        return
    stacks = weights[: task.stacked]
    for weight in stacks:
        weight.configure(stays_with_owner=True)
    transfers = 2 + any(task.wanted[:1])
    nbytes = transfers * rows * task.row_width * task.row_dtype.itemsize * runtime.comm.all_to_all_slowdown
    passes = 1 + any(task.wanted[:1]) + any(task.wanted[1:])
    flops = passes * 2 * rows * _kernels[weights[0]].multiplications
    is_half = bool(task.autocast) or task.dtypes[0].itemsize < 4
    runtime.recorder.note_exchange(tuple(weight.id for weight in stacks), round(nbytes), flops, is_half)


@uninterrupted
def _join(task: Task, weights: list[ShardedParam], batch: Batch | None = None) -> Tensor:
    runtime = runtime_of(weights[0])
    try:
        with compat.tensors.plain_ops(), runtime.agreement.replay.as_one(functools.partial(_join, task), weights):
            return _Exchange(task, weights).run(batch)
    except Exception as error:
        # The peers wait for rows that only this rank can compute, so none of them can go on.
        if not runtime.client.failure:
            runtime.client.abort(f"rank {runtime.client.name} failed while it ran {names(weights)}: {error!r}")
        raise


class _Exchange:
    def __init__(self, task: Task, weights: list[ShardedParam]) -> None:
        self._task = task
        self._weights = weights
        self._kernel = _kernels[weights[0]]
        self._runtime = runtime_of(weights[0])
        self._comm = weights[0].comm
        self._transport = weights[0].model.routes.to_experts
        self._sums: dict[int, Tensor] = {}  # These are the operands' gradients so far, by operand.
        # The sum over all senders can overflow float16 where no rank's own gradient does. Dividing by a power of two
        # beforehand prevents that, and rounds nothing.
        is_half = torch.float16 in (task.autocast, task.row_dtype, *task.dtypes)
        self._divisor = 2 ** (self._comm.world - 1).bit_length() if is_half else 1

    def run(self, batch: Batch | None) -> Tensor:
        task = self._task
        hidden, index, grad = batch or self._no_batch()
        values = self._values()
        routing = Routing(index, self._all_counts(index), self._weights[0].shard.layout, self._comm.shard_rank)
        result = hidden.new_zeros(index.numel(), task.row_width)
        for step in routing:
            rows = hidden[step.slots // index.shape[1]]
            if grad is not None:
                rows = torch.cat([rows, grad[step.slots]], 1)
            rows = self._all_to_all(rows, step.sent, step.received)
            rows = self._compute(values, routing.experts, rows, step)
            if grad is None or task.wanted[0]:
                result[step.slots] = self._all_to_all(rows, step.received, step.sent)
        self._runtime.recorder.note_scratch(self._scratch_bytes(values, routing.most_rows) + 3 * result.nbytes)
        if any(task.wanted[1:]):
            self._deliver(values)
        return result

    def _no_batch(self) -> Batch:
        hidden = torch.empty(0, self._task.row_width, dtype=self._task.row_dtype, device=self._comm.device)
        index = torch.empty(0, 1, dtype=torch.long, device=self._comm.device)
        return Batch(hidden, index, hidden if self._task.wanted else None)

    def _values(self) -> list[Tensor]:
        """Return this rank's experts, and the unsharded factors, which PEFT does not order by expert."""
        task = self._task
        shards = [weight.shard for weight in self._weights]
        offload = self._runtime.offload
        values = offload.on_device(shards[: task.stacked], task.dtypes[: task.stacked])
        if offload.uploaded is not None:
            self._comm.streams.wait(offload.uploaded)
        if task.adapters:
            values += self._runtime.start_gather(shards[task.stacked :], lockstep=True).wait()
        return [value.to(dtype) for value, dtype in zip(values, task.dtypes)]

    def _all_counts(self, index: Tensor) -> Tensor:
        """Return every sender's count for every expert, on the host. This waits for the device."""
        experts = self._kernel.experts
        if index.is_meta:
            return even_counts(index.numel(), experts, self._comm.world)
        counts = index.new_empty((self._comm.world, experts), dtype=torch.long)
        counts[self._comm.shard_rank] = count_rows(index, experts)
        with logged("experts", counts.nbytes):
            self._wait(self._transport.all_gather([counts]))
            return counts.cpu()

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        arrived = rows.new_empty(sum(received), rows.shape[1])
        with logged("experts", rows.nbytes):
            self._wait(self._transport.all_to_all_rows(rows, arrived, sent, received))
        return arrived

    def _wait(self, finish: Finish) -> None:
        with waiting(TRANSFERS):
            self._comm.complete(finish, f"the tokens for {self._weights[0].name}")

    def _compute(self, values: Sequence[Tensor], experts: slice, arrived: Tensor, step: Round) -> Tensor:
        """Return what goes back to the senders of the rows that have `arrived`."""
        task = self._task
        rows = arrived[:, : task.row_width]
        if not len(rows):
            return rows.contiguous()
        if not task.wanted:
            return self._kernel.run(task, values, experts, rows, step.ids).contiguous()
        grad = arrived[:, task.row_width :]
        if self._divisor > 1:
            grad = grad / self._divisor
        of_rows, *of_operands = self._kernel.gradients(task, values, experts, rows, step.ids, grad)
        for number, part in enumerate(of_operands):
            if part is not None and number in self._sums:
                self._sums[number] += part
            elif part is not None:
                self._sums[number] = part.to(self._weights[number].sum_dtype).contiguous()
        if of_rows is None:
            return rows
        return (of_rows * self._divisor if self._divisor > 1 else of_rows).contiguous()

    def _deliver(self, values: Sequence[Tensor]) -> None:
        """Hand the operands' gradients to the runtime. An owner that got no rows has zeros, as under DDP."""
        task = self._task
        owned: dict[ShardedParam, Tensor] = {}
        factors: dict[ShardedParam, Tensor] = {}
        for number, (weight, value, wanted) in enumerate(zip(self._weights, values, task.wanted[1:])):
            if not wanted:
                continue
            total = self._sums.pop(number, None)
            total = torch.zeros_like(value, dtype=weight.sum_dtype) if total is None else total
            if number < task.stacked:
                owned[weight] = total.mul_(task.factor * self._divisor / self._comm.topology.size)
            else:
                factors[weight] = total.mul_(task.factor * self._divisor)
        self._runtime.add_owned_grads(owned)
        self._runtime.reduce_grads(factors)

    def _scratch_bytes(self, values: Sequence[Tensor], most_rows: int) -> int:
        """Estimate an owner's memory under the worst routing, so that the plan leaves room for any routing."""
        task = self._task
        layouts = [weight.shard.layout for weight in self._weights[: task.stacked]]
        widths = 2 * task.row_width + max(size for layout in layouts for size in layout.shape[1:])
        copies = sum(value.nbytes for value in values) * (1 + bool(task.wanted) + bool(task.adapters))
        return _TEMPORARIES * most_rows * widths * task.row_dtype.itemsize + copies
