"""This module checks a scheduled graph, from its nodes and its schedule alone."""

from __future__ import annotations

from collections import Counter, deque
from typing import Any

from torch import fx

from zcompile.ops import library
from zcompile.passes import markers
from zcompile.passes.nodes import calls, positions, readers
from zcompile.passes.numbering import KINDS
from zcompile.passes.plan import Plan
from zcompile.planning.schedule import parse_schedule


class ScheduleError(RuntimeError):
    """This error says that a pass made a graph that would compute a wrong result, or hold weights for too long."""


def verify(graph: fx.Graph, plan: Plan) -> fx.Graph:
    position = positions(graph)
    for node in graph.nodes:
        _require(node.target not in (markers.weight, markers.gradient), f"{node} was not scheduled")
        for source in node.all_input_nodes:
            _require(position[source] < position[node], f"{node} uses {source} before it is there")
    for begin in calls(graph, library.begin):
        _check_schedule(begin, position)
    for weight in calls(graph, library.take):
        *earlier, last = sorted([weight, *readers(weight)], key=position.__getitem__)
        early = any(node.target is library.release for node in earlier)
        _require(not early, f"{last} uses {weight} after its release")
        _require(last.target is library.release, f"{weight} is never released")
    return graph


def _check_schedule(begin: Any, position: dict[fx.Node, int]) -> None:
    steps = parse_schedule(begin.args[1])
    started = 0
    in_flight = deque[tuple[int, ...]]()
    arrived = set[int]()
    reduced = Counter[int]()
    for node in sorted(begin.users, key=position.__getitem__):
        if node.target is library.take:
            _require(node.args[1] in arrived, f"weight {node.args[1]} is used before its wait")
            arrived.remove(node.args[1])
        elif node.target not in (library.release, library.exchange):
            kind = KINDS[node.target]
            _require(kind != "wait" or bool(in_flight), f"{node} does not follow its allgather")
            in_order = started < len(steps) and (node.args[1], kind) == (started, steps[started].kind)
            _require(in_order, f"{node} is not entry {started} of the schedule")
            indices = steps[started].indices
            if kind == "gather":
                in_flight.append(indices)
            elif kind == "wait":
                _require(in_flight.popleft() == indices, f"{node} is not for the oldest allgather")
                arrived.update(indices)
            else:
                _require(len(node.args[2]) == len(indices), f"{node} lacks a gradient")
                reduced.update(indices)
            started += 1
    _require(started == len(steps), f"entry {started} of the schedule never starts")
    _require(not in_flight, "nothing waits for an allgather")
    for index in reduced | begin.meta.get("zcompile_gradients", Counter()):
        _require(reduced[index] == 1, f"the gradient of weight {index} is reduced {reduced[index]} times")


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise ScheduleError(f"zcompile made an invalid schedule: {fault}.")
