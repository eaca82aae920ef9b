"""Ranks that run the same program: the unsharded weights and gradients, by collectives alone."""

import pytest
import torch
import torch.distributed as dist
from support.models import WIDTH, Custom, Stack, gpt2, language_loss, llama
from support.ranks import on_ranks
from support.reference import both_paths, matches_unsharded
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint

import zcompile


@pytest.mark.rotated(2)
@pytest.mark.sampled(3)
@both_paths
@pytest.mark.parametrize("build", [llama, gpt2])
@on_ranks(3)
def test_language_models(build, path):
    def script(trial):
        model = build()
        run = trial.prepare(model)
        trial.train(model, lambda _: language_loss(run, trial))

    matches_unsharded(script, path, lockstep=True)


@pytest.mark.rotated(2)
@pytest.mark.sampled(5)
@both_paths
@on_ranks(1, 2, 3)
def test_many_buckets_with_a_weight_used_first_and_last(path):
    def script(trial):
        model = Stack(depth=9, width=302)
        run = trial.prepare(model)
        trial.train(model, lambda _: run(trial.inputs(4, 302), [*range(9), 0]).square().mean())

    matches_unsharded(script, path, lockstep=True)


@both_paths
@on_ranks(3)
def test_ranks_start_from_the_first_and_keep_their_optimizer(path):
    def script(trial):
        torch.manual_seed(trial.rank)
        model = nn.Sequential(Stack(), nn.BatchNorm1d(WIDTH))
        model[1].running_mean.normal_()
        params, keys = list(model.parameters()), list(model.state_dict())
        params[0].label = "kept"
        optimizer = torch.optim.SGD(params, lr=0.1, momentum=0.9)
        run = trial.prepare(model)
        assert all(old is new and isinstance(new, nn.Parameter) for old, new in zip(params, model.parameters()))
        assert (list(model.state_dict()), params[0].label, type(model)) == (keys, "kept", nn.Sequential)
        trial.train(model, lambda _: trial.loss(run), optimizer)
        trial.see(model[1].running_mean)

    matches_unsharded(script, path, lockstep=True)


@both_paths
@on_ranks(3)
def test_odd_parameters(path):
    def body(net, x):
        x = net.layers[0](x) * net.scalar + net.row + (x @ net.empty).sum() + x @ net.transposed
        return x @ (net.integers / 9) + (x.double() @ net.wide).float() + net.rounded.round()

    def script(trial):
        square = torch.randn(WIDTH, WIDTH)
        odd = {"scalar": torch.tensor(0.5), "row": torch.ones(1, WIDTH), "empty": torch.ones(WIDTH, 0)}
        odd |= {"transposed": square.t() / 9, "integers": square.to(torch.int8), "wide": square.double()}
        trial.fit(Custom(body, depth=2, rounded=torch.randn(WIDTH), **odd))

    matches_unsharded(script, path, lockstep=True)


@both_paths
@on_ranks(3)
def test_graph_breaks_and_excluded_layers(path):
    def body(net, x):
        x, view = net.layers[0](x), net.layers[2].weight.t()
        torch._dynamo.graph_break()
        x = torch.compiler.disable(net.layers[1].forward)(x @ view)
        return net.layers[0](x.tanh())

    matches_unsharded(lambda trial: trial.fit(Custom(body)), path, lockstep=True)


@pytest.mark.sampled(3)
@both_paths
@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(3)
def test_checkpointing_inside_and_around_the_model(reentrant, path):
    def body(net, x):
        x = checkpoint(net.layers[1], net.layers[0](x), use_reentrant=reentrant)
        return checkpoint(net.layers[1], x.tanh(), use_reentrant=reentrant)

    def script(trial):
        model = Custom(body)
        run = trial.prepare(model)
        trial.train(model, lambda _: trial.loss(run))
        trial.train(model, lambda _: checkpoint(run, trial.inputs().requires_grad_(), use_reentrant=reentrant).sum())

    matches_unsharded(script, path, lockstep=True)


@pytest.mark.rotated(4)
@pytest.mark.sampled(2)
@both_paths
@on_ranks(3)
def test_lengths_that_differ_by_rank_and_step_stay_in_step(path):
    def script(trial):
        model = llama(num_hidden_layers=1)
        run = trial.prepare(model)
        trial.train(model, lambda step: language_loss(run, trial, 5 + 3 * step * trial.rank))

    matches_unsharded(script, path, lockstep=True)


