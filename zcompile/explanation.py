"""`zcompile.explain`."""

from __future__ import annotations

import os
from pathlib import Path

from torch import nn

from zcompile.errors import ShardingError
from zcompile.planning.picture import draw
from zcompile.planning.report import Explanation, describe
from zcompile.planning.simulate import Simulation
from zcompile.sharding.contexts import sharded_weights


def explain(model: nn.Module, picture: str | os.PathLike[str] | None = "zcompile_plan.svg") -> Explanation:
    """Print the plan for a step like the last one, with its predicted cost, and draw it in the SVG file `picture`.

    Any rank may call this alone. The plan covers all the models that are sharded over the same ranks.
    """
    if picture is not None and Path(picture).suffix.lower() != ".svg":
        raise ValueError(f"The picture is an SVG file, so its name must end in .svg, unlike {os.fspath(picture)!r}.")
    weights = sharded_weights(model)
    team = weights[0].team if weights else None
    traces = (team.recorder.last, team.recorder.so_far()) if team else ()
    trace = next((trace for trace in traces if trace and any(weight.id in trace.sizes for weight in weights)), None)
    if team is None or trace is None:
        raise ShardingError(f"{type(model).__name__} has not run yet, so there is no plan. Run a training step first.")
    decisions, limit = team.budget.decisions(), team.budget.limit
    timeline = Simulation(trace, team.machine).run(decisions)
    plan = describe(trace, decisions, timeline, team.machine, limit, with_buckets=True)
    text = f"zcompile's plan for rank {team.rank} of {team.world}\n\n{plan}"
    print(text, flush=True)
    if picture is not None:
        draw(picture, trace, timeline, limit)
    return Explanation(timeline.peak, timeline.seconds, timeline.exposed, text)
