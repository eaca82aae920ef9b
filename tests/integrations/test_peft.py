"""LoRA on a sharded model."""

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from support.models import language_loss, llama
from support.ranks import on_ranks, run_on
from support.reference import count, matches_unsharded
from support.trainers import EAGER, arguments, assert_alike, launched, outcome, padded, sequences
from torch._dynamo.utils import counters

import zcompile
from zcompile.integrations.transformers import Trainer


def lora(model, **changes):
    settings = {"r": 3, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return peft.get_peft_model(model, peft.LoraConfig(**settings | changes))


@pytest.mark.rotated(3)
@on_ranks(2)
@pytest.mark.parametrize(("path", "order"), [("eager", "before"), ("eager", "after"), ("aot_eager", "after")])
def test_lora_with_dropout_and_checkpointing_reduces_only_the_adapters(path, order):
    def script(trial):
        base = llama(num_hidden_layers=1)
        if order == "after" and trial.path != "whole":
            zcompile.shard(base, transport="collective")
        model = lora(base, lora_dropout=0.25)
        model.gradient_checkpointing_enable()
        run = trial.prepare(model.train())
        torch.manual_seed(trial.rank)
        trial.train(model, lambda _: model.gradient_checkpointing_enable() or language_loss(run, trial))
        if trial.path != "whole":
            assert count("reduce_scatter", "bytes") == 3 * sum(p.nbytes for p in model.parameters() if p.requires_grad)

    counters.clear()
    matches_unsharded(script, path, lockstep=True)
    assert counters["stats"]["unique_graphs"] == (path != "eager") and not counters["graph_break"]


@on_ranks(2)
@pytest.mark.parametrize("extras", [{}, {"use_dora": True, "modules_to_save": ["norm"]}])
def test_adapters_and_the_merged_model_load_without_zcompile(extras, tmp_path):
    zcompile.export(zcompile.shard(llama(tie_word_embeddings=True)), tmp_path / "base")
    model, tokens = lora(zcompile.from_pretrained(tmp_path / "base"), **extras), torch.arange(9)[None]
    model(input_ids=tokens + dist.get_rank(), labels=tokens).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    expected = model(input_ids=tokens).logits
    zcompile.export(model, tmp_path / "adapter")
    zcompile.export(model.merge_and_unload(), tmp_path / "merged")
    assert not (tmp_path / "adapter/model.safetensors").exists()
    assert_alike(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")(input_ids=tokens).logits, expected)
    assert_alike(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(tokens).logits, expected)


@on_ranks(2)
def test_an_adapter_that_transformers_added_is_exported_as_one(tmp_path):
    zcompile.export(zcompile.shard(llama()), tmp_path / "base")
    model, tokens = zcompile.from_pretrained(tmp_path / "base"), torch.arange(9)[None]
    model.add_adapter(peft.LoraConfig(r=3, init_lora_weights=False))
    zcompile.export(model, tmp_path / "adapter")
    assert_alike(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")(tokens).logits, model(tokens)[0]
    )


def _train(folder, resume):
    def run(kind, place, **own):
        torch.manual_seed(0)
        saving = {"save_strategy": "steps", "save_steps": 2, "per_device_train_batch_size": 6 // dist.get_world_size()}
        trainer = kind(lora(llama()), arguments(folder / place, **saving), padded, sequences(48), **own)
        trainer.train(str(folder / "ours/checkpoint-2") if resume and own else None)
        return outcome(trainer)

    with launched():
        assert_alike(run(Trainer, f"ours{'-resumed' * resume}", zcompile=EAGER), run(transformers.Trainer, "stock"))


def test_a_trainers_checkpoint_leaves_out_frozen_weights_and_resumes_on_other_ranks(tmp_path):
    run_on(2, _train, folder=tmp_path, resume=False)
    index = next((tmp_path / "ours/checkpoint-2").rglob("index.json")).read_text()
    assert "lora_A" in index and "embed_tokens" not in index
    run_on(3, _train, folder=tmp_path, resume=True)
