"""Ranks agree on a whole pass at once, and any of them may still leave it anywhere."""

import contextlib
import functools
import itertools
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import Blocks, gpt2, language_loss, llama
from support.ranks import on_gpus, on_ranks
from support.reference import Trial, both_paths, count, matches_unsharded, patient

import zcompile
from zcompile import compat
from zcompile.comm import calibrate
from zcompile.control import agreement
from zcompile.planning.trace import HardwareProfile

DEPTH, WIDTH = 5, 260  # a bucket is one block
PATIENCE = (0.05, 600)  # so no thread drains for a rank, and a missed collective of the user's would hang
WHO = {"one": [1], "two": [0, 2], "all": [0, 1, 2]}


class Left(Exception):
    pass


def leave(*_):
    raise Left


def in_backward(x, action):
    x = x.clone()
    x.register_hook(lambda grad: action() and None)
    return x


# What a rank that leaves does in place of one block.
def skips(block, x):
    return x


def repeats(block, x):
    return block(block(x))


def raises_in_forward(block, x):
    leave()


def stops_backward(block, x):
    return block(x.detach().requires_grad_())


def raises_in_backward(block, x):
    return in_backward(block(x), leave)


def freezes(block, x):
    with torch.no_grad():
        change = block(x)
    return x + change


WAYS = [skips, repeats, raises_in_forward, stops_backward, raises_in_backward, freezes]


def departures(cases, then=lambda trial: None):
    """Each case is a call for the blocks, in one step. Before it, usual steps run until the ranks replay again."""

    def script(trial):
        model = Blocks(DEPTH, WIDTH)
        run, optimizer = trial.prepare(model), torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1)

        def step(*call):
            optimizer.zero_grad()
            with contextlib.suppress(Left):
                run(trial.inputs(2, WIDTH).requires_grad_(), *call).square().mean().backward()
            if call:
                then(trial)
            trial.sync(model)
            optimizer.step()

        for call in cases(trial):
            for _ in range(4):
                before = count("agreement")
                step()
            assert trial.path == "whole" or count("agreement") - before <= 4
            step(call)
            trial.see([param.grad is None for param in model.parameters()])
        trial.see_model(model)

    return script


def _call(way, place, number, block, x):
    return way(block, x) if number == place else block(x)


def leaving(ways, groups, places=range(DEPTH)):
    def cases(trial):
        for way, ranks, place in itertools.product(ways, groups, places):
            yield functools.partial(_call, way, place if trial.rank in ranks else None)

    return cases


def all_reduce(trial):
    total = torch.ones(1, device=trial.device)
    dist.all_reduce(total)
    trial.see(total)


@pytest.mark.rotated(3)
@pytest.mark.sampled(13)
@both_paths
@pytest.mark.parametrize("who", WHO)
@pytest.mark.parametrize("way", WAYS, ids=lambda way: way.__name__)
@on_ranks(3)
def test_ranks_leave_at_every_bucket(way, who, path):
    """The user's own collective follows at once, while the peers may still be waiting for the rest of the pass."""
    matches_unsharded(departures(leaving([way], [WHO[who]]), all_reduce), path, patience=PATIENCE)


@pytest.mark.rotated(3)
@pytest.mark.sampled(2)
@both_paths
@on_ranks(3)
def test_each_rank_leaves_at_another_place_in_another_way(path):
    def cases(trial):
        for turn in range(len(WAYS)):
            yield from leaving(
                [WAYS[(turn + trial.rank) % len(WAYS)]], [WHO["all"]], [(turn + 2 * trial.rank) % DEPTH]
            )(trial)

    matches_unsharded(departures(cases), path, patience=PATIENCE)


@pytest.mark.rotated(3)
@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "options",
    [{"secondary_shards": 2}, {"stage": 1}, {"transport": "shared_memory"}, {"memory_budget": "1GiB"}],
    ids=str,
)
@on_ranks(4)
def test_leaving_under_an_option(options):
    cases = leaving([skips, stops_backward], [[1], [0, 1, 2, 3]], [2])
    with mock.patch(f"{__name__}.count", lambda kind: 0):  # the plan's own barriers come and go
        matches_unsharded(departures(cases), "eager", patience=PATIENCE, **options)


@both_paths
@on_ranks(2)
def test_leaving_in_the_first_step_after_a_change_of_type(path):
    """The gathers that a rank owes its peers must be those of the new type."""

    def script(trial):
        model = Blocks(DEPTH, WIDTH)
        run, optimizer = trial.prepare(model), torch.optim.SGD(model.parameters(), lr=0.1)
        for step, dtype in enumerate([torch.float32] * 5 + [torch.float64] * 2):
            optimizer.zero_grad()
            if step == 5:
                model.double()
            call = functools.partial(_call, skips, 2 if (step, trial.rank) == (5, 1) else None)
            run(trial.inputs(2, WIDTH).to(dtype).requires_grad_(), call).square().mean().backward()
            trial.sync(model)
            optimizer.step()
        trial.see_model(model)

    matches_unsharded(script, path, patience=PATIENCE)


