"""This module predicts the cost of a model's next step, from the trace of its last step and the current plan."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn

from zcompile.planning.activations import with_activations
from zcompile.planning.simulate import Simulation, Timeline
from zcompile.planning.trace import Decisions, Trace
from zcompile.runtime.context import Runtime, runtime_of
from zcompile.sharding.contexts import sharded_weights


class Prediction(NamedTuple):
    runtime: Runtime
    trace: Trace
    decisions: Decisions
    timeline: Timeline


def predict(model: nn.Module) -> Prediction | None:
    """Return the prediction, or None if `model` is not sharded or has not run."""
    if not (weights := sharded_weights(model)):
        return None
    runtime = runtime_of(weights[0])
    traces = (*reversed(runtime.recorder.last.values()), runtime.recorder.so_far())
    trace = next((trace for trace in traces if trace and any(weight.id in trace.sizes for weight in weights)), None)
    if trace is None:
        return None
    decisions = runtime.budget.decisions()
    trace = with_activations(trace, decisions.activations)
    return Prediction(runtime, trace, decisions, Simulation(trace, runtime.comm.hardware).run(decisions))
