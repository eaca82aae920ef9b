"""Code that could quietly give another result on shards: it gives the unsharded one, or an error."""

import contextlib
import ctypes

import pytest
import torch
import torch.distributed as dist
from support.models import WIDTH, Custom, Stack
from support.ranks import on_ranks
from support.reference import Trial, both_paths, matches_unsharded
from torch import nn

import zcompile


@both_paths
@pytest.mark.parametrize("through_data", [True, False])
@on_ranks(2)
def test_a_write_in_forward_does_not_round_the_shards(through_data, path):
    def body(net, x):
        with torch.no_grad():
            net.slow.copy_((net.slow.data if through_data else net.slow) * 0.999 + 0.002)
        return x * net.slow

    def script(trial):
        model = Custom(body, depth=0, slow=torch.ones(WIDTH))
        run = trial.prepare(model)
        # The first call computes in bfloat16, where its change is lost. The weight stays float32 from then on.
        for _ in range(20 + (trial.path != "whole")):
            run(trial.inputs())
        trial.see_model(model)

    matches_unsharded(script, path, param_dtype="bfloat16")


@on_ranks(3)
def test_local_gradients_assigned_and_then_all_reduced():
    def script(trial):
        model = Stack()
        trial.prepare(model)

        def loss(_):
            for param, grad in zip(model.parameters(), torch.autograd.grad(trial.loss(model), [*model.parameters()])):
                param.grad = grad.contiguous()
                dist.all_reduce(param.grad)
                param.grad /= trial.world

        trial.train(model, loss)

    matches_unsharded(script, "eager")


@pytest.mark.parametrize("style", ["tensor", "number", "assign"])
@on_ranks(2)
def test_a_broadcast_combines_edits_that_differed_by_rank(style):
    bias, rank = zcompile.shard(nn.Linear(2, 4)).bias, dist.get_rank()
    bias.data.copy_(torch.arange(4.0))
    dist.all_reduce(bias.data)
    assert bias.tolist() == [0, 2, 4, 6]
    if style == "assign":
        bias.data = torch.ones(4) * rank
    else:
        bias.data.add_(torch.ones(4) * rank if style == "tensor" else rank)
    dist.broadcast(bias.data, 0)
    assert bias.tolist() == ([0] * 4 if style == "assign" else [0, 2, 4, 6])


@on_ranks(2)
def test_a_gradient_held_across_a_backward_pass_is_current():
    def script(trial):
        model = Stack()
        trial.prepare(model)
        trial.train(model, lambda _: trial.loss(model), steps=1)
        held = model.layers[0].weight.grad
        for read in (torch.norm, torch.clone, lambda grad: grad):
            trial.loss(model).backward()
            trial.sync(model)
            trial.see(read(held))

    matches_unsharded(script, "eager")


@on_ranks(2)
def test_optimizer_state_that_is_also_held_elsewhere():
    class Momentum(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {})
            self.pairs = [(param, torch.zeros_like(param)) for param in self.param_groups[0]["params"]]
            self.state.update({param: {"velocity": velocity} for param, velocity in self.pairs})

        def step(self):
            for param, velocity in self.pairs:
                param.data.sub_(velocity.lerp_(param.grad, 0.5))

    def script(trial):
        model = Stack()
        trial.prepare(model)
        optimizer = Momentum(model.parameters())
        trial.train(model, lambda _: trial.loss(model), optimizer)
        trial.see(optimizer.state_dict()["state"][0]["velocity"])

    matches_unsharded(script, "eager")


@on_ranks(2)
def test_an_idle_rank_after_a_skipped_step_and_logging_alone_after_a_layer_is_dropped():
    def script(trial):
        model = Stack()
        trial.prepare(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        trial.loss(model).backward()
        optimizer.zero_grad()
        if trial.rank == 0:
            trial.loss(model, [1, 2]).backward()
        trial.sync(model)
        optimizer.step()
        if trial.rank == 1:
            trial.see_model(model)
        dist.barrier()
        trial.see_model(model)

    matches_unsharded(script, "eager", timeout=20)


@pytest.mark.parametrize("style", ["parameter", "data"])
@on_ranks(2)
def test_tying_through_a_view_is_refused(style):
    model = zcompile.shard(Stack())
    first, second, _ = model.layers
    if style == "parameter":
        second.weight = nn.Parameter(first.weight.t())
    else:
        second.weight.data = first.weight.data.t()
    with pytest.raises(RuntimeError, match=r"layers\.0\.weight and layers\.1\.weight are different parameters"):
        torch.optim.SGD(model.parameters()).step()


@on_ranks(2)
def test_writes_that_depend_on_a_ranks_own_batch_are_refused():
    with pytest.raises(RuntimeError, match="weight is an embedding with max_norm"):
        zcompile.shard(nn.Embedding(4, 2, max_norm=1.0))(torch.tensor([dist.get_rank()]))

    def update(param):
        param.data.sub_(param.grad)

    model = zcompile.shard(nn.Linear(2, 2))
    model.bias.register_post_accumulate_grad_hook(update)
    with pytest.raises(RuntimeError, match="bias is written in its post-accumulate hook"):
        model(torch.ones(2)).sum().backward()


@pytest.mark.parametrize("reason", ["a leaf", "a write"])
@on_ranks(2)
def test_a_graph_that_runs_eagerly_recomputes_the_same_dropout(reason):
    def body(net, x):
        if reason == "a write":
            with torch.no_grad():
                net.layers[0].bias.mul_(1)
        return torch.utils.checkpoint.checkpoint(
            lambda x: torch.dropout(net.layers[0](x), 0.5, True), x, use_reentrant=False
        )

    model, x = Custom(body, depth=1), torch.randn(8, 11, requires_grad=True)
    output = Trial("aot_eager", leaf_modules=Custom if reason == "a leaf" else None).prepare(model)(x)
    output.sum().backward()
    torch.testing.assert_close(x.grad, (2.0 * (output != 0)) @ model.layers[0].weight.full_tensor())


@on_ranks(2)
def test_nothing_gets_a_null_pointer_to_a_sharded_tensor():
    model = zcompile.shard(nn.Linear(3, 4))
    model(torch.ones(3)).sum().backward()
    for tensor in (model.weight, model.weight.data, model.weight.contiguous(), model.weight[1:], model.weight.grad):
        for block in (contextlib.nullcontext(), zcompile.gathered(model)):
            with block:
                with pytest.raises(RuntimeError, match=r"weight is sharded, so it has no address.*full_tensor"):
                    int(tensor.data_ptr())
                with pytest.raises(TypeError, match="pointer"):
                    ctypes.c_void_p(tensor.data_ptr())
        with pytest.raises(RuntimeError, match="Cannot access data pointer"):
            torch.Tensor.data_ptr(tensor)  # as a C++ extension asks
    assert model.weight.full_tensor().data_ptr() and model.weight.to_local().data_ptr()
