"""Estimates a scheduled graph's compute and live memory between its collectives, for the planner.

The figures depend on this rank's shapes. They change no node's place, and are only read at run time.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from zcompile import compat
from zcompile.passes.nodes import base, calls, viewed
from zcompile.passes.plan import Plan
from zcompile.planning.profile import Polynomial, format_profile
from zcompile.runtime import graph_ops

_EDGES = (graph_ops.begin, graph_ops.wait, graph_ops.reduce_scatter)
_REDUCTIONS = {"sum", "mean", "amax", "amin", "var_mean", "prepare_softmax_online"}
_CHEAP = {"convert_element_type", "clone", "full", "iota", "cat", "slice_scatter", "constant_pad_nd", "gather"}


def write_costs(graph: fx.Graph, plan: Plan) -> fx.Graph:
    for begin in calls(graph, graph_ops.begin):
        sizes = _Sizes(graph)
        stored = _storage(graph, plan.fuses)
        begin.update_arg(2, format_profile(_rows(graph, stored, sizes)))
        begin.update_arg(3, list(sizes.inputs.values()))
    return graph


class _Sizes:
    """Turns symbolic sizes into polynomials in the graph's inputs. Any other factor counts at its present value."""

    def __init__(self, graph: fx.Graph) -> None:
        values = ((node, node.meta.get("val")) for node in graph.find_nodes(op="placeholder"))
        self.inputs = {
            compat.expression(value): node
            for node, value in values
            if isinstance(value, torch.SymInt) and compat.expression(value).is_Symbol
        }
        self._indices = {symbol: index for index, symbol in enumerate(self.inputs)}
        self._present = [compat.present_value(node.meta["val"]) for node in self.inputs.values()]
        self._known: dict[sympy.Expr, Polynomial] = {}

    def polynomial(self, size: Any) -> Polynomial:
        if not isinstance(size, torch.SymInt):
            return {(): size}
        expression = compat.expression(size)
        if expression not in self._known:
            terms: Polynomial = defaultdict(float)
            for term in sympy.Add.make_args(sympy.expand(expression)):
                coefficient, product = 1.0, []
                for factor in sympy.Mul.make_args(term):
                    root, power = factor.as_base_exp()
                    if root in self._indices and power.is_Integer and power > 0:
                        product += [self._indices[root]] * int(power)
                    else:
                        coefficient *= compat.present_value(size, factor)
                terms[tuple(sorted(product))] += coefficient
            self._known[expression] = terms
        return self._known[expression]

    def now(self, figure: Polynomial) -> float:
        return sum(value * math.prod(self._present[index] for index in product) for product, value in figure.items())


def _storage(graph: fx.Graph, fuses: bool) -> dict[fx.Node, set[fx.Node]]:
    """For each node, the nodes whose memory is read to get its value. One that is fused away has none of its own."""
    stored: dict[fx.Node, set[fx.Node]] = {}
    for node in graph.nodes:
        if source := viewed(node):
            stored[node] = stored[source]
        elif fuses and _is_fused_away(node):
            stored[node] = set().union(*(stored[source] for source in node.all_input_nodes))
        else:
            stored[node] = {node}
    return stored


def _is_fused_away(node: fx.Node) -> bool:
    users, pending = [], list(node.users)
    while pending:
        user = pending.pop()
        if viewed(user):
            pending += user.users
        else:
            users.append(user)
    # Inductor stores a value that several others read, unless it costs next to nothing to compute again.
    single = len(users) == 1 or len(node.all_input_nodes) <= 1
    return _is_pointwise(node) and single and all(_is_pointwise(user) or _name(user) in _REDUCTIONS for user in users)


def _is_pointwise(node: fx.Node) -> bool:
    return isinstance(node.target, compat.OpOverload) and (
        torch.Tag.pointwise in node.target.tags or _name(node) in _CHEAP
    )


def _name(node: fx.Node) -> str:
    return node.target.overloadpacket.__name__ if isinstance(node.target, compat.OpOverload) else ""


def _rows(
    graph: fx.Graph, stored: dict[fx.Node, set[fx.Node]], sizes: _Sizes
) -> list[tuple[Polynomial, Polynomial, Polynomial, int]]:
    last_use = {owner: node for node in graph.nodes for source in node.all_input_nodes for owner in stored[source]}
    ends: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for owner, node in last_use.items():
        ends[node].append(owner)
    backward = any(map(compat.is_tangent, graph.nodes))
    live: Polynomial = defaultdict(float)
    rows: list[list[Any]] = []
    arrived: dict[fx.Node, int] = {}

    def counts(node: fx.Node) -> bool:
        """A backward graph frees its inputs. Weights are the planner's to count."""
        return backward if node.op == "placeholder" else node.target is not graph_ops.take

    for node in graph.nodes:
        if compat.is_tangent(node):
            _add(live, _bytes(node, sizes))
        if node.op != "call_function":
            continue
        if node.target is graph_ops.reduce_scatter:  # so are gradients, once they are sent
            for owner in filter(counts, ends.pop(node, ())):
                _add(live, _bytes(owner, sizes), -1)
        if node.target in _EDGES:
            rows.append([dict(live), defaultdict(float), defaultdict(float), 0])
        elif node.target is graph_ops.take:
            arrived[node] = len(rows) - 1
        elif node.target is graph_ops.release:
            for weight in node.all_input_nodes[1:]:
                rows[arrived[weight]][3] = len(rows) - 1 - arrived[weight]
        elif node in stored[node]:
            made = _bytes(node, sizes)
            _add(live, made)
            _add(rows[-1][1], sizes.polynomial(_flops(node)))
            _add(rows[-1][2], made, 2)
            if sizes.now(live) > sizes.now(rows[-1][0]):
                rows[-1][0] = dict(live)
        for owner in filter(counts, ends.get(node, ())):
            _add(live, _bytes(owner, sizes), -1)
    return [(memory, flops, traffic, span) for memory, flops, traffic, span in rows]


def _bytes(node: fx.Node, sizes: _Sizes) -> Polynomial:
    """Each result of an operator that has several is counted at the node that picks it out."""
    value = base(node).meta.get("val")
    return sizes.polynomial(value.numel() * value.dtype.itemsize if isinstance(value, Tensor) else 0)


def _flops(node: fx.Node) -> Any:
    formula = compat.flop_registry.get(getattr(node.target, "overloadpacket", None))
    if formula is None or "val" not in node.meta:
        return 0
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
    with compat.without_guards():
        return formula(*args, **kwargs, out_val=node.meta["val"])


def _add(total: Polynomial, figure: Polynomial, times: float = 1) -> None:
    for product, value in figure.items():
        total[product] += times * value
