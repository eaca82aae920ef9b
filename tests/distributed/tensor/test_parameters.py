"""A sharded parameter, and its module, act like the real ones."""

import copy
import io
import tempfile

import pytest
import torch
from support.models import WIDTH, Custom, Stack, language_loss, llama
from support.ranks import on_ranks
from support.reference import both_paths, matches_unsharded
from torch import nn
from torch.nn.utils import parametrizations, prune

import zcompile
from zcompile.tensor.subclass import ShardedTensor


@both_paths
@on_ranks(3)
def test_hooks_see_the_local_gradient(path):
    def script(trial):
        model = Stack()
        first, second, third = (layer.weight for layer in model.layers)
        removed = first.register_hook(lambda grad: grad * 100)
        first.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        third.register_post_accumulate_grad_hook(lambda param: trial.see(param.grad))
        run = trial.prepare(model)
        removed.remove()

        def flatten(param):
            param.grad.sign_()

        second.register_post_accumulate_grad_hook(flatten)
        trial.train(model, lambda _: trial.loss(run) + first.sum())

    matches_unsharded(script, path, lockstep=True)


@both_paths
@on_ranks(3)
def test_autograd_grad_and_chosen_inputs_leave_other_gradients_alone(path):
    def script(trial):
        model = Stack()
        run, x = trial.prepare(model), trial.inputs().requires_grad_()
        trial.see(torch.autograd.grad(run(x).sum(), [x]))
        trial.see(torch.autograd.grad(run(x).sum(), list(model.parameters())))
        run(x).sum().backward(inputs=[model.layers[1].bias, x])
        trial.sync(model)
        trial.see_model(model)

    matches_unsharded(script, path, lockstep=True)


@on_ranks(3)
def test_second_derivatives_and_functional_calls():
    def script(trial):
        model = Stack()
        trial.prepare(model)

        def loss(_):
            x, params = trial.inputs().requires_grad_(), dict(model.named_parameters())
            slope, *grads = torch.autograd.grad(model(x).square().sum(), [x, *params.values()], create_graph=True)
            adapted = {name: param - 0.1 * grad for (name, param), grad in zip(params.items(), grads)}
            trial.see(torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x))
            return slope.square().mean() + torch.func.functional_call(model, adapted, x).square().mean()

        trial.train(model, loss)

    matches_unsharded(script, "eager", lockstep=True)


@both_paths
@on_ranks(2)
def test_a_weight_changed_between_forward_and_backward_is_an_error(path):
    def script(trial):
        model = Stack()
        loss = trial.loss(trial.prepare(model))
        nn.init.zeros_(model.layers[1].weight)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        trial.see(model.layers[1].weight)

    matches_unsharded(script, path)


@both_paths
@pytest.mark.parametrize("style", ["in place", "data", "view", "assign"])
@on_ranks(2)
def test_a_weight_written_in_forward(style, path):
    def body(net, x):
        if style == "data":
            net.layers[0].weight.data.mul_(0.9)
        elif style == "assign":
            net.layers[0].weight.data = net.layers[0].weight.data.clamp(-0.2, 0.2)
        with torch.no_grad():
            if style == "in place":
                net.layers[0].weight.mul_(0.9)
            elif style == "view":
                net.layers[0].weight[2:5, 1] = 0.3
        return net.layers[0](x)

    matches_unsharded(lambda trial: trial.fit(Custom(body, depth=1)), path, lockstep=True)


@pytest.mark.rotated(2)
@both_paths
@on_ranks(3)
def test_conversions_keep_gradients_hooks_and_the_optimizer(path):
    def script(trial):
        model = nn.Sequential(nn.Conv2d(3, 5, 2), nn.BatchNorm2d(5), nn.Tanh(), nn.Conv2d(5, 2, 2))
        run, optimizer = trial.prepare(model), torch.optim.SGD(model.parameters(), lr=0.1)
        model[0].bias.register_hook(lambda grad: grad + 1)
        for change in ({"device": "cpu"}, {"memory_format": torch.channels_last}, {"dtype": torch.float64}, {}):
            run(trial.inputs(2, 3, 4, 4).to(model[0].weight.dtype)).square().mean().backward()
            trial.sync(model)
            assert model.to(**change) is model
            trial.see(model[0].weight.stride())
            optimizer.step()
        assert model[1].running_mean.dtype == torch.float64
        trial.see_model(model)

    matches_unsharded(script, path, lockstep=True)


@on_ranks(3)
def test_swapping_data_keeps_the_old_values():
    def script(trial):
        model = Stack()
        trial.prepare(model)
        weight = model.layers[0].weight
        before, view = weight.data, weight.detach()[1]
        weight.data = torch.ones(WIDTH, WIDTH)
        trial.see([model(trial.inputs()).detach(), view.clone()])
        weight.data = before
        flat = nn.utils.parameters_to_vector(model.parameters())
        nn.utils.vector_to_parameters(flat.detach() / 2, model.parameters())
        trial.train(model, lambda _: trial.loss(model))

    matches_unsharded(script, "eager", lockstep=True)


@both_paths
@on_ranks(3)
def test_a_deep_copy_is_a_sharded_model_of_its_own(path):
    def script(trial):
        model = Stack()
        model.layers[2].weight = model.layers[0].weight
        run = trial.prepare(model)
        twin, average = copy.deepcopy(model), torch.optim.swa_utils.AveragedModel(model)
        assert twin.layers[2].weight is twin.layers[0].weight
        assert type(twin.layers[0].weight) is type(model.layers[0].weight)
        for _ in range(2):
            trial.train(model, lambda _: trial.loss(run), steps=1)
            average.update_parameters(model)
        trial.train(twin.double().float(), lambda _: trial.loss(twin))
        trial.see_model(average)
        trial.see_model(model)

    matches_unsharded(script, path, lockstep=True)


