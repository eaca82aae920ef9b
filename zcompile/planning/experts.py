"""This module compares the two values of the option `experts`, for a step that has been recorded with one of them.

Gathers cost the same for any batch, and overlap with compute. Exchanges cost in proportion to the tokens, the step
waits for them, and the owners compute one more forward pass. Routing is taken to be even.
"""

from __future__ import annotations

from typing import NamedTuple

from zcompile.planning.simulate import Timeline
from zcompile.planning.trace import HardwareProfile
from zcompile.sizes import format_bytes

_MOST_TOKENS = 2**24


class ExpertLoad(NamedTuple):
    """An `ExpertLoad` sums up a model's expert layers, and the batches of one step."""

    mode: str  # The step ran with this value of the option.
    divides: bool  # Each rank's local shards are whole experts, which exchanging needs.
    weights: frozenset[int]
    layers: int
    gathered: int  # This is the size in bytes of all experts as they are gathered.
    reduced: int  # This is the size of their gradients as they are sent.
    row_bytes: int  # This is the size of one token's rows in all layers.
    flops: float  # One token's forward pass takes this many operations in the experts.
    is_half: bool  # Those operations are in 16 bits.
    recomputes: bool
    slowdown: float  # A byte of an all-to-all takes this many times as long as a byte of a gather.
    tokens: tuple[int, ...]  # Each micro-batch has this many tokens on this rank.


class _Costs:
    """This class predicts a step in either mode, with `scale` times as many tokens as were recorded."""

    def __init__(self, load: ExpertLoad, timeline: Timeline, hardware: HardwareProfile, spare: int) -> None:
        self._load = load
        self._hardware = hardware
        rate = hardware.flops * (hardware.half_speed_up if load.is_half else 1)
        self._forward = sum(load.tokens) * load.flops / rate
        self._passes = 2 + bool(load.reduced) + load.recomputes
        recorded_passes = self._passes + (load.mode == "exchange")
        self._other_compute = max(timeline.seconds - timeline.exposed - recorded_passes * self._forward, 0)
        others = (move for move in timeline.moves if load.weights.isdisjoint(move.weights))
        self._other_transfers = sum(move.end - move.start for move in others)
        # The plan would spend `spare` bytes on keeping experts for a whole step, and then on deferring their gradients.
        batches = len(load.tokens)
        kept = min(max(spare, 0), load.gathered)
        deferred = min(max(spare - load.gathered, 0) // 2, load.reduced)
        self.gather_bytes = 2 * batches * load.gathered - (2 * batches - 1) * kept
        self.gather_bytes += batches * load.reduced - (batches - 1) * deferred
        self._exchanges = 5 + 2 * load.recomputes
        self.exchange_bytes = self._exchanges * sum(load.tokens) * load.row_bytes

    def gathering(self, scale: float = 1) -> float:
        compute = scale * (self._other_compute + self._passes * self._forward)
        return max(compute, self._other_transfers + self.gather_bytes / self._hardware.bandwidth)

    def exchanging(self, scale: float = 1) -> float:
        load = self._load
        compute = scale * (self._other_compute + (self._passes + 1) * self._forward)
        waits = scale * self.exchange_bytes * load.slowdown / self._hardware.bandwidth
        waits += (self._exchanges + 1) * load.layers * len(load.tokens) * self._hardware.latency
        return waits + max(compute, self._other_transfers)

    def even_at(self) -> int | None:
        """Return about how many tokens a micro-batch needs for gathering to be faster, or None if it always is."""
        recorded = max(self._load.tokens)
        tokens = _MOST_TOKENS
        while tokens and self.gathering(tokens / recorded) <= self.exchanging(tokens / recorded):
            tokens = int(tokens / 1.02)
        return tokens or None


def compare(load: ExpertLoad, timeline: Timeline, hardware: HardwareProfile, limit: int | None) -> list[str]:
    """Return the lines of a table of both modes, and of advice on which one to choose."""
    costs = _Costs(load, timeline, hardware, spare=limit - timeline.peak if limit else 0)
    nbytes = {"gather": costs.gather_bytes, "exchange": costs.exchange_bytes}
    seconds = {"gather": costs.gathering(), "exchange": costs.exchanging(), load.mode: timeline.seconds}
    if load.mode == "gather":
        nbytes["gather"] = sum(move.nbytes for move in timeline.moves if not load.weights.isdisjoint(move.weights))
    lines = [f"{f'Experts, at {max(load.tokens):,} tokens a rank':36}{'moved':>12}{'predicted step':>18}"]
    for mode, moved in nbytes.items():
        label = f'  experts="{mode}"' + " (in use)" * (mode == load.mode)
        lines.append(f"{label:36}{format_bytes(moved):>12}{seconds[mode] * 1000:>15,.1f} ms")
    best = min(seconds, key=seconds.__getitem__)
    advice = f'Choose experts="{best}".'
    if best == "exchange" and not load.divides:
        advice += " That needs a mesh with replicas, since the experts do not divide among these ranks."
    if (even := costs.even_at()) and (best == "exchange") == (even > max(load.tokens)):
        advice += f" Exchanging is predicted to be faster below about {float(f'{even:.2g}'):,.0f} tokens a rank."
    return [*lines, advice]
