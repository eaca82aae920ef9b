"""Random jobs, each compared with the unsharded one. A seed draws the models, their options and the training loop."""

import contextlib
import random

import pytest
import torch
from support.models import WIDTH, Blocks, Custom, Stack
from support.ranks import run_on
from support.reference import Trial, patient
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

SEEDS, IN_CI = 500, 6


def tied():
    model = Stack()
    model.layers[2].weight = model.layers[0].weight
    return model


def experts():
    def body(model, x):
        return model.layers[0]((x @ model.up @ model.down).mean(0).tanh() * model.scale)

    shapes = {"up": (2, WIDTH, 13), "down": (2, 13, WIDTH), "scale": (), "unused": (3,)}
    return Custom(body, 1, **{name: torch.randn(shape) / 3 for name, shape in shapes.items()})


def wide():
    """Large enough for several buckets."""
    return nn.Sequential(nn.Linear(WIDTH, 301), nn.Tanh(), nn.Linear(301, 302), nn.Tanh(), nn.Linear(302, WIDTH))


MODELS = [Stack, lambda: Stack(checkpointed=True), Blocks, tied, experts, wide]
OPTIMIZERS = [
    lambda params: torch.optim.SGD(params, lr=0.05, momentum=0.9, weight_decay=0.01),
    lambda params: torch.optim.AdamW(params, lr=0.01, eps=1e-2, foreach=True),
    lambda params: torch.optim.AdamW(params, lr=0.01, eps=1e-2, fused=True),
    lambda params: torch.optim.RMSprop(params, lr=0.01, eps=1e-2, centered=True),
]
CLIPS = [
    lambda params: None,
    lambda params: clip_grad_norm_(params, 0.3),
    lambda params: clip_grad_norm_(params, 0.05, norm_type=torch.inf, foreach=False),
    lambda params: any(param.grad is not None for param in params) and clip_grad_value_(params, 0.02),
]


class Member:
    """One model of a job, and how the loop treats it. `draw` is the same on all ranks."""

    def __init__(self, trial, draw):
        self.trial, self.model = trial, draw.choice(MODELS)()
        self.params = list(self.model.parameters())
        draw.choice(self.params).requires_grad_(draw.random() < 0.7)
        options = {
            "stage": draw.choice([1, 2, 3, 3]),
            "memory_budget": draw.choice(["auto", "min", "64MiB"]),
            "transport": draw.choice(["collective", "collective", "shared_memory"]),
        }
        path = draw.choice(["eager", "eager", "aot_eager"])
        if trial.path != "whole":
            trial.path, trial.options = path, options
        self.run = trial.prepare(self.model)
        self.optimizer, self.clip = draw.choice(OPTIMIZERS)(self.params), draw.choice(CLIPS)
        self.defers, self.to_none, self.clears_first = (draw.random() < 0.5 for _ in range(3))

    def step(self, batches, teacher, reads):
        trial = self.trial
        if self.clears_first:
            self.optimizer.zero_grad(self.to_none)
        for number in range(batches):
            deferred = self.defers and number < batches - 1
            with trial.no_sync(self.model) if deferred else contextlib.nullcontext():
                inputs = trial.inputs(3 + trial.rank, WIDTH)
                with torch.no_grad():
                    target = teacher.run(inputs) if teacher else inputs
                (self.run(inputs) - target).square().mean().backward()
        trial.sync(self.model)
        if reads:
            trial.see_model(self.model)
        trial.see(self.clip(self.params))
        self.optimizer.step()
        if not self.clears_first:
            self.optimizer.zero_grad(self.to_none)


def job(trial, seed):
    draw = random.Random(seed)
    members = [Member(trial, draw) for _ in range(draw.choice([1, 2, 2, 3]))]
    uneven = draw.random() < 0.6
    for _ in range(draw.randint(3, 5)):
        for member in members:
            batches = [draw.randint(0, 3) for _ in range(trial.world)] if uneven else [draw.randint(1, 3)] * trial.world
            teacher = draw.choice([None, members[0]]) if member is not members[0] else None
            member.step(batches[trial.rank], teacher, reads=draw.random() < 0.3)
        if draw.random() < 0.3 and draw.randrange(trial.world) == trial.rank:
            with torch.no_grad():
                trial.see(members[-1].run(trial.inputs()))
    for member in members:
        trial.see_model(member.model)
    return trial.seen


def compare(seed):
    torch._dynamo.reset()
    expected = job(Trial("whole"), seed)
    with patient(0.3):
        actual = job(Trial("eager"), seed)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.exhaustive] * (seed >= IN_CI)) for seed in range(SEEDS)]
)
def test_a_random_job_gives_the_unsharded_result(seed):
    run_on(2 + seed % 2, compare, seed=seed)
