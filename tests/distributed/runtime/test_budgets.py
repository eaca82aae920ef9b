"""Plans at run time: the same result under each, in the memory and with the traffic that was promised."""

import contextlib
import functools
import gc
from unittest import mock

import pytest
import torch
from support.memory import forget_models, peak_bytes
from support.models import Custom, Stack
from support.ranks import on_ranks
from support.reference import Trial, both_paths, count, matches_unsharded, patient
from support.simulator import Simulator

import zcompile
from zcompile.comm import streams
from zcompile.errors import BudgetError

WIDTH, DEPTH = 257, 24
MODEL = DEPTH * (WIDTH + 1) * WIDTH * 4
AMPLE = "100MiB"  # and too little to change the size of a bucket


def accumulate(trial, run, micro_batches=3, rows=2):
    for left in reversed(range(micro_batches)):
        with zcompile.no_sync(run) if left and trial.path != "whole" else contextlib.nullcontext():
            run(trial.inputs(rows, WIDTH)).square().mean().backward()


def training(path, **options):
    """A function that runs one step of a new model, and returns the models' worth that it gathered and reduced."""
    trial, model = Trial(path, **options), Stack(DEPTH, WIDTH)
    run, optimizer = trial.prepare(model), torch.optim.AdamW(model.parameters())

    def step(micro_batches=3, rows=2):
        zcompile.comm_log.reset()
        with patient():
            accumulate(trial, run, micro_batches, rows)
            optimizer.step()
            optimizer.zero_grad()
        return tuple(round(count(kind, "bytes") / MODEL, 2) for kind in ("allgather", "reduce_scatter"))

    step.model = model
    return step


def after_steps(path, budget, batches):
    step = training(path, memory_budget=budget)
    for batch in batches:
        step(*batch)
    return step


def smallest(path, **arguments):
    with pytest.raises(BudgetError, match=r"memory_budget=1 .* The smallest that would do is \d+ bytes") as caught:
        training(path, memory_budget=1)(**arguments)
    assert str(caught.value.needed) in str(caught.value)
    needed = caught.value.needed
    del caught  # its traceback holds the model
    return needed


@pytest.mark.rotated(4)
@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    "options", [{"memory_budget": "22MiB"}, {"memory_budget": AMPLE}, {"stage": 2}, {"stage": 0}], ids=str
)
@both_paths
@on_ranks(3)
def test_every_plan_gives_the_unsharded_result(path, options):
    def script(trial):
        model = Stack(DEPTH, WIDTH)
        model.layers[3].requires_grad_(False)
        run = trial.prepare(model)
        trial.train(model, lambda _: accumulate(trial, run))

    matches_unsharded(script, path, lockstep=True, **options)


@pytest.mark.rotated(4)
@pytest.mark.sampled(2)
@both_paths
@on_ranks(2)
def test_what_each_plan_moves(path):
    ample = training(path, memory_budget=AMPLE)
    assert ample()[1] == 1  # before there is a plan, gradients this small wait in case they are read
    assert ample() == ample() == (1, 1)
    assert training(path, stage=1)() == (1, 1)
    whole_weights = training(path, stage=2)
    assert [whole_weights(), whole_weights()] == [(1, 1), (1, 3)]
    gathered, reduced = training(path, memory_budget="min")()
    assert gathered > 4 and reduced == 3


