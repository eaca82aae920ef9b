"""The autograd engine and its nodes."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from zcompile.compat.frames import outermost_backward_node

_LEAF = 2**64 - 1  # the number of every AccumulateGrad


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_id() -> int | None:
    """The number of the backward pass that this thread is in."""
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def when_backward_ends(callback: Callable[[], None]) -> None:
    """Unlike `after_backward`, this also calls back if the pass raises, because the engine then drops its callbacks."""

    def finish() -> None:
        once()

    once = weakref.finalize(finish, callback)
    after_backward(finish)


def run_first(node: Any) -> None:
    """The engine then runs `node` as soon as it is ready, as it does an AccumulateGrad."""
    node._set_sequence_nr(_LEAF)


def running_edges() -> Any:
    """The `next_functions` of the autograd node now running."""
    return torch._C._current_autograd_node().next_functions  # type: ignore[attr-defined]


def next_autograd_nodes() -> list[Any]:
    """The nodes that receive the results of the autograd node now running."""
    return [following for following, _ in running_edges()]


def running_node_number() -> int:
    """Of the autograd node whose backward this thread is in: the outermost, which a forward pass made."""
    node = outermost_backward_node() or torch._C._current_autograd_node()  # type: ignore[attr-defined]
    return -1 if node is None else node._sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()


def makes_a_scalar(node: Any) -> bool:
    """Whether the forward operator of `node` gave nothing but tensors of no dimensions."""
    return all(not result.shape for result in node._input_metadata)


def next_node_number() -> int:
    """What the next autograd node that this thread makes will have."""
    return torch.autograd._get_sequence_nr()


def will_accumulate(node: Any) -> bool | None:
    """Whether this backward pass runs the AccumulateGrad `node`; None if `autograd.grad` returns its input instead."""
    try:
        return torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
    except RuntimeError as error:
        if "autograd.grad()" not in str(error):
            raise
        return None


@contextlib.contextmanager
def autograd_inside_operator() -> Iterator[None]:
    """An operator's kernel runs below autograd. Inside this, it can differentiate its own code."""
    keys = torch._C.DispatchKey
    with contextlib.ExitStack() as stack:
        for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.AutogradNestedTensor, keys.ADInplaceOrView):  # type: ignore[attr-defined]
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def saved_since(tensors: Iterable[Any], newest: int) -> tuple[list[Any], int]:
    """What the autograd nodes behind `tensors` have saved, if made after node `newest`; and the newest node now."""
    saved: list[Any] = []
    pending: list[Any] = [tensor.grad_fn for tensor in tensors if isinstance(tensor, Tensor)]
    seen: set[int] = set()
    while pending:
        node = pending.pop()
        if node is None or not newest < (number := node._sequence_nr()) < _LEAF or number in seen:
            continue
        seen.add(number)
        for following, _ in node.next_functions:
            pending.append(following)
        for name in _saved_names(node.__class__):
            try:
                slots = getattr(node, name)
            except RuntimeError:  # a backward pass has freed them already, so they take no memory
                continue
            for slot in slots if type(slots) is tuple else (slots,):
                if slot is not None:
                    saved.append(slot.data)
    return saved, max(seen, default=newest)


@functools.lru_cache(maxsize=512)
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_tensors_hooks() -> tuple[Any, Any] | None:
    """The pair that packs and unpacks what autograd saves on this thread, if there is one."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def allows_saved_tensors_hooks() -> bool:
    """`torch.func.grad` and its kin do not."""
    return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
