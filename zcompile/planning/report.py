"""This module describes a plan and its predicted cost in words."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from zcompile.errors import some
from zcompile.planning.experts import ExpertLoad, compare
from zcompile.planning.simulate import Move, Timeline
from zcompile.planning.trace import Activations, Decisions, HardwareProfile, ReshardPolicy, Trace
from zcompile.sizes import format_bytes

_SHOWN_BUCKETS = 400


@dataclass(frozen=True)
class Explanation:
    """An `Explanation` has the predictions for one rank and one step. `str` gives the full report."""

    peak_bytes: int
    step_seconds: float
    exposed_seconds: float
    text: str

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"<Explanation: peak {format_bytes(self.peak_bytes)}, step {_ms(self.step_seconds)}>"


def describe(
    trace: Trace,
    decisions: Decisions,
    timeline: Timeline,
    hardware: HardwareProfile,
    limit: int | None,
    experts: ExpertLoad | None,
    with_buckets: bool,
) -> str:
    sections = [_summary(trace, decisions, timeline, hardware, limit), _graphs(trace)]
    sections += [compare(experts, timeline, hardware, limit)] if experts else []
    sections += [_buckets(trace, timeline)] if with_buckets else []
    return "\n\n".join("\n".join(lines) for lines in sections)


def _summary(
    trace: Trace, decisions: Decisions, timeline: Timeline, hardware: HardwareProfile, limit: int | None
) -> list[str]:
    def total(weights: Iterable[int], field: str) -> str:
        sizes = [getattr(trace.sizes[weight], field) for weight in weights if weight in trace.sizes]
        return f"{sum(map(bool, sizes))} ({format_bytes(sum(sizes))})"

    def retained(keep: ReshardPolicy) -> str:
        return total((weight for weight, chosen in decisions.reshard.items() if chosen is keep), "gathered")

    moved = {kind: sum(m.nbytes for m in timeline.moves if m.kind == kind) for kind in ("gather", "reduce")}
    rows = {
        "Memory budget": format_bytes(limit) if limit else "min",
        "Predicted peak memory": format_bytes(timeline.peak),
        "Predicted step": _ms(timeline.seconds),
        "Predicted exposed communication": _ms(timeline.exposed),
        "Gathered, and reduced, in a step": f"{format_bytes(moved['gather'])}, {format_bytes(moved['reduce'])}",
        "Buckets": f"{format_bytes(trace.bucket_bytes)}, up to {decisions.prefetch_depth} in flight each way",
        "Weights retained until backward": retained(ReshardPolicy.AFTER_BACKWARD),
        "Weights retained until written": retained(ReshardPolicy.ON_WRITE),
        "Gradients deferred under no_sync": total(decisions.defer_reduce, "accumulated"),
        **_blocks(trace, decisions),
        "Link": f"{format_bytes(hardware.bandwidth)}/s, latency {_ms(hardware.latency)}",
        "Device": f"{hardware.flops / 1e9:,.0f} GFLOP/s"
        + f", and {hardware.half_speed_up:.1f} times that in 16 bits" * (hardware.half_speed_up != 1),
    }
    return [f"{label + ':':34}{value}" for label, value in rows.items()]


def _blocks(trace: Trace, decisions: Decisions) -> dict[str, str]:
    calls = {event.call.block: event.call for event in trace.events if event.call}
    modes = Counter(call.under(decisions.activations) for call in calls.values())
    words = {Activations.KEEP: "kept", Activations.RECOMPUTE: "recomputed", Activations.OFFLOAD: "offloaded"}
    counts = [f"{modes[mode]} {word}" for mode, word in words.items()]
    if modes[Activations.SELECTIVE]:
        counts.insert(1, f"{modes[Activations.SELECTIVE]} kept without matrix products")
    return {"Blocks' activations": ", ".join(counts)} if calls else {}


def _graphs(trace: Trace) -> list[str]:
    forward = [event for event in trace.events if not event.backward]
    runs = Counter(event.graph for event in forward if event.kind == "start" and event.graph)
    breaks = {place.ending for place in runs if place.ending}
    lines = [f"Graphs: {len(runs)}. Graph breaks: {len(breaks)}."]
    for place, count in runs.items():
        lines.append(
            f"  {place.name}, run {count}x" + (f", ends in a graph break: {place.ending}" * bool(place.ending))
        )
    eager = dict.fromkeys(weight for event in forward if not event.graph for weight in event.weights)
    return [*lines, f"  On the eager path: {_names(trace, list(eager))}"] if eager else lines


def _buckets(trace: Trace, timeline: Timeline) -> list[str]:
    """Return one line for each bucket. Times count from the start of the step."""

    def at(index: int, edge: int = 0) -> str:
        return f"{timeline.compute[min(index, len(timeline.compute) - 1)][edge] * 1000:9.1f}"

    def line(move: Move) -> str:
        phase = (
            "backward" if trace.events[move.issued if move.kind == "reduce" else move.needed].backward else "forward"
        )
        used = at(move.needed) if move.kind == "gather" else f"{'':9}"
        released = at(move.released, move.kind == "gather")
        return (
            f"{move.kind:7}{phase:9}{format_bytes(move.nbytes):>10}{move.start * 1000:9.1f}{move.end * 1000:9.1f}"
            f"{used}{released}  {_names(trace, move.weights)}"
        )

    heads = "".join(f"{head:>9}" for head in ("starts", "arrives", "used", "released"))
    lines = [f"{'Bucket, and predicted ms':26}{heads}", *map(line, itertools.islice(timeline.moves, _SHOWN_BUCKETS))]
    more = len(timeline.moves) - _SHOWN_BUCKETS
    return [*lines, f"... and {more} more"] if more > 0 else lines


def _names(trace: Trace, weights: list[int] | tuple[int, ...]) -> str:
    return some((trace.sizes[weight].name for weight in weights), most=2)


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.{1 if seconds >= 1e-3 else 3}f} ms"
