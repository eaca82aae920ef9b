"""Hugging Face architectures in tiny configurations."""

import pytest
import torch
import transformers
from support.ranks import on_ranks
from support.reference import matches_unsharded

TEXT = {"vocab_size": 53, "hidden_size": 16, "intermediate_size": 23, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 8, "pad_token_id": 0}
PAIR = {"vocab_size": 53, "d_model": 16, "decoder_start_token_id": 1}
BART = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
VISION = {"image_size": 8, "patch_size": 4, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
ARCHITECTURES = {
    "mistral": ("CausalLM", DECODER),
    "qwen3": ("CausalLM", DECODER),
    "gemma2": ("CausalLM", DECODER),
    "phi3": ("CausalLM", DECODER),
    "gpt_neox": ("CausalLM", TEXT),
    "opt": ("CausalLM", TEXT | {"ffn_dim": 23, "word_embed_proj_dim": 16}),
    "falcon": ("CausalLM", TEXT),
    "bloom": ("CausalLM", TEXT),
    "mamba": ("CausalLM", TEXT | {"state_size": 4}),
    "mixtral": ("CausalLM", DECODER | {"num_local_experts": 4, "intermediate_size": 24}),
    "qwen2_moe": ("CausalLM", DECODER | {"num_experts": 5, "moe_intermediate_size": 8}),
    "bert": ("MaskedLM", TEXT),
    "albert": ("MaskedLM", TEXT | {"embedding_size": 7}),
    "deberta-v2": ("MaskedLM", TEXT | {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}),
    "t5": ("Seq2SeqLM", PAIR | {"d_ff": 23, "d_kv": 8, "num_layers": 2, "num_heads": 2}),
    "bart": ("Seq2SeqLM", PAIR | BART),
    "vit": ("ImageClassification", VISION | {"intermediate_size": 23}),
    "resnet": ("ImageClassification", {"embedding_size": 5, "hidden_sizes": [8, 12], "depths": [1, 1]}),
    "convnext": ("ImageClassification", {"num_stages": 2, "hidden_sizes": [5, 7], "depths": [1, 1]}),
}


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", ARCHITECTURES)
@on_ranks(2)
def test_eager(name):
    matches(name, "eager")


@pytest.mark.rotated(2)
@pytest.mark.sampled(18)
@pytest.mark.parametrize("name", ARCHITECTURES)
@on_ranks(2)
def test_compiled(name):
    matches(name, "aot_eager")


def matches(name, path):
    task, sizes = ARCHITECTURES[name]
    config = transformers.AutoConfig.for_model(name, **sizes)
    config.use_cache = False

    def script(trial):
        model = getattr(transformers, f"AutoModelFor{task}").from_config(config).train()
        run = trial.prepare(model)

        def loss(_):
            if task == "ImageClassification":
                return run(pixel_values=trial.inputs(4, 3, 8, 8), labels=torch.tensor([0, 1, 1, 0])).loss
            tokens = torch.randint(3, 53, (2, 5), generator=trial.generator)
            return run(input_ids=tokens, labels=tokens).loss

        trial.train(model, loss, torch.optim.SGD(model.parameters(), lr=0.01), steps=2)

    matches_unsharded(script, path, 2e-4, lockstep=True)
