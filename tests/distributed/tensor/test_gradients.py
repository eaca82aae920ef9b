"""`.grad` means what it does under DDP: in hooks, under `no_sync`, on a rank with no batch and in another thread."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import strict
from support.models import WIDTH, Stack
from support.ranks import on_ranks
from support.reference import both_paths, count, matches_unsharded
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

import zcompile


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def see_gradients(trial, model):
    trial.see([None if param.grad is None else param.grad.clone() for param in model.parameters()])


# Under no_sync


@pytest.mark.rotated(2)
@both_paths
@on_ranks(3)
def test_under_no_sync_a_gradient_is_the_ranks_own(path):
    def script(trial):
        model = Stack()
        run = trial.prepare(model)

        def loss(step):
            for order in ([0, 1], [1, 2]):
                with trial.no_sync(run):
                    trial.loss(run, order).backward()
                if step or trial.rank == 1:
                    see_gradients(trial, model)
            model.layers[0].weight.grad.mul_(trial.rank)
            model.layers[1].bias.grad = trial.inputs(WIDTH)
            model.layers[2].bias.grad = None
            with trial.no_sync(run):
                trial.see(clip_grad_norm_(model.parameters(), 0.1))
            return trial.loss(run, [1])

        trial.train(model, loss)

    matches_unsharded(script, path)


@pytest.mark.parametrize("to_none", [True, False])
@on_ranks(3)
def test_a_ranks_own_gradient_includes_the_average_of_earlier_passes(to_none):
    def script(trial):
        model = Stack()
        trial.prepare(model)
        optimizer = sgd(model)
        for _ in range(3):
            trial.loss(model).backward()
            trial.sync(model)
            with trial.no_sync(model):
                trial.loss(model, [0, 1]).backward()
            see_gradients(trial, model)
            model.layers[2].weight.grad.clamp_(min=0.01 * trial.rank)
            trial.loss(model).backward()
            trial.sync(model)
            optimizer.step()
            trial.see_model(model)
            optimizer.zero_grad(set_to_none=to_none)

    matches_unsharded(script, "eager", patience=60)


@pytest.mark.parametrize("budget", ["auto", "min"])
@on_ranks(3)
def test_own_gradients_that_the_user_all_reduces(budget):
    def script(trial):
        model = Stack()
        trial.prepare(model)
        optimizer = sgd(model)
        for _ in range(2):
            with trial.no_sync(model):
                trial.loss(model).backward()
            for param in model.parameters():
                dist.all_reduce(param.grad.div_(trial.world))
            trial.see(sum(param.grad.sum() for param in model.parameters()))
            optimizer.step()
            optimizer.zero_grad()
        trial.see_model(model)

    matches_unsharded(script, "eager", memory_budget=budget)


@on_ranks(2)
def test_gradients_are_held_beyond_the_first_step_only_for_a_loop_that_reads_them():
    model = zcompile.shard(Stack(), transport="collective")
    optimizer, reductions = sgd(model), []
    for _ in range(2):
        zcompile.comm_log.reset()
        with zcompile.no_sync(model):
            model(torch.ones(WIDTH)).sum().backward()
        reductions.append(count("reduce_scatter"))
        optimizer.step()
    assert reductions == [0, 1]
    with zcompile.no_sync(model):
        model(torch.ones(WIDTH)).sum().backward()
    with pytest.raises(RuntimeError, match=r"layers\.0\.bias should be rank-local.*stage=1"):
        model.layers[0].bias.grad.norm()


@pytest.mark.parametrize("set_to_none", [True, False])
@on_ranks(3)
def test_torchs_clipping_and_clearing_after_no_sync_act_on_rank_local_gradients(set_to_none):
    def script(trial):
        model = Stack()
        run = trial.prepare(model)
        optimizer = sgd(model)

        def loss(step):
            with trial.no_sync(model):
                trial.loss(run).backward()
            trial.see(clip_grad_norm_(model.parameters(), 0.1))
            if step == 1:
                optimizer.zero_grad(set_to_none)
            return trial.loss(run)

        trial.train(model, loss, optimizer)

    matches_unsharded(script, "eager")


@on_ranks(2)
def test_clipping_after_no_sync_is_refused_if_the_gradients_could_not_be_deferred():
    model = zcompile.shard(Stack(), memory_budget="min")
    with zcompile.no_sync(model):
        model(torch.ones(WIDTH)).sum().backward()
    with pytest.raises(RuntimeError, match=r"layers\.0\.weight should be .*stage=1"):
        clip_grad_norm_(model.parameters(), 0.1)
    model.zero_grad()
    assert model.layers[0].weight.grad is None


@on_ranks(2)
def test_unused_last_parameters_cost_zero_grad_no_agreement():
    model = zcompile.shard(torch.nn.ModuleList([Stack(), torch.nn.Linear(2, 2)]))
    optimizer = sgd(model)
    model[0](torch.ones(WIDTH)).sum().backward()
    optimizer.step()
    zcompile.comm_log.reset()
    optimizer.zero_grad()
    assert not count("agreement")


@on_ranks(2)
def test_the_forward_pass_decides_and_a_kept_gradient_becomes_the_average():
    def gradients(run, model, no_sync):
        x = torch.full((WIDTH,), 1.0 + dist.get_rank())
        with no_sync():
            loss = run(x).sum()
        loss.backward()
        kept = model.layers[0].weight.grad
        own, loss = kept.clone(), run(2 * x).sum()
        with no_sync():
            loss.backward()
        return own, kept.mul_(3) * 1, model.layers[0].bias.grad * 1, model.layers[0].weight.grad * 1

    torch.manual_seed(0)
    plain = Stack()
    model, wrapped = zcompile.shard(copy.deepcopy(plain), stage=1), DistributedDataParallel(plain)
    expected = gradients(wrapped, plain, wrapped.no_sync)
    torch.testing.assert_close(gradients(model, model, lambda: zcompile.no_sync(model)), expected)


@on_ranks(2)
def test_another_models_step_does_not_pass_the_average_off_as_a_ranks_own():
    first, second = zcompile.shard(Stack()), zcompile.shard(Stack())
    with zcompile.no_sync(first):
        first(torch.ones(WIDTH)).sum().backward()
    for _ in range(2):
        second(torch.ones(WIDTH)).sum().backward()
        clip_grad_norm_(second.parameters(), 1)
        sgd(second).step()
    with pytest.raises(RuntimeError, match=r"should be rank-local.*another model's step"):
        first.layers[0].bias.grad.norm()
    first.zero_grad()


# Inside a backward pass


class Fused(torch.autograd.Function):
    """It does the weight's accumulation itself, as Megatron's and Transformer Engine's layers do."""

    @staticmethod
    def forward(ctx, x, weight, style):
        ctx.save_for_backward(x)
        ctx.weight, ctx.style = weight, style
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        (x,), weight = ctx.saved_tensors, ctx.weight
        if weight.grad is None:
            weight.grad = grad.T @ x
        elif ctx.style == "assigns":
            weight.grad = weight.grad + grad.T @ x
        else:
            weight.grad.addmm_(grad.T, x)
        return grad @ weight, torch.zeros(weight.shape) if ctx.style == "returns zeros" else None, None


