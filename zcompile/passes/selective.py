"""This module implements selective recomputation for `activations="auto"`.

A block saves only results that are expensive to recompute, and the plan may drop its matrix products too.

Pointwise operators and views are always computed again in the backward pass, where they fuse with their readers. So
what is left to save is the block's input, attention's result, and the products with weights. Each of those products
becomes a `zcompile::product` node in both graphs. At run time the backward node takes the forward node's result if the
plan has kept that result, and multiplies again if not. So a new plan needs no new graph, and none of the model's Python
code runs twice.
"""

from __future__ import annotations

import operator

import torch
from torch import Tensor, fx

from zcompile import compat
from zcompile.ops import library
from zcompile.passes import markers
from zcompile.passes.nodes import base, calls, is_pointwise, viewed
from zcompile.passes.recompute import save_what_reads

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


def recompute_cheap_operators(joint: fx.Graph, from_weights: set[fx.Node]) -> None:
    """Mark cheap operators for recomputation. `from_weights` are the nodes that are computed from weights alone."""
    weights = calls(joint, markers.weight)
    if not weights or any(compat.lowering.is_in_checkpoint(node) for node in joint.nodes):
        return  # Either there are no weights, or an activation checkpoint already decides what to recompute.
    backward: set[fx.Node] = set()
    for node in joint.nodes:
        if compat.lowering.is_tangent(node) or (node.op != "output" and backward.intersection(node.all_input_nodes)):
            backward.add(node)
    needed = {source for node in backward for source in node.all_input_nodes} - backward - from_weights
    handle = weights[0].all_input_nodes[0]
    results = {base(node) for node in joint.output_node().all_input_nodes} - backward
    constants = {
        node for node in compat.lowering.inputs_without_gradients(joint) if isinstance(node.meta.get("val"), Tensor)
    }
    # The caller may write to the graph's results and constant inputs before the backward pass, unless eager autograd
    # would have saved them too.
    for writable in (results | constants) - set(map(base, needed)) - from_weights:
        save_what_reads(writable, among=set(joint.nodes) - backward - from_weights)
    for number, node in enumerate(reversed(list(joint.nodes))):
        if node not in needed or "recompute" in node.meta or node in results:
            continue
        is_product = node.target in _PRODUCTS and not node.kwargs and from_weights.intersection(node.all_input_nodes)
        if is_product or _is_cheap(node):
            needed.update(set(node.all_input_nodes) - from_weights)
            compat.lowering.force_recompute(node)
        if is_product:
            *bias, left, right = node.args
            node.target = library.product
            node.args = (handle, number, left, right, bias[0] if bias else None)


def _is_cheap(node: fx.Node) -> bool:
    """Say whether to recompute `node`.

    A mask is saved, because it is smaller than its inputs. A random result is saved too.
    """
    value = node.meta.get("val")
    if node.target is operator.getitem or viewed(node):
        return base(node) is not node
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return False
    return is_pointwise(node) and not node.is_impure() and torch.Tag.nondeterministic_seeded not in node.target.tags  # type: ignore[union-attr]
