"""This module implements `zcompile.report`."""

from __future__ import annotations

import resource
import statistics
import sys

from torch import nn

from zcompile import compiler, timing
from zcompile.errors import ShardingError
from zcompile.runtime.context import Runtime, runtime_of
from zcompile.runtime.step_times import Straggler
from zcompile.sharding.contexts import sharded_weights
from zcompile.sharding.prediction import predict
from zcompile.sizes import format_bytes

_LABELS = {
    "step": "Step",
    timing.FORWARD: "  Forward",
    timing.BACKWARD: "  Backward",
    timing.OPTIMIZER: "  Clipping and optimizer",
    timing.TRANSFERS: "  Waiting for transfers",
    timing.RANKS: "  Waiting for other ranks",
    timing.OUTSIDE: "  Outside the model",
}


class Report(dict[str, float]):
    """A `Report` is a flat dict for a logger. Its attributes name the slowest rank, and `str` is a table."""

    def __init__(self, figures: dict[str, float], straggler: Straggler | None, text: str) -> None:
        super().__init__(figures)
        self.slowest_rank = straggler.rank if straggler else None
        self.slowest_phase = straggler.phase if straggler else None
        self._text = text

    def __str__(self) -> str:
        return self._text


@compiler.disable
def report(model: nn.Module) -> Report:
    """Print where this rank's recent steps went, and which rank is slowest. Any rank may call this alone.

    Args:
        model: A sharded model. The times cover the rank's whole step, including any other models.

    Returns:
        A flat dict of numbers, whose `str` is the printed text. Its attributes `slowest_rank` and `slowest_phase` are
        None unless one rank keeps the others waiting for over a fifth of a step. Until a step has been timed, the dict
        is empty.

    Raises:
        ShardingError: `model` is not sharded.
    """
    result = measure(model)
    print(result, flush=True)
    return result


def measure(model: nn.Module) -> Report:
    if not (weights := sharded_weights(model)):
        raise ShardingError(f"{type(model).__name__} is not sharded. Call zcompile.shard on it first.")
    runtime = runtime_of(weights[0])
    times = runtime.step_times
    if not times.recent:
        return Report({}, None, "zcompile has timed no step yet. It times those after an optimizer's first step.")
    straggler = times.straggler
    figures = {
        "steps": len(times.recent),
        "step_seconds": times.median(*timing.PHASES),
        **{f"{phase}_seconds": times.median(phase) for phase in timing.PHASES},
        "peak_bytes": _peak_bytes(runtime),
        "one_sided_transfers": statistics.mean(times.one_sided),
        "slowest_rank": straggler.rank if straggler else -1,
        "slowest_rank_lag_seconds": straggler.lag if straggler else 0.0,
    }
    if prediction := predict(model):
        figures["predicted_step_seconds"] = prediction.timeline.seconds
        figures["predicted_waiting_for_transfers_seconds"] = prediction.timeline.exposed
        figures["predicted_peak_bytes"] = prediction.timeline.peak
    return Report(figures, straggler, _describe(figures, straggler, runtime))


def _peak_bytes(runtime: Runtime) -> int:
    if memory := runtime.comm.streams.memory():
        return memory.peak
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _describe(figures: dict[str, float], straggler: Straggler | None, runtime: Runtime) -> str:
    def row(label: str, key: str) -> str:
        values = [figures[name] for name in (key, f"predicted_{key}") if name in figures]
        cells = [format_bytes(value) if key == "peak_bytes" else f"{value * 1000:,.1f} ms" for value in values]
        return f"{label:28}" + "".join(f"{cell:>13}" for cell in cells)

    peak = "Peak device memory" if runtime.comm.streams.has_memory else "Peak memory of the process"
    return "\n".join(
        [
            f"zcompile's report for rank {runtime.client.name}: medians of {figures['steps']} recent steps",
            f"{'':28}{'Measured':>13}{'Predicted':>13}",
            *(row(label, f"{phase}_seconds") for phase, label in _LABELS.items()),
            row(peak, "peak_bytes"),
            f"{'One-sided transfers a step':28}{figures['one_sided_transfers']:13.1f}",
            str(straggler or "No rank keeps the others waiting."),
        ]
    )
