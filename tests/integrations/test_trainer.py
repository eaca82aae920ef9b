"""Hugging Face's Trainer, against the stock one under DDP."""

import json
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from support.models import VOCABULARY, Stack, llama
from support.ranks import on_ranks, run_on
from support.reference import count
from support.trainers import EAGER, arguments, assert_alike, launched, outcome, padded, sequences

import zcompile
from zcompile.errors import ConfigError, ShardingError
from zcompile.integrations.transformers import Seq2SeqTrainer, Trainer
from zcompile.tensor.subclass import weight_of

EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}


def build(folder, options=EAGER, seed=0, **changes):
    """With `options` False, the stock trainer."""
    torch.manual_seed(seed)
    model = llama(num_hidden_layers=1, tie_word_embeddings=True)
    kind, own = (transformers.Trainer, {}) if options is False else (Trainer, {"zcompile": options})
    return kind(model, arguments(folder, **changes), padded, sequences(36), sequences(7, seed=1), **own)


def trained(*args, resume=None, **kwargs):
    trainer = build(*args, **kwargs)
    trainer.train(resume)
    return trainer


@pytest.mark.rotated(3)
@on_ranks(2)
@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_it_matches_the_stock_trainer_with_accumulation_and_lengths_that_vary(compiler, tmp_path):
    # An epoch ends in mid-accumulation. To smooth labels, Trainer goes by the name of the unwrapped model's class.
    changes = EVALUATING | {"max_steps": 7, "label_smoothing_factor": 0.1 * bool(compiler)}
    with launched():
        expected = outcome(trained(tmp_path, False, **changes))
        zcompile.comm_log.reset()
        trainer = trained(tmp_path, EAGER | {"compiler": compiler}, **changes)
        assert not count("fetch") and count("reduce_scatter")
        assert (trainer.model_wrapped is trainer.model) == (compiler is None)
        assert_alike(outcome(trainer), expected)


@pytest.mark.oldest
@on_ranks(2)
def test_bf16_gives_the_stock_trainers_result(tmp_path):
    changes = {"bf16": True, "max_steps": 2}
    with launched():
        assert_alike(outcome(trained(tmp_path, **changes)), outcome(trained(tmp_path, False, **changes)))


@on_ranks(2)
def test_bf16_keeps_float32_masters_of_what_trains_also_from_a_checkpoint_in_bfloat16(tmp_path):
    def train(resume=None, **changes):
        torch.manual_seed(0)
        model = llama(num_hidden_layers=1).bfloat16()
        model.model.embed_tokens.requires_grad_(False)
        before = model.lm_head.weight.detach().clone()
        args = arguments(tmp_path, learning_rate=1e-5, adam_epsilon=1e-8, weight_decay=0, **changes)
        Trainer(model, args, padded, sequences(36), zcompile=EAGER).train(resume)
        return model, (model.lm_head.weight.full_tensor() != before).float().mean()

    with launched():
        model, moved = train(save_strategy="steps", save_steps=2)
        assert model.lm_head.weight.dtype == torch.bfloat16 and moved < 0.5
    for resume in (None, str(tmp_path / "checkpoint-2")):
        with launched():
            model, moved = train(resume, bf16=True)
        assert (model.lm_head.weight.dtype, model.model.embed_tokens.weight.dtype) == (torch.float32, torch.bfloat16)
        assert moved > 0.99


def _save_on_two(folder):
    with launched():
        whole = outcome(trained(folder / "ours", per_device_train_batch_size=3, save_strategy="steps", save_steps=2))
        trained(folder / "stock", False, per_device_train_batch_size=3, save_strategy="steps", save_steps=2)
        if dist.get_rank() == 0:
            torch.save(whole, folder / "whole.pt")


def _resume(folder, writer):
    with launched():
        batch = 6 // dist.get_world_size()
        trainer = trained(folder / writer, seed=5, resume=True, per_device_train_batch_size=batch)
        assert_alike(outcome(trainer), torch.load(folder / "whole.pt"))