@on_ranks(2)
def test_one_rank_may_call_save_pretrained():
    model = llama(tie_word_embeddings=True)
    expected = copy.deepcopy(model.state_dict())
    zcompile.shard(model)
    if torch.distributed.get_rank() == 0:
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            torch.testing.assert_close(type(model).from_pretrained(folder).state_dict(), expected)


@on_ranks(2)
def test_a_pickled_model_is_whole():
    model = zcompile.shard(Stack())
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False).double().float()
    assert {type(param) for param in loaded.parameters()} == {nn.Parameter}
    torch.testing.assert_close(loaded(torch.ones(WIDTH)), model(torch.ones(WIDTH)))


@pytest.mark.sampled(3)
@both_paths
@pytest.mark.parametrize("when", ["before", "after"])
@on_ranks(2)
def test_parametrizations_and_pruning(when, path):
    def script(trial):
        model = Stack(depth=4)
        run = trial.prepare(model) if when == "after" else None
        parametrizations.weight_norm(model.layers[0])
        parametrizations.spectral_norm(model.layers[1])
        parametrizations.orthogonal(model.layers[2])
        prune.l1_unstructured(model.layers[3], "weight", 0.3)
        run = run if when == "after" else trial.prepare(model)
        trial.train(model, lambda _: trial.loss(run))
        nn.utils.parametrize.remove_parametrizations(model.layers[0], "weight")
        prune.remove(model.layers[3], "weight")
        trial.train(model, lambda _: trial.loss(model))

    matches_unsharded(script, path, 1e-4)


@both_paths
@on_ranks(3)
def test_parameters_and_modules_added_later_are_sharded(path):
    def script(trial):
        model = Custom(lambda net, x: Stack.forward(net, x) * getattr(net, "gain", 1))
        run = trial.prepare(model)
        trial.train(model, lambda _: trial.loss(run), steps=1)
        model.requires_grad_(False)
        model.gain = nn.Parameter(torch.rand(WIDTH))
        model.layers.append(nn.Linear(WIDTH, WIDTH))
        model.layers[1].load_state_dict(nn.Linear(WIDTH, WIDTH).state_dict(), assign=True)
        trial.train(model, lambda _: trial.loss(run))
        assert trial.path == "whole" or {type(param) for param in model.parameters()} == {ShardedTensor}

    matches_unsharded(script, path, lockstep=True)


@on_ranks(2)
def test_a_module_added_behind_torchs_hooks_is_refused_until_sharded():
    model = zcompile.shard(Stack().requires_grad_(False))
    model.layers.insert(0, nn.Linear(WIDTH, WIDTH))
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(RuntimeError, match=r"layers\.0\.weight is not sharded.*again after an insert"):
        optimizer.step()
    zcompile.shard(model)
    assert type(model.layers[0].weight) is ShardedTensor
    optimizer.step()


@pytest.mark.rotated(3)
@pytest.mark.sampled(3)
@both_paths
@pytest.mark.parametrize("tied", [False, True])
@on_ranks(3)
def test_a_vocabulary_resized_between_steps(tied, path):
    def script(trial):
        model = llama(tie_word_embeddings=tied, num_hidden_layers=1)
        run = trial.prepare(model)
        trial.train(model, lambda _: language_loss(run, trial), steps=1)
        model.zero_grad()
        model.resize_token_embeddings(52)
        trial.train(model, lambda _: language_loss(run, trial), steps=1)

    matches_unsharded(script, path, lockstep=True)


@pytest.mark.rotated(2)
@both_paths
@on_ranks(3)
def test_recurrent_attention_sparse_and_complex_layers(path):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.lstm = nn.Embedding(9, 6, sparse=True), nn.LSTM(6, 6)
            self.attend = nn.TransformerEncoderLayer(6, 2, 7, dropout=0.0, batch_first=True)
            self.phase = nn.Parameter(torch.randn(6, dtype=torch.complex64))

        def forward(self, tokens):
            x = self.attend(self.lstm(self.table(tokens))[0])
            return (x * self.phase.conj()).abs() + self.phase.real * self.phase.conj().imag

    def script(trial):
        model = Mixed()
        model.table.sparse = trial.path == "eager"
        run = trial.prepare(model)
        model.float()
        trial.train(model, lambda step: run(torch.tensor([[step, trial.rank, 5]])).square().mean())
        with torch.no_grad():
            trial.see(model.eval()(torch.tensor([[1, 2]])))

    matches_unsharded(script, path, 1e-4, lockstep=True)


@on_ranks(2)
def test_a_cast_under_autocast_is_a_copy():
    def script(trial):
        model = Stack()
        trial.prepare(model)
        weight = model.layers[0].weight
        with torch.autocast("cpu", torch.bfloat16):
            snapshot, edited = weight.detach().bfloat16(), weight.detach().bfloat16()
            loss = trial.loss(model)
        edited[0] = 5
        torch.optim.SGD(model.parameters()).step()
        nn.init.zeros_(model.layers[1].weight)
        nn.init.ones_(weight)
        loss.backward()
        trial.sync(model)
        trial.see([snapshot.float(), edited.float()])
        trial.see_model(model)

    matches_unsharded(script, "eager")