def new_collectives(trial):
    """All start one in mid-pass that they never have before, while one of them has also left the pass."""
    for place, backward in itertools.product(range(DEPTH), (False, True)):

        def call(number, block, x, place=place, backward=backward):
            x = x if (number, trial.rank) == (2, 1) else block(x)
            if number == place and backward:
                return in_backward(x, lambda: all_reduce(trial))
            if number == place:
                all_reduce(trial)
            return x

        yield call


@pytest.mark.rotated(3)
@on_ranks(3)
def test_a_new_collective_of_the_users_at_every_bucket():
    matches_unsharded(departures(new_collectives), "eager", patience=PATIENCE)


@pytest.mark.rotated(3)
@on_gpus(2, backend="nccl")
def test_on_nccl_the_collectives_of_a_rank_that_leaves_keep_their_order():
    def cases(trial):
        yield from leaving([raises_in_forward, stops_backward], [[1]], [2])(trial)
        yield from itertools.islice(new_collectives(trial), 2, 4)

    with mock.patch(f"{__name__}.DEPTH", 24):  # buckets are larger there
        matches_unsharded(departures(cases, all_reduce), "eager", device="cuda", patience=PATIENCE)


@pytest.mark.rotated(4)
@pytest.mark.sampled(2)
@both_paths
@on_ranks(3)
def test_a_rank_that_leaves_and_waits_for_its_peers_in_some_other_way(path):
    meetings = itertools.count()

    def meet(trial):
        store, key = compat.distributed.default_store(), f"meeting {path} {next(meetings)}"
        store.add(key, 1)
        while store.add(key, 0) < trial.world:
            time.sleep(0.01)

    cases = leaving([raises_in_forward, raises_in_backward], [[1]], [2])
    matches_unsharded(departures(cases, meet), path, patience=1)


@pytest.mark.rotated(3)
@on_ranks(2)
def test_a_rank_that_compiles_in_mid_pass_goes_on_replaying():
    compile_aot_eager = compat.lowering.compile_aot_eager

    def slowly(*arguments):
        time.sleep(5)  # A rank that is merely idle for so long would drain.
        return compile_aot_eager(*arguments)

    def script(trial):
        model = Blocks(2 * DEPTH, WIDTH)  # Prefetch must leave some of the pass's gathers still to start.
        run = trial.prepare(model)

        def loss(step):
            def call(number, block, x):
                if (step, number, trial.rank) != (4, 2, 1):
                    return block(x)
                with mock.patch.object(compat.lowering, "compile_aot_eager", slowly):
                    return block(x.t().contiguous().t())  # Other strides need another graph, of the same schedule.

            return run(trial.inputs(2, WIDTH).requires_grad_(), call).square().mean()

        trial.train(model, loss, steps=5)

    matches_unsharded(script, "aot_eager", patience=(60, 2.5))
    assert dist.get_rank() == 0 or not count("fetch")  # On gloo the first rank's host waits too, and so it drains.


@on_ranks(2)
def test_no_replay_spans_a_collective_that_the_user_starts_in_every_step():
    def script(trial):
        model = trial.prepare(Blocks(12, WIDTH))

        def call(number, block, x):
            if number == 6:
                all_reduce(trial)
            return block(x)

        def loss(step):
            zcompile.comm_log.reset() if step == 5 else None
            return model(trial.inputs(2, WIDTH), call).square().mean()

        trial.train(model, loss, steps=6)

    with mock.patch.object(Trial, "see_model"):
        matches_unsharded(script, "eager", lockstep=True)
    assert count("agreement") == 5 and count("allgather") <= 24


@pytest.mark.sampled(3)
@both_paths
@pytest.mark.parametrize("budget", ["min", "1GiB"])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
@on_ranks(2)
def test_a_steady_step_has_six_agreements_at_any_depth(name, budget, path):
    """The forward pass, the backward pass, the gradient sync, the norm, clipping and the step."""
    for depth in (4, 9):
        model = llama(hidden_size=128, num_hidden_layers=depth) if name == "llama" else gpt2(n_embd=96, n_layer=depth)
        trial = Trial(path, memory_budget=budget)
        # A loaded machine would measure a slow link, and so get larger buckets.
        with mock.patch.object(calibrate, "measure", return_value=HardwareProfile(1e-5, 1e9, 1e10, 1e10)):
            run = trial.prepare(model)
        optimizer = torch.optim.AdamW(model.parameters())
        with patient():
            for _ in range(5):
                zcompile.comm_log.reset()
                language_loss(run, trial).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
                optimizer.step()
                optimizer.zero_grad()
        assert count("agreement") == 6 and count("reduce_scatter") >= depth // 2


@on_ranks(2)
def test_each_micro_batch_and_each_evaluation_adds_one_agreement_for_each_pass():
    model, x = Trial("eager").prepare(Blocks(12, WIDTH)), torch.ones(WIDTH)
    optimizer = torch.optim.SGD(model.parameters())
    with patient():
        for _ in range(4):
            zcompile.comm_log.reset()
            for _ in range(3):
                model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert count("agreement") == 3 * 2 + 2
        for _ in range(6):
            zcompile.comm_log.reset()
            with torch.no_grad():
                model(x)
        assert count("agreement") == 1 and not agreement.Agreement._latest().replay.owes