@pytest.mark.parametrize(
    ("style", "path"), [("returns zeros", "eager"), ("returns None", "aot_eager"), ("assigns", "eager")]
)
@on_ranks(3)
def test_what_a_backward_function_adds_is_averaged(style, path):
    def script(trial):
        model = Stack()
        run, optimizer = trial.prepare(model), sgd(model)
        for step in range(3):
            for unsynced in (False, True, False):
                with trial.no_sync(model) if unsynced else contextlib.nullcontext():
                    Fused.apply(run(trial.inputs(), [0, 2]), model.layers[2].weight, style).square().mean().backward()
                if not unsynced:
                    trial.sync(model)
            optimizer.step()
            trial.see_model(model)
            optimizer.zero_grad(set_to_none=step == 0)

    matches_unsharded(script, path, patience=60)


@pytest.mark.rotated(2)
@both_paths
@pytest.mark.parametrize("unsynced", [False, True])
@on_ranks(3)
def test_hooks_see_and_change_the_accumulated_gradient(unsynced, path):
    def script(trial):
        model = Stack()
        run, (first, second, third) = trial.prepare(model), model.layers

        def clamp(param):
            trial.see(param.grad)
            param.grad.clamp_(-0.02, 0.03)

        def replace(param):
            param.grad = param.grad.tanh() * (1 + trial.rank)

        def spill(grad):
            first.bias.grad = grad.sum(0) if first.bias.grad is None else first.bias.grad + grad.sum(0)

        second.weight.register_post_accumulate_grad_hook(clamp)
        third.bias.register_post_accumulate_grad_hook(replace)

        def loss(_):
            for last in (False, True):
                output = run(trial.inputs())
                output.register_hook(spill)
                with trial.no_sync(model) if unsynced and not last else contextlib.nullcontext():
                    output.square().mean().backward()
                if not (unsynced or last):
                    trial.sync(model)

        trial.train(model, loss, sgd(model))

    matches_unsharded(script, path, patience=60)


@on_ranks(2)
def test_a_modules_backward_hook_reads_this_ranks_gradient():
    def script(trial):
        model = Stack(width=300)  # each layer fills a bucket
        trial.prepare(model)
        for layer in model.layers[1:]:
            layer.register_full_backward_hook(lambda module, *_: trial.see(module.weight.grad))
        trial.train(model, lambda _: model(trial.inputs(2, 300)).square().mean(), steps=2)

    matches_unsharded(script, "eager", lockstep=True)


