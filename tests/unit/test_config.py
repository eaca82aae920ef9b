"""Reading and judging DeepSpeed configs."""

import dataclasses
import json
import math
import re
from pathlib import Path

import pytest
import torch
from support.models import Stack

from zcompile.cli import main
from zcompile.deepspeed import optimizers, schedules
from zcompile.deepspeed.keys import KEYS
from zcompile.deepspeed.reading import read_config
from zcompile.deepspeed.review import Review
from zcompile.deepspeed.scaling import LossScale
from zcompile.deepspeed.settings import Settings
from zcompile.errors import ConfigError
from zcompile.options import Options

BASE = {"train_micro_batch_size_per_gpu": 2}


def nested(key, value):
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def settings(model=None, **config):
    return Settings(BASE | config, model or Stack(), {})


@pytest.mark.parametrize(
    ("key", "value", "verdict", "note"),
    [
        ("zero_optimization.offload_param.device", "none", "ignored", "off"),
        ("zero_optimization.offload_param.device", "cpu", "honoured", ""),
        ("zero_optimization.offload_param.device", "nvme", "refused", "NVMe"),
        ("zero_optimization.stage3_max_live_parameters", "1e9", "hint", "memory_budget"),
        ("zero_optimization.max_live_parameters", 0, "hint", "'min'"),
        ("zero_optimization.reduce_bucket_size", 5e8, "ignored", "planner"),
        ("zero_optimization.reduce_bucket_size", "auto", "later", ""),
        ("zero_optimization.reduce_bucket_size", "lots", "refused", "whole number"),
        ("zero_optimization.stage", 4, "refused", "0 to 3"),
        ("zero_optimization.stgae", 3, "refused", "Did you mean 'stage'"),
        ("zero_optimization.zenflow", {}, "refused", "updated"),
        ("zero_optimization", 3, "refused", "an object"),
        ("zero_optimisation", {"stage": 3}, "refused", "Did you mean 'zero_optimization'"),
        ("gradient_cliping", 1, "refused", "Did you mean 'gradient_clipping'"),
        ("gradient_clipping", -1, "refused", "0 or more"),
        ("gradient_clipping", float("nan"), "refused", "0 or more"),
        ("gradient_accumulation_steps", 1.5, "refused", "whole number"),
        ("gradient_accumulation_steps", True, "refused", "whole number"),
        ("gradient_allreduce_op", "sum", "refused", "averaged"),
        ("stage", 3, "ignored", "Did you mean 'zero_optimization.stage'"),
        ("_comment", "text", "ignored", "comment"),
        ("bfloat16.enabled", "true", "honoured", ""),
        ("bf16.enabled", "maybe", "refused", "true or false"),
        ("amp", {"enabled": False}, "ignored", "off"),
        ("data_efficiency", {"data_routing": {"enabled": True}}, "refused", "changes training"),
        ("tensor_parallel", {"autotp_size": 1}, "ignored", "off"),
        ("tensor_parallel", {"autotp_size": 2}, "refused", "not split"),
        ("compile.passes", ["autotp"], "refused", "split"),
        ("optimizer.remarks", "checked", "ignored", "does not read"),
        ("optimizer.parms", {"lr": 1}, "refused", "Did you mean 'params'"),
        ("optimizer.type", "Lamb", "refused", "Pass your own"),
        ("optimizer.type", "Adamm", "refused", "Did you mean 'Adam'"),
        ("scheduler.type", "WarmUpLR", "refused", "Did you mean 'WarmupLR'"),
        ("zcompile.memory_budget", "2GiB", "honoured", ""),
        ("zcompile.memory_buget", "min", "refused", "Did you mean 'memory_budget'"),
    ],
    ids=str,
)
def test_a_key_is_judged_by_its_value(key, value, verdict, note):
    (finding,) = [finding for finding in Review(BASE | nested(key, value)).findings if finding.key == key]
    assert finding.verdict == verdict and note in finding.note


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"train_micro_batch_size_per_gpu": None}, "train_micro_batch_size_per_gpu"),
        ({"train_batch_size": 7}, "train_batch_size"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "fp16.enabled"),
        ({"bf16": {"enabled": True, "bf16_master_weights_and_grads": True}}, "bf16.bf16_optimizer_states"),
        ({"optimizer": {"type": "Adam", "params": {"max_grad_norm": 1}}}, "optimizer.params.max_grad_norm"),
        ({"optimizer": {"type": "Adam", "params": {"bias_correction": False}}}, "optimizer.params"),
        ({"optimizer": {"type": "SGD", "params": {"lr": -1}}}, "optimizer.params"),
        ({"optimizer": {"type": "RAdam", "params": {"betas": [0.9]}}}, "optimizer.params"),
        ({"optimizer": {"type": "Adam", "params": {"lr": "auto", "eps": "banana"}}}, "optimizer.params"),
        ({"scheduler": {"type": "StepLR", "params": {"step_size": 0}}}, "scheduler.params"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": [1] * 60_000}}}, "scheduler.params"),
        ({"data_types": {"keep_in_fp32_modules": ["("]}}, "data_types.keep_in_fp32_modules"),
        ({"zcompile": {"timeout": 10**400, "stage": "2", "_note": 1}, "zero_optimization": False}, "zcompile.timeout"),
        ({"scheduler": {"type": "WarmupDecayLR"}}, "scheduler.params.total_num_steps"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_type": "cosine"}}}, "scheduler.params"),
        (
            {"zero_optimization": {"max_reuse_distance": 0, "stage3_max_reuse_distance": 1}},
            "zero_optimization.stage3_max_reuse_distance",
        ),
    ],
)
def test_a_refusal_names_the_key_at_fault(config, key):
    assert [finding.key for finding in Review(BASE | config).refusals] == [key]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": [1}', "not valid JSON or Hjson.*line 1"),
        ('{"a": 1\n/* cut', "not valid JSON or Hjson"),
        ("[1]", "must hold a JSON object"),
        ('{"fp16": {"enabled": true, "enabled": false}}', "duplicate key 'enabled'"),
        ('{"a":' * 33 + "1" + "}" * 33, "nested more than 32"),
        ("[" * 500_000, "nested more than 32"),
        ('{"a": "' + "x" * 2**20 + '"}', "larger than 1 MiB"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused(text, message, tmp_path, capsys):
    (tmp_path / "config.json").write_text(text)
    assert main(["check", str(tmp_path / "config.json")]) == 1
    assert re.search(message, capsys.readouterr().err)


def test_a_file_is_read_as_hjson(tmp_path):
    text = """// for each rank
    train_micro_batch_size_per_gpu: 2
    steps_per_print: Infinity,
    optimizer: {"type": "Adam", params: {betas: [0.0, 0.95,],},}  # no momentum
    /* "fp16": {"enabled": true} */
    """
    (tmp_path / "config.json").write_text(text)
    review = Review(read_config(tmp_path / "config.json"))
    assert not review.refusals and review.values["optimizer.params.betas"] == [0, 0.95]


def test_null_switches_off_what_is_on_by_default():
    optimizer = {"type": "Adam", "params": {"adam_w_mode": None, "lr": None}}
    values = settings(gradient_clipping=None, optimizer=optimizer, bf16=None).get
    assert (values("gradient_clipping", 1), values("optimizer.params.adam_w_mode")) == (0, False)
    assert values("optimizer.params.lr") is None


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(Options)])
def test_a_bad_value_names_its_option(name):
    for value in (torch.ones(2), {"a": 1}, [[1]], 1j, b"x", -(10**400), float("nan")):
        with pytest.raises(ValueError, match=f"^{name}"):
            Options.parse({name: value})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_check_prints_each_verdict(encoding, tmp_path, capsys):
    path, config = tmp_path / "config.json", {"_note": "café", "train_batch_size": "auto", "gradient_clipping": "5e-1"}
    path.write_text(json.dumps(config, indent=1, ensure_ascii=False), encoding, newline="\r\n")
    assert read_config(path) == config and main(["check", str(path)]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[:3]] == ["ignored", "later", "honoured"]
    path.write_text(json.dumps(config | {"tensor_parallel": {"autotp_size": 2}}))
    assert main(["check", str(path)]) == 1
    assert "It cannot run, because of tensor_parallel." in capsys.readouterr().out


