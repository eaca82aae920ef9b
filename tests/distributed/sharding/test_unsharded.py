"""Ranks never train apart without a sign: a model is sharded, or its optimizer's step is refused."""

import gc
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import WIDTH, Blocks, Stack
from support.ranks import on_ranks
from support.reference import Trial, matches_unsharded, patient
from torch import nn

import zcompile
from zcompile.errors import ShardingError
from zcompile.tensor.subclass import weight_of


@pytest.mark.parametrize("way", ["argument", "variable", "decorator", "method", "config"])
@on_ranks(3)
def test_with_the_compiler_switched_off_a_model_is_sharded_and_eager(way):
    def switched_off(model):
        given = {"backend": "zero3", "options": {"stage": 2}}
        if way == "method":
            return model.compile(**given, disable=True) or model
        if way == "decorator":
            return torch.compile(**given, disable=True)(model)
        with mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="1" if way == "variable" else ""):
            return torch.compile(model, **given, disable=way == "argument")

    def script(trial):
        model = Blocks()
        run = model if trial.path == "whole" else switched_off(model)
        trial.train(model, lambda _: trial.loss(run))
        if trial.path != "whole":
            assert weight_of(model.blocks[0].norm.weight).model.options.stage == 2
            assert way == "method" or (run.module is model and run.no_sync)

    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with torch._dynamo.config.patch(disable=way == "config"):
        matches_unsharded(script, "eager", lockstep=True)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        *((kind, "eager") for kind in ("loose", "own optimizer", "tensor", "module", "frozen heap", "added later")),
        ("loose", "aot_eager"),
    ],
)
@on_ranks(3)
def test_a_parameter_whose_gradient_nothing_averages_is_refused(kind, path):
    trial, model = Trial(path), Stack()
    run = trial.prepare(model)
    gain = torch.ones(WIDTH, requires_grad=True) if kind == "tensor" else nn.Parameter(torch.ones(WIDTH))
    holder = nn.ParameterList([gain] if kind in ("module", "frozen heap") else [])
    both = nn.ModuleList([model, holder] if kind == "frozen heap" else [])
    apart = kind in ("own optimizer", "frozen heap")
    optimizer = torch.optim.SGD([gain] if apart else [*model.parameters(), *[gain] * (kind != "added later")])
    if kind == "frozen heap":
        gc.freeze()
    with patient():
        if kind == "added later":
            trial.train(model, lambda _: trial.loss(run), optimizer)
            optimizer.add_param_group({"params": [gain]})
        (run(trial.inputs()) * gain).sum().backward()
        with pytest.raises(ShardingError, match=r"different values or gradients of .* so they would train apart"):
            optimizer.step()
    assert gain.eq(1).all() and len(both) in (0, 2)


@on_ranks(3)
def test_what_is_averaged_by_hand_or_is_plainly_a_ranks_own_trains():
    def script(trial):
        model, probe = Stack(), nn.Linear(WIDTH, 1)
        run, gain, alone = trial.prepare(model), nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.ones(1))
        noise = torch.zeros(WIDTH, requires_grad=True)
        optimizers = [torch.optim.SGD(p) for p in ([*model.parameters(), gain], probe.parameters(), [noise])]
        for _ in range(3):
            probe(run(trial.inputs() + noise) * gain).sum().backward()
            trial.sync(model)
            dist.all_reduce(gain.grad)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        if not trial.rank:
            alone.sum().backward()
            torch.optim.SGD([alone]).step()
        dist.barrier()
        trial.see([gain.detach(), noise.detach(), alone.detach()])
        trial.see_model(model)

    matches_unsharded(script, "eager")


@on_ranks(1)
def test_the_backend_refuses_an_unsharded_model_that_the_frozen_heap_hides():
    model, other = Stack(), zcompile.shard(Stack())
    gc.freeze()
    model.compile(backend="zero3", options={"compiler": "aot_eager"})
    with pytest.raises(ShardingError, match="a parameter that is not sharded"):
        model(other(torch.ones(WIDTH)))


@pytest.mark.parametrize("early", [False, True])
@on_ranks(2)
def test_a_loose_parameter_that_comes_apart_late_is_refused_before_it_is_saved(early, tmp_path):
    model, loose = zcompile.shard(nn.Linear(3, 1)), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([*model.parameters(), loose], 0.1)
    with pytest.raises(ShardingError, match="would train apart"):
        for step in range(7):
            own = loose * torch.distributed.get_rank() if step >= 4 else loose if early else 0
            (model(torch.ones(3)).sum() + own).backward()
            optimizer.step()
            optimizer.zero_grad()
        zcompile.save_checkpoint(tmp_path, model)
    assert step == (6 if early else 4)
