"""This module spends a memory budget on whatever saves the most time: communication, or recomputation."""

from __future__ import annotations

import bisect
import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from zcompile.planning.activations import upgrades, with_activations
from zcompile.planning.simulate import Simulation, Stretch, Timeline
from zcompile.planning.trace import Activations, Decisions, HardwareProfile, ReshardPolicy, Trace, least

MARGIN = 1.03  # A predicted peak is multiplied by this, to cover what the profile does not see.
_WORTH_MORE_TRAFFIC = 0.995  # A plan that sends more bytes must take at most this share of the time.
_DEPTHS = (1, 2, 4, 8)  # These are multiples of the least prefetch depth.


class _Offer(NamedTuple):
    """An `_Offer` is a chance to spend `nbytes` over some stretches of the step, and save one transfer in each."""

    weight: int
    keep: ReshardPolicy | None  # None means that the offer is to defer the weight's gradient.
    nbytes: int
    stretches: list[Stretch]


def floor(trace: Trace, prefetch_depth: int | None = None) -> Decisions:
    """Return the plan that needs least memory."""
    floors = {weight: least(sizes.stage) for weight, sizes in trace.sizes.items()}
    keep = {weight: keep for weight, (keep, _) in floors.items()}
    return Decisions(
        prefetch_depth or trace.prefetch_depth, keep, {weight for weight, (_, hold) in floors.items() if hold}
    )


def smallest_budget(trace: Trace, hardware: HardwareProfile) -> int:
    return math.ceil(Simulation(with_activations(trace, {}), hardware).run(floor(trace)).peak * MARGIN)


def choose(trace: Trace, hardware: HardwareProfile, limit: int) -> Decisions:
    """Return the fastest plan found within `limit`, or the floor if none fits.

    Retaining a weight saves time only if compute would wait for its gather. So the search first gives the blocks'
    activations all the memory that they can take. It then moves memory from activations to weights in steps, for as
    long as compute still waits for transfers and the predicted step gets faster.
    """
    # Planning for a slower link leaves room for the jitter of a real one.
    hardware = dataclasses.replace(hardware, bandwidth=hardware.bandwidth * 0.75)
    room = int(limit / MARGIN)
    steps = upgrades(trace, hardware)

    def after(count: int) -> Simulation:
        return Simulation(with_activations(trace, dict(steps[:count])), hardware)

    most = bisect.bisect(range(1, len(steps) + 1), room, key=lambda count: after(count).run(floor(trace)).peak)
    kept = sum(mode >= Activations.SELECTIVE for _, mode in steps[:most])
    best = floor(trace)
    seconds = math.inf
    for count in sorted({most - kept * quarters // 4 for quarters in range(5)}, reverse=True):
        decisions, timeline = _choose_for_weights(after(count), room)
        if timeline is None or timeline.seconds >= 0.99 * seconds:
            break
        best = dataclasses.replace(decisions, activations=dict(steps[:count]))
        seconds = timeline.seconds
        if timeline.exposed < 0.01 * seconds:
            break
    return best


def _choose_for_weights(simulation: Simulation, room: int) -> tuple[Decisions, Timeline | None]:
    """Choose which weights to retain and which gradients to defer.

    Deferring saves a reduction, but the device must add to the unsharded gradient. On a fast link, the addition
    takes longer than the reduction.
    """
    offers = _offers(simulation)
    best, fastest = _choose_depth(simulation, offers, room)
    gradients = [offer for offer in offers if offer.keep is None and offer.weight in best.defer_reduce]
    for deferred in (gradients[: len(gradients) // 2], []) if gradients else ():
        fewer = [offer for offer in offers if offer.keep is not None] + deferred
        decisions, timeline = _choose_depth(simulation, fewer, room)
        if timeline and fastest and timeline.seconds < _WORTH_MORE_TRAFFIC * fastest.seconds:
            best = decisions
            fastest = timeline
    return best, fastest


def _choose_depth(simulation: Simulation, offers: list[_Offer], room: int) -> tuple[Decisions, Timeline | None]:
    best = floor(simulation.trace)
    fastest = None
    for times in _DEPTHS:
        decisions = _fill(simulation, offers, times * simulation.trace.prefetch_depth, room)
        timeline = simulation.run(decisions)
        if timeline.peak <= room and (fastest is None or timeline.seconds < 0.99 * fastest.seconds):
            best = decisions
            fastest = timeline
    return best, fastest


def _offers(simulation: Simulation) -> list[_Offer]:
    """Return the offers, best first. Each retained byte saves a byte of traffic, so shorter stretches are better."""
    sizes = simulation.trace.sizes

    def for_weights() -> Iterator[_Offer]:
        for weight in simulation.uses:
            covered = set(simulation.retained(weight, least(sizes[weight].stage)[0]))
            for keep in (ReshardPolicy.AFTER_BACKWARD, ReshardPolicy.ON_WRITE):
                stretches = sorted(set(simulation.retained(weight, keep)) - covered)
                if any(stop in simulation.uses[weight] for _, stop in stretches):
                    covered.update(stretches)
                    yield _Offer(weight, keep, sizes[weight].gathered, stretches)

    def for_gradients() -> Iterator[_Offer]:
        for weight in simulation.gradients:
            if not least(sizes[weight].stage)[1] and (stretches := list(simulation.deferred(weight))):
                yield _Offer(weight, None, sizes[weight].accumulated, stretches)

    ranked = []
    lengths = dict[int, float]()
    for offer in (*for_weights(), *for_gradients()):
        length = sum(stop - start for start, stop in offer.stretches) / len(offer.stretches)
        if offer.keep:  # Retaining a weight until it is written builds on retaining it until backward.
            length = lengths[offer.weight] = max(length, lengths.get(offer.weight, 0))
        if not sizes[offer.weight].frugal:
            ranked.append((length, offer))
    return [offer for _, offer in sorted(ranked, key=lambda pair: pair[0])]


def _fill(simulation: Simulation, offers: list[_Offer], prefetch_depth: int, room: int) -> Decisions:
    everything = floor(simulation.trace, prefetch_depth)
    for offer in offers:
        _accept(everything, offer)
    if simulation.run(everything).peak <= room:
        return everything
    base = torch.tensor(simulation.run(floor(simulation.trace, prefetch_depth)).memory, device="cpu")
    # Retaining weights moves the other gathers, so the true peak can differ from the sum of the offers.
    allowed = room
    for _ in range(4):
        decisions = _take_greedily(floor(simulation.trace, prefetch_depth), offers, allowed - base)
        excess = simulation.run(decisions).peak - room
        if excess <= 0:
            return decisions
        allowed -= excess + simulation.trace.bucket_bytes // 4
    return floor(simulation.trace, prefetch_depth)


def _take_greedily(decisions: Decisions, offers: list[_Offer], free: torch.Tensor) -> Decisions:
    refused = set()
    for offer in offers:
        if offer.keep and offer.weight in refused:
            continue
        parts = [free[start:stop] for start, stop in offer.stretches if start < stop]
        if all(part.min() >= offer.nbytes for part in parts):
            for part in parts:
                part -= offer.nbytes
            _accept(decisions, offer)
        elif offer.keep:
            refused.add(offer.weight)
    return decisions


def _accept(decisions: Decisions, offer: _Offer) -> None:
    if offer.keep is None:
        decisions.defer_reduce.add(offer.weight)
    else:
        decisions.reshard[offer.weight] = offer.keep
