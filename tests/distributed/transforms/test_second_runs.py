"""Code that runs again in the backward pass gives the first run's gradients, or an error that names it."""

import collections
import itertools
import random
import types
from unittest import mock

import numpy
import pytest
import torch
from support.models import WIDTH, Block, Blocks
from support.ranks import on_ranks
from support.reference import Trial, matches_unsharded, patient
from torch import nn

import zcompile
from zcompile.comm.streams import Streams
from zcompile.control.device_checks import DeviceChecks
from zcompile.errors import ShardingError
from zcompile.transforms.witness import Witness

WORLD = types.SimpleNamespace(gain=1.0, losses=[], counter=itertools.count(1))


class Sampler:
    def __init__(self):
        self.calls, self.sources = 0, [numpy.random.RandomState(3)]

    def draw(self):
        self.calls += 1
        return self.sources[0].uniform(0.5, 1) + 1 / self.calls


def carried(block, x, shared):
    shared.previous = (x + shared.previous).tanh()
    return shared.previous


def listed(block, x, shared):
    block.history.append(len(block.history))
    return x * sum(block.history[-2:], 1)


RESTORED = {
    "torch's generator": lambda block, x, _: x * torch.rand(x.shape, generator=block.generator),
    "Python's generator": lambda block, x, _: x * block.python.uniform(0.2, 2),
    "NumPy's generator": lambda block, x, _: x * torch.from_numpy(block.numpy.random(WIDTH, numpy.float32)),
    "NumPy's global one": lambda block, x, _: x * numpy.random.uniform(0.2, 2),
    "an argument": carried,
    "a dict": lambda block, x, _: x * block.scaling["default"],
    "a list": listed,
    "an object": lambda block, x, _: x * block.sampler.draw(),
}
UNSEEN = {
    "a global": lambda block, x, _: x * WORLD.gain,
    "an iterator": lambda block, x, _: x * next(WORLD.counter),
    "a tensor in a dict": lambda block, x, _: x + block.scaling["shift"],
    "one token of many": lambda block, x, _: torch.cat([x[:-1], x[-1:] * WORLD.gain]),
    "the system's entropy": lambda block, x, _: x * random.SystemRandom().uniform(0.1, 9),
}


class Changeable(Block):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.history, self.sampler = kind, [], Sampler()
        self.scaling = {"default": 1.0, "shift": torch.zeros(WIDTH)}
        self.generator = torch.Generator().manual_seed(1)
        self.python, self.numpy = random.Random(1), numpy.random.default_rng(1)

    def forward(self, x, shared=None):
        return super().forward((RESTORED | UNSEEN)[self.kind](self, x.sin(), shared).sin())


def model_of(make):
    model = Blocks(0)
    model.blocks.extend(make() for _ in range(3))
    return model


def loss_and_then_changes(model, run, x):
    shared, WORLD.gain = types.SimpleNamespace(previous=torch.zeros_like(x)), 1.0
    for block in model.blocks:
        block.scaling["default"] = 2.0
    loss = run(x, lambda _, block, x: block(x, shared)).square().mean()
    WORLD.gain = 1.5
    for block in model.blocks:
        block.scaling["default"] = 1.0
        block.scaling["shift"].add_(0.3)
    return loss


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("kind", "path"), [*((kind, "eager") for kind in RESTORED), ("a dict", "aot_eager"), ("an argument", "aot_eager")]
)
@on_ranks(3)
def test_state_that_a_block_can_reach_is_as_it_was(kind, path):
    def script(trial):
        numpy.random.seed(0)
        model = model_of(lambda: Changeable(kind))
        run = trial.prepare(model)
        trial.train(model, lambda _: loss_and_then_changes(model, run, trial.inputs()))
        trial.see([numpy.random.rand(), model.blocks[0].sampler.calls, len(model.blocks[0].history)])

    matches_unsharded(script, path, activations="recompute")


@pytest.mark.parametrize(
    ("kind", "path", "options"),
    [
        *((kind, "eager", {"activations": "recompute"}) for kind in UNSEEN),
        ("a tensor in a dict", "aot_eager", {"activations": "recompute"}),
        ("a global", "aot_eager", {"activations": "auto", "memory_budget": "1GiB"}),
    ],
)
@on_ranks(2)
def test_any_other_difference_is_an_error_that_names_the_block(kind, path, options):
    trial, model = Trial(path, **options), model_of(lambda: Changeable(kind))
    loss = loss_and_then_changes(model, trial.prepare(model), trial.inputs(3000, WIDTH))
    with pytest.raises(ShardingError, match=r"blocks\.2 is recomputed, and (its second run|computed)"), patient():
        loss.backward()


