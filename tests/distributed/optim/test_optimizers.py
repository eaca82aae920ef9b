import copy
import inspect
import io

import pytest
import torch
import torch.distributed as dist
from support.models import WIDTH, Custom, Stack
from support.ranks import on_ranks
from support.reference import both_paths, count, matches_unsharded
from torch import nn

import zcompile


def variants():
    for name, kind in vars(torch.optim).items():
        if isinstance(kind, type) and name not in ("Optimizer", "SparseAdam", "LBFGS"):
            accepted = inspect.signature(kind).parameters
            yield name, ""
            yield from ((name, flag) for flag in ("foreach", "fused") if flag in accepted)


def model_with_a_scalar():
    return Custom(lambda net, x: net.layers[1](net.layers[0](x).tanh()) * net.scale, 2, scale=torch.tensor(0.7))


@pytest.mark.parametrize(("name", "flag"), list(variants()))
@on_ranks(3)
def test_every_stock_optimizer(name, flag):
    kind = getattr(torch.optim, name)
    wanted = {"lr": 0.02, "weight_decay": 0.1, "momentum": 0.8, "amsgrad": True, "centered": True}
    settings = {key: value for key, value in wanted.items() if key in inspect.signature(kind).parameters}
    settings |= {flag: True} if flag else {}

    def build(params):
        return kind([param for param in params if param.ndim == 2 or name != "Muon"], **settings)

    tolerance = 1e-2 if name == "Muon" else 1e-4  # Muon iterates in bfloat16
    matches_unsharded(lambda trial: trial.fit(model_with_a_scalar(), build), "eager", tolerance, lockstep=True)


@pytest.mark.parametrize("flag", ["", "foreach", "fused"])
@on_ranks(2)
def test_an_adam_step_communicates_nothing(flag):
    model = zcompile.shard(model_with_a_scalar())
    optimizer = torch.optim.AdamW(model.parameters(), **{flag: True} if flag else {})
    model(torch.ones(WIDTH)).sum().backward()
    assert model.scale.grad is not None
    zcompile.comm_log.reset()
    optimizer.step()
    assert set(zcompile.comm_log.summary()) == {"agreement"} and count("agreement") == 1


@both_paths
@on_ranks(3)
def test_lbfgs_runs_its_closure_outside_the_step(path):
    def script(trial):
        model = Stack(depth=2)
        run, x = trial.prepare(model), trial.inputs()
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.3, max_iter=3)

        def closure():
            optimizer.zero_grad()
            loss = run(x).square().mean() + (model.layers[0].weight.detach() * trial.rank).mean()
            loss.backward()
            trial.sync(model)
            dist.all_reduce(loss := loss.detach())
            return loss

        trial.see([optimizer.step(closure) for _ in range(2)])
        trial.see_model(model)

    matches_unsharded(script, path, 1e-4)


class Factored(torch.optim.Optimizer):
    """Uses `.data`, whole-tensor statistics, state of other shapes, and an inner optimizer."""

    def __init__(self, params):
        super().__init__(list(params), {})
        self.inner = torch.optim.SGD(self.param_groups[0]["params"], lr=0.05, momentum=0.5)

    def step(self):
        self.inner.step()
        for param in self.param_groups[0]["params"]:
            grad, state = param.grad.data, self.state[param]
            state["rows"] = state.get("rows", 0) + grad.square().mean(-1, keepdim=True)
            state["slow"] = 0.5 * state.get("slow", param.data.clone()) + 0.5 * param.data
            update = (grad - grad.mean()) / (state["rows"].sqrt() + 0.1)
            param.data = state["slow"] - 0.01 * float(param.data.norm()) * update


@on_ranks(3)
def test_a_hand_written_optimizer():
    matches_unsharded(lambda trial: trial.fit(Stack(), Factored), "eager", lockstep=True)


@both_paths
@on_ranks(3)
def test_a_hand_written_loop_with_no_optimizer(path):
    def script(trial):
        model = Stack()
        run = trial.prepare(model)
        for step in range(3):
            trial.loss(run).backward()
            trial.sync(model)
            with torch.no_grad():
                for param in model.parameters():
                    param.grad = param.grad / 2
                    param.grad *= 3
                    param.grad.data = param.grad.data + 0.01
                    dist.all_reduce(param.grad)
                    param -= 0.1 * param.grad
                    param.grad = None if step else torch.ones_like(param)
        trial.see_model(model)

    matches_unsharded(script, path, lockstep=True)


@pytest.mark.parametrize("fused", [False, True])
@on_ranks(3)
def test_grad_scaler_sees_an_overflow_in_one_ranks_rows(fused):
    def script(trial):
        model = Stack()
        run, scaler = trial.prepare(model), torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=2)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-3, fused=fused)
        for step in range(5):
            spike = float("inf") if (step, trial.rank) == (1, 0) else 0.0
            scaler.scale(trial.loss(run) + model.layers[0].bias[-1] * spike).backward()
            trial.sync(model)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            trial.see(scaler.get_scale())
        trial.see_model(model)

    matches_unsharded(script, "eager", lockstep=True)


@pytest.mark.parametrize("fused", [False, True])
@on_ranks(3)
def test_state_from_before_sharding_and_from_a_file(fused):
    def script(trial):
        model = model_with_a_scalar()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-3, fused=fused)
        model(torch.ones(WIDTH)).sum().backward()
        optimizer.step()
        trial.loss(model).backward()  # a gradient from before sharding counts too
        run = trial.prepare(model)
        trial.sync(model)
        optimizer.step()
        torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
        snapshot = copy.deepcopy(model.state_dict())
        trial.train(model, lambda _: trial.loss(run), optimizer)
        weights, state = torch.load(io.BytesIO(file.getvalue()))
        torch.testing.assert_close(snapshot, weights)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        trial.train(model, lambda _: trial.loss(run), optimizer)
        optimizer.load_state_dict(optimizer.state_dict())
        trial.train(model, lambda _: trial.loss(run), optimizer)

    matches_unsharded(script, "eager")


@both_paths
@on_ranks(2)
def test_stepping_inside_the_backward_pass_uses_the_averaged_gradient(path):
    def script(trial):
        model = Stack()
        run = trial.prepare(model)
        if trial.path == "whole":
            trial.train(model, lambda _: trial.loss(run), torch.optim.SGD(model.parameters(), lr=0.1))
            model.zero_grad()
        else:
            for param in model.parameters():
                own = torch.optim.SGD([param], lr=0.1)
                param.register_post_accumulate_grad_hook(lambda _, own=own: own.step() or own.zero_grad())
            for _ in range(3):
                trial.loss(run).backward()
        trial.seen = {}
        trial.see_model(model)

    matches_unsharded(script, path)


@on_ranks(2)
def test_a_step_that_raises_does_not_leave_arithmetic_on_the_shards():
    class Failing(torch.optim.Optimizer):
        def step(self):
            raise KeyError("no")

    model = zcompile.shard(nn.Linear(2, 2))
    with pytest.raises(KeyError):
        Failing(model.parameters(), {}).step()
    if dist.get_rank() == 0:
        nn.Linear(2, 2).weight.data.copy_(model.weight)  # its peer has not touched the model since
    dist.barrier()
    assert type(model.weight.detach() * dist.get_rank()) is torch.Tensor
