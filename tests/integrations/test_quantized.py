"""Quantized weights, with the real bitsandbytes and torchao, against their unsharded selves."""

import copy
import io
from unittest import mock

import bitsandbytes as bnb
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from datasets import Dataset
from support.memory import peak_bytes
from support.models import Blocks
from support.quantized import Adapted, bits, save_base, stock_4bit
from support.ranks import on_ranks, run_on
from support.reference import Trial, both_paths, count, matches_unsharded, patient
from support.trainers import EAGER, arguments, assert_alike, launched, outcome, padded, sequences, texts, tokenizer
from torch import nn

import zcompile
from zcompile import cli
from zcompile.errors import CheckpointError, ShardingError
from zcompile.integrations.transformers import TrainerMixin

WIDTH = 128


class Nf4Linear(nn.Linear):
    def forward(self, x):
        from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4

        return linear_nf4(x, self.weight)


def layer(kind):
    if kind == "torchao int8":
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        quantize_(frozen := nn.Linear(WIDTH, WIDTH), Int8WeightOnlyConfig(version=2))
        del frozen.extra_repr  # no layer that has torchao's can be pickled
    elif kind == "torchao nf4":
        from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

        frozen = Nf4Linear(WIDTH, WIDTH, bias=False)
        frozen.weight = nn.Parameter(to_nf4(frozen.weight.detach()), requires_grad=False)
    else:
        storage = torch.bfloat16 if "bfloat16" in kind else torch.uint8
        frozen = bnb.nn.Linear4bit(WIDTH, WIDTH, True, torch.float32, "double" in kind, "nf4", storage).to("cpu")
    return Adapted(frozen, WIDTH)


def stack(kind, depth=3):
    model = Blocks(0)
    model.blocks.extend(layer(kind) for _ in range(depth))
    return model


KINDS = ["4-bit", "4-bit double bfloat16", "torchao nf4", "torchao int8"]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("kind", KINDS)
@both_paths
@on_ranks(3)
def test_packed_bytes_are_sharded_and_gathered(path, kind):
    def script(trial):
        torch.manual_seed(trial.rank * (trial.path != "whole"))  # all start from the first rank's, scales too
        model = stack(kind)
        run = model if trial.path == "whole" else trial.prepare(model)
        scales = [block.scale for block in model.blocks]
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            zcompile.comm_log.reset()
            optimizer.zero_grad()
            run(trial.inputs(5, WIDTH)).square().mean().backward()
            trial.sync(nn.ParameterList(scales))
            optimizer.step()
        for scale in scales:
            trial.see(scale), trial.see(scale.grad)
        if trial.path != "whole":
            per_element = count("allgather", "bytes") / (2 * 3 * WIDTH**2)
            assert 0.25 < per_element < (1.15 if "int8" in kind else 0.65)
            assert ("Graphs: 1." in str(zcompile.explain(model, None))) == (path != "eager")

    matches_unsharded(script, path, lockstep=True)


@pytest.mark.rotated(3)
@pytest.mark.parametrize("kind", KINDS[1:3])
@pytest.mark.parametrize("path", ["eager", "aot_eager"])
@on_ranks(2)
def test_no_decoded_weight_is_saved_for_backward(path, kind):
    def prepare():
        run = Trial(path).prepare(stack(kind, 40))
        step(run)
        return run

    def step(run):
        with patient():
            run(torch.ones(1, WIDTH)).sum().backward()

    assert peak_bytes(prepare, step)[0] < 0.75 * 40 * WIDTH**2 * 4


def _save(folder, kind):
    model, x = zcompile.shard(stack(kind)), torch.ones(WIDTH)[None]
    zcompile.save_checkpoint(folder, model)
    stream, expected = io.BytesIO(), model(x)
    torch.save(model, stream)
    stream.seek(0)
    plain = stack(kind)
    if "torchao" in kind:
        plain.load_state_dict(zcompile.full_state_dict(model), assign=True)
    pickled = torch.load(stream, weights_only=False)
    for other in (copy.deepcopy(model), model.to("cpu").float(), pickled, *[plain] * ("torchao" in kind)):
        assert torch.equal(other(x), expected)
    assert not any(hasattr(param, "to_local") for param in pickled.parameters())
    if not dist.get_rank():
        torch.save(expected, folder / "expected.pt")


def _load(folder, kind):
    torch.manual_seed(5)
    model = zcompile.shard(stack(kind))
    zcompile.load_checkpoint(folder, model)
    assert torch.equal(model(torch.ones(WIDTH)[None]), torch.load(folder / "expected.pt"))


@pytest.mark.parametrize("kind", KINDS[1:])
def test_copies_pickles_and_checkpoints_carry_the_scales(kind, tmp_path, capsys):
    run_on(2, _save, folder=tmp_path, kind=kind)
    run_on(3, _load, folder=tmp_path, kind=kind)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["export", str(tmp_path), str(tmp_path / "out"), "--dtype=bfloat16"])
    assert "cannot be exported in another dtype" in capsys.readouterr().err


