"""Where the passes put each collective, and what the verifier refuses."""

import copy
import dataclasses
from unittest import mock

import pytest
import torch
from expecttest import assert_expected_inline
from support.models import Stack
from support.ranks import on_ranks

from zcompile import passes
from zcompile.ops import library
from zcompile.passes.nodes import calls
from zcompile.passes.plan import Plan
from zcompile.passes.verify import ScheduleError, verify
from zcompile.planning.buckets import Buckets
from zcompile.planning.schedule import parse_schedule

WIDTH = 256  # one weight fills a bucket


def scheduled(depth, order=None, ahead=1, train=True, checkpointed=False):
    graphs, schedule = [], passes.schedule

    def keep(graph, plan):
        buckets = plan.buckets._replace(prefetch_depth=ahead)
        graphs.append(copy.deepcopy(schedule(graph, dataclasses.replace(plan, buckets=buckets))))

    model = Stack(depth, WIDTH, checkpointed)
    for layer in model.layers:
        layer.bias = None
    run = torch.compile(model, backend="zero3", options={"compiler": "aot_eager"})
    with mock.patch.object(passes, "schedule", keep), torch.set_grad_enabled(train):
        output = run(torch.ones(2, WIDTH), order)
        if train:
            output.sum().backward()
    return graphs


def outline(graph):
    """The collectives and matrix products of a graph, which unlike its views are the same on every torch."""
    lines = []
    for node in graph.nodes:
        name = str(node.target).rpartition(".")[0].rpartition(".")[2]
        if node.target is library.release:
            lines.append(f"release {' '.join(f'w{weight.args[1]}' for weight in node.args[1])}")
        elif name in ("allgather", "wait", "reduce_scatter"):
            step = parse_schedule(node.args[0].args[1])[node.args[1]]
            lines.append(f"{name} {' '.join(f'w{index}' for index in step.indices)}")
        elif name == "mm":
            lines.append("    mm")
    return "\n".join(lines)


@on_ranks(1)
def test_forward_and_backward():
    forward, backward = scheduled(depth=3)
    assert_expected_inline(
        outline(forward),
        """\
allgather w0
allgather w1
wait w0
    mm
release w0
allgather w2
wait w1
    mm
release w1
wait w2
    mm
release w2""",
    )
    assert_expected_inline(
        outline(backward),
        """\
allgather w2
allgather w1
    mm
reduce_scatter w2
wait w2
    mm
release w2
    mm
reduce_scatter w1
wait w1
    mm
release w1
    mm
reduce_scatter w0""",
    )


@on_ranks(1)
def test_recomputation_and_backward_share_a_gather():
    _, backward = scheduled(depth=2, checkpointed=True)
    assert_expected_inline(
        outline(backward),
        """\
allgather w1
wait w1
    mm
    mm
reduce_scatter w1
    mm
release w1
    mm
reduce_scatter w0""",
    )


@on_ranks(1)
def test_a_weight_is_kept_for_a_near_use_and_gathered_again_for_a_far_one():
    (near,) = scheduled(depth=2, order=[0, 0, 1, 0], train=False)
    assert_expected_inline(
        outline(near),
        """\
allgather w0
allgather w1
wait w0
    mm
    mm
wait w1
    mm
    mm
release w0 w1""",
    )
    (far,) = scheduled(depth=7, order=[*range(7), 0], train=False)
    assert calls(far, library.begin)[0].args[1].count("gather 0") == 2


@pytest.mark.parametrize("ahead", [1, 3])
@on_ranks(1)
def test_gathers_in_flight_are_bounded(ahead):
    (graph,) = scheduled(depth=8, ahead=ahead, train=False)
    in_flight, at_waits = 0, []
    for node in graph.nodes:
        in_flight += (node.target is library.allgather) - (node.target is library.wait)
        at_waits += [in_flight] if node.target is library.wait else []
    assert at_waits == [min(ahead, left) for left in reversed(range(8))]


@on_ranks(1)
def test_the_verifier_refuses_broken_schedules():
    _, good = scheduled(depth=3)

    def first(graph, target):
        return calls(graph, target)[0]

    def reduce_twice(graph):
        begin, last = first(graph, library.begin), calls(graph, library.reduce_scatter)[-1]
        begin.update_arg(1, begin.args[1] + "; reduce 0")
        with graph.inserting_after(last):
            graph.call_function(last.target, (begin, last.args[1] + 1, last.args[2]))

    def never_reduce(graph):
        begin = first(graph, library.begin)
        begin.update_arg(1, begin.args[1].rpartition(";")[0])
        graph.erase_node(calls(graph, library.reduce_scatter)[-1])

    faults = {
        "used before its wait": lambda graph: first(graph, library.wait).prepend(first(graph, library.take)),
        "does not follow its allgather": lambda g: first(g, library.begin).append(first(g, library.wait)),
        "after its release": lambda graph: first(graph, library.take).append(first(graph, library.release)),
        "never released": lambda graph: graph.erase_node(first(graph, library.release)),
        "is not entry": lambda graph: graph.erase_node(first(graph, library.reduce_scatter)),
        "reduced 2 times": reduce_twice,
        "reduced 0 times": never_reduce,
    }
    verify(good, Plan(Buckets(1, 1, 1, 1)))
    for message, spoil in faults.items():
        graph = copy.deepcopy(good)
        spoil(graph)
        with pytest.raises(ScheduleError, match=message):
            verify(graph, Plan(Buckets(1, 1, 1, 1)))
