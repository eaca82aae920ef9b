"""Each option, and each kind of training loop, through the default compiler. Most share a graph, and so its code."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from support.models import Custom, Stack
from support.ranks import on_ranks
from support.reference import count, matches_unsharded
from torch import nn

import zcompile


def accumulating(trial):
    model = Stack()
    run = trial.prepare(model)

    def loss(_):
        with contextlib.nullcontext() if trial.path == "whole" else zcompile.no_sync(model):
            trial.loss(run).backward()
        return trial.loss(run)

    trial.train(model, loss, torch.optim.SGD(model.parameters(), lr=0.1))


@pytest.mark.rotated(4)
@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "options",
    [
        {"memory_budget": "min", "timeout": 300},
        {"memory_budget": "1GiB"},
        {"stage": 2},
        {"stage": 1},
        {"transport": "shared_memory"},
        {"leaf_modules": ["layers.1"]},
        {"offload": "parameters"},  # which moves nothing on CPU ranks: tests/gpu has the real case
    ],
    ids=lambda options: " ".join(f"{name}={value}" for name, value in options.items()),
)
@on_ranks(3)
def test_accumulation_under_an_option(options):
    matches_unsharded(accumulating, "inductor", lockstep=True, **options)


@pytest.mark.rotated(3)
@pytest.mark.parametrize("setup", ["mesh", "secondary_shards"])
@on_ranks(4)
def test_several_hosts(setup):
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_replicate", "dp_shard"))
    matches_unsharded(accumulating, "inductor", lockstep=True, **{setup: mesh if setup == "mesh" else 2})


@pytest.mark.rotated(3)
@on_ranks(2)
def test_quantized_weights_and_gradients():
    matches_unsharded(accumulating, "inductor", 0.02, lockstep=True, quantize_weights=True, quantize_gradients=True)


@pytest.mark.exhaustive
@on_ranks(2)
def test_a_wide_reduction_and_a_module_in_float32():
    def script(trial):
        model = Stack()
        run = trial.prepare(model)
        trial.train(model, lambda _: trial.loss(run), torch.optim.SGD(model.parameters(), lr=0.1), steps=2)

    options = {"param_dtype": "bfloat16", "reduce_dtype": "float32", "fp32_modules": ["layers.2"]}
    matches_unsharded(script, "inductor", 3e-3, lockstep=True, **options)
    # A gradient travels in the dtype in which it was computed, although all are summed in float32.
    assert count("reduce_scatter", "bytes") == 2 * 12 * 11 * (2 + 2 + 4)


@on_ranks(2)
def test_tiling():
    def script(trial):
        trial.fit(nn.Sequential(Stack(depth=2), Stack(depth=1)))

    matches_unsharded(script, "inductor", lockstep=True, tile_tokens=2, tile_modules=["0"])


@on_ranks(2)
def test_graph_breaks():
    def body(net, x):
        for layer in net.layers:
            x = block(layer, x)
        return x

    def block(layer, x):
        x = layer(x).tanh()
        torch._dynamo.graph_break()
        return x

    matches_unsharded(lambda trial: trial.fit(Custom(body)), "inductor", lockstep=True)


@on_ranks(3)
def test_ranks_that_take_different_paths_or_none():
    def script(trial):
        model = Stack()
        run, order = trial.prepare(model), [None, [2, 0], None][trial.rank]
        trial.train(model, lambda step: trial.loss(run, order) if trial.rank < 2 or step else None)

    matches_unsharded(script, "inductor")
    assert count("fetch") and count("push")