@pytest.mark.oldest
def test_it_resumes_on_other_ranks_from_the_last_finished_checkpoint_and_from_a_stock_one(tmp_path):
    run_on(2, _save_on_two, folder=tmp_path)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours/checkpoint-4").state_dict()
    assert_alike(plain, {key: torch.load(tmp_path / "whole.pt")[key] for key in plain}, 0)
    (tmp_path / "ours/checkpoint-4/trainer_state.json").write_text('{"global_st')  # as a kill would leave it
    shutil.rmtree(tmp_path / "stock/checkpoint-4")
    run_on(3, _resume, folder=tmp_path, writer="ours")
    if transformers.__version__ != "5.6.0":  # That version cannot read its own optimizer file on CPU ranks.
        run_on(3, _resume, folder=tmp_path, writer="stock")


@pytest.mark.rotated(2)
@on_ranks(2)
@pytest.mark.parametrize("only_model", [False, True])
def test_the_best_model_is_loaded_at_the_end_and_one_rank_can_save_it(only_model, tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "save_total_limit": 1, "max_steps": 6}
    best |= {"save_strategy": "steps", "save_steps": 2, "save_only_model": only_model, "learning_rate": 0.1}
    with launched():
        expected = outcome(trained(tmp_path / "stock", False, **best, **EVALUATING))
        trained(tmp_path / "ours", seed=1, save_strategy="steps", save_steps=2)  # another run's checkpoints
        trainer = trained(tmp_path / "ours", **best, **EVALUATING)
        assert trainer.state.best_global_step < 6
        assert_alike(outcome(trainer), expected, 2e-4)
        expected = zcompile.full_state_dict(trainer.model)
        if trainer.is_world_process_zero():
            trainer.save_model(tmp_path / "final")
            saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final")
            assert_alike(saved.state_dict(), expected, 0)


@on_ranks(3)
def test_it_predicts_by_generating_and_can_train_afterwards(tmp_path):
    def run(kind, **own):
        sizes = {"d_model": 16, "d_ff": 23, "d_kv": 8, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
        config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, eos_token_id=5, **sizes)
        args = arguments(tmp_path, transformers.Seq2SeqTrainingArguments, predict_with_generate=True, max_steps=2)
        args.generation_max_length = 6
        trainer = kind(None, args, padded, sequences(12), model_init=lambda: model(config), **own)
        before = trainer.predict(sequences(7, seed=1))
        trainer.train()
        return outcome(trainer) | {"tokens": before.predictions, "before": before.metrics["test_loss"]}

    def model(config):
        return transformers.T5ForConditionalGeneration(config)

    with launched():
        assert_alike(run(Seq2SeqTrainer, zcompile=EAGER), run(transformers.Seq2SeqTrainer))


AUTO = {
    **dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto"),
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"),
    },
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto"},
    "compile": {"deepcompile": False},
}


@on_ranks(2)
def test_a_deepspeed_config_takes_its_auto_values_from_the_arguments(tmp_path):
    path = tmp_path / f"{dist.get_rank()}.json"
    path.write_text(json.dumps(AUTO))
    with launched():
        actual = outcome(trained(tmp_path, path, warmup_steps=2, max_steps=5, adam_beta2=0.9))
        rates = [0, 0.01, 0.01, 0.02 / 3, 0.01 / 3]
        stock = build(tmp_path, False, max_steps=5)
        stock.optimizer = torch.optim.AdamW(stock.model.parameters(), 1, (0.9, 0.9), 1e-3, weight_decay=0.1)
        stock.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(stock.optimizer, lambda step: [0, *rates][step])
        stock.train()
        assert_alike(actual, outcome(stock))
        replicas = build(tmp_path, AUTO | {"zero_optimization": {"stage": 3, "mics_shard_size": 1}}).model
        assert replicas.lm_head.weight.to_local().shape == replicas.lm_head.weight.shape
        with pytest.raises(ConfigError, match=r"gradient_clipping is 2\.0, but max_grad_norm is 0\.5"):
            build(tmp_path, AUTO | {"gradient_clipping": 2})