@both_paths
@on_ranks(2)
def test_a_parameters_autograd_settings_and_hooks_survive(path):
    def script(trial):
        model = Stack()
        first, second, third = (layer.weight for layer in model.layers)
        first.grad_dtype = None
        node = torch.autograd.graph.get_gradient_edge(second).node
        node.register_prehook(lambda grads: (grads[0] * 3,))
        handle = torch.autograd.graph.register_multi_grad_hook([first, third], lambda grads: trial.see(list(grads)))
        run = trial.prepare(model)
        late = torch.autograd.graph.get_gradient_edge(model.layers[0].bias).node
        late.register_prehook(lambda grads: (grads[0].sign(),))
        trial.see(first.grad_dtype is None)
        trial.train(model, lambda _: trial.loss(run), sgd(model))
        handle.remove()

    matches_unsharded(script, path)


# A rank with no batch


@pytest.mark.parametrize("style", ["clear after", "clear the other", "log the other", "halves"])
@on_ranks(3)
def test_a_rank_with_no_batch_clips_with_the_others(style):
    def clip(params):
        norm = sum(param.grad.square().sum() for param in params if param.grad is not None) ** 0.5
        for param in params:
            if param.grad is not None:
                param.grad.mul_(0.01 / max(norm, 0.01))
        return norm

    def script(trial):
        models = [Stack(depth=1), Stack(depth=1)]
        for model in [nn.Sequential(*models)] if style == "halves" else models:
            trial.prepare(model)
        first, second = map(sgd, models)
        for _ in range(3):
            trial.loss(models[0]).backward()
            trial.sync(models[0])
            first.step()
            if style == "log the other":
                see_gradients(trial, models[0])
            elif style != "clear the other":
                first.zero_grad()
            if trial.rank != 1:
                trial.loss(models[1]).backward()
            if style == "clear the other":
                first.zero_grad()
            trial.sync(models[1])
            params = list(models[1].parameters())
            trial.see(clip(params) if style == "log the other" else clip_grad_norm_(params, 0.01))
            second.step()
            second.zero_grad()
            first.zero_grad()
        trial.see_model(nn.ModuleList(models))

    matches_unsharded(script, "eager", timeout=20)


@on_ranks(3)
def test_all_ranks_skip_a_step_that_one_could_not_finish():
    def script(trial):
        model = Stack()
        trial.prepare(model)
        optimizer = sgd(model)

        def run_out(grad):
            raise torch.OutOfMemoryError

        for step in range(5):
            failed = torch.zeros(())
            try:
                hidden = model(trial.inputs(), [0])
                if (step, trial.rank) == (3, 1):
                    hidden.register_hook(run_out)
                model(hidden, [1, 2]).sum().backward()
            except torch.OutOfMemoryError:
                failed += 1
            dist.all_reduce(failed)
            if not failed:
                trial.sync(model)
                optimizer.step()
            optimizer.zero_grad()
        trial.see_model(model)

    matches_unsharded(script, "eager", timeout=20)


# Other threads


@on_ranks(2)
def test_a_thread_that_reads_gradients_leaves_training_alone():
    def script(trial):
        model = Stack()
        trial.prepare(model)

        def loss(_):
            for _ in range(2):
                trial.loss(model).backward()
                if trial.rank == 0:
                    logger.submit(lambda: [p.grad.norm() for p in model.parameters() if p.grad is not None]).result()

        with ThreadPoolExecutor(1) as logger:
            trial.train(model, loss)

    matches_unsharded(script, "eager", timeout=20)


@on_ranks(2)
def test_another_thread_may_clip_and_step():
    def script(trial):
        model = Stack()
        trial.prepare(model)
        trial.loss(model).backward()
        trial.sync(model)
        with ThreadPoolExecutor(1) as worker:
            trial.see(worker.submit(clip_grad_norm_, model.parameters(), 0.01).result())
            worker.submit(sgd(model).step).result()
        trial.see_model(model)

    with mock.patch.object(strict.StrictTransport, "one_thread", False):
        matches_unsharded(script, "eager")


@on_ranks(2)
def test_a_thread_cannot_step_on_what_it_read_too_early():
    model = zcompile.shard(Stack())
    model(torch.ones(WIDTH)).sum().backward()
    with ThreadPoolExecutor(1) as worker:
        assert worker.submit(lambda: model.layers[0].weight.grad).result() is None
        with pytest.raises(RuntimeError, match=r"read the gradient of layers\.0\.weight before"):
            worker.submit(sgd(model).step).result()


# Precision


@pytest.mark.parametrize("transport", ["collective", "shared_memory"])
@on_ranks(3)
def test_float16_gradients_are_summed_as_ddp_sums_them(transport):
    def gradient(run, model, scale):
        model.zero_grad()
        with torch.autocast("cpu", torch.float16):
            output = run(torch.tensor([[1.0, 3.0, 5.0, 7.0]]) + dist.get_rank())
        (output.float().sum() * scale).backward()
        return model.weight.grad * 1

    plain = nn.Linear(4, 2, bias=False)
    wrapped = DistributedDataParallel(plain)
    model = zcompile.shard(nn.Linear(4, 2, bias=False), param_dtype="float16", transport=transport)
    for scale in (2.0**-24, 2.0**12):  # the least that float16 holds, and a sum beyond the most
        torch.testing.assert_close(gradient(model, model, scale), gradient(wrapped, plain, scale), atol=0, rtol=1e-6)
