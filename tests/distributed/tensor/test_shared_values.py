"""What plain torch does through shared memory or a tensor's settings gives DDP's result, or an error."""

import pytest
import torch
from support.models import WIDTH, Stack
from support.ranks import on_ranks
from support.reference import Trial, both_paths, matches_unsharded
from torch import nn

import zcompile
from zcompile.errors import ShardingError


@both_paths
@on_ranks(3)
def test_a_tensor_that_is_assigned_again_has_followed_the_weight(path):
    """Lightning's pruning assigns one copy in each epoch. A loop may also take turns between two."""

    def script(trial):
        model = Stack(2)
        run, first, second = trial.prepare(model), model.layers[0].weight, model.layers[1].weight
        one, turns, refilled = torch.ones(WIDTH, WIDTH) / 9, torch.rand(2, WIDTH, WIDTH), torch.empty(WIDTH)

        def loss(step):
            first.data, second.data = one.data, turns[step % 2]
            model.layers[0].bias.data = refilled.fill_(0.5)
            return trial.loss(run)

        trial.train(model, loss, steps=4)

    matches_unsharded(script, path)


@pytest.mark.parametrize("then", ["step", "save", "call"])
@on_ranks(3)
def test_a_write_to_a_flat_buffer_that_holds_the_weights_is_refused(then, tmp_path):
    model = Trial("eager").prepare(Stack(2))
    flat, start = torch.empty(sum(param.numel() for param in model.parameters())), 0
    for param in model.parameters():
        param.data = flat.data[start : (start := start + param.numel())].view_as(param).copy_(param.data)
    optimizer = torch.optim.SGD([flat], 0.1)
    flat.grad = torch.ones_like(flat)
    optimizer.step()
    with pytest.raises(ShardingError, match=r"assigned to the \.data of layers\.\d\.\w+, and has been written"):
        save, call = lambda: zcompile.save_checkpoint(tmp_path, model), lambda: model(torch.ones(WIDTH))
        {"step": optimizer.step, "save": save, "call": call}[then]()


@on_ranks(2)
def test_a_write_to_an_assigned_gradient_is_refused_only_while_it_is_the_gradient():
    model, gradient = Trial("eager").prepare(nn.Linear(3, 3)), torch.ones(3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        model.bias.grad = gradient.add_(1)
        optimizer.step()
    model.bias.grad = gradient
    gradient.mul_(0.5)
    with pytest.raises(ShardingError, match=r"assigned to the \.grad of bias"):
        optimizer.step()


class Peeking(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, use):
        ctx.use = use
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.use()
        return grad, None


USES = {
    "adding": lambda weight: weight.grad.add_(torch.ones(WIDTH, WIDTH), alpha=0.5),
    "assigning a sum": lambda weight: setattr(weight, "grad", weight.grad + 1),
    "a product": lambda weight: weight.grad.data.addmm_(torch.ones(WIDTH, 2), torch.ones(2, WIDTH)),
    "scaling": lambda weight: weight.grad.mul_(0.5),
    "a norm": lambda weight: weight.grad.view(-1).norm(),
}


@pytest.mark.parametrize("use", USES)
@on_ranks(2)
def test_a_gradient_that_lacks_a_part_can_only_be_added_to(use):
    def script(trial):
        model = Stack(6)
        trial.prepare(model)
        last = model.layers[5].weight

        def loss(step):
            with trial.no_sync(model):
                trial.loss(model).backward()
            inputs = trial.inputs().requires_grad_()
            return model(Peeking.apply(inputs, lambda: step == 2 and USES[use](last))).square().mean()

        trial.train(model, loss)

    if use in ("scaling", "a norm"):
        with pytest.raises(ShardingError, match=r"\.grad of layers\.5\.weight lacks a part.*(mul_|norm) needs all"):
            script(Trial("eager", memory_budget="min"))
    else:
        matches_unsharded(script, "eager", memory_budget="min")


@pytest.mark.parametrize("when", ["before", "after"])
@both_paths
@on_ranks(3)
def test_grad_dtype_holds_through_accumulation(path, when):
    def script(trial):
        model = Stack(2).bfloat16()
        for param in model.parameters() if when == "before" else ():
            param.grad_dtype = torch.float32
        run = trial.prepare(model)
        for param in model.parameters() if when == "after" else ():
            param.grad_dtype = torch.float32
        for scale in (1, 1e-3, 1e-3):
            (run(trial.inputs().bfloat16()).float().square().mean() * scale).backward()
        trial.sync(model)
        assert {param.grad.dtype for param in model.parameters()} == {torch.float32}
        trial.see_model(model)

    matches_unsharded(script, path, 1e-6)


@pytest.mark.parametrize("way", ["context", "config"])
@both_paths
@on_ranks(2)
def test_compiled_autograd_gives_the_same_gradients(path, way):
    def script(trial):
        model = Stack()
        run = trial.prepare(model)

        def loss(_):
            value = trial.loss(run)
            if trial.path == "whole":
                return value
            if way == "config":
                with torch._dynamo.config.patch(compiled_autograd=True):
                    return torch.compile(lambda: value.backward(), backend="aot_eager")()
            with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
                return value.backward()

        trial.train(model, loss)

    matches_unsharded(script, path)