@pytest.mark.oldest
@on_ranks(2)
def test_the_arguments_deepspeed_and_fsdp_settings_are_taken(tmp_path):
    def options(own=None, **settings):
        trainer = Trainer(llama(), arguments(tmp_path, **settings), zcompile=own)
        return weight_of(trainer.model.lm_head.weight).model.options

    with launched():
        stage_2 = {"zero_optimization": {"stage": 2}, "gradient_clipping": "auto", "train_batch_size": "auto"}
        taken = options({"timeout": 99}, deepspeed=stage_2)
        assert (taken.stage, taken.timeout) == (2, 99)
        assert options(deepspeed=json.dumps(stage_2)).stage == 2
        assert options(fsdp="shard_grad_op auto_wrap").stage == 2
        taken = options(fsdp=True, fsdp_config={"fsdp_reshard_after_forward": False, "activation_checkpointing": True})
        assert (taken.stage, taken.activations) == (2, "recompute")
        assert options(fsdp="full_shard offload").offload == "parameters"
        assert options().stage == 3
        with pytest.raises(ConfigError, match="no strategy 'ful_shard'"):
            options(fsdp="ful_shard")
        with pytest.raises(ValueError, match="cannot be a config too"):
            options(stage_2, deepspeed=stage_2)
        with pytest.raises(ConfigError, match="Trainer would ignore them"):
            transformers.Trainer(llama(), arguments(tmp_path, deepspeed=stage_2))


@on_ranks(2)
def test_what_cannot_work_points_to_the_fix(tmp_path):
    with launched():
        stock = transformers.Trainer(zcompile.shard(llama()), arguments(tmp_path), padded, sequences(8))
        with pytest.raises(ShardingError, match=r"cannot be inside DistributedDataParallel.*transformers\.Trainer"):
            stock.train()
        with pytest.raises(ShardingError, match="cannot be inside DistributedDataParallel"):
            torch.compile(torch.nn.parallel.DistributedDataParallel(Stack()), backend="zero3")
        with pytest.raises(ValueError, match="Did you mean 'memory_budget'"):
            build(tmp_path, {"memory_budgets": "min"})
        with pytest.raises(TypeError, match="options or a DeepSpeed config, not bool"):
            build(tmp_path, True)
        with pytest.raises(ValueError, match="with stage=3, offload=None, so stage=2, offload='optimizer'"):
            Trainer(stock.model, arguments(tmp_path), zcompile={"stage": 2, "offload": "optimizer"})
        (tmp_path / "checkpoint-2/global_step2").mkdir(parents=True, exist_ok=True)
        with pytest.raises(ShardingError, match="DeepSpeed or FSDP may have written it"):
            trained(tmp_path, resume=str(tmp_path / "checkpoint-2"))
        assert build(tmp_path, torch_compile_backend="zero3").evaluate()["eval_loss"] > 0


@on_ranks(2)
def test_the_stock_trainer_refuses_to_resume_our_checkpoint(tmp_path):
    with launched():
        trained(tmp_path, max_steps=2, save_strategy="steps", save_steps=2)
        with pytest.raises(RuntimeError, match=r"zcompile wrote this checkpoint.*TrainerMixin"):
            trained(tmp_path, False, resume=True)


@on_ranks(2)
def test_a_configs_lion_takes_the_closure_that_trainers_pass(tmp_path):
    optimizer = {"type": "Lion", "params": {"lr": "auto"}}
    config = {"train_batch_size": "auto", "optimizer": optimizer, "compile": {"disable": True}}
    with launched():
        losses = outcome(trained(tmp_path, config | {"gradient_accumulation_steps": "auto"}, max_steps=8))["loss"]
    assert losses[-1] < losses[0]


@on_ranks(2)
def test_a_save_that_fails_leaves_an_earlier_checkpoint_of_the_same_step(tmp_path):
    saving = {"max_steps": 2, "save_strategy": "steps", "save_steps": 2}
    with launched():
        expected = zcompile.full_state_dict(trained(tmp_path, **saving).model)
        dist.barrier()
        with mock.patch.object(Trainer, "_save_optimizer_and_scheduler", side_effect=OSError), pytest.raises(OSError):
            trained(tmp_path, seed=1, **saving)
    dist.barrier()
    zcompile.load_checkpoint(
        tmp_path / "checkpoint-2/zcompile", model := llama(num_hidden_layers=1, tie_word_embeddings=True)
    )
    assert_alike(dict(model.state_dict()), expected, 0)
