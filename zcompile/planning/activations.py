"""This module predicts a recorded step under other choices of which activations to keep, recompute or offload."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from zcompile.planning.trace import Activations, BlockCall, Event, HardwareProfile, Trace

# An upgrade is a block and a new mode for it, which takes more memory than the block's previous mode.
Upgrade = tuple[int, Activations]


class _Span(NamedTuple):
    """A `_Span` is one call of a block. Its fields other than `call` are indices of events."""

    call: BlockCall
    start: int
    stop: int
    resumed: int | None  # Its backward pass begins here, if it has one.
    prefetched: int  # An offloaded input comes back here, one block before its backward pass.


def with_activations(trace: Trace, modes: Mapping[int, Activations] | None) -> Trace:
    """Return `trace` as it would be under `modes`.

    A block that `modes` omits takes its least memory. With None, each block keeps the mode that it was recorded in.
    """
    spans = _spans(trace.events)
    events = trace.events
    if not spans:
        return trace
    changes = [0] * (len(events) + 1)
    repeated = dict[int, _Span]()
    multiplied: dict[int, BlockCall] = {}  # The key is the event at which the block's products are recomputed.
    for span in spans:
        call = span.call
        mode = call.mode if modes is None else call.under(modes)
        saved = call.saved_under(mode) - call.saved_under(call.mode)
        inputs = call.input * ((call.mode is Activations.OFFLOAD) - (mode is Activations.OFFLOAD))
        if span.resumed is None:  # The call has no backward pass, so the trace does not say when its memory is freed.
            changes[span.stop] += max(saved + inputs, 0)
            continue
        changes[span.stop] += saved + inputs
        changes[span.resumed + 1] -= saved
        changes[span.prefetched] -= inputs
        if mode < Activations.SELECTIVE and call.saved:
            repeated[span.resumed] = span
        elif mode is Activations.SELECTIVE:
            multiplied[span.resumed] = call
    result: list[Event] = []
    for index, (event, change) in enumerate(zip(events, itertools.accumulate(changes))):
        result.append(dataclasses.replace(event, memory=event.memory + change))
        if index in multiplied:
            result[-1].flops += multiplied[index].product_flops
            result[-1].half_flops += multiplied[index].product_half_flops
        if again := repeated.get(index):
            shift = result[-1].memory - events[again.start].memory
            result += [
                dataclasses.replace(old, backward=True, memory=old.memory + shift, repeated=True)
                for old in events[again.start + 1 : again.stop]
            ]
    return dataclasses.replace(trace, events=result)


def upgrades(trace: Trace, hardware: HardwareProfile) -> list[Upgrade]:
    """Return the ways to spend memory on activations, best first.

    First, offloaded inputs stay on the device, since an input is much smaller than a block's activations. Next, blocks
    keep all but their matrix products, since the products take most of a block's memory and a smaller share of its
    time. Last, blocks keep everything.

    Within the last two groups, blocks are ranked by time saved for each byte. Among equals, later blocks come first,
    since their activations are freed sooner.
    """
    seconds = defaultdict[int, float](float)
    nbytes = defaultdict[int, int](int)
    calls = dict[int, BlockCall]()
    for span in reversed(_spans(trace.events)):
        if span.call.least < span.call.most:
            calls.setdefault(span.call.block, span.call)
            seconds[span.call.block] += sum(map(hardware.compute_seconds, trace.events[span.start : span.stop]))
            nbytes[span.call.block] += span.call.saved

    def worth(block: int) -> float:
        return float(f"{seconds[block] / max(nbytes[block], 1):.1e}")  # The figure is rounded so that equal blocks tie.

    at_home = [(block, Activations.RECOMPUTE) for block, call in calls.items() if call.least is Activations.OFFLOAD]
    ranked = sorted(calls, key=worth, reverse=True)
    selective = [(block, Activations.SELECTIVE) for block in ranked if calls[block].products]
    return at_home + selective + [(block, Activations.KEEP) for block in ranked]


def _spans(events: list[Event]) -> list[_Span]:
    points: dict[BlockCall, list[int]] = defaultdict(list)
    for index, event in enumerate(events):
        if event.call:
            points[event.call].append(index)
    resumed = sorted(found[2] for found in points.values() if len(found) > 2)
    before = dict(zip(resumed[1:], resumed))
    spans = []
    for call, (start, *rest) in points.items():
        # Skip a call that raised, or whose forward pass ran in the previous step.
        if rest and not events[start].backward:
            back = rest[1] if len(rest) > 1 else None
            early = before.get(back or 0, 0)
            spans.append(_Span(call, start, rest[0], back, early if early > rest[0] else back or 0))
    return spans
