"""Under autocast, gradients are DDP's to float32 rounding, and what autocast narrows travels in 16 bits."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import VOCABULARY, WIDTH, Blocks, Custom, Stack, gpt2, language_loss, llama
from support.ranks import on_ranks
from support.reference import Trial, both_paths, count, matches_unsharded, patient, whole
from support.simulator import Simulator
from torch import nn

import zcompile
from zcompile.errors import ShardingError
from zcompile.runtime import startup

ROUNDING = 2e-6  # A sum in bfloat16 is off by a thousand times as much.
exact_paths = pytest.mark.parametrize("path", ["eager", "aot_eager"])  # Inductor's fused kernels round less often.


def autocast(dtype=torch.bfloat16):
    return torch.autocast("cpu", dtype, enabled=dtype is not None)


def assert_rounding(actual, expected):
    for name, grad in expected.items():
        assert (actual[name] - grad).norm() <= ROUNDING * grad.norm(), name


def gradients(model):
    return {name: whole(param.grad) for name, param in model.named_parameters() if param.grad is not None}


class Tied(nn.Module):
    """The embedding is also the head, and one linear layer runs twice."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.LayerNorm(WIDTH)
        self.twice, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.norm.weight, 1, 1e-3)

    def forward(self, tokens):
        return self.head(self.twice(self.twice(self.norm(self.embed(tokens))).tanh())).float().square().mean()


MODELS = {
    "tied": (Tied, lambda run, trial: run(torch.randint(VOCABULARY, (9,), generator=trial.generator))),
    "llama": (llama, language_loss),
    "gpt2": (gpt2, language_loss),
}


@exact_paths
@pytest.mark.parametrize(("name", "budget"), [("tied", "min"), ("tied", "1GiB"), ("llama", "1GiB"), ("gpt2", "min")])
@on_ranks(2, 3)
def test_gradients_are_ddps_with_ties_and_accumulation(name, budget, path):
    build, loss = MODELS[name]
    ours, theirs = Trial(path, memory_budget=budget), Trial("whole")
    model = build()
    reference = copy.deepcopy(model)
    run, ddp = ours.prepare(model), nn.parallel.DistributedDataParallel(reference)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)  # Equal weights round alike, and a step makes the plan.
    for micro_batches in (1, 3, 3, 3):
        for wrapped, trial, no_sync in ((run, ours, lambda: zcompile.no_sync(model)), (ddp, theirs, ddp.no_sync)):
            for left in reversed(range(micro_batches)):
                with no_sync() if left else contextlib.nullcontext(), patient():
                    with autocast():
                        value = loss(wrapped, trial)
                    value.backward()
        assert_rounding(gradients(model), gradients(reference))
        optimizer.step()
        optimizer.zero_grad()
        reference.zero_grad()


def skips_a_block(trial, step):
    return torch.bfloat16, lambda number, block, x: x if (number, step % 2) == (trial.rank, 1) else block(x)


def leaves_autocast(trial, step):
    return None if (trial.rank, step) == (1, 3) else torch.bfloat16, lambda number, block, x: block(x)


def takes_float16(trial, step):
    return torch.float16 if trial.rank == step - 3 else torch.bfloat16, lambda number, block, x: block(x)


@pytest.mark.sampled(5)
@exact_paths
@pytest.mark.parametrize("way", [skips_a_block, leaves_autocast, takes_float16])
@on_ranks(2, 3)
def test_ranks_that_diverge(way, path):
    def script(trial):
        model = Blocks(width=260)
        run, optimizer = trial.prepare(model), torch.optim.SGD(model.parameters(), lr=0)
        for step in range(6):
            dtype, call = way(trial, step)
            with autocast(dtype):
                output = run(trial.inputs(3, 260), call)
            output.square().sum().backward()
            trial.sync(model)
            trial.see([whole(param.grad) / whole(param.grad).abs().max() for param in model.parameters()])
            optimizer.step()
            optimizer.zero_grad()

    matches_unsharded(script, path, ROUNDING)


@exact_paths
@on_ranks(3)
def test_only_one_rank_holds_an_earlier_gradient(path):
    def script(trial):
        model = Stack()
        run = trial.prepare(model)
        for rank in (None, 1, None):
            with trial.no_sync(model) if rank == trial.rank else contextlib.nullcontext(), autocast():
                loss = trial.loss(run)
                loss.backward()
        trial.sync(model)
        trial.see_model(model)

    matches_unsharded(script, path, ROUNDING, stage=1)