@both_paths
@on_ranks(3)
def test_accumulation_and_clipping(path):
    def script(trial):
        model = Stack()
        run, optimizer = trial.prepare(model), torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(4):
            for _ in range(2):
                trial.loss(run).backward()
            trial.sync(model)
            trial.see(nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=bool(step % 2)))
            nn.utils.clip_grad_value_(model.parameters(), 0.01)
            optimizer.step()
            trial.see_model(model)
            model.zero_grad(set_to_none=step > 1)

    matches_unsharded(script, path, lockstep=True)


@pytest.mark.rotated(2)
@both_paths
@on_ranks(2)
def test_frozen_weights_and_passes_without_gradients(path):
    def script(trial):
        model, teacher = Stack(), Stack().requires_grad_(False)
        model.layers[0].requires_grad_(False)
        run, teach = trial.prepare(model), trial.prepare(teacher)

        def loss(step):
            model.layers[0].requires_grad_(step == 1)
            model.layers[1].requires_grad_(step != 1)
            for mode in (torch.no_grad, torch.inference_mode):
                with mode():
                    output = run(trial.inputs())
                trial.see(output)
            return teach(run(trial.inputs())).square().mean() + trial.loss(run)

        trial.train(model, loss)
        trial.see_model(teacher)

    with torch._dynamo.config.patch(recompile_limit=16):
        matches_unsharded(script, path, lockstep=True)


@both_paths
@on_ranks(3)
def test_autocast(path):
    def script(trial):
        model = Custom(lambda net, x: net.layers[1](net.layers[0](x)) @ net.layers[2].weight[:, 2:].contiguous())
        run = trial.prepare(model)

        def loss(_):
            with torch.autocast("cpu", torch.bfloat16):
                return trial.loss(run)

        trial.train(model, loss)

    matches_unsharded(script, path, lockstep=True)


@pytest.mark.rotated(2)
@pytest.mark.parametrize("style", ["method", "blocks", "wrapped blocks", "function", "whole step"])
@on_ranks(2)
def test_ways_to_compile_a_sharded_model(style):
    def script(trial):
        model = Stack()
        run, backend = trial.prepare(model), "eager" if trial.path == "whole" else "zero3"
        optimizer = torch.optim.Adam(model.parameters(), eps=1e-3)
        if style == "method":
            model.compile(backend=backend)
        elif style == "function":
            run = torch.compile(lambda x: model(x) * 2, backend=backend)
        for index, layer in enumerate(model.layers):
            if style == "blocks":
                model.layers[index] = Custom(lambda net, x: net.inner(x), depth=0)
                model.layers[index].inner = layer
                model.layers[index].compile(backend=backend)
            elif style == "wrapped blocks":
                model.layers[index] = torch.compile(layer, backend=backend)

        def step(x):
            run(x).square().mean().backward()
            torch.compiler.disable(trial.sync)(model)
            if model.layers[0].parameters().__next__().grad is not None:
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            optimizer.zero_grad()

        if style == "whole step" and trial.path != "whole":
            step = torch.compile(step, backend=backend)
        for _ in range(3):
            step(trial.inputs())
        trial.see_model(model)

    matches_unsharded(script, "eager", lockstep=True, compiler="aot_eager")


@on_ranks(3)
def test_a_mesh_of_some_ranks():
    mesh = DeviceMesh("cpu", [1, 2])
    if dist.get_rank() == 0:
        return
    model = nn.Linear(1, 3, bias=False)
    nn.init.constant_(model.weight, dist.get_rank())
    zcompile.shard(model, mesh=mesh)
    model(torch.tensor([float(dist.get_rank())])).sum().backward()
    assert model.weight.to_local().shape == (3 - dist.get_rank(), 1)
    assert (model.weight.tolist(), model.weight.grad.tolist()) == ([[1.0]] * 3, [[1.5]] * 3)


@both_paths
@on_ranks(2)
def test_a_buffer_that_is_written_and_then_read(path):
    """Under plain `torch.compile`, the backward pass applies the write a second time."""

    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(11, 11)
            self.calls, self.mean = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(2, 11))

        def forward(self, x):
            self.calls += 1
            self.mean[1] += 0.5
            return super().forward(x) * (self.calls.sqrt() + self.mean[1]) / 4

    matches_unsharded(lambda trial: trial.fit(nn.Sequential(Counting(), Counting())), path)
