"""The planner by itself, on made-up steps."""

import functools
import itertools
import random
from types import SimpleNamespace

import pytest

from zcompile.planning.buckets import bucket_bytes
from zcompile.planning.choose import choose, floor, smallest_budget
from zcompile.planning.jobs import Job, longest_sequence
from zcompile.planning.simulate import Simulation
from zcompile.planning.trace import Decisions, Event, GraphInfo, HardwareProfile, ReshardPolicy, Sizes, Trace
from zcompile.runtime.execution_order import WRITE, ExecutionOrder, Use

MIB = 2**20
HARDWARE = HardwareProfile(latency=0, bandwidth=1000 * MIB, flops=1e9, memory_bandwidth=1e12)


def step(depth=24, micro_batches=1, stage=3, frozen=(), flops=lambda layer: 1e6, size=lambda layer: MIB, graph=None):
    """A stack whose activations rise by a quarter of a MiB a layer."""
    events = []
    for left in reversed(range(micro_batches)):
        events += [Event("use", (n,), False, (n + 1) * MIB // 4, flops(n), graph=graph) for n in range(depth)]
        for n in reversed(range(depth)):
            events.append(Event("use", (n,), True, (n + 1) * MIB // 4, 2 * flops(n), graph=graph))
            events += [Event("gradient", (n,), True, n * MIB // 4, deferrable=left > 0)] * (n not in frozen)
    sizes = {n: Sizes(f"w{n}", size(n), size(n), size(n), size(n) // 8, stage) for n in range(depth)}
    return Trace([*events, Event("update")], sizes, MIB, MIB)


def moved(trace, decisions):
    moves = Simulation(trace, HARDWARE).run(decisions).moves
    return [sum(move.nbytes for move in moves if move.kind == kind) // MIB for kind in ("gather", "reduce")]


def test_times_follow_from_compute_and_the_link():
    def exposed(flops):
        return Simulation(step(flops=lambda _: flops), HARDWARE).run(Decisions()).exposed

    assert exposed(1e7) == pytest.approx(0.002)  # the first gather and the last reduction
    assert exposed(0) == pytest.approx((24 + 21 + 24) / 1000)  # all of it. The last 3 layers stay in the window


@pytest.mark.parametrize(("graph", "least"), [(GraphInfo("a graph"), 7), (None, 1)], ids=["compiled", "eager"])
def test_the_last_layers_are_kept_first(graph, least):
    trace = step(graph=graph)
    decisions = choose(trace, HARDWARE, smallest_budget(trace, HARDWARE) + 8 * MIB)
    kept = [weight for weight, keep in decisions.reshard.items() if keep]
    assert least <= len(kept) < 24 and kept == list(range(24 - len(kept), 24))


def test_an_ample_budget_moves_each_weight_and_gradient_once():
    trace = step(micro_batches=4, frozen=range(4))
    assert moved(trace, choose(trace, HARDWARE, 2**40)) == [20, 20]


def test_stages_are_floors():
    traces = [step(micro_batches=3, stage=stage) for stage in (2, 1)]
    assert [moved(trace, floor(trace)) for trace in traces] == [[24, 72], [24, 24]]
    needs = [smallest_budget(step(micro_batches=3, stage=stage), HARDWARE) for stage in (3, 2, 1)]
    assert needs[0] < needs[1] < needs[2]


def test_gathers_go_further_ahead_only_where_compute_is_uneven():
    assert choose(step(flops=lambda _: 1e7), HARDWARE, 2**40).prefetch_depth == 3
    assert choose(step(flops=lambda layer: 2e7 * (layer % 12 == 0)), HARDWARE, 2**40).prefetch_depth > 3


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_fits_and_is_no_slower_than_the_floor(seed):
    rng = random.Random(seed)
    sizes, flops = ([rng.randrange(1, most) for _ in range(16)] for most in (4 * MIB, 10**7))
    trace = step(
        16, rng.randint(1, 3), rng.randint(1, 3), rng.sample(range(16), 3), flops.__getitem__, sizes.__getitem__
    )
    simulation, smallest = Simulation(trace, HARDWARE), smallest_budget(trace, HARDWARE)
    for limit in (smallest, smallest + rng.randrange(60 * MIB), 2**40):
        timeline = simulation.run(choose(trace, HARDWARE, limit))
        assert timeline.peak <= limit
        assert timeline.seconds <= 1.02 * simulation.run(floor(trace)).seconds


def test_a_frozen_weight_that_is_kept_counts_all_through_the_step():
    trace = step(frozen=[5])
    simulation = Simulation(trace, HARDWARE)
    without, kept = (
        simulation.run(Decisions(reshard={5: keep})).memory
        for keep in (ReshardPolicy.AFTER_USE, ReshardPolicy.ON_WRITE)
    )
    assert kept[-1] - without[-1] == MIB


def test_buckets_grow_for_a_slow_starting_link_only_if_the_budget_has_room():
    far = HardwareProfile(1e-3, 1e9, 1e12, 1e12)
    assert bucket_bytes(32 * MIB, far, None) == bucket_bytes(32 * MIB, far, 256 * MIB) == MIB
    assert bucket_bytes(32 * MIB, far, 2**36) == 4 * MIB
    assert bucket_bytes(32 * MIB, HARDWARE, 2**36) == MIB


def test_the_forecast_tells_the_last_micro_batch_from_the_others():
    one_pass = [Use((n,), backward) for backward, order in ((False, range(3)), (True, (2, 1))) for n in order]
    order = ExecutionOrder()
    uses = [order.number(use) for use in one_pass * 3]
    for use in itertools.chain([order.number(Use((9,), False)), WRITE], uses, [WRITE]):
        order.note(use)
    for done, use in enumerate(uses, 1):
        order.note(use)
        assert list(order.upcoming()) == uses[done:]


def test_the_eager_path_is_simulated_with_the_buckets_that_it_cuts():
    def gathers(graph):
        trace = step(size=lambda _: MIB // 4, graph=graph)
        return [move for move in Simulation(trace, HARDWARE).run(Decisions()).moves if move.kind == "gather"][:6]

    assert [move.weights for move in gathers(GraphInfo("a graph"))] == [(n,) for n in range(6)]
    assert [move.weights for move in gathers(None)] == [tuple(range(n, n + 4)) for n in range(0, 24, 4)]
    assert [move.issued for move in gathers(None)] == [0, 0, 0, 4, 8, 12]  # with under two buckets still to use


@pytest.mark.parametrize("bend", [0, 1e-3, 1])
@pytest.mark.parametrize("start", [100, 5000, 10**6])
def test_the_search_for_the_longest_sequence_takes_few_guesses(bend, start):
    def needs(length):
        return max(50_000, int(10 * length + bend * length**2))

    predict = functools.cache(lambda job: SimpleNamespace(smallest_budget=needs(job.length)))
    found = longest_sequence(Job(1, start), 10**6, predict, 2**31)
    assert needs(found) <= 10**6 < needs(found * 1.021) and predict.cache_info().currsize < 20
    assert longest_sequence(Job(1, 100), 10**6, predict, 512) == 512 and not longest_sequence(
        Job(1, start), 9, predict, 2**31
    )


@pytest.mark.parametrize(("bandwidth", "reduced"), [(200 * MIB, 24), (10**6 * MIB, 4 * 24)], ids=["slow", "fast"])
def test_gradients_are_held_only_if_adding_them_up_takes_less_than_sending_them(bandwidth, reduced):
    hardware = HardwareProfile(latency=0, bandwidth=bandwidth, flops=1e9, memory_bandwidth=10**4 * MIB)
    trace = step(micro_batches=4)
    assert moved(trace, choose(trace, hardware, 2**40)) == [24, reduced]
