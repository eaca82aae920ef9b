"""This module implements `zcompile.explain`."""

from __future__ import annotations

import os
from pathlib import Path

from torch import nn

from zcompile import compat
from zcompile.errors import ShardingError
from zcompile.parallel.experts.load import load_of
from zcompile.planning.picture import draw
from zcompile.planning.report import Explanation, describe
from zcompile.sharding.prediction import predict


def explain(model: nn.Module, picture: str | os.PathLike[str] | None = "zcompile_plan.svg") -> Explanation:
    """Print the plan for a step like the last one, with its predicted cost. Any rank may call this alone.

    For a mixture of experts, it also compares both values of the option `experts`.

    Args:
        model: A sharded model. The plan covers all the models that are sharded over the same ranks.
        picture: An SVG file to draw the plan in, or None.

    Returns:
        The predicted `peak_bytes`, `step_seconds` and `exposed_seconds`. The result's `str` is the printed text.

    Raises:
        ValueError: The name of `picture` does not end in .svg.
        ShardingError: `model` is not sharded, or has not run yet.
    """
    if picture is not None and Path(picture).suffix.lower() != ".svg":
        raise ValueError(f"The picture is an SVG file, so its name must end in .svg, unlike {os.fspath(picture)!r}.")
    if (prediction := predict(model)) is None:
        raise ShardingError(f"{type(model).__name__} has not run yet, so there is no plan. Run a training step first.")
    runtime, trace, decisions, timeline = prediction
    limit = runtime.budget.limit
    experts = load_of(compat.dynamo.unwrap_compiled(model), trace)
    plan = describe(trace, decisions, timeline, runtime.comm.hardware, limit, experts, with_buckets=True)
    text = f"zcompile's plan for rank {runtime.comm.shard_rank} of {runtime.comm.world}\n\n{plan}"
    print(text, flush=True)
    if picture is not None:
        draw(picture, trace, timeline, limit)
    return Explanation(timeline.peak, timeline.seconds, timeline.exposed, text)
