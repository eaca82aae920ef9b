"""`zcompile.stream_weights`, and TRL's hand-over to vLLM."""

import copy
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from datasets import Dataset
from support.memory import live_bytes
from support.models import Stack, llama
from support.quantized import bits, save_base, stock_4bit
from support.ranks import on_ranks
from support.reference import count, patient
from support.trainers import EAGER, arguments, assert_alike, launched, texts, tokenizer
from trl.generation.vllm_generation import VLLMGeneration

import zcompile
from zcompile.errors import ShardingError
from zcompile.integrations.transformers import TrainerMixin
from zcompile.sharding.contexts import sharded_weights


@pytest.mark.parametrize(
    "options",
    [{"transport": "shared_memory"}, {"quantize_weights": True, "param_dtype": "bfloat16", "stage": 2}],
    ids=str,
)
@on_ranks(3)
def test_the_values_are_exact_and_the_callers_own(options):
    model = zcompile.shard(llama(tie_word_embeddings=True), compiler="aot_eager", **options)
    model(torch.ones(1, 3).long())
    expected = {name: param.detach().full_tensor() for name, param in model.named_parameters()}
    for _ in range(2):
        found = dict(zcompile.stream_weights(model))
        assert_alike(found, expected, 0)
        assert {type(value) for value in found.values()} == {torch.Tensor} and not found[
            next(iter(found))
        ].requires_grad
        for value in found.values():
            value.zero_()
    if dist.get_rank() == 1:
        narrow = {name: value.bfloat16() for name, value in expected.items()}
        assert_alike(dict(zcompile.stream_weights(model, "bfloat16")), narrow, 0)
    dist.barrier()


@on_ranks(2)
def test_it_holds_two_buckets_takes_collectives_and_sees_a_write_midway():
    model = zcompile.shard(Stack(64, 256), transport="collective")
    bucket = sharded_weights(model)[0].model.buckets.nbytes
    zcompile.comm_log.reset()
    with patient(), live_bytes() as curve:
        for _, tensor in zcompile.stream_weights(model):
            del tensor
    assert max(curve) <= 2.05 * bucket and count("allgather") == 32 and not count("fetch")
    stream = zcompile.stream_weights(model)
    next(stream)
    with torch.no_grad():
        model.layers[2].weight.fill_(7)
    assert dict(stream)["layers.2.weight"].eq(7).all()


def as_trl_would(model):
    generation = object.__new__(VLLMGeneration)
    generation.model, generation._dist = model, mock.MagicMock(is_fsdp=False)
    return dict(generation._iter_named_params())


@pytest.mark.parametrize("kind", ["lora", "dora", "qlora"])
@on_ranks(3)
def test_adapters_are_merged_into_the_copy(kind, tmp_path):
    def adapted(base):
        torch.manual_seed(0)
        targets = ["q_proj", "up_proj", *["embed_tokens"] * (kind == "lora")]
        config = peft.LoraConfig(r=2, target_modules=targets, modules_to_save=["lm_head"], use_dora=kind == "dora")
        model = peft.get_peft_model(base, config)
        with torch.no_grad():
            for param in (param for param in model.parameters() if param.requires_grad):
                param.copy_(torch.rand(param.shape))
        return model

    save_base(tmp_path)
    settings = {"double": True} if kind == "qlora" else {}
    expected = as_trl_would(adapted(stock_4bit(tmp_path, **settings)))
    with patient():
        model = adapted(zcompile.from_pretrained(tmp_path, quantization_config=bits() if settings else None))
        before = zcompile.full_state_dict(model)
        assert_alike(dict(zcompile.stream_weights(model)), expected)
        assert_alike(zcompile.full_state_dict(model), before, 0)


@pytest.mark.parametrize("name", ["embed_tokens", "lm_head"])
@pytest.mark.parametrize("copied", [False, True])
@on_ranks(2)
def test_an_adapter_on_one_side_of_a_tie_unties_it(name, copied):
    settings = {"target_modules": ["q_proj"], "modules_to_save": [name]} if copied else {"target_modules": [name]}
    model, tokens = peft.get_peft_model(llama(tie_word_embeddings=True), peft.LoraConfig(**settings)), torch.arange(5)
    for param in zcompile.shard(model).parameters():
        if param.requires_grad:
            torch.nn.init.normal_(param, std=0.1)
    engine = llama(tie_word_embeddings=False)
    engine.load_state_dict(dict(zcompile.stream_weights(model)))
    assert_alike(engine(tokens[None]).logits, model(tokens[None]).logits)


@on_ranks(1)
def test_gpt2s_4_bit_weights_come_as_the_dense_model_has_them(tmp_path):
    dense = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=32))
    dense.save_pretrained(tmp_path)
    found = dict(zcompile.stream_weights(zcompile.from_pretrained(tmp_path, quantization_config=bits())))
    torch.testing.assert_close(found, dict(dense.named_parameters()), rtol=0, atol=0.015)


@on_ranks(1)
def test_an_adapter_that_cannot_be_merged_is_named():
    model = zcompile.shard(peft.get_peft_model(llama(), peft.IA3Config()))
    with pytest.raises(ShardingError, match=r"layers\.0\.self_attn\.k_proj has a peft\.tuners\.ia3"):
        zcompile.stream_weights(model)
    with pytest.raises(ShardingError, match="Stack is not sharded"):
        zcompile.stream_weights(Stack())


@on_ranks(2)
def test_trl_hands_plain_tensors_to_the_server(tmp_path):
    """All is TRL's own but the connection to vLLM, which needs a GPU."""
    received = {}
    client = mock.MagicMock(update_named_params=lambda metadata, pairs: received.update(copy.copy(dict(pairs))))

    def connect(generation):
        generation.vllm_client = client

    class Sharded(TrainerMixin, trl.GRPOTrainer):
        pass

    with launched(), mock.patch.object(VLLMGeneration, "_init_vllm", connect):
        args = arguments(tmp_path, trl.GRPOConfig, use_vllm=True, vllm_mode="server", num_generations=2)
        given = {"train_dataset": Dataset.from_dict({"prompt": texts(8, 0)}), "processing_class": tokenizer()}
        trainer = Sharded(llama(), lambda completions, **_: [0.0] * len(completions), args, zcompile=EAGER, **given)
        zcompile.comm_log.reset()
        trainer.vllm_generation.sync_weights()
        assert count("allgather") and not count("fetch")
        expected = zcompile.full_state_dict(trainer.model)
    assert_alike(received, {} if dist.get_rank() else expected, 0)
    assert {type(value) for value in received.values()} <= {torch.Tensor}
