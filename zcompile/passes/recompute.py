"""This module stops the partitioner from saving an unsharded weight, or anything computed from weights alone."""

from __future__ import annotations

from collections.abc import Container
from typing import cast

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from zcompile import compat
from zcompile.passes import markers


def recompute_weights(joint: fx.Graph) -> set[fx.Node]:
    """Mark the nodes that are computed from weights alone for recomputation, and return them."""
    derived: set[fx.Node] = set()
    constant: set[fx.Node] = set()
    late: set[fx.Node] = set()
    for node in joint.nodes:
        inputs = node.all_input_nodes
        if node.target is markers.weight:
            derived.add(node)
        elif node.target is markers.gradient or (node.op == "call_function" and late.intersection(inputs)):
            late.add(node)  # A constant gradient would otherwise be sent in the forward pass.
        elif _is_repeatable(node) and all(
            source in derived or source in constant or _is_size(source) for source in inputs
        ):
            (derived if derived.intersection(inputs) else constant).add(node)
    for write in joint.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        save_what_reads(cast(fx.Node, write.args[0]), among=set(joint.nodes))
    for node in derived | late:
        compat.lowering.force_recompute(node)
    return derived


def save_what_reads(written: fx.Node, among: Container[fx.Node]) -> None:
    """Make the partitioner save the results that are computed from `written`, a tensor that may be overwritten.

    The partitioner could otherwise recompute those results from the tensor's new value. Only nodes in `among` are
    marked.
    """
    for node in written.users:
        if node in among and isinstance(node.target, compat.tensors.OpOverload) and not node.is_impure():
            if node.target.is_view:
                save_what_reads(node, among)
            elif isinstance(node.meta.get("val"), torch.Tensor):
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _is_repeatable(node: fx.Node) -> bool:
    if node.op == "get_attr":
        return isinstance(node.meta.get("val"), torch.Tensor)
    if isinstance(node.target, compat.tensors.OpOverload):
        return not node.is_impure() and torch.Tag.nondeterministic_seeded not in node.target.tags
    return node.op == "call_function" and getattr(node.target, "__name__", "") == "getitem"


def _is_size(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | int)
