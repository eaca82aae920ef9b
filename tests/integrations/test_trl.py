"""TRL's trainers with the mixin, against their stock selves under DDP."""

import peft
import pytest
import torch
import torch.distributed as dist
import trl
from datasets import Dataset
from support.models import llama
from support.ranks import on_ranks
from support.reference import count
from support.trainers import EAGER, arguments, assert_alike, launched, outcome, texts, tokenizer

import zcompile
from zcompile.integrations.transformers import TrainerMixin


def trained(stock, options, **given):
    kind = stock if options is None else type("Sharded", (TrainerMixin, stock), {})
    trainer = kind(processing_class=tokenizer(), **given, **{} if options is None else {"zcompile": options})
    zcompile.comm_log.reset()
    trainer.train()
    return trainer


def model(seed=0):
    torch.manual_seed(seed)
    return llama(num_hidden_layers=1)


@pytest.mark.rotated(3)
@on_ranks(2)
@pytest.mark.sampled(2)
@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_sft(compiler, tmp_path):
    def run(options):
        data = Dataset.from_dict({"text": texts(32, 0)})
        args = arguments(tmp_path, trl.SFTConfig, pad_to_multiple_of=16)
        return outcome(trained(trl.SFTTrainer, options, model=model(), args=args, train_dataset=data))

    with launched():
        assert_alike(run(EAGER | {"compiler": compiler}), run(None))


@pytest.mark.rotated(4)
@on_ranks(2)
@pytest.mark.sampled(2)
@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_sft_with_lora_in_bfloat16(compiler, tmp_path):
    def run(options):
        data, lora = Dataset.from_dict({"text": texts(32, 0)}), peft.LoraConfig(r=2, task_type="CAUSAL_LM")
        args = arguments(tmp_path, trl.SFTConfig, pad_to_multiple_of=16, bf16=True)
        return outcome(trained(trl.SFTTrainer, options, model=model(), args=args, train_dataset=data, peft_config=lora))

    with launched():
        assert_alike(run(EAGER | {"compiler": compiler}), run(None), 3e-3)


@pytest.mark.rotated(3)
@on_ranks(2)
def test_dpo_with_the_references_scores_computed_beforehand(tmp_path):
    def run(options):
        data = Dataset.from_dict({key: texts(8, n) for n, key in enumerate(["prompt", "chosen", "rejected"])})
        if not torch.distributed.get_rank():
            data.save_to_disk(tmp_path / f"{bool(options)}")
        torch.distributed.barrier()
        data = Dataset.load_from_disk(tmp_path / f"{bool(options)}")
        args = arguments(tmp_path, trl.DPOConfig, max_steps=2, precompute_ref_log_probs=True, pad_to_multiple_of=32)
        return outcome(
            trained(trl.DPOTrainer, options, model=model(), ref_model=model(1), args=args, train_dataset=data)
        )

    with launched():
        assert_alike(run(EAGER | {"compiler": "aot_eager"}), run(None))


@pytest.mark.rotated(3)
@on_ranks(2)
@pytest.mark.sampled(2)
@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_dpo_with_a_sharded_reference_that_follows_the_model(compiler, tmp_path):
    def run(options):
        data = Dataset.from_dict({key: texts(32, n) for n, key in enumerate(["prompt", "chosen", "rejected"])})
        args = arguments(tmp_path, trl.DPOConfig, sync_ref_model=True, ref_model_sync_steps=2, pad_to_multiple_of=32)
        trainer = trained(trl.DPOTrainer, options, model=model(), ref_model=model(1), args=args, train_dataset=data)
        assert all(hasattr(param, "to_local") == bool(options) for param in trainer.ref_model.parameters())
        return [outcome(trainer), zcompile.full_state_dict(trainer.ref_model)]

    with launched():
        assert_alike(run(EAGER | {"compiler": compiler}), run(None))


@pytest.mark.rotated(4)
@on_ranks(2)
@pytest.mark.sampled(2)
@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_grpo_generates_between_steps_with_one_gather(compiler, tmp_path):
    def reward(completions, **_):
        return [float(text.count("w1")) for text in completions]

    def run(options):
        data = Dataset.from_dict({"prompt": texts(16, 0)})
        args = arguments(tmp_path, trl.GRPOConfig, num_generations=4, max_completion_length=24, max_steps=3)
        return trained(trl.GRPOTrainer, options, model=model(), reward_funcs=reward, args=args, train_dataset=data)

    with launched():
        trainer = run(EAGER | {"compiler": compiler})
        whole = sum(param.nbytes for param in trainer.model.parameters())
        assert count("allgather", "bytes") < 3 * 8 * whole and not count("fetch")
        mine, everyones = outcome(trainer), [None] * dist.get_world_size()
        dist.all_gather_object(everyones, mine)
        assert_alike(everyones[0], everyones[1], 0)
        assert mine["grad_norm"].min() > 0
        assert_alike(mine, outcome(run(None)), 1e-4)


@on_ranks(2)
def test_distillation_which_calls_methods_through_the_compiled_wrappers(tmp_path):
    def run(options):
        data = Dataset.from_dict({"prompt": texts(16, 0)})
        args = arguments(tmp_path, trl.DistillationConfig, max_completion_length=4, max_steps=2)
        given = {"model": model(), "teacher_model": model(1), "args": args, "train_dataset": data}
        trainer = trained(trl.DistillationTrainer, options, **given)
        assert type(trainer.accelerator.unwrap_model(trainer.model_wrapped)).__name__ == "LlamaForCausalLM"
        return outcome(trainer)

    with launched():
        assert_alike(run(EAGER | {"compiler": "aot_eager"}), run(None))


@on_ranks(2)
def test_a_head_that_is_read_in_chunks_is_gathered_once():
    """TRL computes log-probabilities so, without calling the head."""
    net = zcompile.shard(torch.nn.Linear(8, 64, bias=False), transport="collective")
    zcompile.comm_log.reset()
    with launched(), torch.no_grad():
        logits = torch.cat([torch.ones(2, 8) @ net.weight[start : start + 8].t() for start in range(0, 64, 8)], 1)
    assert count("allgather") == 1
    assert_alike(logits[0], net.weight.sum(1))