@pytest.mark.rotated(4)
@pytest.mark.sampled(4)
@pytest.mark.parametrize("micro_batches", [1, 3])
@both_paths
@on_ranks(3)
def test_the_peak_is_within_the_budget_and_as_predicted(path, micro_batches):
    least, moved = smallest(path, micro_batches=micro_batches, rows=16), []
    for budget in (least, least + MODEL // 4, least + 3 * MODEL):
        forget_models()
        prepare = functools.partial(after_steps, path, budget, [(micro_batches, 16)])
        peak, step = peak_bytes(prepare, lambda step: moved.append(sum(step(micro_batches, 16))))
        assert peak <= budget
        assert zcompile.explain(step.model, picture=None).peak_bytes == pytest.approx(peak, rel=0.1)
        del step
    assert moved[0] > moved[1] > moved[2] == 2


@pytest.mark.rotated(4)
@pytest.mark.sampled(2)
@both_paths
@on_ranks(2)
def test_a_larger_batch_than_planned_for_stays_within_the_budget(path):
    budget = smallest(path, rows=300)
    forget_models()
    moved = []
    peak, _ = peak_bytes(
        lambda: after_steps(path, budget, [(3, 2), (3, 3)]),
        lambda step: moved.extend(sum(step(rows=rows)) for rows in (2, 300, 300)),
    )
    assert peak <= budget
    assert moved[2] > moved[0]


@pytest.mark.rotated(3)
@pytest.mark.sampled(2)
@both_paths
@on_ranks(2)
def test_one_rank_may_back_off_alone(path):
    def script(trial):
        model = Stack(DEPTH, WIDTH)
        run = trial.prepare(model)

        def loss(step):
            for rows in (2, 3, 300 if (step, trial.rank) == (2, 1) else 2):
                with zcompile.no_sync(run) if trial.path != "whole" else contextlib.nullcontext():
                    run(trial.inputs(rows, WIDTH)).square().mean().backward()

        trial.train(model, loss, steps=4)

    matches_unsharded(script, path, memory_budget="28MiB")
    assert count("push") or not torch.distributed.get_rank()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("transport", ["collective", "shared_memory"])
@both_paths
@on_ranks(3)
def test_no_write_leaves_a_stale_copy(path, transport):
    def script(trial):
        model = Stack()
        model.layers[0].requires_grad_(False)
        run, weight = trial.prepare(model), model.layers[0].weight
        trial.train(model, lambda _: trial.loss(run))
        edits = [
            lambda: weight.mul_(2),
            lambda: weight.data[1].add_(1),
            lambda: model.load_state_dict({name: value * 0.5 for name, value in model.state_dict().items()}),
            lambda: torch._foreach_add_([weight], 0.25),
            lambda: (weight if trial.path == "whole" else weight.to_local()).neg_(),
            lambda: setattr(weight, "data", torch.full(weight.shape, 0.1)),
        ]
        with torch.no_grad():
            for edit in edits:
                trial.see(trial.loss(run))
                torch.distributed.barrier()
                edit()
                torch.distributed.barrier()
            trial.see(trial.loss(run))

    matches_unsharded(script, path, memory_budget=AMPLE, transport=transport)


@both_paths
@on_ranks(3)
def test_ranks_may_hold_back_different_gradients(path):
    def script(trial):
        model = Stack()
        run = trial.prepare(model)

        def loss(step):
            for number in range((trial.rank + step) % 3):
                holds = trial.path != "whole" and (number + trial.rank) % 2
                with zcompile.no_sync(model.layers[step % 2 :]) if holds else contextlib.nullcontext():
                    trial.loss(run).backward()

        trial.train(model, loss, steps=4)

    matches_unsharded(script, path, stage=1)


@on_ranks(2)
def test_a_hand_written_optimizer_gets_a_plan_too():
    model = Trial("eager", memory_budget=AMPLE).prepare(Stack(DEPTH, WIDTH))
    for _ in range(2):
        zcompile.comm_log.reset()
        with patient():
            model(torch.ones(2, WIDTH)).sum().backward()
            for param in model.parameters():
                param.data.add_(param.grad, alpha=-0.1)
        model.zero_grad()
    assert count("allgather", "bytes") == MODEL


@on_ranks(2)
def test_an_old_model_with_gradients_may_be_collected_on_one_rank_only():
    def script(trial):
        old = Stack()
        trial.fit(old, steps=1)
        if trial.rank == 0:
            del old
            gc.collect()
        trial.fit(Stack())

    matches_unsharded(script, "eager", memory_budget=AMPLE)


@pytest.mark.rotated(2)
@on_ranks(2)
def test_auto_spends_what_the_device_has_free_less_what_it_could_not_see():
    def moved(capacity, before, peak):
        memory = [streams.Memory(capacity, before)]
        with mock.patch.multiple(streams.Streams, has_memory=True, memory=lambda _: memory[0]):
            step = training("eager")
            memory[0] = streams.Memory(capacity, peak)
            step()
            step()  # its first replay rests on a step that could not prefetch
            return step()

    assert moved(capacity=20 * MODEL, before=19 * MODEL, peak=19 * MODEL) == (1, 1)
    forget_models()
    assert moved(capacity=20 * MODEL, before=0, peak=19 * MODEL)[1] == 3  # and no error: the step did run


@both_paths
@on_ranks(2)
def test_kept_weights_and_held_gradients_have_no_race(path):
    def script(trial):
        model = Stack(6, WIDTH)
        run = trial.prepare(model)
        trial.train(model, lambda _: accumulate(trial, run))

    with Simulator().installed() as simulator:
        matches_unsharded(script, path, lockstep=True, memory_budget=AMPLE)
    assert simulator.races == []


@on_ranks(2)
def test_a_held_gradient_may_be_an_expanded_tensor():
    def script(trial):
        model = Custom(lambda net, x: x.sum() * net.table.sum(0), depth=0, table=torch.ones(3, 4))
        run = trial.prepare(model)
        trial.train(model, lambda _: accumulate(trial, run))

    matches_unsharded(script, "aot_eager", 1e-3, stage=1)


@pytest.mark.rotated(2)
@on_ranks(2)
def test_a_slightly_larger_batch_is_planned_for_again():
    budget = smallest("eager", micro_batches=2, rows=20) + MODEL
    forget_models()
    step = after_steps("eager", budget, [(2, 20)] * 2)
    for rows in (40, 60, 90):
        step(2, rows)
        assert zcompile.explain(step.model, picture=None).peak_bytes <= budget


@on_ranks(2)
def test_the_smallest_budget_counts_every_optimizer():
    def train(budget):
        model = Trial("eager", memory_budget=budget).prepare(Stack(DEPTH, WIDTH))
        optimizers = [torch.optim.AdamW(part.parameters()) for part in (model.layers[:1], model.layers[1:])]
        for _ in range(3):
            model(torch.ones(WIDTH)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()

    with pytest.raises(BudgetError) as caught:
        train(1)
    needed = caught.value.needed
    del caught
    forget_models()
    train(needed)
    assert needed > 2 * MODEL


@on_ranks(2)
def test_each_of_two_models_is_explained():
    models = [zcompile.shard(Stack(depth)) for depth in (1, 2)]
    for model in models * 2:
        model(torch.ones(model.layers[0].in_features)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        model.zero_grad()
    first, second = (str(zcompile.explain(model, picture=None)) for model in models)
    assert "layers.1" in second and "layers.0" in first and "layers.1" not in first
