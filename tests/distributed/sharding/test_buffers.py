"""Buffers follow the first rank's, as under the real DDP, and cost nothing while they do not change."""

import contextlib
import copy
import time

import pytest
import torch
import torch.distributed as dist
from support.models import WIDTH, Block, Blocks
from support.ranks import on_ranks
from support.reference import Trial, count, matches_unsharded, patient
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import zcompile


def through_data(block, x):
    block.centre.data.lerp_(x.mean(0), 0.5)


def replaced(block, x):
    block.centre = (block.centre + x.mean(0)) / 2


def one_row_of_many(block, x):
    block.table.data[block.calls * 7 % 900] = x[0, 0]


WRITES = {
    "in place": lambda block, x: block.centre.lerp_(x.mean(0), 0.5),
    "replaced": replaced,
    "through data": through_data,
    "late": lambda block, x: block.calls > 3 and through_data(block, x),
    "one row of many": one_row_of_many,
    "never": lambda block, x: None,
}


class Centred(Block):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.calls = kind, 0
        self.batch = nn.BatchNorm1d(WIDTH) if kind == "in place" else nn.Identity()
        self.centre = nn.Buffer(torch.zeros(WIDTH), persistent=False)
        self.table = nn.Buffer(torch.zeros(900, 70))
        self.mask = nn.Buffer(torch.ones(3, WIDTH, dtype=torch.bool).t())

    def forward(self, x):
        result = super().forward(self.batch(x - self.centre + self.table[:, :WIDTH].sum(0)))
        if self.training:
            WRITES[self.kind](self, x.detach())
        return result


def model_of(kind):
    torch.manual_seed(0)
    model = Blocks(0)
    model.blocks.extend([Centred(kind), Centred(kind)])
    return model


def train(run, model, no_sync, edit=lambda step: None):
    """Each step has a call under `no_sync`, and every other step two evaluations."""
    trial, seen, optimizer = Trial("whole"), [], torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(6):
        edit(step)
        for block in model.blocks if "late" in model.blocks[0].kind or "many" in model.blocks[0].kind else ():
            block.calls += 1
        for context in (no_sync, contextlib.nullcontext, contextlib.nullcontext):
            with context():
                run(trial.inputs() + trial.rank).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 2:
            with torch.no_grad():
                model.eval()
                seen += [run(torch.ones(2, WIDTH)), run(trial.inputs())]
                model.train()
    return seen, zcompile.full_state_dict(model)


def prepared(model, path, **options):
    if path in ("whole graph", "function"):
        zcompile.shard(model, compiler="aot_eager", **options)
        target = model if path == "whole graph" else lambda x: model(x)
        return torch.compile(target, backend="zero3", fullgraph=True)
    if path == "wrapped":
        return zcompile.shard(nn.Sequential(zcompile.shard(model, **options)))
    return Trial(path, **options).prepare(model)


def matches_ddp(kind, path, edit=lambda model, step: None, **options):
    plain, model = model_of(kind), model_of(kind)
    ddp = DistributedDataParallel(plain, broadcast_buffers=options.get("broadcast_buffers", True))
    expected = train(ddp, plain, ddp.no_sync, lambda step: edit(plain, step))
    run = prepared(model, path, **options)
    with patient():
        actual = train(run, model, lambda: zcompile.no_sync(model), lambda step: edit(model, step))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    ("kind", "path", "options"),
    [
        *((kind, "eager", {}) for kind in WRITES),
        *(("in place", path, {}) for path in ("aot_eager", "whole graph", "function", "wrapped")),
        ("replaced", "whole graph", {}),
        ("in place", "eager", {"broadcast_buffers": False}),
        ("in place", "eager", {"transport": "shared_memory"}),
        ("in place", "eager", {"stage": 1}),
    ],
)
@on_ranks(3)
def test_training_and_evaluation_match_ddp(kind, path, options):
    matches_ddp(kind, path, **options)


@pytest.mark.parametrize("writer", [0, 2])
@on_ranks(3)
def test_one_ranks_edit_reaches_all_if_it_is_the_first_and_is_undone_if_not(writer):
    def edit(model, step):
        if step == 5 and dist.get_rank() == writer:
            model.blocks[1].centre.fill_(3)

    matches_ddp("never", "eager", edit)


