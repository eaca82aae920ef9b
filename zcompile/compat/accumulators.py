"""This module reaches the autograd node that adds a gradient to a leaf's `.grad`, and the hooks that users put on it.

That node, an AccumulateGrad, and its hooks live only while a graph or the user holds the node.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor


def accumulator_of(leaf: Tensor) -> Any:
    if not (leaf.requires_grad and leaf.is_leaf) or leaf.is_inference():
        return None
    with torch.inference_mode(False), torch.enable_grad():
        return Tensor.view_as(leaf, leaf).grad_fn.next_functions[0][0]  # type: ignore[union-attr]


def hand_over_hooks(old: Any, leaf: Tensor) -> None:
    """Make the new AccumulateGrad node of `leaf` run the hooks of its `old` node.

    A leaf gets a new node when its contents are swapped. If there are hooks to hand over, the new node is kept alive
    for as long as `old` lives.
    """
    before = _hooks(old.register_prehook)
    after = _hooks(old.register_hook)
    # `register_multi_grad_hook` keeps a list of nodes and asks whether each will run, so that list needs the new node.
    cells = (cell for hook in (leaf._backward_hooks or {}).values() for cell in _cells(hook, "grad_fns"))
    waiting = [nodes for cell in cells if old in (nodes := cell.cell_contents)]
    if not (before or after or waiting) or (new := accumulator_of(leaf)) is None:
        return
    for nodes in waiting:
        nodes[:] = [new if node is old else node for node in nodes]
    for hooks, register in ((before, new.register_prehook), (after, new.register_hook)):
        for key in hooks:  # The user's handle removes a hook from the old node, so look the hook up there at each call.
            register(lambda *args, hooks=hooks, key=key: hooks[key](*args) if key in hooks else None)
    old.metadata["successor"] = new


def has_node_hooks(edges: Any, index: int) -> bool:
    """Say whether the node `edges[index]` has hooks.

    Looking for hooks is slow, so it is done only if the reference count shows that other Python code holds the node.
    """
    if sys.getrefcount(edges[index][0]) <= _UNHELD:
        return False
    return bool(_hooks(edges[index][0].register_prehook) or _hooks(edges[index][0].register_hook))


def _hooks(register: Any) -> dict[int, Any]:
    with register(lambda *args: None) as handle:
        return handle.hooks_dict_ref()


def _cells(function: Any, name: str) -> list[Any]:
    if getattr(function, "__module__", None) != torch.autograd.graph.__name__:
        return []
    return [cell for key, cell in zip(function.__code__.co_freevars, function.__closure__ or ()) if key == name]


def _references_to_unheld() -> int:
    with torch.inference_mode(False), torch.enable_grad():
        # The result's graph counts as a reference to the node.
        result = torch.empty(0, device="cpu", requires_grad=True).clone()
    edges = result.grad_fn.next_functions  # type: ignore[union-attr]
    return sys.getrefcount(edges[0][0])


_UNHELD = _references_to_unheld()