def test_batch_sizes_follow_from_each_other():
    def sizes(total, micro, steps):
        given = {
            "train_batch_size": total,
            "train_micro_batch_size_per_gpu": micro,
            "gradient_accumulation_steps": steps,
        }
        return settings(**given).batch_sizes(3)

    assert sizes(24, 2, 4) == sizes("auto", 2, 4) == sizes(24, "auto", "4") == sizes(24, 2, None) == (24, 2, 4)
    assert sizes(6, None, None) == sizes("auto", 2, "auto") == (6, 2, 1)
    for wrong in ((8, 2, 4), (4, 2, None), (2, None, None)):
        with pytest.raises(ConfigError, match="cannot hold on 3 ranks"):
            sizes(*wrong)
    with pytest.raises(ConfigError, match="Set train_micro_batch_size_per_gpu"):
        sizes("auto", "auto", 2)


def test_auto_is_worked_out_or_asked_for():
    optimizer = {"type": "AdamW", "params": {"lr": "auto", "betas": "auto"}}
    with pytest.raises(ConfigError, match=r"Set optimizer\.params\.lr\."):
        settings(optimizer=optimizer)
    scheduler = {"type": "WarmupLR", "params": {"warmup_max_lr": "3e-4", "warmup_num_steps": 5}}
    auto = {"enabled": "auto"}
    found = settings(Stack().bfloat16(), optimizer=optimizer, scheduler=scheduler, bf16=auto, fp16=auto)
    assert found.under("optimizer.params.") == {"lr": 3e-4} and found.precision == torch.bfloat16
    assert 'optimizer.params.betas was "auto", and is left to its default' in found.notes
    assert settings(bf16=auto, fp16=auto).precision is None