@pytest.mark.parametrize(
    ("path", "transport"), [("eager", "auto"), ("eager", "collective"), ("aot_eager", "collective")]
)
@on_ranks(2)
def test_buffers_that_never_change_cost_no_message(path, transport):
    def steady_step(**options):
        trial, model = Trial(path, transport=transport, **options), model_of("never")
        run, optimizer = trial.prepare(model), torch.optim.SGD(model.parameters())
        for _ in range(5):
            zcompile.comm_log.reset()
            trial.loss(run).backward()
            optimizer.step()
            optimizer.zero_grad()
        return {kind: totals["count"] for kind, totals in zcompile.comm_log.summary().items()}

    with patient():
        assert steady_step() == steady_step(broadcast_buffers=False)


@pytest.mark.parametrize("alone", [0, 2])
@on_ranks(3)
def test_a_rank_that_evaluates_alone_has_the_first_ranks_buffers_and_training_goes_on(alone):
    def job(run, model, evaluate):
        trial, optimizer = Trial("whole"), torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            run(trial.inputs() + trial.rank).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                seen = [model.eval()(torch.ones(2, WIDTH)) for _ in range(2)] if evaluate else []
            model.train()
            dist.barrier()
        return seen, zcompile.full_state_dict(model)["blocks.0.linear.weight"]

    plain, model = model_of("in place"), model_of("in place")
    seen, weight = job(DistributedDataParallel(plain), plain, True)
    for value in seen:
        dist.broadcast(value, 0)
    with patient(0.3):
        actual = job(Trial("eager").prepare(model), model, dist.get_rank() == alone)
    torch.testing.assert_close(actual, (seen * (dist.get_rank() == alone), weight), rtol=1e-4, atol=1e-4)


@on_ranks(2)
def test_a_rank_that_comes_late_gets_what_the_first_had_at_that_call():
    def delay(step):
        time.sleep(1.5 * (step == 3) * dist.get_rank())

    plain, model = model_of("in place"), model_of("in place")
    ddp = DistributedDataParallel(plain)
    expected = train(ddp, plain, ddp.no_sync)
    with patient(0.3):
        actual = train(Trial("eager").prepare(model), model, lambda: zcompile.no_sync(model), delay)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert count("fetch")


@on_ranks(3)
def test_a_copy_follows_too_and_what_differs_in_shape_or_is_ignored_stays():
    rank, model = dist.get_rank(), model_of("in place")
    model._ddp_params_and_buffers_to_ignore = ["blocks.1.centre"]
    model = copy.deepcopy(zcompile.shard(model))
    model.cache = nn.Buffer(torch.full((rank + 1,), rank))
    with patient():
        first, second = (model(torch.randn(4, WIDTH) + rank) for _ in range(2))
        (first + second).sum().backward()
        model.eval()(torch.ones(2, WIDTH))
    everyones = [None] * 3
    dist.all_gather_object(everyones, [block.centre for block in model.blocks])
    assert torch.equal(everyones[0][0], everyones[2][0]) and not torch.equal(everyones[0][1], everyones[2][1])
    assert model.cache.tolist() == [rank] * (rank + 1) and count("buffers")


@on_ranks(2)
def test_a_new_buffer_that_two_modules_share_stays_one_and_a_write_to_one_element_is_found():
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(3, 3)
            self.register_buffer("calls", torch.zeros(()))
            self.register_buffer("seen", torch.zeros(100_000))

        def forward(self, x):
            self.calls += 1
            self.seen.data[1 + torch.distributed.get_rank()] += 1
            return super().forward(x) * (self.calls.item() + self.seen[1].item())

    def script(trial):
        model = nn.Sequential(Counting(), Counting())
        trial.prepare(model)
        for _ in range(2):
            model[0].calls = model[1].calls = calls = torch.zeros(())
            trial.train(model, lambda _: model(trial.inputs(3)).sum(), steps=2)
            trial.see(calls)

    matches_unsharded(script, "eager")
