"""This module wraps private parts of the autograd engine and its nodes."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from zcompile.compat.frames import outermost_backward_node

_LEAF = 2**64 - 1  # Every AccumulateGrad node has this sequence number.
_graph_task = torch._C._current_graph_task_id


def in_backward() -> bool:
    return _graph_task() != -1


def backward_id() -> int | None:
    """Return the number of the backward pass that this thread is in."""
    task = _graph_task()
    return None if task == -1 else task


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def when_backward_ends(callback: Callable[[], None]) -> None:
    """Call `callback` when the backward pass ends. Unlike `after_backward`, do so even if the pass raises."""

    def finish() -> None:
        once()

    once = weakref.finalize(finish, callback)
    after_backward(finish)


def run_first(node: Any) -> None:
    """Make the engine run `node` as soon as it is ready, as it does an AccumulateGrad."""
    node._set_sequence_nr(_LEAF)


def running_edges() -> Any:
    """Return the `next_functions` of the autograd node now running."""
    return torch._C._current_autograd_node().next_functions  # type: ignore[attr-defined]


def next_autograd_nodes() -> list[Any]:
    """Return the nodes that receive the results of the autograd node now running."""
    return [following for following, _ in running_edges()]


def running_node_number() -> int:
    """Return the sequence number of this thread's outermost running backward node, or -1 if none is running.

    An inner node may come from a recomputation, but the outermost node was made by a forward pass.
    """
    node = outermost_backward_node() or torch._C._current_autograd_node()  # type: ignore[attr-defined]
    return -1 if node is None else node._sequence_nr()


def running_node_numbers() -> list[int]:
    """Return the sequence numbers of this thread's innermost and outermost running backward nodes."""
    inner = torch._C._current_autograd_node()  # type: ignore[attr-defined]
    return [] if inner is None else [inner._sequence_nr(), running_node_number()]


def node_number(node: Any) -> int:
    return node._sequence_nr()


def makes_a_scalar(node: Any) -> bool:
    """Say whether the forward operator of `node` returned only 0-dimensional tensors."""
    return all(not result.shape for result in node._input_metadata)


def next_node_number() -> int:
    """Return the sequence number that this thread's next autograd node will have."""
    return torch.autograd._get_sequence_nr()


def will_accumulate(node: Any) -> bool | None:
    """Say whether this backward pass runs the AccumulateGrad `node`.

    Return None if `autograd.grad` returns the node's gradient instead of accumulating it.
    """
    try:
        return torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
    except RuntimeError as error:
        if "autograd.grad()" not in str(error):
            raise
        return None


@contextlib.contextmanager
def autograd_inside_operator() -> Iterator[None]:
    """Turn autograd back on inside an operator's kernel, so that the kernel can differentiate its own code."""
    keys = torch._C.DispatchKey
    with contextlib.ExitStack() as stack:
        for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.AutogradNestedTensor, keys.ADInplaceOrView):  # type: ignore[attr-defined]
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def saved_since(tensors: Iterable[Any], newest: int) -> tuple[list[Any], int]:
    """Return the tensors that new autograd nodes behind `tensors` have saved, and the highest sequence number seen.

    A node is new if its sequence number is above `newest`.
    """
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
            except RuntimeError:  # A backward pass has already freed the saved tensors, so they take no memory.
                continue
            for slot in slots if type(slots) is tuple else (slots,):
                if slot is not None:
                    saved.append(slot.data)
    return saved, max(seen, default=newest)


@functools.lru_cache(maxsize=512)
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_tensors_hooks() -> tuple[Any, Any] | None:
    """Return this thread's pack and unpack hooks for saved tensors, if it has any."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def allows_saved_tensors_hooks() -> bool:
    """Say whether saved-tensor hooks may be set. `torch.func.grad` and similar transforms forbid them."""
    return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
