"""This module estimates a scheduled graph's compute and live memory between its collectives, for the planner.

The figures depend on this rank's shapes. They change no node's place, and are only read at run time.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from zcompile import compat
from zcompile.logs import log
from zcompile.ops import library
from zcompile.passes.nodes import base, calls, is_pointwise, name_of, viewed
from zcompile.passes.plan import Plan
from zcompile.planning.profile import Polynomial, format_profile

_EDGES = (library.begin, library.wait, library.reduce_scatter)
_REDUCTIONS = {"sum", "mean", "amax", "amin", "var_mean", "prepare_softmax_online"}


def write_costs(graph: fx.Graph, plan: Plan) -> fx.Graph:
    for begin in calls(graph, library.begin):
        try:
            sizes = _Sizes(graph)
            rows = _rows(graph, _storage(graph, plan.fuses), sizes)
            inputs = list(sizes.inputs.values())
        except Exception:  # A poor estimate only costs speed, but a failed compile would end the job.
            log.warning("A graph's memory and compute cannot be estimated, so the plan omits them.", exc_info=True)
            rows = [_Row() for node in graph.nodes if node.target in _EDGES]
            inputs = []
        begin.update_arg(2, format_profile([(row.figures(), row.span) for row in rows]))
        begin.update_arg(3, inputs)
    return graph


def _zero() -> Polynomial:
    return defaultdict(float)


@dataclass
class _Row:
    """A `_Row` is a `Cost` whose sizes are still symbolic."""

    memory: Polynomial = field(default_factory=_zero)
    flops: Polynomial = field(default_factory=_zero)
    half_flops: Polynomial = field(default_factory=_zero)
    traffic: Polynomial = field(default_factory=_zero)
    span: int = 0

    def figures(self) -> tuple[Polynomial, ...]:
        return self.memory, self.flops, self.half_flops, self.traffic


class _Sizes:
    """This class turns symbolic sizes into polynomials in the graph's inputs.

    Any other factor counts at its value in the call being compiled.
    """

    def __init__(self, graph: fx.Graph) -> None:
        values = ((node, node.meta.get("val")) for node in graph.find_nodes(op="placeholder"))
        self.inputs = {
            compat.lowering.expression(value): node
            for node, value in values
            if isinstance(value, torch.SymInt) and compat.lowering.expression(value).is_Symbol
        }
        self._indices = {symbol: index for index, symbol in enumerate(self.inputs)}
        self._present = [compat.lowering.present_value(node.meta["val"]) for node in self.inputs.values()]
        self._known: dict[sympy.Expr, Polynomial] = {}

    def polynomial(self, size: Any) -> Polynomial:
        if not isinstance(size, torch.SymInt):
            return {(): size}
        expression = compat.lowering.expression(size)
        if expression not in self._known:
            terms: Polynomial = defaultdict(float)
            for term in sympy.Add.make_args(sympy.expand(expression)):
                coefficient = 1.0
                product = []
                for factor in sympy.Mul.make_args(term):
                    root, power = factor.as_base_exp()
                    if root in self._indices and power.is_Integer and power > 0:
                        product += [self._indices[root]] * int(power)
                    else:
                        coefficient *= compat.lowering.present_value(size, factor)
                terms[tuple(sorted(product))] += coefficient
            self._known[expression] = terms
        return self._known[expression]

    def now(self, figure: Polynomial) -> float:
        return sum(value * math.prod(self._present[index] for index in product) for product, value in figure.items())


def _storage(graph: fx.Graph, fuses: bool) -> dict[fx.Node, set[fx.Node]]:
    """Map each node to the nodes whose memory holds its value. A node that is fused away has no memory of its own."""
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
    users = []
    pending = list(node.users)
    while pending:
        user = pending.pop()
        if viewed(user):
            pending += user.users
        else:
            users.append(user)
    # Inductor stores a value that several nodes read, unless it costs next to nothing to compute again.
    single = len(users) == 1 or len(node.all_input_nodes) <= 1
    return is_pointwise(node) and single and all(is_pointwise(user) or name_of(user) in _REDUCTIONS for user in users)


def _rows(graph: fx.Graph, stored: dict[fx.Node, set[fx.Node]], sizes: _Sizes) -> list[_Row]:
    last_use = {owner: node for node in graph.nodes for source in node.all_input_nodes for owner in stored[source]}
    ends: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for owner, node in last_use.items():
        ends[node].append(owner)
    backward = any(map(compat.lowering.is_tangent, graph.nodes))
    live: Polynomial = defaultdict(float)
    rows: list[_Row] = []
    arrived: dict[fx.Node, int] = {}

    def counts(node: fx.Node) -> bool:
        """Say whether the end of a node's life lowers the graph's live memory.

        Only a backward graph frees its inputs. The planner counts unsharded weights separately.
        """
        return backward if node.op == "placeholder" else node.target is not library.take

    for node in graph.nodes:
        if compat.lowering.is_tangent(node):
            _add(live, _bytes(node, sizes))
        if node.op != "call_function":
            continue
        if node.target is library.reduce_scatter:  # Once a gradient is sent, the planner counts its memory instead.
            for owner in filter(counts, ends.pop(node, ())):
                _add(live, _bytes(owner, sizes), -1)
        if node.target in _EDGES:
            rows.append(_Row(dict(live)))
        elif node.target is library.take:
            arrived[node] = len(rows) - 1
        elif node.target is library.release:
            for weight in node.all_input_nodes[1:]:
                rows[arrived[weight]].span = len(rows) - 1 - arrived[weight]
        elif node in stored[node]:
            made = _bytes(node, sizes)
            _add(live, made)
            # For a backward product, the planner adds the operations itself if the plan does not keep the result.
            if not (backward and node.target is library.product):
                _add(rows[-1].half_flops if _in_half_precision(node) else rows[-1].flops, _flops(node, sizes))
            _add(rows[-1].traffic, made, 2)
            if sizes.now(live) > sizes.now(rows[-1].memory):
                rows[-1].memory = dict(live)
        for owner in filter(counts, ends.get(node, ())):
            _add(live, _bytes(owner, sizes), -1)
    return rows


def _bytes(node: fx.Node, sizes: _Sizes) -> Polynomial:
    """Return the size of a node's result. With several results, each is counted at the node that selects it."""
    value = base(node).meta.get("val")
    return sizes.polynomial(value.numel() * value.dtype.itemsize if isinstance(value, Tensor) else 0)


