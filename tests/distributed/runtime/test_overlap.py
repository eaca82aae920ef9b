"""Gathers reach across graphs, eager code and the turn from forward to backward."""

import pytest
import torch
from support.models import Stack, language_loss, llama
from support.ranks import on_ranks
from support.reference import Trial, both_paths, count, matches_unsharded, patient
from torch._dynamo.utils import counters

import zcompile

WIDTH, DEPTH = 256, 12
WEIGHT = WIDTH * WIDTH * 4  # also the size of a bucket


def stack():
    model = Stack(DEPTH, WIDTH)
    for layer in model.layers:
        layer.bias = None
    return model


def gathered():
    return count("allgather", "bytes") // WEIGHT


def second_step(model, loss):
    optimizer = torch.optim.SGD(model.parameters())
    with patient():
        for _ in range(2):
            zcompile.comm_log.reset()
            loss().backward()
            optimizer.step()
    assert not count("fetch") and not count("push")


@pytest.mark.parametrize("compiled", [range(DEPTH), range(0, DEPTH, 2)], ids=["all", "every other"])
@on_ranks(2)
def test_blocks_prefetch_for_the_blocks_after_them(compiled):
    model, seen = Trial("eager", compiler="aot_eager").prepare(stack()), {}

    def loss():
        x = torch.ones(2, WIDTH, requires_grad=True)
        for index, layer in enumerate(layers):
            x = layer(x)
            seen[index] = gathered()
            x.register_hook(lambda _, index=index: seen.update({-index: gathered()}))
        return x.sum()

    layers = [torch.compile(layer, backend="zero3") if n in compiled else layer for n, layer in enumerate(model.layers)]
    second_step(model, loss)
    assert all(seen[index] >= min(index + 3, DEPTH) for index in range(1, DEPTH))
    assert seen[-3] > seen[-5] >= seen[DEPTH - 1] + 3
    assert gathered() <= 2 * DEPTH - 3


@both_paths
@on_ranks(2)
def test_the_backward_pass_starts_on_weights_that_are_there(path):
    model = stack()
    run = Trial(path).prepare(model)
    second_step(model, lambda: run(torch.ones(2, WIDTH, requires_grad=True)).sum())
    assert 2 * DEPTH - 4 <= gathered() <= 2 * DEPTH - 3


@pytest.mark.rotated(2)
@both_paths
@on_ranks(2)
def test_hugging_face_checkpointing_gathers_once_for_recomputation_and_backward(path):
    def script(trial):
        model = llama(hidden_size=256, intermediate_size=512, num_hidden_layers=3)
        model.gradient_checkpointing_enable()
        run = trial.prepare(model)

        def loss(_):
            zcompile.comm_log.reset()
            return language_loss(run, trial)

        trial.train(model, lambda step: loss(step).backward() or trial.seen.update(moved=count("allgather", "bytes")))
        assert trial.seen.pop("moved") <= 2 * sum(param.nbytes for param in model.parameters())
        if trial.path == "aot_eager":
            text = str(zcompile.explain(model, picture=None))
            assert "layers" not in text.partition("On the eager path")[2].partition("\n")[0]

    counters.clear()
    matches_unsharded(script, path, lockstep=True)
    assert counters["stats"]["unique_graphs"] <= 3
    assert not torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint


@on_ranks(2)
def test_ranks_with_different_forecasts_stay_in_step():
    def script(trial):
        model = stack()
        run = trial.prepare(model)

        def loss(step):
            if step == 1 and trial.rank == 0:
                with torch.no_grad(), patient(0.1):
                    run(torch.ones(2, WIDTH))
            torch.distributed.barrier()
            zcompile.comm_log.reset()
            with patient():
                run(trial.inputs(2, WIDTH)).square().mean().backward()
            assert not count("push")

        trial.train(model, loss, steps=4)

    matches_unsharded(script, "aot_eager")