@on_ranks(1)
def test_a_hook_that_writes_through_data_is_an_error():
    def double(module, args, output):
        output.data.mul_(2)

    model = zcompile.shard(Blocks(), activations="recompute")
    model.blocks[1].linear.register_forward_hook(double)
    with pytest.raises(ShardingError, match=r"blocks\.1 is recomputed, and its second run gave other values"):
        model(torch.randn(4, WIDTH)).sum().backward()


@on_ranks(1)
def test_a_loss_left_by_a_second_run_is_an_error():
    class Penalized(Block):
        def forward(self, x):
            WORLD.losses.append(self.linear(x.sin()).square().mean())
            return super().forward(x)

    def step():
        loss = model(torch.randn(4, WIDTH)).sum() + sum(WORLD.losses)
        WORLD.losses.clear()
        loss.backward()

    model = zcompile.shard(model_of(Penalized), activations="recompute")
    step()
    with pytest.raises(ShardingError, match="the loss uses a tensor that its second run left behind"):
        step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("shape", [(), (0, 3), (7, 5), (300, 256), (4, 64, 512)])
def test_a_witness_passes_rounding_and_any_strides_and_sees_one_row(shape, dtype):
    value = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=dtype)
    masked = torch.tensor([1, -torch.inf, torch.nan])
    witness = Witness([value, masked, value != 0])
    transposed = value.mT.contiguous().mT if value.ndim else value
    for same in (transposed, value * (1 + torch.finfo(dtype).eps)):
        assert not witness.contradicts([same, masked, value != 0])
    changed = value.clone()
    torch.atleast_2d(changed).flatten(0, -2)[-1:] += 50
    assert witness.contradicts([changed, masked, value != 0]) == bool(value.numel())


def test_a_verdict_from_a_device_is_read_once_it_has_arrived():
    streams, respond = mock.Mock(Streams), mock.Mock()
    streams.pinned.return_value.copy_.return_value = torch.tensor(True)
    streams.is_done.return_value = False
    checks, verdict = DeviceChecks(streams), mock.Mock(is_meta=False, is_cpu=False)
    checks.add(verdict, respond)
    checks.poll()
    assert not (respond.called or verdict.item.called or streams.hold_host.called)
    streams.hold_host.side_effect = lambda _: streams.is_done.configure_mock(return_value=True)
    checks.finish()
    respond.assert_called_once()


class OddMLP(nn.Linear):
    def __init__(self, change):
        super().__init__(WIDTH, WIDTH)
        self.change = change

    def forward(self, x):
        return super().forward(self.change(x)).tanh()


MIXING = {
    "a shift": lambda x: x + x.roll(1, -2),
    "a mean over time": lambda x: x - x.mean(1, keepdim=True),
    "a mixing that is still zero": lambda x: x + 0 * x.cumsum(-2),
    "a place": lambda x: x * torch.arange(x.shape[-2])[:, None],
}


@pytest.mark.parametrize(("kind", "path"), [*((kind, "eager") for kind in MIXING), ("a shift", "aot_eager")])
@on_ranks(1)
def test_a_tiled_module_that_mixes_tokens_is_refused(kind, path):
    run = Trial(path, tile_tokens=4).prepare(nn.Sequential(OddMLP(MIXING[kind])))
    with pytest.raises(ShardingError, match="OddMLP is tiled, and does not treat each token by itself"):
        run(torch.randn(2, 9, WIDTH))


@pytest.mark.parametrize("path", ["eager", "aot_eager"])
@on_ranks(1)
def test_a_tiled_module_that_does_not_repeat_itself_is_refused(path):
    generator = torch.Generator()
    model = nn.Sequential(OddMLP(lambda x: x * torch.rand(x.shape, generator=generator)))
    loss = Trial(path, tile_tokens=4).prepare(model)(torch.randn(2, 9, WIDTH)).sum()
    with pytest.raises(ShardingError, match="OddMLP is tiled, and gave other values in the backward pass"):
        loss.backward()


@on_ranks(1)
def test_a_deepspeed_config_turns_no_recomputation_on():
    config = {"train_batch_size": 1, "activation_checkpointing": {"partition_activations": True}}
    engine = zcompile.initialize(model=Blocks(), config=config | {"compile": {"offload_activation": True}})[0]
    assert engine._options.activations == "keep"


@on_ranks(2)
def test_what_a_block_counts_in_containers_is_counted_once():
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(3, 3)
            self.loads, self.calls = {"load": torch.zeros(())}, collections.Counter()
            self.recent, self.log = collections.deque(), [0] * 300

        def forward(self, x):
            self.loads["load"] += 1
            self.calls["forward"] += 1
            self.recent.append(1), self.log.append(1)
            return super().forward(x).tanh()

    model = zcompile.shard(nn.Sequential(Counting(), Counting()), activations="recompute")
    for _ in range(2):
        model(torch.ones(3)).sum().backward()
    for block in model:
        assert [block.loads["load"].item(), block.calls["forward"], len(block.recent), sum(block.log)] == [2] * 4
