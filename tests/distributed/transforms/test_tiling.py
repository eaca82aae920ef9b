"""MLPs and the loss, a few tokens at a time."""

import copy
import functools
import pickle

import pytest
import torch
import transformers
from support.memory import peak_bytes
from support.models import VOCABULARY, WIDTH, Stack, gpt2, llama
from support.ranks import on_ranks
from support.reference import Trial, both_paths, count, matches_unsharded, patient
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import zcompile


def loss_of(run, trial, batch, length, **arguments):
    tokens = torch.randint(VOCABULARY, (batch, length), generator=trial.generator)
    labels = tokens.masked_fill(torch.arange(length) < 1 + 2 * trial.rank, -100)
    return run(input_ids=tokens, labels=labels, **arguments)


@pytest.mark.rotated(2)
@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("build", "path"),
    [
        (llama, "eager"),
        (gpt2, "eager"),
        (gpt2, "aot_eager"),
        (functools.partial(llama, num_hidden_layers=1), "inductor"),
    ],
    ids=["llama", "gpt2", "gpt2 compiled", "inductor"],
)
@on_ranks(3)
def test_it_matches_with_ignored_labels_and_lengths_that_differ_by_rank(build, path):
    def script(trial):
        model = build()
        run = trial.prepare(model)
        length = 11 + (path != "inductor") * 3 * trial.rank
        trial.train(model, lambda _: loss_of(run, trial, 3, length).loss, steps=2)
        trial.see(loss_of(model, trial, 1, 8, num_items_in_batch=torch.tensor(5)).loss)
        assert (loss_of(model, trial, 1, 8).logits is None) == (trial.path != "whole")
        with torch.no_grad():
            trial.see(loss_of(model, trial, 1, 8).logits)

    counters.clear()
    matches_unsharded(script, path, 1e-4, lockstep=True, tile_tokens=4)
    assert not counters["graph_break"]


@pytest.mark.rotated(3)
@pytest.mark.sampled(2)
@both_paths
@on_ranks(2)
def test_it_halves_activations_and_moves_each_weight_as_before(path):
    def measure(**options):
        trial, model = Trial(path, **options), llama(hidden_size=64, intermediate_size=1100)
        run, optimizer = trial.prepare(model), torch.optim.SGD(model.parameters())

        def step(*_):
            zcompile.comm_log.reset()
            loss_of(run, trial, 2, 300 + 50 * trial.rank).loss.backward()
            optimizer.step()

        with patient():
            step()
            peak, _ = peak_bytes(step, step)
        whole = sum(param.nbytes for param in model.parameters())
        assert count("allgather", "bytes") <= 2 * whole and count("reduce_scatter", "bytes") == whole
        return peak

    assert measure(tile_tokens=100) < measure() / 2


class NoisyMLP(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, WIDTH, bias=False), nn.Dropout())


@pytest.mark.parametrize("checkpointed", [False, True])
@both_paths
@on_ranks(2)
def test_the_backward_pass_draws_the_same_dropout(path, checkpointed):
    model, x = (
        zcompile.shard(NoisyMLP(), tile_tokens=3, compiler="aot_eager"),
        torch.randn(8, WIDTH, requires_grad=True),
    )
    model = copy.deepcopy(model)
    run = (lambda x: checkpoint(model, x, use_reentrant=False)) if checkpointed else (lambda x: model(x))
    output = (run if path == "eager" else torch.compile(run, backend="zero3"))(x)
    output.sum().backward()
    torch.testing.assert_close(x.grad, (2.0 * (output != 0)) @ model[0].weight.full_tensor())


@on_ranks(2)
def test_mixed_precision_and_frozen_weights():
    def script(trial):
        model = llama()
        model.model.layers[0].mlp.up_proj.requires_grad_(False)
        run = trial.prepare(model)
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(run, trial, 2, 9).loss
        trial.train(model, lambda _: loss, torch.optim.SGD(model.parameters()), 1)

    matches_unsharded(script, "eager", 1e-2, tile_tokens=4, param_dtype="bfloat16")


