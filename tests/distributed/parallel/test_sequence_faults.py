"""`sequence_parallel` gives the unsplit result, or a prompt error: whatever the model or a rank does."""

import time

import pytest
import torch
import torch.distributed as dist
from support.ranks import on_ranks
from support.reference import Trial, count, matches_unsharded, patient
from support.sequences import batch, language_model
from torch import nn

from zcompile.errors import RankMismatchError, ShardingError
from zcompile.parallel.sequence.mixers import is_mixer

LEFT_BEHIND = []


class AddsLoss(torch.autograd.Function):
    """As DeepSeek's router does."""

    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.new_ones(())


def balance(x):
    return x.softmax(-1).mean((0, 1)).square().sum()


def tracking(layer, x):
    layer.mean.lerp_(x.detach().mean((0, 1)), 0.1)
    return x


def keeping(layer, x):
    layer.loss = balance(x)
    return x


def listing(layer, x):
    LEFT_BEHIND.append(balance(x))
    return x


def noisy(layer, x):
    layer.largest = x.detach().abs().max()
    return nn.functional.dropout(x * torch.empty_like(x).uniform_(0.9, 1.1), 0.5) + torch.randn_like(x)


WRONG = {
    "a shift": (lambda _, x: x + nn.functional.pad(x, (0, 0, 1, -1)), "depends on a token's place"),
    "still zero": (lambda _, x: x + 0 * x.flip(1), "mixes tokens"),
    "in training": (lambda layer, x: x - layer.training * x.mean(1, True) if layer.training else x, "mixes tokens"),
    "in long sequences": (lambda _, x: x * (torch.arange(x.shape[1]) < 200)[:, None], "depends on a token's place"),
    "a comparison": (lambda _, x: x * (x > x.nanmean(1, keepdim=True) + 0.1), "depends on the other tokens"),
    "the length": (lambda _, x: x * x.shape[1] ** 0.2, "depends on the other tokens, or on their number"),
    "an added loss": (lambda _, x: AddsLoss.apply(x, balance(x)), "adds a loss over its tokens"),
    "a buffer": (tracking, "keeps a statistic of its tokens in the buffer mean"),
}
BODIES = {name: body for name, (body, _) in WRONG.items()} | {"kept": keeping, "listed": listing, "noisy": noisy}


class Layer(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.mean = kind, nn.Buffer(torch.zeros(16))

    def forward(self, x):
        return BODIES[self.kind](self, x) if self.kind else x


def with_layer(kind):
    """All blocks are built alike, and only the last differs."""
    model = language_model("llama", num_hidden_layers=3)
    for number, block in enumerate(model.model.layers):
        block.mlp = nn.Sequential(Layer(kind if number == 2 else ""), block.mlp)
    return model


def split(model, path="eager"):
    trial = Trial(path, sequence_parallel=dist.get_world_size())
    return trial.prepare(model), batch(trial, trial.world)


UNNAMED = ["a comparison", "the length", "an added loss"]  # The trials cannot tell which layer of the block does these.


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("kind", "path"), [*((kind, "eager") for kind in WRONG if kind not in UNNAMED), ("a shift", "aot_eager")]
)
@on_ranks(2)
def test_a_layer_that_would_be_wrong_on_a_slice_is_found_and_sees_the_whole_sequence(kind, path):
    def script(trial):
        model = with_layer(kind)
        run = trial.prepare(model)
        if kind == "in training":
            run.eval()(**batch(trial, 2))
        trial.train(model, lambda step: run.train()(**batch(trial, 2, step, length=500)).loss, steps=2)
        trial.see(model.model.layers[2].mlp[0].mean)

    matches_unsharded(script, path, 1e-4, sequence_parallel=2)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("kind", WRONG)
