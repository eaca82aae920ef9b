"""This module runs an expert layer's own code on plain tensors that hold some or all of its experts."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zcompile import compat
from zcompile.tensor import packed


class Adapter(NamedTuple):
    """An adapter is LoRA on one of the layer's parameters. Its two factors are laid out as PEFT lays them out."""

    parameter: str
    scaling: float
    is_swapped: bool  # The parameter's last dimension is its input's.


class Task(NamedTuple):
    """A task says what is to be computed. Ranks exchange rows only if their tasks are equal.

    The task's *operands* are the layer's parameters, or the parts of the packed ones, and then each adapter's factors.
    """

    dtypes: tuple[torch.dtype, ...]  # Each operand is used in this dtype.
    adapters: tuple[Adapter, ...]
    row_dtype: torch.dtype
    row_width: int
    autocast: torch.dtype | None
    # In a backward pass, this says which gradients are needed: that of the rows, and then that of each operand.
    wanted: tuple[bool, ...] = ()
    factor: float = 1  # The operands' gradients are multiplied by this.

    @property
    def stacked(self) -> int:
        """Return how many of the operands are stacked by expert. The rest are factors."""
        return len(self.dtypes) - 2 * len(self.adapters)


class _Packing(NamedTuple):
    """This is what it takes to rebuild a packed parameter from its parts."""

    kind: Any
    parts: list[str]
    context: Any
    shape: torch.Size
    stride: tuple[int, ...]


class Kernel:
    """A kernel is a layer without its parameters, so it keeps no weight alive."""

    def __init__(self, layer: Any) -> None:
        self.experts: int = layer.num_experts
        # One row takes this many multiplications in its expert.
        self.multiplications = sum(p.shape[1:].numel() for p in parameters_of(layer).values() if p.ndim == 3)
        self._kind = type(layer)
        self._attributes = vars(compat.modules.without_hooks(layer))  # A later hook must not join a recomputation.
        self._attributes.pop("forward", None)
        self._packings = {name: _packing_of(param) for name, param in parameters_of(layer).items()}
        self._attributes[compat.modules.PARAMETERS] = {}

    def run(self, task: Task, values: Sequence[Tensor], experts: slice, rows: Tensor, ids: Tensor) -> Tensor:
        """Return the result of expert `ids[n]` for each row `n`, without any routing weight.

        The stacked operands among `values` hold only `experts`, from whose start the `ids` count.
        """
        layer = object.__new__(self._kind)
        vars(layer).update(self._attributes, num_experts=experts.stop - experts.start)
        with _autocast(rows.device, None):
            vars(layer).update(self._parameters(task, values, experts))
        with _autocast(rows.device, task.autocast):
            return self._kind.forward(layer, rows, ids[:, None], rows.new_ones(len(rows), 1))

    def gradients(
        self, task: Task, values: Sequence[Tensor], experts: slice, rows: Tensor, ids: Tensor, grad: Tensor,
        create_graph: bool = False,
    ) -> list[Tensor | None]:  # fmt: skip
        """Repeat `run`, and return the gradients that `task.wanted` lists, with None for the others."""
        inputs = [rows, *values]
        with _recording():
            if not create_graph:
                inputs = [t.detach().requires_grad_() if wanted else t for t, wanted in zip(inputs, task.wanted)]
            result = self.run(task, inputs[1:], experts, inputs[0], ids)
            targets = [tensor for tensor, wanted in zip(inputs, task.wanted) if wanted]
            grads = iter(torch.autograd.grad(result, targets, grad, create_graph=create_graph, materialize_grads=True))
        return [next(grads) if wanted else None for wanted in task.wanted]

    def _parameters(self, task: Task, values: Sequence[Tensor], experts: slice) -> dict[str, Tensor]:
        remaining = iter(values)
        parameters = {}
        for name, packing in self._packings.items():
            if packing is None:
                parameters[name] = next(remaining)
                continue
            parts = {part: next(remaining) for part in packing.parts}
            shape = (experts.stop - experts.start, *packing.shape[1:])
            parameters[name] = packing.kind.__tensor_unflatten__(parts, packing.context, shape, packing.stride)
        for adapter in task.adapters:
            base = parameters[adapter.parameter]
            down = next(remaining).unflatten(0, (self.experts, -1))[experts].to(base.dtype)
            up = next(remaining).unflatten(1, (-1, self.experts)).permute(2, 0, 1)[experts].to(base.dtype)
            factors = (up, down) if adapter.is_swapped else (down.mT, up.mT)
            parameters[adapter.parameter] = torch.baddbmm(base, *factors, alpha=adapter.scaling)
        return parameters


def parameters_of(layer: nn.Module) -> dict[str, Tensor]:
    return {name: param for name, param in sorted(compat.modules.own_parameters(layer).items()) if param is not None}


def operands_of(layer: nn.Module) -> list[Tensor]:
    """Return the layer's stacked operands, in the order that a `Kernel` expects."""
    return [part for param in parameters_of(layer).values() for part in packed.parts(param).values() or [param]]


def _packing_of(param: Any) -> _Packing | None:
    if not packed.is_packed(param):
        return None
    parts, context = param.__tensor_flatten__()
    return _Packing(type(param), parts, context, param.shape, param.stride())


def _autocast(device: torch.device, dtype: torch.dtype | None) -> contextlib.AbstractContextManager[Any]:
    if compat.tensors.autocast_dtype(device) == dtype:
        return contextlib.nullcontext()
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


@contextlib.contextmanager
def _recording() -> Iterator[None]:
    """Record a small autograd graph of our own, and differentiate it on this thread.

    A rank that drains a replayed schedule may be anywhere: in an operator, in a checkpointed block, or on a background
    thread while autograd's thread for the device waits for it.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(compat.autograd.autograd_inside_operator())
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if compat.autograd.saved_tensors_hooks():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
        yield
