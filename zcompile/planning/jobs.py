"""This module predicts a job that has not started, from one recorded step of its model.

It also searches for a job that fits.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from zcompile.planning.activations import with_activations
from zcompile.planning.choose import choose, floor, smallest_budget
from zcompile.planning.experts import ExpertLoad
from zcompile.planning.simulate import Simulation
from zcompile.planning.trace import Activations, Decisions, Event, HardwareProfile, Trace

_FULL = torch.float32.itemsize
# Each pair is the size of the optimizer's state and of its step's temporaries, in copies of the trained weights.
OPTIMIZERS = {
    "adamw": (2, 1),
    "adamw-fused": (2, 0),
    "adamw-8bit": (2 * (1 + 4 / 256) / _FULL, 0),
    "muon": (1, 0.5),
    "lion": (1, 1),
    "sgd-momentum": (1, 0),
    "sgd": (0, 0),
}
# These are bytes for each element: half a byte, plus a scale for every 64 elements. The scale takes 4 bytes, or is
# itself quantized.
QUANTIZED = {"4bit": 1 / 2 + 4 / 64, "4bit-double": 1 / 2 + (1 + 4 / 256) / 64}
_MODES = {
    "keep": (Activations.KEEP, Activations.KEEP),
    "auto": (Activations.OFFLOAD, Activations.KEEP),
    "recompute": (Activations.RECOMPUTE, Activations.RECOMPUTE),
}
_TILE_TOKENS = 1024


@dataclass(frozen=True)
class Job:
    """A `Job` has the flags of `zcompile plan` as fields. Trained weights are float32, and frozen ones have `dtype`."""

    ranks: int
    length: int
    batch: int = 1
    micro_batches: int = 1
    dtype: torch.dtype = torch.bfloat16
    autocast: bool = False
    checkpointing: bool = False
    stage: int = 3
    replicas: int = 1
    lora: int | None = None
    lora_targets: tuple[str, ...] = ()
    freeze: tuple[str, ...] = ()
    reference: bool = False
    tile_tokens: int | None = None
    sequence_parallel: int = 1
    activations: str = "keep"
    offload: str | None = None
    optimizer: str = "adamw"
    quantize: str | None = None
    experts: str = "gather"

    def as_recorded(self) -> Job:
        """Return the job to record, without the options that can be predicted from another recording."""
        return dataclasses.replace(self, activations="keep", offload=None, optimizer="adamw", quantize=None)


class Recording(NamedTuple):
    """A `Recording` is one step, with no optimizer, of a model whose weights all have the job's dtype."""

    trace: Trace
    resident: int  # These bytes were live before the step, so each event's figure includes them.
    trained: int  # This is the number of trainable elements in this rank's shards.
    frozen: int
    # This has the number of local elements of each frozen weight that would be quantized, by its id.
    linear: dict[int, int]
    experts: ExpertLoad | None = None


class Prediction:
    def __init__(self, job: Job, recording: Recording, hardware: HardwareProfile) -> None:
        self.hardware = hardware
        self.experts = recording.experts
        (states, temporaries) = OPTIMIZERS[job.optimizer]
        narrow = job.dtype.itemsize
        masters = recording.trained * _FULL
        packed, shrink = (recording.linear, QUANTIZED[job.quantize] / narrow) if job.quantize else ({}, 1)
        frozen = recording.frozen * narrow - int(sum(packed.values()) * narrow * (1 - shrink))
        self.on_host = int(frozen + masters * (2 + states + temporaries)) if job.offload else 0
        on_device = {None: masters + frozen, "optimizer": recording.trained * narrow + frozen, "parameters": 0}
        self._weights = on_device[job.offload]
        self._masters = 0 if job.offload else masters
        self._state = int(states * self._masters)
        self._temporaries = int(temporaries * self._masters)
        self.resident = self._weights + self._state

        trace = recording.trace
        widening = _FULL // narrow
        world = job.ranks // job.replicas
        sizes = {
            weight: dataclasses.replace(
                old,
                gathered=old.gathered
                + (old.local_grad if job.offload == "parameters" or (job.offload and world == 1) else 0),
                local_grad=old.local_grad * widening,
                accumulated=old.accumulated * widening,
                reduced_after_deferring=old.reduced * widening,
                frugal=False,
                offloaded=bool(job.offload),
            )
            for weight, old in trace.sizes.items()
        }
        sizes |= {
            w: dataclasses.replace(sizes[w], gathered=int(sizes[w].gathered * shrink)) for w in sizes.keys() & packed
        }
        # One weight is dequantized at a time, for its product.
        decoded = max(packed.values(), default=0) * world * narrow
        if packed:  # Buckets follow the size of a block, which consists almost entirely of such weights.
            scaled = {name: int(getattr(trace, name) * shrink) for name in ("bucket_bytes", "reuse_distance")}
            trace = dataclasses.replace(trace, **scaled)  # type: ignore[arg-type]
        least, most = _MODES[job.activations]
        calls = {e.call: dataclasses.replace(e.call, least=least, most=most) for e in trace.events if e.call}
        events = [
            dataclasses.replace(e, memory=e.memory - recording.resident + decoded, call=e.call and calls[e.call])
            for e in trace.events
        ]
        update = Event("update", memory=self._masters + self._temporaries, traffic=8 * masters)
        self.trace = dataclasses.replace(trace, events=[*events, update], sizes=sizes, reserve=self.resident)

    @functools.cached_property
    def smallest_budget(self) -> int:
        return smallest_budget(self.trace, self.hardware)

    def plan(self, limit: int | None) -> tuple[Decisions, Simulation]:
        """Return the best plan within `limit`. With no limit, return the plan that needs least memory."""
        decisions = floor(self.trace) if limit is None else choose(self.trace, self.hardware, limit)
        return decisions, Simulation(with_activations(self.trace, decisions.activations), self.hardware)

    def parts(self, limit: int | None) -> dict[str, int]:
        """Split the peak memory into parts. "Buffers" are unsharded weights, and gradients in flight."""
        decisions, simulation = self.plan(limit)
        timeline = simulation.run(decisions)
        index = timeline.memory.index(timeline.peak)
        event = simulation.trace.events[index]
        updating = index == len(timeline.memory) - 1
        parts = {
            "Weights": self._weights,
            "Gradients": self._masters if updating else timeline.gradients[index],
            "Optimizer state": self._state + self._temporaries * updating,
            "Activations": 0 if updating else event.memory,
        }
        return parts | {"Buffers": timeline.peak - sum(parts.values())}


