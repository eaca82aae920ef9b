"""Models that mix attention with linear attention, convolutions or Mamba layers split their sequences too."""

import copy

import pytest
import torch
import transformers
from support.models import VOCABULARY
from support.ranks import on_ranks
from support.reference import Trial, both_paths, count, matches_unsharded
from support.sequences import HYBRIDS, LENGTH, batch, language_model, train_on_every_style

from zcompile.parallel.sequence.mixers import is_mixer


@pytest.mark.sampled(3)
@pytest.mark.parametrize("kind", HYBRIDS)
@on_ranks(2, 3)
def test_a_hybrid_matches_the_unsplit_model_with_padding_and_packing(kind):
    size = torch.distributed.get_world_size()

    def script(trial):
        model = train_on_every_style(trial, kind, size, **HYBRIDS[kind])
        assert trial.path == "whole" or sum(map(is_mixer, model.modules())) == (2 if kind == "falcon_h1" else 1)

    matches_unsharded(script, "eager", 2e-4, lockstep=True, sequence_parallel=size)
    assert count("sequence")


@pytest.mark.oldest
@pytest.mark.sampled(2)
@pytest.mark.parametrize("how", ["keep", "reentrant", "non-reentrant", "recompute"])
@both_paths
@on_ranks(2)
def test_a_recomputed_mixer_knows_whether_its_call_was_split(how, path):
    def script(trial):
        model = language_model("lfm2", **HYBRIDS["lfm2"] | {"num_hidden_layers": 4, "layer_types": layers}).train()
        if how.endswith("reentrant"):
            model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
        run = trial.prepare(model)

        def loss(step):  # One backward pass recomputes calls of two lengths.
            return sum(run(**batch(trial, 2, step, "padded", length)).loss for length in (LENGTH, 20))

        trial.train(model, loss, steps=2)

    layers = ["conv", "full_attention"] * 2
    options = {"activations": how} if how == "recompute" else {}
    matches_unsharded(script, path, 2e-4, sequence_parallel=2, **options)


@on_ranks(2)
def test_only_the_mixer_sees_all_tokens_and_copies_and_generation_work():
    trial = Trial("eager", sequence_parallel=2)
    plain = language_model("qwen3_5_text", **HYBRIDS["qwen3_5_text"])
    model = trial.prepare(copy.deepcopy(plain))
    given = batch(trial, 2)
    seen = []
    block = model.model.layers[0]
    for module in (block.linear_attn.out_proj, block.mlp):
        module.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1]))
    with pytest.warns(UserWarning, match="sees only"):
        model(**given)
    assert seen == [LENGTH, 7]
    torch.testing.assert_close(copy.deepcopy(model)(**given).loss, plain(**given).loss)
    generated = (net.generate(given["input_ids"], max_new_tokens=3, do_sample=False) for net in (model, plain))
    assert torch.equal(*generated)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kind", ["falcon", "bloom", "openai-gpt", "deberta-v2"])
@on_ranks(2)
def test_attention_that_cannot_be_split_is_a_mixer_even_if_a_slice_is_as_long_as_it_is_wide(kind):
    def script(trial):
        sizes = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        relative = {"relative_attention": True, "pos_att_type": ["c2p"], "intermediate_size": 8}
        config = transformers.AutoConfig.for_model(kind, **sizes | (relative if kind == "deberta-v2" else {}))
        auto = transformers.AutoModelForMaskedLM if kind == "deberta-v2" else transformers.AutoModelForCausalLM
        model = trial.prepare(auto.from_config(config).eval())
        trial.train(model, lambda step: model(**batch(trial, 2, step, length=(13, 32)[step])).loss, steps=2)

    matches_unsharded(script, "eager", 2e-4, lockstep=True, sequence_parallel=2)
    assert count("sequence")