def test_keys_become_options():
    zero = {
        "stage": 2,
        "offload_optimizer": {"device": "cpu"},
        "stage3_max_reuse_distance": 0,
        "leaf_module": {"name_suffixes": "s.1", "classes": ["not.Here"]},
        "leaf_module_names": ["layers.2"],
    }
    more = {"communication_data_type": "fp32", "data_types": {"keep_in_fp32_modules": ["layers.0"]}}
    found = settings(zero_optimization=zero, bf16={"enabled": True}, zcompile={"stage": 3}, **more)
    assert found.options(Stack()) == {
        "stage": 3,
        "memory_budget": "min",
        "offload": "optimizer",
        "param_dtype": torch.bfloat16,
        "reduce_dtype": "fp32",
        "leaf_modules": ["layers.1", "layers.2"],
        "fp32_modules": ["layers.0"],
        "broadcast_buffers": False,
    }
    assert found.notes == ["the leaf module 'not.Here' matches nothing"]


@pytest.mark.parametrize(
    ("name", "arguments", "kind", "decay"),
    [
        ("Adam", {}, "AdamW", 0),
        ("adamw", {"adam_w_mode": False}, "AdamW", 0),
        ("Adam", {"adam_w_mode": False}, "Adam", 0),
        ("Adam", {"torch_adam": True}, "AdamW", 0.01),
        ("SGD", {"weight_decay": 0.5}, "SGD", 0.5),
    ],
)
def test_optimizers_have_deepspeeds_defaults(name, arguments, kind, decay):
    optimizer = optimizers.build(name, arguments, [torch.zeros(1)])
    assert (type(optimizer).__name__, optimizer.defaults["weight_decay"]) == (kind, decay)


def test_lion():
    param = torch.tensor([1.0, 1.0])
    lion = optimizers.build("Lion", {"lr": 0.1, "betas": [0.5, 0.5], "weight_decay": 1}, [param])
    for grad in ([4.0, -4.0], [-1.0, 3.0]):
        param.grad = torch.tensor(grad)
        lion.step()
    assert param.tolist() == pytest.approx([0.62, 0.8])


@pytest.mark.parametrize(
    ("name", "arguments", "rates"),
    [
        ("WarmupLR", {"warmup_num_steps": 4}, [0, 0, 0.5, math.log(3, 4), 1, 1]),
        (
            "WarmupDecayLR",
            {"warmup_num_steps": 2, "warmup_max_lr": 2, "total_num_steps": 4, "warmup_type": "linear"},
            [0, 0, 1, 2, 1, 0, 0],
        ),
        (
            "WarmupCosineLR",
            {"warmup_num_steps": 2, "total_num_steps": 4, "cos_min_ratio": 0.2},
            [0, 0, 1, 0.6, 0.2, 0.2],
        ),
        ("LRRangeTest", {"lr_range_test_min_lr": 1, "lr_range_test_step_size": 2}, [1, 1.5, 2]),
        (
            "OneCycle",
            {
                "cycle_min_lr": 1,
                "cycle_max_lr": 3,
                "cycle_first_step_size": 2,
                "decay_step_size": 1,
                "decay_lr_rate": 1,
            },
            [1, 2, 3, 2, 1, 1 / 2, 1 / 3],
        ),
        ("StepLR", {"step_size": 2.0, "gamma": 0.5}, [1, 1, 0.5]),
    ],
)
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_schedules(name, arguments, rates):
    schedule, found = schedules.build(name, arguments, torch.optim.Adam([torch.zeros(1)], lr=1)), []
    for _ in rates:
        found += schedule.get_last_lr()
        schedule.step()
    assert found == pytest.approx(rates)


def test_the_loss_scale_halves_after_its_hysteresis_and_doubles_after_its_window():
    scale, seen = LossScale.from_section({"initial_scale_power": 2, "loss_scale_window": 2}), []
    for overflow in (1, 1, 1, 0, 0, 0, 1, 1):
        scale.update(overflow)
        seen.append(scale.scale)
    assert seen == [4, 2, 1, 1, 1, 2, 2, 1]
    with pytest.raises(FloatingPointError, match="min_loss_scale"):
        scale.update(True)


def test_the_migration_page_names_every_key():
    def names(rules):
        return {name for key, rule in rules.items() for name in (key, *(names(rule) if isinstance(rule, dict) else ()))}

    page = (Path(__file__).parents[2] / "docs" / "deepspeed.md").read_text()
    assert names(KEYS) - set(re.findall(r"\w+", page)) == set()
