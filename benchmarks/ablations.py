"""Each function turns one part of zcompile's scheduling off, for the rest of the process."""

from unittest import mock


def _patch(target: str, value: object) -> None:
    mock.patch(f"zcompile.{target}", value).start()


def _replace_pass(name: str, replacement) -> None:
    from zcompile import passes

    _patch("passes.PASSES", tuple(replacement if run.__name__ == name else run for run in passes.PASSES))


def bucketing() -> None:
    """Each weight and each gradient travels by itself."""
    import dataclasses

    from zcompile.passes import gathers, reductions

    def emptied(plan):
        return dataclasses.replace(plan, buckets=plan.buckets._replace(nbytes=0, gradient_bytes=0))

    def single_gathers(graph, plan):
        return gathers.place_gathers(graph, emptied(plan))

    def single_reductions(graph, plan):
        return reductions.place_reductions(graph, emptied(plan))

    _replace_pass("place_gathers", single_gathers)
    _replace_pass("place_reductions", single_reductions)


def prefetch() -> None:
    """Each gather starts just before its wait."""
    from zcompile.planning import schedule

    def no_prefetch(graph, plan):
        return graph

    _replace_pass("prefetch", no_prefetch)
    _patch("runtime.step_plan.gathers_due", lambda steps, costs, window: schedule.gathers_due(steps, costs, 0))


def look_ahead() -> None:
    """Nothing is kept or gathered for what follows a graph."""
    _patch("runtime.step_plan.StepPlan._forecast", lambda *_: [])


def reduce_overlap() -> None:
    """Each reduction is waited for at once."""
    from zcompile.comm.collectives import Collectives

    reduce = Collectives.reduce
    _patch("comm.collectives.Collectives.reduce", lambda self, *args: (reduce(self, *args), self.reductions.finish()))


def release() -> None:
    """Weights are released only at the end of their graph."""
    from zcompile.ops import library
    from zcompile.passes import nodes, release

    def late_releases(graph, plan):
        for node in nodes.calls(release.place_releases(graph, plan), library.release):
            graph.output_node().prepend(node)
        return graph

    _replace_pass("place_releases", late_releases)


ABLATIONS = {run.__name__.replace("_", "-"): run for run in (bucketing, prefetch, look_ahead, reduce_overlap, release)}
