"""What users are shown: `explain`, `comm_log`, the profiler, and `zcompile plan`."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import pytest
import torch
import torch.distributed as dist
from support.models import Custom, Stack
from support.published import expert_model
from support.ranks import on_ranks
from support.reference import Trial, count, patient
from torch.profiler import profile

import zcompile
from zcompile.cli import main
from zcompile.comm import choice, transport
from zcompile.sizes import parse_bytes


@on_ranks(2)
def test_one_rank_explains_buckets_breaks_and_costs():
    def body(net, x):
        x = net.layers[0](x)
        torch._dynamo.graph_break()
        return net.layers[2](net.layers[1](x))

    trial, model = Trial("aot_eager", memory_budget="1MiB"), Custom(body)
    run = trial.prepare(model)
    with pytest.raises(RuntimeError, match="has not run yet"):
        zcompile.explain(run)
    trial.train(model, lambda _: trial.loss(run))
    if dist.get_rank() == 1:
        with tempfile.TemporaryDirectory() as folder:
            explanation = zcompile.explain(run, picture=f"{folder}/plan.svg")
            assert [path.name for path in Path(folder).iterdir()] == ["plan.svg"]
            assert len(ElementTree.parse(f"{folder}/plan.svg").findall("{*}rect")) > 8
        lines = str(explanation).splitlines()
        assert "Graphs: 2. Graph breaks: 1." in lines
        assert any("graph break" in line and "test_explain.py" in line for line in lines)
        assert sorted(line.split()[0] for line in lines if "  layers." in line) == ["gather"] * 2 + ["reduce"] * 2
        assert 0 < explanation.exposed_seconds < explanation.step_seconds and 0 < explanation.peak_bytes < 2**20
    with pytest.raises(ValueError, match=r"must end in \.svg"):
        zcompile.explain(run, picture="plan.png")


@on_ranks(2)
def test_collectives_are_counted_and_named_in_the_profiler():
    model = Trial("eager").prepare(Stack(1))
    zcompile.comm_log.reset()
    with patient(), profile() as profiler:
        model(torch.ones(11)).sum().backward()
    assert count("allgather", "bytes") == count("reduce_scatter", "bytes") == 12 * 11 * 4
    assert count("allgather") == 1 and count("allgather", "seconds") > 0
    assert {"zcompile allgather", "zcompile reduce_scatter"} <= {event.name for event in profiler.events()}


@on_ranks(2)
@pytest.mark.parametrize("carrier", ["pairwise", "native"])
def test_no_work_of_gloo_is_recorded_by_the_profiler(carrier):
    """A reduction outlives the backward pass, and its record would end in the freed memory of a stopped profiler."""
    native = mock.patch.object(choice, "transport_for", lambda group, *_: transport.NativeTransport(group))
    with native if carrier == "native" else contextlib.nullcontext():
        model = Trial("eager").prepare(Stack(1))
    with patient(), profile() as profiler:
        model(torch.ones(11)).sum().backward()
        torch.ones(1).cos()
    recorded = {event.name for event in profiler.events()}
    assert "aten::cos" in recorded and not any(name.startswith("gloo") for name in recorded)
    assert model.layers[0].bias.grad.full_tensor().any()


@pytest.fixture
def config(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 32000, **sizes}))
    return str(tmp_path)


@pytest.mark.rotated(4)
@pytest.mark.sampled(2)
@pytest.mark.parametrize(("ranks", "status", "verdict"), [(512, 0, "predicted to fit"), (2, 1, "NOT to fit")])
def test_plan_says_whether_a_7b_model_fits(config, ranks, status, verdict):
    command = [sys.executable, "-m", "zcompile.cli", "plan", config, f"--ranks={ranks}", "--memory=40GiB"]
    done = subprocess.run([*command, "--checkpointing"], capture_output=True, text=True)
    assert (done.returncode, verdict in done.stdout) == (status, True), done.stderr
    assert "predictions, not measurements" in done.stdout
    state = 6.74e9 * 16 / ranks / 2**30  # weights, gradients and two moments
    assert state < float(done.stdout.split()[-2]) < 1.3 * state + 5


def _planned(folder, *flags):
    done = subprocess.run(
        [sys.executable, "-m", "zcompile.cli", "plan", folder, *flags], capture_output=True, text=True
    )
    rows = re.findall(r"^  ([A-Z][a-z ]+?) +([\d.]+ \w+) +([\d.]+ \w+)$", done.stdout, re.MULTILINE)
    assert rows, done.stderr
    return done, {name: parse_bytes(least) or 0 for name, _, least in rows}


@pytest.mark.exhaustive
def test_plan_names_options_and_a_length_that_do_fit(config):
    job = ["--ranks=8", "--memory=40GiB"]
    done, _ = _planned(config, *job, "--length=400000")
    flags = re.search("cheapest options that fit are: (.*)", done.stdout)[1].split()
    assert done.returncode == 1 and "--sequence-parallel" in flags and "--offload" not in flags
    done, _ = _planned(config, *job, "--length=400000", *flags)
    longest = int(re.search(r"about ([\d,]+) tokens", done.stdout)[1].replace(",", ""))
    assert done.returncode == 0 and longest >= 400000
    assert _planned(config, *job, f"--length={longest * 103 // 100}", *flags)[0].returncode == 1


@pytest.mark.exhaustive
def test_plan_counts_adapters_a_reference_a_vision_tower_and_replicas(tmp_path):
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    parts = {"text_config": transformers.LlamaConfig(**sizes), "vision_config": transformers.CLIPVisionConfig(**sizes)}
    (config := transformers.LlavaConfig(**parts)).save_pretrained(tmp_path)
    with torch.device("meta"):
        frozen = sum(param.numel() for param in transformers.LlavaForConditionalGeneration(config).parameters())
    flags = "--lora=4 --lora-targets=up_proj --reference --replicas=2 --sequence-parallel=2 --tile-tokens=64"
    done, parts = _planned(tmp_path, "--ranks=4", "--memory=1GiB", "--activations=auto", *flags.split())
    adapters = 2 * 4 * (256 + 512)
    assert done.returncode == 0 and parts.pop("All") == pytest.approx(sum(parts.values()), 0.01)
    assert parts["Weights"] == pytest.approx((2 * 2 * frozen + 4 * adapters) / 2, 0.01)
    assert parts["Optimizer state"] == 8 * adapters / 2


@pytest.mark.exhaustive
def test_plan_counts_4_bit_weights_and_8_bit_state(tmp_path):
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    transformers.LlamaConfig(vocab_size=64, **sizes).save_pretrained(tmp_path)
    flags = "--ranks=2 --memory=1GiB --lora=16 --lora-targets=up_proj --quantize=4bit --optimizer=adamw-8bit"
    parts = _planned(tmp_path, *flags.split())[1]
    linear, adapters = 2 * (4 * 256 * 256 + 3 * 256 * 512), 2 * 16 * (256 + 512)
    assert parts["Weights"] == pytest.approx((linear * (1 / 2 + 4 / 64) + 2 * 133 * 256 + 4 * adapters) / 2, 0.01)
    assert parts["Optimizer state"] == pytest.approx(2 * (1 + 4 / 256) * adapters / 2, 0.01)


@pytest.mark.rotated(3)
@pytest.mark.sampled(2)
@pytest.mark.parametrize("mode", ["gather", "exchange"])
def test_plan_compares_both_ways_to_run_experts(mode, tmp_path):
    expert_model("qwen3_moe", 64, hidden_size=256, moe_intermediate_size=512).config.save_pretrained(tmp_path)
    flags = ["--ranks=8", "--memory=1GiB", "--length=64", "--bandwidth=1GB", f"--experts={mode}"]
    printed = _planned(tmp_path, *flags)[0].stdout
    assert f'experts="{mode}" (in use)' in printed and "Experts, at 64 tokens a rank" in printed
    assert re.search(
        r'experts="exchange".* 640.0 KiB .*\nChoose experts="exchange". Exchanging .* below about', printed
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--memory=lots"], "not a size"),
        (["--ranks=0"], "not a positive"),
        (["--picture=plan.png"], "not an .svg"),
        (["--sequence-parallel=3"], "does not divide the 2 ranks"),
        (["--lora-targets=q_proj"], "needs --lora"),
        (["--quantize=4bit"], "needs --lora"),
        ([], "cannot read a model's config"),
    ],
)
def test_plan_refuses_bad_input(arguments, message, tmp_path, capsys):
    (tmp_path / "config.json").write_text("{not json")
    with pytest.raises(SystemExit, match="2"):
        main(["plan", str(tmp_path), "--ranks=2", "--memory=1GiB", *arguments])
    assert message in capsys.readouterr().err