@on_ranks(2)
def test_a_block_whose_own_code_is_wrong_on_a_slice_is_refused(kind):
    model = with_layer("")
    block = model.model.layers[2]
    block.mean = nn.Buffer(torch.zeros(16))
    forward = block.forward
    block.forward = lambda *args, **kwargs: BODIES[kind](block, forward(*args, **kwargs))
    run, given = split(model)
    with (
        pytest.raises(ShardingError, match=rf"layers\.2 \(\w+\) ({WRONG[kind][1]}|depends on a token's place)"),
        patient(),
    ):
        run.train()(**given)


@on_ranks(3)
def test_noise_and_a_logged_statistic_stay_on_slices_until_a_flag_brings_mixing():
    model = with_layer("noisy")
    run, given = split(model)
    with patient():
        run(**given).loss.backward()
        gathers = count("allgather")
        run(**given).loss.backward()
        assert count("allgather") - gathers < gathers and model.model.layers[2].mlp[0].largest.isfinite()
        model.model.layers[1].mlp[0].kind = "still zero"
        run(**given)
    assert [is_mixer(block.mlp[0]) for block in model.model.layers] == [False, True, False]


@pytest.mark.parametrize("place", ["between blocks", "the norm", "the head", "a hook"])
@on_ranks(2)
def test_mixing_around_the_blocks_is_refused(place):
    from transformers.modeling_outputs import BaseModelOutputWithPast
    from transformers.models.llama.modeling_llama import LlamaModel

    class Backbone(LlamaModel):
        def forward(self, input_ids=None, use_cache=None, **kwargs):
            hidden = self.embed_tokens(input_ids)
            rotary = self.rotary_emb(hidden, torch.arange(hidden.shape[1])[None])
            for layer in self.layers:
                hidden = layer(hidden, position_embeddings=rotary).cumsum(1)
            return BaseModelOutputWithPast(last_hidden_state=self.norm(hidden))

    def steer_last_token(module, args, output):
        output[:, -1] += 1

    model = language_model("llama")
    if place == "between blocks":
        model.model.__class__ = Backbone
    elif place == "the norm":
        model.model.norm = nn.Sequential(Layer("a shift"), model.model.norm)
    elif place == "the head":
        model.lm_head.register_forward_hook(lambda module, args, logits: logits - logits.mean(1, keepdim=True))
    else:
        model.model.layers[1].mlp.register_forward_hook(steer_last_token)
    run, given = split(model)
    with pytest.raises(ShardingError, match="sequence_parallel cannot split this model"), patient():
        run(**given)


@pytest.mark.rotated(3)
@pytest.mark.parametrize(
    ("way", "path"),
    [("kept", "eager"), ("kept", "aot_eager"), ("listed", "eager"), ("hooked", "eager"), ("alone", "eager")],
)
@on_ranks(2)
def test_a_loss_on_one_slice_is_refused_when_it_is_used(way, path):
    model, hooked = with_layer({"alone": "kept", "hooked": ""}.get(way, way)), []
    layer = model.model.layers[2].mlp[0]
    if way == "hooked":
        layer.register_forward_hook(lambda module, args, output: hooked.append(balance(output)))
    run, given = split(model, path)
    with patient():
        run(**given).loss.backward()
        LEFT_BEHIND.clear()
        loss = run(**given).loss
        stray = (LEFT_BEHIND or hooked or [layer.loss])[-1]
        with pytest.raises(ShardingError, match=r"the loss uses a tensor .* computed on one rank's slice"):
            (stray if way == "alone" else loss + stray).backward()
    LEFT_BEHIND.clear()


@pytest.mark.rotated(3)
@pytest.mark.parametrize("path", ["eager", "aot_eager"])
@on_ranks(2)
def test_a_hook_that_treats_each_token_by_itself_gives_the_unsplit_result(path):
    def script(trial):
        model = language_model("llama")
        model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output.sin())
        run = trial.prepare(model)
        trial.train(model, lambda step: run(**batch(trial, 2, step)).loss, steps=2)

    matches_unsharded(script, path, 5e-5, lockstep=True, sequence_parallel=2, activations="recompute")


def other_order(run, given, odd):
    losses = [run(**given).loss for _ in range(2)]
    for loss in losses[::-1] if odd else losses:
        loss.backward()


