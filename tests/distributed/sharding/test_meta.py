"""A model built on the meta device."""

import io

import pytest
import torch
import torch.distributed as dist
from support.jobs import Awkward, assert_same
from support.models import WIDTH, Stack, language_loss, llama
from support.ranks import on_ranks
from support.reference import Trial, both_paths, matches_unsharded
from torch import nn

import zcompile


@pytest.mark.sampled(3)
@pytest.mark.parametrize("transport", ["collective", "shared_memory"])
@both_paths
@on_ranks(3)
def test_initialised_after_sharding(path, transport):
    def script(trial):
        with torch.device("cpu" if trial.path == "whole" else "meta"):
            model = Stack()
        run, optimizer = trial.prepare(model), torch.optim.Adam(model.parameters(), eps=1e-3)
        model.to_empty(device="cpu")
        torch.manual_seed(3)
        for layer in model.layers:
            layer.reset_parameters()
        trial.train(model, lambda _: trial.loss(run), optimizer)

    matches_unsharded(script, path, transport=transport)


@on_ranks(2)
def test_a_hugging_face_model_initialises_itself():
    with torch.device("meta"):
        model = llama(tie_word_embeddings=True)
    zcompile.shard(model).init_weights()
    assert language_loss(model, Trial("eager")).isfinite()
    assert_same(model.model.rotary_emb.inv_freq, llama().model.rotary_emb.inv_freq)


@pytest.mark.parametrize("how", ["state dict", "checkpoint", "first rank"])
@on_ranks(3)
def test_filled_with_values(how, tmp_path):
    source = Awkward().eval()
    with torch.device("meta"):
        model = Awkward().eval()
    if how == "first rank" and dist.get_rank() == 0:
        model = Awkward().eval()
        model.load_state_dict(source.state_dict())
    zcompile.shard(model)
    if how == "state dict":
        model.load_state_dict(source.state_dict())
    expected = source(torch.arange(5))
    if how == "checkpoint":
        zcompile.load_checkpoint(zcompile.save_checkpoint(tmp_path, zcompile.shard(source)), model)
    torch.testing.assert_close(model(torch.arange(5)), expected)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("left", ["0.weight", "2.bias", "1.running_var", "1.num_batches_tracked"])
@both_paths
@on_ranks(3)
def test_what_was_never_filled_is_named(path, left, tmp_path):
    def build():
        return nn.Sequential(nn.Linear(WIDTH, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))

    with torch.device("meta"):
        model = build()
    run = Trial(path).prepare(model)
    model.to_empty(device="cpu")
    model.load_state_dict({key: value for key, value in build().state_dict().items() if key != left}, strict=False)
    for use in (lambda: run(torch.ones(3, WIDTH)), lambda: zcompile.save_checkpoint(tmp_path, model)):
        with pytest.raises(RuntimeError, match=f"(^| ){left} was built on the meta device and never filled"):
            use()
    nn.init.ones_(model.state_dict()[left])
    assert run(torch.ones(3, WIDTH)).isfinite().all()


@on_ranks(2)
def test_filling_a_part_or_scaling_a_blank_is_not_filling():
    model = zcompile.shard(nn.Linear(4, 4, device="meta"))
    model.weight.data[:, :3].zero_()
    model.bias.data.mul_(0)
    with pytest.raises(RuntimeError, match="never filled"):
        torch.save(model.state_dict(), io.BytesIO())
    with pytest.raises(RuntimeError, match="weight, bias were built on the meta device"):
        model(torch.ones(4))