def _in_half_precision(node: fx.Node) -> bool:
    values = (source.meta.get("val") for source in node.all_input_nodes)
    return any(isinstance(value, Tensor) and value.is_floating_point() and value.itemsize < 4 for value in values)


def _flops(node: fx.Node, sizes: _Sizes) -> Polynomial:
    if node.target is library.product:
        return sizes.polynomial(2 * node.meta["val"].numel() * node.all_input_nodes[1].meta["val"].shape[1])
    if name_of(node) in ("_grouped_mm", "grouped_mm_fallback"):  # torch has no formula for the products of experts.
        left, right = (source.meta["val"] for source in node.all_input_nodes[:2])
        return sizes.polynomial(2 * left.numel() * right.shape[-1])
    formula = compat.lowering.flop_registry.get(getattr(node.target, "overloadpacket", None))
    if formula is None or "val" not in node.meta:
        return {}
    try:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
        with compat.lowering.without_guards():
            return sizes.polynomial(formula(*_ungrouped(node, args), **kwargs, out_val=node.meta["val"]))
    # The formulas come from torch and from other libraries, and many refuse arguments that their operator accepts.
    except Exception:
        log.info("The formula for the operations of %s failed, so the plan omits them.", node.target, exc_info=True)
        return {}


def _ungrouped(node: fx.Node, args: Any) -> list[Any]:
    """Return attention's arguments with one key head for each query head, which the formulas of torch 2.11 need."""
    if not name_of(node).startswith("_scaled_dot_product_"):
        return list(args)
    assert isinstance(node.target, compat.tensors.OpOverload)
    named = dict(zip((argument.name for argument in compat.tensors.schema(node.target).arguments), args))
    heads = named["query"].shape[:2]
    return [(*heads, *value.shape[2:]) if name in ("key", "value") else value for name, value in named.items()]


def _add(total: Polynomial, figure: Polynomial, times: float = 1) -> None:
    for product, value in figure.items():
        total[product] += times * value
