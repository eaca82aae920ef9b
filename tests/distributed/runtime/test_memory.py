"""What a rank holds when nothing is kept."""

import gc
import itertools

import pytest
import torch
from support.memory import live_bytes
from support.ranks import on_ranks
from support.reference import Trial, count, patient
from torch import nn

import zcompile

WIDTH, DEPTH = 256, 32
WEIGHT = WIDTH * WIDTH * 4  # also the size of a bucket
ACTIVATIONS = WEIGHT  # generous: all of them together are smaller than one weight


class Deep(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.layers = nn.ModuleList(Layer(use) for _ in range(DEPTH))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x


class Layer(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.weight, self.use = nn.Parameter(torch.randn(WIDTH, WIDTH) / 16), use

    def forward(self, x):
        return x @ (self.weight.t() if self.use != "derived" else (1 + self.weight).t() * 0.01)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("path", "use"),
    [
        *itertools.product(["eager", "aot_eager"], ["view", "autocast"]),
        ("aot_eager", "derived"),
        ("inductor", "view"),
    ],
)
@on_ranks(2)
def test_a_rank_holds_its_shards_its_activations_and_the_window(path, use):
    model = Deep(use)
    run, optimizer = Trial(path).prepare(model), torch.optim.SGD(model.parameters())
    assert sum(param.to_local().untyped_storage().nbytes() for param in model.parameters()) == DEPTH * WEIGHT // 2

    def forward():
        with torch.autocast("cpu", torch.bfloat16, enabled=use == "autocast"):
            return run(torch.ones(2, WIDTH)).sum()

    def step():
        forward().backward()
        optimizer.step()
        optimizer.zero_grad()

    gc.collect()  # or an earlier test's shards could be freed in the measured step
    with patient():
        step()
        with live_bytes() as whole_step:
            step()
        with live_bytes() as forward_only:
            loss = forward()
        loss.backward()
    window = 5 * WEIGHT  # the weight in use, three ahead of it, and the one before or a temporary
    assert forward_only[-1] <= ACTIVATIONS + window
    assert max(forward_only) <= ACTIVATIONS + window + WEIGHT
    gradients, reductions = DEPTH * WEIGHT // 2, 5 * WEIGHT
    assert gradients <= max(whole_step) <= ACTIVATIONS + window + gradients + reductions


@on_ranks(2)
def test_the_eager_path_prefetches_in_the_order_it_recorded():
    model, started = zcompile.shard(Deep("view"), transport="collective"), []
    model.layers[10].register_forward_hook(lambda *_: started.append(count("allgather", "bytes") // WEIGHT))
    optimizer = torch.optim.SGD(model.parameters())
    with patient():
        for _ in range(2):
            zcompile.comm_log.reset()
            model(torch.ones(WIDTH)).sum().backward()
            optimizer.step()
    assert started == [11, 13]
    assert count("allgather", "bytes") <= 2 * DEPTH * WEIGHT


@on_ranks(3)
def test_optimizer_state_is_sharded():
    model = zcompile.shard(nn.Linear(7, 8))
    for optimizer in (torch.optim.AdamW(model.parameters()), torch.optim.Adagrad(model.parameters())):
        model(torch.ones(7)).sum().backward()
        optimizer.step()
        state = [value for value in optimizer.state[model.weight].values() if value.ndim]
        assert {value.to_local().shape for value in state} == {model.weight.to_local().shape}
