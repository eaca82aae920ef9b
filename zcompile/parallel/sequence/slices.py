"""This module slices one call's tensors and joins them again. Each collective is tagged with its call."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from zcompile import compat, compiler
from zcompile.ops import library
from zcompile.parallel.sequence.group import Group

_groups: weakref.WeakValueDictionary[int, Group] = weakref.WeakValueDictionary()
_serials: weakref.WeakKeyDictionary[Group, int] = weakref.WeakKeyDictionary()
_next_serial = itertools.count()


class Slices:
    """This class slices the tensors of one call.

    All slices have the same length, so that the ranks run the same graphs and the same plan. `key` tells a graph which
    group and call it belongs to. It is a tensor and not a constant, so that calls and models share their graphs.
    """

    def __init__(self, group: Group, number: int) -> None:
        self.group = group
        self._number = number
        if group not in _serials:
            _serials[group] = next(_next_serial)
            _groups[_serials[group]] = group
        self.key: Tensor | None = torch.tensor([_serials[group], number], device="cpu")

    def places(self, tokens: int) -> Tensor:
        """Return the positions of this rank's tokens in a sequence. The last ones may lie past its end."""
        share = -(-tokens // self.group.size)
        rank = self.group.rank
        return torch.arange(rank * share, (rank + 1) * share, device=self.group.model.comm.device)

    def slice(self, full: Tensor, dim: int = 1) -> Tensor:
        """Return this rank's slice. Positions past the end repeat the last token, since zeros could give NaN."""
        tokens = full.shape[dim]
        return full.index_select(dim, self.places(tokens).clamp(max=tokens - 1).to(full.device))

    def join(self, part: Tensor, tokens: int, what: str, dim: int = 1) -> Tensor:
        """Join the ranks' slices along the dimension `dim`, which is not negative."""
        return self.stack(part, what).movedim(0, dim).flatten(dim, dim + 1).narrow(dim, 0, tokens).contiguous()

    def stack(self, value: Tensor, what: str) -> Tensor:
        """Stack the `value` of each rank."""
        return _Stack.apply(value, self, what)

    def alike(self, value: Any) -> Any:
        """Mark an argument that all ranks of the group were given, so that each gets the gradient without splitting."""
        return _Alike.apply(value, self) if isinstance(value, Tensor) and value.requires_grad else value

    def all_gather(self, value: Tensor, what: str) -> Tensor:
        group = self.group
        rows = value.new_empty((group.size, *value.shape))
        rows[group.rank].copy_(value)
        group.run("all_gather", self._number, f"joining {what}", rows, [rows.view(group.size, -1)])
        return rows

    def reduce_scatter(self, rows: Tensor, what: str) -> Tensor:
        rows, total, step = rows.contiguous(), rows.new_empty(rows.shape[1:]), f"the backward pass through {what}"
        self.group.run("reduce_scatter", self._number, step, rows, [rows.view(self.group.size, -1)], [total.view(-1)])
        return total


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, slices: Slices, what: str) -> Tensor:
        ctx.joined_slices = slices
        ctx.what = what
        return slices.all_gather(value, what)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return _SumRows.apply(grad, ctx.joined_slices, ctx.what), None, None


class _SumRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, slices: Slices, what: str) -> Tensor:
        ctx.joined_slices = slices
        ctx.what = what
        return slices.reduce_scatter(rows, what)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return _Stack.apply(grad, ctx.joined_slices, ctx.what), None, None


class _Alike(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, slices: Slices) -> Tensor:
        ctx.slices = slices
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        slices = ctx.slices
        size = ctx.slices.group.size
        what = "an argument"
        rows = torch.nn.functional.pad(grad.flatten(), (0, -grad.numel() % size)).view(size, -1)
        means = slices.stack(_SumRows.apply(rows, slices, what) / size, what)
        return means.flatten()[: grad.numel()].view(grad.shape), None


@compiler.disable
def _exchange(parts: Tensor, key: Tensor, token: Tensor | None, derivative: int) -> Tensor:
    """Give each rank its row of every rank's `parts`."""
    serial, number = key.tolist()
    group = _groups[serial]
    step = f"attention in the {'backward ' * derivative or 'forward '}pass"
    with compat.tensors.plain_ops():
        sent = parts.contiguous()
        received = torch.empty_like(sent)
        group.run("all_to_all", number, step, sent, [sent.view(group.size, -1)], [received.view(group.size, -1)])
    return received


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.derivative = inputs[3]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
    return library.exchange(grad, *ctx.saved_tensors, None, ctx.derivative + 1), None, None, None


library.implement(library.exchange, _exchange)
torch.library.register_autograd(library.exchange, _differentiate, setup_context=_save, lib=library.library)