@pytest.mark.rotated(2)
@pytest.mark.parametrize("settings", [{"double": True}, {"double": False, "storage": torch.float32}], ids=str)
@on_ranks(3)
def test_loading_merging_and_exporting_match_transformers(settings, tmp_path):
    def merged(base):
        torch.manual_seed(0)
        base = peft.prepare_model_for_kbit_training(base, use_gradient_checkpointing=False)
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, use_dora=settings["double"])
        model = peft.get_peft_model(base, config)
        weight = base.model.layers[0].mlp.up_proj.base_layer.weight
        assert isinstance(weight, bnb.nn.Params4bit) and type(weight).__name__ == "Params4bit"
        found = {"counts": torch.tensor(model.get_nb_trainable_parameters()), "adapted": model(tokens).logits}
        with pytest.warns(UserWarning, match="Merge lora module to 4-bit"):
            model = model.merge_and_unload()
        return model, found | {"merged": model(tokens).logits}

    save_base(tmp_path / "base")
    tokens, expected = torch.arange(7)[None], stock_4bit(tmp_path / "base", **settings)
    model = zcompile.from_pretrained(tmp_path / "base", quantization_config=bits(**settings))
    torch.testing.assert_close(zcompile.full_state_dict(model), expected.state_dict(), rtol=0, atol=0, equal_nan=True)
    scales = model.model.layers[0].mlp.up_proj.weight.quant_state.absmax
    assert scales.to_local().numel() <= -(-scales.numel() // 3)
    with patient():
        (model, found), (_, wanted) = merged(model), merged(expected)
    assert_alike(found, wanted)
    zcompile.export(model, tmp_path / "merged")
    for again in (stock_4bit(tmp_path / "merged"), zcompile.from_pretrained(tmp_path / "merged")):
        assert_alike(again(tokens).logits, wanted["merged"])
    with pytest.raises(CheckpointError, match="cannot be exported in another dtype"):
        zcompile.export(model, tmp_path / "narrow", dtype="bfloat16")


@on_ranks(3)
def test_layers_that_get_their_4bit_weights_after_sharding_load_scales_and_never_repack(tmp_path):
    save_base(tmp_path / "base")
    save_base(tmp_path / "other", initializer_range=0.1)
    tokens, other = torch.arange(7)[None], stock_4bit(tmp_path / "other", double=True)
    with mock.patch.object(bnb.nn.modules, "has_avx512bf16", lambda: True):  # as on the CPUs where it repacks
        model = zcompile.from_pretrained(tmp_path / "base", quantization_config=bits())
    model.load_state_dict(other.state_dict())
    with patient(), torch.no_grad():
        assert_alike(model.eval()(tokens).logits, other(tokens).logits)


def qlora(folder, stock, options, resume=None, **changes):
    if options is None:
        base, kind, own = stock_4bit(folder / "base", double=True), stock, {}
    else:
        base = zcompile.from_pretrained(folder / "base", quantization_config=bits(), transport="collective")
        kind, own = type("Sharded", (TrainerMixin, stock), {}), {"zcompile": options}
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=96, lora_alpha=96, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
    if stock is transformers.Trainer:
        model, config = peft.get_peft_model(base, lora), transformers.TrainingArguments
        own |= {"data_collator": padded, "train_dataset": sequences(48)}
    else:
        model, config = base, trl.SFTConfig if stock is trl.SFTTrainer else trl.DPOConfig
        columns = ["text"] if stock is trl.SFTTrainer else ["prompt", "chosen", "rejected"]
        data = Dataset.from_dict({name: texts(24, seed) for seed, name in enumerate(columns)})
        own |= {"train_dataset": data, "processing_class": tokenizer(), "peft_config": lora}
    trainer = kind(model=model, args=arguments(folder / "run", config, optim="adamw_8bit", **changes), **own)
    trainer.train(resume)
    return outcome(trainer)


@pytest.mark.rotated(4)
@pytest.mark.parametrize("compiler", [None, pytest.param("aot_eager", marks=pytest.mark.exhaustive)])
@on_ranks(2, 3)
def test_qlora_with_8bit_adam_matches_the_stock_trainer(compiler, tmp_path):
    save_base(tmp_path / "base")
    with launched():
        expected = qlora(tmp_path, transformers.Trainer, None)
        assert_alike(qlora(tmp_path, transformers.Trainer, EAGER | {"compiler": compiler}), expected, 2e-3)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["SFTTrainer", "DPOTrainer"])
@on_ranks(2)
def test_qlora_in_trls_trainers(name, tmp_path):
    save_base(tmp_path / "base")
    with launched():
        stock = getattr(trl, name)
        assert_alike(qlora(tmp_path, stock, EAGER), qlora(tmp_path, stock, None), 2e-2)


@on_ranks(1)
def test_what_cannot_be_sharded_is_named(tmp_path):
    save_base(tmp_path)
    with pytest.raises(CheckpointError, match="would be quantized by bitsandbytes"):
        zcompile.from_pretrained(tmp_path, quantization_config=transformers.BitsAndBytesConfig(load_in_8bit=True))
    with pytest.raises(ShardingError, match="weight is a 4-bit weight with no values"):
        zcompile.shard(bnb.nn.Linear4bit(64, 64, device="meta"))
    unquantized = zcompile.shard(bnb.nn.Linear4bit(64, 64))
    assert unquantized.weight.shape == (2048, 1) and unquantized(torch.ones(1, 64)).isfinite().all()
