"""This module sends weights and gradients in 16 bits where a graph's own casts show that no value changes.

A weight that is only ever read through a cast to 16 bits is cast before its all-gather. A gradient that is computed in
16 bits and then cast to float32 is sent in 16 bits. Under autocast, this covers the weights of all matrix products.
"""

from __future__ import annotations

import torch
from torch import fx

from zcompile import compat
from zcompile.passes import markers
from zcompile.passes.nodes import aliases, calls, viewed

_CASTS = (torch.ops.aten._to_copy.default, torch.ops.prims.convert_element_type.default)
_EXPLICIT = ("to", "type", "type_as", "bfloat16", "half", "narrow")
_ADD = torch.ops.aten.add.Tensor
_NARROW = (torch.bfloat16, torch.float16)


def narrow_transfers(graph: fx.Graph) -> None:
    shared = {marker.args[1] for marker in calls(graph, markers.weight) if _shares_one_cast(marker)}
    for marker in calls(graph, markers.weight):
        _narrow_weight(graph, marker)
    for marker in calls(graph, markers.gradient):
        if marker.args[2] in shared:
            _add_before_widening(graph, marker)
        _narrow_gradient(graph, marker)


def _shares_one_cast(marker: fx.Node) -> bool:
    """Say whether a weight is read only through several of autocast's casts, which eager code merges in a cache."""
    by_autocast = [_is_cast(user) and compat.lowering.traced_function(user) not in _EXPLICIT for user in marker.users]
    return len(by_autocast) > 1 and all(by_autocast) and torch.is_autocast_cache_enabled()


def _add_before_widening(graph: fx.Graph, marker: fx.Node) -> None:
    """Sum the gradients of a shared cast in 16 bits, as under DDP.

    Eager autocast casts a weight once for all uses. Tracing casts it for each use, and so would cast each use's
    gradient to float32 before summing.
    """
    sums = []
    casts = []
    pending = [marker.all_input_nodes[0]]
    for node in pending:
        if len(node.users) > 1 or not (_is_cast(node) or (node.target is _ADD and not node.kwargs)):
            return
        if node.target is _ADD:
            sums.append(node)
            pending += node.all_input_nodes
        else:
            casts.append(node)
    dtypes = {_dtype(cast.all_input_nodes[0]) for cast in casts}
    if len(dtypes) == 1 and dtypes <= set(_NARROW):
        for cast in casts:
            cast.replace_all_uses_with(cast.all_input_nodes[0])
            graph.erase_node(cast)
        for node in reversed(sums):
            _infer_value(node)


def _narrow_weight(graph: fx.Graph, marker: fx.Node) -> None:
    rearranged = [marker]
    casts = []
    for node in rearranged:
        for user in node.users:
            if _rearranges(user, node):
                rearranged.append(user)
            elif _is_cast(user):
                casts.append(user)
            else:
                return
    dtypes = {_dtype(cast) for cast in casts}
    if len(dtypes) != 1 or (dtype := dtypes.pop()) not in _NARROW or _dtype(marker) != torch.float32:
        return
    marker.update_arg(3, dtype)
    for node in rearranged:
        _infer_value(node)
    for cast in casts:
        _drop_cast(graph, cast)


def _narrow_gradient(graph: fx.Graph, marker: fx.Node) -> None:
    chain = [marker.all_input_nodes[0]]
    while chain[-1].all_input_nodes and _rearranges(chain[-1], chain[-1].all_input_nodes[0]):
        chain.append(chain[-1].all_input_nodes[0])
    *rearranged, cast = chain
    if not _is_cast(cast) or any(len(node.users) > 1 for node in chain):
        return
    source = cast.all_input_nodes[0]
    if _dtype(source) not in _NARROW or _dtype(cast) != torch.float32:
        return
    if "dtype" in cast.kwargs:
        cast.update_kwarg("dtype", _dtype(source))
    else:
        cast.update_arg(1, _dtype(source))
    cast.meta["val"] = _with_dtype(cast.meta["val"], _dtype(source))
    for node in reversed(rearranged):
        _infer_value(node)
    _drop_cast(graph, cast)


def _rearranges(node: fx.Node, source: fx.Node) -> bool:
    """Say whether `node` only moves the elements of `source` about, so that a cast may come before or after it."""
    if node.target is torch.ops.aten.view.dtype:
        return False
    return viewed(node) is source or node.target is torch.ops.aten.clone.default


def _is_cast(node: fx.Node) -> bool:
    return node.target in _CASTS and node.meta["val"].device == node.all_input_nodes[0].meta["val"].device


def _dtype(node: fx.Node) -> torch.dtype:
    return node.meta["val"].dtype


def _with_dtype(value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    with compat.tensors.fake_mode_of(value):
        return value.to(dtype)


def _infer_value(node: fx.Node) -> None:
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
    with compat.tensors.fake_mode_of(compat.tensors.flatten(args)[0][0]):
        node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]
    node.meta.pop("tensor_meta", None)


def _drop_cast(graph: fx.Graph, cast: fx.Node) -> None:
    """Remove a cast that no longer changes the dtype. It stays as a copy if it changes strides or is returned."""
    source = cast.all_input_nodes[0]
    is_returned = any(graph.output_node() in alias.users for alias in aliases(cast))
    if cast.meta["val"].stride() == source.meta["val"].stride() and not is_returned:
        cast.replace_all_uses_with(source)
        graph.erase_node(cast)
