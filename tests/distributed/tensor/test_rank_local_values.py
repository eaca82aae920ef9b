"""Weights that differ by rank for a while, and weights in the user's own collectives."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from support.models import WIDTH, Stack
from support.ranks import on_ranks
from support.reference import both_paths, matches_unsharded

import zcompile


def restart_rows(trial, weight):
    weight[[1, 5]] = trial.inputs(2, WIDTH)
    dist.broadcast(weight, 1)


def average_noise(trial, weight):
    weight.add_(trial.inputs(WIDTH, WIDTH), alpha=0.1)
    dist.all_reduce(weight)
    weight.div_(trial.world)


def redraw(trial, weight):
    weight.normal_(generator=trial.generator).mul_(0.3)
    dist.broadcast(weight, 0)


def zero_another_row_each(trial, weight):
    weight[trial.rank].zero_()
    dist.all_reduce(weight, dist.ReduceOp.MIN, async_op=True).wait()


def edit_on_the_source_alone(trial, weight):
    if trial.rank == 2:
        weight.copy_(trial.inputs(WIDTH, WIDTH)).div_(3)
    dist.broadcast(weight, 2)


def send_to_plain_tensors(trial, weight):
    dist.broadcast(value := torch.empty(WIDTH, WIDTH) if trial.rank else weight, 0)
    trial.see(value)


def receive_from_a_plain_tensor(trial, weight):
    value = trial.inputs(WIDTH, WIDTH) / 3
    dist.broadcast(weight if trial.rank else value, 0)
    trial.see(weight)
    dist.broadcast(weight, 1)


def pass_along(trial, weight):
    weight.mul_(1 + trial.rank / 10)
    if trial.rank:
        dist.recv(weight, trial.rank - 1)
    if trial.rank + 1 < trial.world:
        dist.send(weight, trial.rank + 1)


def scatter_and_gather_rows(trial, weight):
    dist.scatter(row := torch.empty(WIDTH), None if trial.rank else list(weight[:3]), 0)
    dist.all_gather(list(weight[4:7]), row + trial.rank)


def assign_on_the_source_alone(trial, model):
    if trial.rank == 0:
        model.layers[1].weight.data = trial.inputs(WIDTH, WIDTH) / 3
    dist.broadcast(model.layers[1].weight.data, 0)


def mask_and_measure(trial, weight):
    weight[torch.arange(WIDTH) == 2 * trial.rank] = 0
    trial.see(weight.norm())
    dist.broadcast(weight, 0)


EDITS = [
    *(assign_on_the_source_alone, mask_and_measure),
    *(restart_rows, average_noise, redraw, zero_another_row_each, edit_on_the_source_alone),
    *(send_to_plain_tensors, receive_from_a_plain_tensor, pass_along, scatter_and_gather_rows),
]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("path", "options"), [("eager", {"memory_budget": "min"}), ("aot_eager", {"transport": "shared_memory"})], ids=str
)
@pytest.mark.parametrize("edit", [edit.__name__ for edit in EDITS])
@on_ranks(3)
def test_edits_and_collectives_give_ddps_result(edit, path, options):
    def script(trial):
        model = Stack()
        run = trial.prepare(model)

        def loss(_):
            globals()[edit](trial, model if edit.startswith("assign") else model.layers[1].weight.data)
            return trial.loss(run)

        trial.train(model, loss, steps=2)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The ranks")
        matches_unsharded(script, path, timeout=30, **options)


@both_paths
@on_ranks(3)
def test_each_rank_computes_with_its_own_perturbation(path):
    def script(trial):
        model = Stack()
        run = trial.prepare(model)

        def sharpness_aware(_):
            with trial.no_sync(model):
                trial.loss(run).backward()
            kept = [param.grad for param in model.parameters()]
            model.zero_grad()
            ascents = [0.5 * grad for grad in kept]
            with torch.no_grad():
                torch._foreach_add_(list(model.parameters()), ascents)
            trial.loss(run).backward()
            for param, ascent in zip(model.parameters(), ascents):
                param.data = param.data - ascent

        trial.train(model, sharpness_aware)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The ranks")
        matches_unsharded(script, path)


@on_ranks(2)
def test_values_that_cannot_stay_apart_are_not_merged_quietly():
    ample, tight = zcompile.shard(Stack()), zcompile.shard(Stack(), memory_budget="min")
    ample.layers[0].weight.data.add_(dist.get_rank())
    ample(torch.ones(WIDTH)).sum().backward()
    tight.layers[0].weight.data.fill_(1)
    with pytest.warns(match=r"different values to layers\.0\.weight.*no memory to spare"):
        tight.layers[0].weight.data.add_(dist.get_rank())
    with pytest.raises(RuntimeError, match=r"different values to layers\.0\.weight.*cannot combine"):
        dist.all_reduce(tight.layers[0].weight.data)
    with pytest.warns(match=r"different values of layers\.0\.weight at an optimizer's step"):
        torch.optim.SGD(ample.parameters(), lr=0.1).step()


@on_ranks(3)
def test_own_values_are_copied_converted_and_averaged_with_the_next_pass():
    def script(trial):
        model = Stack()
        trial.prepare(model)
        for _ in range(2):
            trial.loss(model).backward()
            trial.sync(model)
            trial.see_model(model)
            model.layers[0].weight.grad.mul_(1 + trial.rank)
        model.layers[1].weight.data.add_(trial.inputs(WIDTH))
        trial.see(copy.deepcopy(model).layers[1].weight)
        trial.see_model(model.double())

    matches_unsharded(script, "eager")


@pytest.mark.parametrize("style", ["a share each", "noise"])
@on_ranks(2)
def test_a_step_that_differs_by_rank_cannot_be_mended_by_a_collective(style):
    class Uneven(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for number, param in enumerate(self.param_groups[0]["params"]):
                if style == "noise" or number == dist.get_rank():
                    param.sub_(torch.full(param.shape, dist.get_rank() / 10) if style == "noise" else param.grad)
                dist.broadcast(param, number)

    model = zcompile.shard(Stack(1))
    model(torch.ones(WIDTH)).sum().backward()
    with pytest.raises(RuntimeError, match=r"different values to layers\.0\.weight.*every parameter"):
        Uneven(model.parameters(), {}).step()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


@on_ranks(2)
def test_a_functional_collective_in_a_step_is_waited_for():
    class Averaging(torch.optim.SGD):
        def step(self):
            for param in self.param_groups[0]["params"]:
                param.data.add_(param.grad, alpha=-0.1)
                torch.ops._c10d_functional.all_reduce_(param.data, "sum", dist.group.WORLD.group_name)
                torch.ops._c10d_functional.wait_tensor(param.data)

    matches_unsharded(lambda trial: trial.fit(Stack(), Averaging, steps=2), "eager")


@on_ranks(2)
def test_optimizer_state_that_was_assigned_by_rank_is_not_combined():
    model = zcompile.shard(Stack(1))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(WIDTH)).sum().backward()
    optimizer.step()
    state = optimizer.state[model.layers[0].bias]["exp_avg"]
    state.data = torch.full((WIDTH,), float(dist.get_rank()))
    with pytest.raises(RuntimeError, match="The ranks wrote different values to optimizer state"):
        dist.all_reduce(state)