@both_paths
@on_ranks(3)
def test_products_travel_in_16_bits_and_norms_in_32(path):
    model = Blocks()
    run = Trial(path, memory_budget="1GiB").prepare(model)
    optimizer = torch.optim.SGD(model.parameters())
    sizes = {name: param.numel() for name, param in model.named_parameters()}
    narrow = sum(size * (2 if "linear" in name else 4) for name, size in sizes.items())
    for dtype, expected in ((torch.bfloat16, narrow), (None, 4 * sum(sizes.values())), (torch.bfloat16, narrow)):
        for _ in range(4):
            zcompile.comm_log.reset()
            with autocast(dtype), patient():
                output = run(torch.ones(2, WIDTH, requires_grad=True))
            output.sum().backward()
            optimizer.step()
        assert count("allgather", "bytes") == count("reduce_scatter", "bytes") == expected


@exact_paths
@on_ranks(2)
def test_a_weight_that_is_also_read_whole_is_not_rounded_and_hooks_see_float32(path):
    def body(model, x):
        weight = model.layers[0].weight
        explicit = (x.bfloat16() @ model.other.bfloat16()) * (x.bfloat16() @ model.other.bfloat16())
        return model.layers[1](model.layers[0](x) * weight.square().mean() + x @ model.turned.t() + explicit)

    def script(trial):
        model = Custom(body, 2, turned=torch.randn(WIDTH, WIDTH), other=torch.randn(WIDTH, WIDTH) / 9)
        run = trial.prepare(model)
        model.layers[1].weight.register_hook(trial.see)
        with autocast():
            loss = trial.loss(run)
        trial.see(torch.autograd.grad(loss, model.layers[1].bias, retain_graph=True))
        loss.backward()
        trial.sync(model)
        trial.see_model(model)

    matches_unsharded(script, path, ROUNDING, lockstep=True)


class HalvesInPlace(torch.autograd.Function):
    """Fused kernels often overwrite the gradient that they are given."""

    forward = staticmethod(lambda ctx, x: x / 2)
    backward = staticmethod(lambda ctx, grad: grad.div_(2))


@pytest.mark.parametrize("turned", [False, True])
@on_ranks(3)
def test_a_narrow_gradient_that_autograd_also_gave_to_another_node(turned):
    def body(model, x):
        offset = model.offset.bfloat16()
        return HalvesInPlace.apply(model.layers[0](x)) + (offset.t() if turned else offset)

    def script(trial):
        model = Custom(body, 1, offset=torch.randn(WIDTH, WIDTH))
        with autocast():
            output = trial.prepare(model)(trial.inputs(WIDTH, WIDTH))
        output.float().square().mean().backward()
        trial.sync(model)
        trial.see_model(model)

    matches_unsharded(script, "eager", ROUNDING)


@on_ranks(2)
def test_an_overwritten_narrow_gradient_is_refused_if_it_had_to_wait_for_another():
    x = torch.ones(WIDTH)
    model = Custom(lambda m, x: HalvesInPlace.apply((x * m.offset).bfloat16()) + m.offset.bfloat16(), 0, offset=x)
    with autocast():
        loss = Trial("eager").prepare(model)(x).float().square().sum()
    with pytest.raises(ShardingError, match=r"overwritten the gradient .* offset"):
        loss.backward()


@pytest.mark.parametrize("layout", ["two hosts", "a host each", "replicas", "shared memory"])
@on_ranks(4)
def test_the_sum_is_float32_on_every_route_with_no_race(layout):
    def script(trial):
        model = Blocks(width=261)
        run = trial.prepare(model)
        for _ in range(2):
            with autocast():
                output = run(trial.inputs(3, 261))
            output.square().mean().backward()
        trial.sync(model)
        trial.see([whole(param.grad) / whole(param.grad).abs().max() for param in model.parameters()])

    if layout == "shared memory":
        return matches_unsharded(script, "eager", ROUNDING, transport="shared_memory")
    options = {}
    if layout == "replicas":
        options["mesh"] = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_replicate", "dp_shard"))
    neighbours = 1 if layout == "a host each" else 2
    with mock.patch.object(startup, "per_host", lambda *_: neighbours), Simulator().installed() as simulator:
        matches_unsharded(script, "eager", ROUNDING, lockstep=True, **options)
    assert not simulator.races and not simulator.side_allocations
    assert ("across" in simulator.used) == (layout != "a host each")


@pytest.mark.parametrize("reduce_dtype", [None, "bfloat16"])
@on_ranks(3)
def test_bfloat16_weights_get_a_float32_sum_unless_reduce_dtype_says_otherwise(reduce_dtype):
    model = Trial("eager", reduce_dtype=reduce_dtype).prepare(nn.Linear(1, 3, bias=False).bfloat16())
    model(torch.tensor([[256.0, 1.0, 1.0][dist.get_rank()]]).bfloat16()).sum().backward()
    assert (whole(model.weight.grad) == 86).all() == (reduce_dtype is None)  # In bfloat16, 256 + 1 is 256.
