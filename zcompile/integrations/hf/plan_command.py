"""This module writes what `zcompile plan` prints."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import Any

from zcompile.errors import ShardingError
from zcompile.integrations.hf.dry_run import DryRuns, fake_world, most_tokens
from zcompile.logs import log
from zcompile.planning.choose import MARGIN
from zcompile.planning.jobs import Job, Prediction, cheapest_options, longest_sequence
from zcompile.planning.picture import draw
from zcompile.planning.report import describe
from zcompile.planning.trace import HardwareProfile
from zcompile.sizes import format_bytes


class Planner:
    """This class records and predicts jobs for one model. Use it inside `fake_world`."""

    def __init__(self, config: Any, hardware: HardwareProfile) -> None:
        self._hardware = hardware
        self._record = functools.cache(DryRuns(config).record)
        self.predict = functools.cache(self._predict)

    def _predict(self, job: Job) -> Prediction:
        return Prediction(job, self._record(job.as_recorded()), self._hardware)

    def predict_if_possible(self, job: Job) -> Prediction | None:
        try:
            return self.predict(job)
        except (ShardingError, ValueError) as error:
            log.info("The search for options passes over %s: %s", job, error)
            return None


def report(
    config: Any, job: Job, memory: int, hardware: HardwareProfile, buckets: bool, picture: Path | None
) -> tuple[str, bool]:
    """Return the text, and whether the job fits."""
    with fake_world(job.ranks):
        planner = Planner(config, hardware)
        prediction = planner.predict(job)
        fits = prediction.smallest_budget <= memory
        longest = longest_sequence(job, memory, planner.predict, most_tokens(config))
        better = None if fits else cheapest_options(job, memory, planner.predict_if_possible)
    decisions, simulation = prediction.plan(memory)
    timeline = simulation.run(decisions)
    if picture:
        draw(picture, simulation.trace, timeline, memory)
    planned = prediction.parts(memory)
    least = prediction.parts(None)
    rows = [(name, planned[name], least[name]) for name in planned]
    rows.append(("All", sum(planned.values()), sum(least.values())))
    table = [f"{'At the peak':18}{'planned':>12}{'least':>12}"]
    table += [f"  {name:16}{format_bytes(first):>12}{format_bytes(second):>12}" for name, first, second in rows]
    table += [f"Offloaded to the host, for each rank: {format_bytes(prediction.on_host)}"] * bool(prediction.on_host)
    lines = [
        "The plan spends spare memory on speed. The smallest budget lies "
        f"{MARGIN - 1:.0%} above the least peak, as room for what a prediction cannot see.",
        f"With these options the longest sequence that fits has about {longest:,} tokens."
        if longest
        else "With these options no sequence fits.",
        *([] if fits else [_advice(job, better)]),
        f"It is predicted {'to fit' if fits else 'NOT to fit'}. "
        f"The smallest budget is {format_bytes(prediction.smallest_budget)}.",
    ]
    experts = prediction.experts
    if experts and any(event.repeated for event in simulation.trace.events):  # The plan decides that after recording.
        experts = experts._replace(recomputes=True)
    plan = describe(simulation.trace, decisions, timeline, hardware, memory, experts, buckets)
    return "\n\n".join([plan, "\n".join(table), "\n".join(lines)]), fits


def _advice(job: Job, better: Job | None) -> str:
    if better is None:
        return "No options make it fit. It needs more ranks, a smaller batch, or fewer trained weights."
    changed = {name: value for name, value in dataclasses.asdict(better).items() if value != getattr(job, name)}
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in changed.items())
    return f"The cheapest options that fit are: {flags}"
