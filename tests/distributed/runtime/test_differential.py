"""Random jobs, each compared with the unsharded one. A seed draws the models, their options and the training loop."""

import contextlib
import functools
import random

import pytest
import torch
from support.models import WIDTH, Block, Blocks, Custom, Stack
from support.ranks import run_on
from support.reference import Trial, patient
from support.sequences import batch, language_model
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

SEEDS, IN_CI = 500, 8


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


class Stateful(Block):
    """Its result depends on a buffer that it updates, on a count of its calls, and on a generator of its own."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.calls, self.generator = torch.zeros(()), torch.Generator().manual_seed(3)

    def forward(self, x):
        self.mean.lerp_(x.detach().float().mean(0), 0.3)
        self.calls += 1
        return super().forward(x - self.mean.clone()) * (1 + 0.01 * self.calls)


class Noisy(Stateful):
    def forward(self, x):
        return super().forward(x) * torch.rand(x.shape, generator=self.generator)


def stack_of(kind):
    model = Blocks()
    model.blocks = nn.ModuleList(kind() for _ in range(3))
    return model


def normalized():
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh()) for _ in range(2)))


def language():
    return language_model("llama", use_cache=False)


WITH_BUFFERS = [normalized, lambda: stack_of(Stateful), lambda: stack_of(Noisy)]
WITH_BLOCKS = [Blocks, language, *WITH_BUFFERS]
MODELS = [Stack, lambda: Stack(checkpointed=True), tied, experts, wide, Blocks, *WITH_BUFFERS]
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

    def __init__(self, trial, draw, uneven, autocast):
        """DDP has no result for buffers that ranks broadcast in unequal numbers of calls, nor has a split sequence."""
        kind = language if not uneven and draw.random() < 0.25 else draw.choice(MODELS)
        self.trial, self.model, self.is_split, self.calls = trial, kind(), kind is language, 0
        narrows = autocast and draw.random() < 0.8
        self.autocast = functools.partial(torch.autocast, "cpu", torch.bfloat16, narrows)
        # A split sequence adds up its 16-bit gradients in another order, which moves them by up to 2%. Training
        # would multiply that without bound, so such a model's weights stay, and its values are compared by their norm.
        self.is_rough = narrows and self.is_split
        self.params = list(self.model.parameters())
        draw.choice(self.params).requires_grad_(draw.random() < 0.7)
        options = {
            "stage": draw.choice([1, 2, 3, 3]),
            "memory_budget": draw.choice(["auto", "min", "64MiB"]),
            "transport": draw.choice(["collective", "collective", "shared_memory"]),
            "broadcast_buffers": not (kind in WITH_BUFFERS and (uneven or draw.random() < 0.3)),
            "activations": draw.choice(["keep", "recompute", "auto"]) if kind in WITH_BLOCKS else "keep",
            "sequence_parallel": trial.world if self.is_split else 1,
        }
        self.may_run_alone = not self.is_split and not (kind in WITH_BUFFERS and options["broadcast_buffers"])
        path = draw.choice(["eager", "eager", "aot_eager"])
        trial.options = options
        if trial.path != "whole":
            trial.path = path
        self.run = trial.prepare(self.model)
        self.optimizer, self.clip = draw.choice(OPTIMIZERS)(self.params), draw.choice(CLIPS)
        self.optimizer.param_groups[0]["lr"] *= not self.is_rough
        if self.is_rough and self.clip is CLIPS[-1]:  # Clipping by value would shrink that norm, and leave the noise.
            self.clip = CLIPS[1]
        self.defers, self.to_none, self.clears_first = (draw.random() < 0.5 for _ in range(3))

    def see(self, note, value):
        before = set(self.trial.seen)
        note(value)
        for key in self.trial.seen.keys() - before if self.is_rough else ():
            self.trial.seen[f"{key} rough"] = self.trial.seen.pop(key)

    def loss(self, teacher):
        self.calls += 1
        if self.is_split:
            style = ("plain", "padded", "packed")[self.calls % 3]
            return self.run(**batch(self.trial, self.trial.world, self.calls, style)).loss
        inputs = self.trial.inputs(3 + self.trial.rank, WIDTH)
        with torch.no_grad():
            target = teacher.run(inputs) if teacher and not teacher.is_split else inputs
        return (self.run(inputs).float() - target).square().mean()

    def step(self, batches, teacher, reads):
        trial = self.trial
        if self.clears_first:
            self.optimizer.zero_grad(self.to_none)
        for number in range(batches):
            deferred = self.defers and number < batches - 1
            with trial.no_sync(self.model) if deferred else contextlib.nullcontext():
                with self.autocast():
                    loss = self.loss(teacher)
                loss.backward()
        trial.sync(self.model)
        if reads:
            self.see(trial.see_model, self.model)
        self.see(trial.see, self.clip(self.params))
        self.optimizer.step()
        if not self.clears_first:
            self.optimizer.zero_grad(self.to_none)


def has_autocast(seed):
    return seed % 5 == 3


def job(trial, seed):
    draw = random.Random(seed)
    uneven = draw.random() < 0.5
    members = [Member(trial, draw, uneven, has_autocast(seed)) for _ in range(draw.choice([1, 2, 2, 3]))]
    for _ in range(draw.randint(3, 5)):
        for member in members:
            batches = [draw.randint(0, 3) for _ in range(trial.world)] if uneven else [draw.randint(1, 3)] * trial.world
            teacher = draw.choice([None, members[0]]) if member is not members[0] else None
            member.step(batches[trial.rank], teacher, reads=draw.random() < 0.3)
        if draw.random() < 0.3 and draw.randrange(trial.world) == trial.rank and members[-1].may_run_alone:
            with torch.no_grad():
                trial.see(members[-1].run(trial.inputs()))
    for member in members:
        member.see(trial.see_model, member.model)
        for buffer in member.model.buffers():
            trial.see(buffer)
    return trial.seen


def compare(seed):
    torch._dynamo.reset()
    expected = job(Trial("whole"), seed)
    with patient(0.3):
        actual = job(Trial("eager"), seed)
    for key in [key for key, value in expected.items() if key.endswith("rough") and torch.is_tensor(value)]:
        value = expected.pop(key)
        assert (actual.pop(key) - value).norm() <= 2**-5 * value.norm(), key
    # Sums in another order change a weight's last bit, which can round it to the next bfloat16, 1/256 away.
    tolerance = 2**-6 if has_autocast(seed) else 1e-4
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.exhaustive] * (seed >= IN_CI)) for seed in range(SEEDS)]
)
def test_a_random_job_gives_the_unsharded_result(seed):
    run_on(2 + seed % 2, compare, seed=seed)
