"""The rules that the passes, both run-time paths and the planner share: where buckets end, and when gathers start."""

import random

import pytest

from zcompile.planning.buckets import Cutter, choose_buckets, cut
from zcompile.planning.schedule import CommOp, gather_starts, gathers_due
from zcompile.planning.trace import HardwareProfile

MIB = 2**20


def buckets(sizes, **rules):
    cutter, found = Cutter(160, **rules), []
    for size in sizes:
        found += [[]] * cutter.add(size)
        found[-1].append(size)
    return found


def test_a_bucket_ends_once_it_is_full_or_if_capped_before_it_would_overflow():
    assert buckets([100, 100, 60, 100, 1]) == [[100, 100], [60, 100], [1]]
    assert buckets([100, 100, 60, 100, 1], capped=True) == [[100], [100, 60], [100, 1]]
    assert cut("abc", [200, 0, 0], 160) == [["a"], ["b", "c"]]


def test_a_small_tensor_rides_with_its_neighbours():
    assert buckets([9, 500, 9, 10], capped=True, riders=True) == [[9, 500, 9], [10]]
    assert buckets([500, 9, 10], riders=True) == [[500, 9], [10]]


@pytest.mark.parametrize("seed", range(20))
def test_a_gather_starts_as_soon_as_the_window_has_room_and_no_sooner(seed):
    rng = random.Random(seed)
    costs, window = [rng.randrange(5) for _ in range(30)], rng.randrange(1, 12)
    for index, start in enumerate(gather_starts(costs, window)):
        assert start == min(used for used in range(index + 1) if sum(costs[used:index]) < window)


def test_a_graph_starts_gathers_before_their_nodes_and_beyond_its_end_only_with_a_window():
    ops = [CommOp(kind, ()) for kind in ["gather", "wait", "gather", "wait", "gather", "wait", "reduce"]]
    assert gathers_due(ops, [1] * 5, window=0) == [1, 1, 2, 2, 3, 3, 3]
    assert gathers_due(ops, [1] * 5, window=2) == [2, 3, 3, 4, 4, 5, 5]


def test_where_collectives_are_launches_a_bucket_is_a_block_within_limits():
    def chosen(model, block, launches):
        found = choose_buckets(model * MIB, block * MIB, HardwareProfile(0, 1e9, 1e12, 1e12), None, launches)
        return found.nbytes // MIB, found.prefetch_depth

    assert chosen(16_000, 416, launches=False) == (256, 3)
    assert chosen(16_000, 416, launches=True) == (416, 2)
    assert chosen(140_000, 1700, launches=True) == (1024, 2)
    assert chosen(800, 400, launches=True) == (100, 2)