def skipped_backward(run, given, odd):
    loss = run(**given).loss
    run(**given) if odd else loss.backward()


def partial_backward(run, given, odd):
    last = run.model.layers[-1].mlp.up_proj.weight
    run(**given).loss.backward(inputs=[last] if odd else None)
    run(**given)


def skipped_block(run, given, odd):
    layers = run.model.layers
    layers[0], layers[1] = (layers[1], layers[0]) if odd else (layers[0], layers[1])
    run.config.num_hidden_layers = 1 + odd
    run(**given)


def skipped_forward(run, given, odd):
    torch.optim.SGD(run.parameters()).step() if odd else run(**given)


def own_collective(run, given, odd):
    loss = run(**given).loss
    dist.barrier() if odd else loss.backward()


@pytest.mark.rotated(3)
@pytest.mark.parametrize(
    ("loop", "path"),
    [
        *((loop, "eager") for loop in (other_order, skipped_backward, partial_backward, skipped_block)),
        (other_order, "aot_eager"),
    ],
)
@on_ranks(3)
def test_ranks_at_different_exchanges_all_get_an_error(loop, path):
    run, given = split(language_model("llama"), path)
    with pytest.raises(RankMismatchError, match=r"must run the same .* \(ranks 0, 2: .*; rank 1: "), patient(0.3):
        loop(run, given, dist.get_rank() == 1)


@pytest.mark.rotated(2)
@pytest.mark.parametrize("odd", [0, 1])
@pytest.mark.parametrize(
    ("loop", "doing"), [(skipped_forward, "waits for all ranks at stepping"), (own_collective, "has gone on to a coll")]
)
@on_ranks(2)
def test_a_rank_that_waits_elsewhere_is_named_promptly(loop, doing, odd):
    run, given = split(language_model("llama"))
    with patient(0.3):
        if dist.get_rank() != odd:
            start = time.monotonic()
            with pytest.raises(RankMismatchError, match=f"rank {odd} {doing}"):
                loop(run, given, False)
            assert time.monotonic() - start < 60
        if dist.get_rank() == odd or loop is skipped_forward:
            loop(run, given, True)
        else:
            dist.barrier()


@on_ranks(2)
def test_a_slow_rank_that_has_sent_messages_of_its_own_is_waited_for():
    run, given = split(language_model("llama"))
    with patient():
        run(**given).loss.backward()
        if dist.get_rank():
            sent = dist.isend(torch.ones(1), 0)
            time.sleep(2)
        run(**given).loss.backward()
    sent.wait() if dist.get_rank() else dist.recv(torch.ones(1), 1)


class Fails(torch.autograd.Function):
    when = ""

    @staticmethod
    def forward(ctx, x):
        if Fails.when == "forward":
            raise torch.OutOfMemoryError("pretended")
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        if Fails.when == "backward":
            raise torch.OutOfMemoryError("pretended")
        return grad


@pytest.mark.rotated(4)
@pytest.mark.parametrize(("when", "then"), [("forward", "agree"), ("backward", "agree"), ("forward", "go on")])
@on_ranks(3)
def test_when_one_rank_runs_out_of_memory_all_skip_the_step(when, then):
    BODIES["fails"] = lambda _, x: Fails.apply(x)

    def script(trial):
        model = with_layer("")
        model.model.layers[1].mlp[0].kind = "fails"
        run, optimizer = trial.prepare(model), torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(4):
            failed, Fails.when = torch.zeros(()), when * (step == 2 and (trial.rank == 1 or trial.path == "whole"))
            try:
                run(**batch(trial, 3, step)).loss.backward()
            except torch.OutOfMemoryError:
                failed += 1
            assert failed == (step == 2)
            if then == "agree":
                dist.all_reduce(failed)
            if not failed:
                optimizer.step()
            if not failed or then == "agree":
                optimizer.zero_grad()
        trial.see_model(model)

    matches_unsharded(script, "eager", 5e-5, sequence_parallel=3)