Predict = Callable[[Job], Prediction]


def longest_sequence(job: Job, memory: int, predict: Predict, most: int) -> int:
    """Return the longest sequence that fits, up to `most` and to within 2%, or 0 if none does.

    The peak is nearly linear in the length, so few guesses are needed.
    """

    def excess(length: int) -> int:
        return predict(dataclasses.replace(job, length=length)).smallest_budget - memory

    short = long = job.length
    if excess(short) > 0 and excess(short := min(16 * job.sequence_parallel, long)) > 0:
        return 0
    while excess(long) <= 0:
        if long == most:
            return most
        short = long
        long = min(8 * long, most)
    while long - short > (close := max(short // 50, 1)):
        guess = short + (long - short) * -excess(short) // (excess(long) - excess(short))
        # Keeping the guess away from both ends makes the interval shrink from both sides.
        clear = max(min(close, (long - short) // 2), (long - short) // 16)
        guess = min(max(guess, short + clear), long - clear)
        short, long = (guess, long) if excess(guess) <= 0 else (short, guess)
    return short


def cheapest_options(job: Job, memory: int, predict: Callable[[Job], Prediction | None]) -> Job | None:
    """Return the job with the cheapest options that make it fit in `memory`, or None if no options do.

    Options are added in order of the time that they cost until the job fits, and then any that the job does not need
    are dropped. `predict` returns None for options that the model does not support.
    """

    def fits(changes: dict[str, object]) -> bool:
        prediction = predict(dataclasses.replace(job, **changes))  # type: ignore[arg-type]
        return prediction is not None and prediction.smallest_budget <= memory

    for offload in dict.fromkeys([job.offload or None, job.offload or "optimizer", "parameters"]):
        changes: dict[str, object] = {"offload": offload}
        base = predict(dataclasses.replace(job, offload=offload))
        if base is None or base.resident + base.parts(None)["Gradients"] > memory:
            continue
        for name, value in [("offload", offload), *_remedies(job)]:
            if predict(dataclasses.replace(job, **changes | {name: value})) is not None:  # type: ignore[arg-type]
                changes[name] = value
            if fits(changes):
                for spare in [key for key in changes if key not in ("offload", name)]:
                    fewer = {key: kept for key, kept in changes.items() if key != spare}
                    changes = fewer if fits(fewer) else changes
                return dataclasses.replace(job, **changes)  # type: ignore[arg-type]
    return None


def _remedies(job: Job) -> Iterator[tuple[str, object]]:
    yield from [
        ("stage", 3),
        ("activations", "auto"),
        ("tile_tokens", job.tile_tokens or _TILE_TOKENS),
        ("replicas", 1),
    ]
    size = job.sequence_parallel
    while size < min(job.ranks, job.length // _TILE_TOKENS):
        size = next(larger for larger in range(min(2 * size, job.ranks), job.ranks + 1) if job.ranks % larger == 0)
        yield "sequence_parallel", size