@on_ranks(1)
def test_what_cannot_be_tiled_is_refused():
    with pytest.raises(ValueError, match="finds no MLP and no loss in Stack"):
        zcompile.shard(Stack(), tile_tokens=4)
    with pytest.raises(RuntimeError, match="does not keep its input's shape"):
        zcompile.shard(nn.Linear(3, 4), tile_tokens=4, tile_modules=nn.Linear)(torch.ones(5, 3))
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.GraniteConfig(vocab_size=VOCABULARY, logits_scaling=2.0, **sizes)
    with pytest.raises(RuntimeError, match="changes its logits"):
        loss_of(zcompile.shard(transformers.GraniteForCausalLM(config), tile_tokens=4), Trial("eager"), 1, 5)
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
    bart = zcompile.shard(transformers.BartForCausalLM(transformers.BartConfig(**sizes)), tile_tokens=4)
    with pytest.raises(RuntimeError, match="outside its loss_function"):
        bart(input_ids=(tokens := torch.ones(1, 5, dtype=torch.long)), labels=tokens, use_cache=False)
    assert (
        loss_of(
            zcompile.shard(transformers.GraniteForCausalLM(config), tile_tokens=4, tile_modules="mlp"),
            Trial("eager"),
            1,
            5,
        ).loss
        > 0
    )


@on_ranks(2)
def test_a_head_in_fp32_modules_computes_the_tiled_loss_in_float32():
    def loss(**options):
        trial = Trial("eager", param_dtype="bfloat16", fp32_modules=["lm_head"], **options)
        model = trial.prepare(llama(num_hidden_layers=1, initializer_range=1.0))
        return loss_of(model, trial, 2, 9).loss

    torch.testing.assert_close(loss(tile_tokens=4, tile_modules=["LlamaForCausalLM"]), loss(), rtol=1e-6, atol=0)


@on_ranks(1)
def test_what_a_second_run_of_the_tiles_would_get_wrong_is_refused():
    smoothed = llama()
    smoothed.loss_function = lambda logits, **_: logits.mean()
    with pytest.raises(ValueError, match="LlamaForCausalLM cannot be tiled: it has a loss_function of its own"):
        zcompile.shard(smoothed, tile_tokens=4)
    with pytest.raises(ValueError, match="normalizes over the batch"):
        zcompile.shard(nn.Sequential(nn.BatchNorm1d(3)), tile_tokens=4, tile_modules=[nn.Sequential])
    model, x = zcompile.shard(Stack(), tile_tokens=4, tile_modules=[Stack]), torch.ones(9, WIDTH, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)
    loss = model(x).sum()
    model.eval()
    with pytest.raises(RuntimeError, match="has been switched"):
        loss.backward()
    model.layers[0].register_forward_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match="forward hook inside it"):
        model(x).sum().backward()


class SteeredMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.shift = nn.Linear(WIDTH, WIDTH), 0

    def forward(self, x):
        return self.layer(x + self.shift)


class Steering(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case, self.before, self.mlp = case, nn.Linear(WIDTH, WIDTH), SteeredMLP()
        if case == "spectral norm":
            nn.utils.parametrizations.spectral_norm(self.mlp.layer)
        if case == "unused":
            self.mlp.spare = nn.Linear(1, 1, bias=False)

    def forward(self, x):
        if self.case in ("outside tensor", "attribute"):
            self.mlp.shift = (x if self.case == "attribute" else self.before(x)).mean(0)
        return self.mlp(self.before(x))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("outside tensor", "neither its input nor its parameter|has been switched"),
        ("attribute", "has been switched"),
        ("spectral norm", "changes its own buffers"),
        ("unused", "does not use spare.weight"),
    ],
)
@both_paths
@on_ranks(1)
def test_state_that_tiles_would_get_wrong_is_refused(path, case, message):
    run = Trial(path, tile_tokens=2).prepare(Steering(case))
    with pytest.raises(RuntimeError, match=message):
        sum(run(torch.randn(5, WIDTH)).sum() for _ in range(2)).backward()


@on_ranks(1)
def test_a_model_that_was_pickled_is_tiled_anew():
    model = pickle.loads(pickle.dumps(zcompile.shard(SteeredMLP(), tile_tokens=2)))
    rows = []
    model.layer.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    model(torch.ones(5, WIDTH))
    zcompile.shard(model, tile_tokens=3)(torch.ones(5, WIDTH))
    assert rows[:3] == [5, 3, 2]


@on_ranks(1)
def test_many_tiles_add_up_in_float32():
    model = zcompile.shard(nn.Sequential(nn.Linear(2, 2)).bfloat16(), tile_tokens=1, tile_modules=[nn.Sequential])
    model(torch.ones(512, 2, dtype=torch.bfloat16)).sum().backward()
    assert model[0].bias.grad.tolist() == [512, 512]
