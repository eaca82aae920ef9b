"""From Hugging Face folders, and back."""

import json
import os
from unittest import mock

import fsspec
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from support.jobs import Awkward, Job, assert_same
from support.models import VOCABULARY, gpt2, llama
from support.ranks import on_ranks

import zcompile
from zcompile.checkpoint import safetensors
from zcompile.cli import main
from zcompile.errors import CheckpointError
from zcompile.sharding.shard import shard_on
from zcompile.tensor.subclass import weight_of

TOKENS = torch.arange(3, 10)[None]
SMALL = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
EXPERTS = {
    "num_key_value_heads": 2,
    "head_dim": 8,
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
}
MODELS = {
    "llama": llama,
    "gpt2": gpt2,
    "experts": lambda: transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**SMALL, **EXPERTS)),
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(intermediate_size=9, **SMALL)),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            vocab_size=VOCABULARY, d_model=16, d_kv=4, d_ff=9, num_layers=1, num_heads=2, decoder_start_token_id=0
        )
    ),
}


def stored(model, folder, **options):
    """transformers writes on the first rank only."""
    model.save_pretrained(folder, **options)
    dist.barrier()
    return model.eval()


def logits(model):
    return model(input_ids=TOKENS, labels=TOKENS).logits


@pytest.mark.filterwarnings("error:.*(does not use|has no)")
@pytest.mark.parametrize("name", MODELS)
@on_ranks(3)
def test_loaded_trained_and_exported(name, tmp_path):
    plain = stored(MODELS[name](), tmp_path / "in", max_shard_size="8KB")
    model = zcompile.from_pretrained(tmp_path / "in")
    assert type(model) is type(plain) and not model.training
    assert len(list(model.parameters())) == len(list(plain.parameters()))
    assert_same(zcompile.full_state_dict(model), dict(plain.state_dict()))
    for each in (model, plain):
        each(input_ids=TOKENS, labels=TOKENS).loss.backward()
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    zcompile.export(torch.compile(model, backend="zero3"), tmp_path / "out")
    exported, report = type(plain).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(logits(exported), logits(plain), rtol=1e-4, atol=1e-4)


@on_ranks(2)
def test_dtypes_old_names_and_a_new_head(tmp_path):
    plain = stored(gpt2().transformer.bfloat16(), tmp_path)
    assert zcompile.from_pretrained(tmp_path).dtype == torch.bfloat16
    model = zcompile.from_pretrained(tmp_path, model_class=transformers.AutoModelForCausalLM, param_dtype="bfloat16")
    assert_same(model.lm_head.weight.full_tensor(), plain.wte.weight.float())
    with mock.patch("warnings.warn") as warn:
        model = zcompile.from_pretrained(tmp_path, model_class=transformers.GPT2ForSequenceClassification)
    assert dist.get_rank() or "has no score.weight" in str(warn.call_args_list)
    assert model(TOKENS).logits.isfinite().all()
    model.apply(model._init_weights)
    assert_same(model.transformer.wte.weight.full_tensor(), plain.wte.weight)
    with pytest.raises(CheckpointError, match="holds a complete model"):
        zcompile.export(model, tmp_path, trainable_only=True)
    wrapper = torch.nn.Sequential(model)
    wrapper.config = model.config
    assert [path.name for path in zcompile.export(wrapper, tmp_path / "wrapped").iterdir()] == ["model.safetensors"]


@on_ranks(2)
def test_two_values_for_tied_weights_are_both_kept(tmp_path):
    plain = stored(llama(), tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path, tie_word_embeddings=True)
    torch.testing.assert_close(logits(zcompile.from_pretrained(tmp_path, config=config)), logits(plain))


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        ("truncate", CheckpointError, "model.safetensors is damaged"),
        ("remove", OSError, "no file named model.safetensors"),
        ("reshape", CheckpointError, r"lm_head.weight has shape \[3\] in the files"),
    ],
)
@on_ranks(2)
def test_bad_files_are_refused(spoil, error, message, tmp_path):
    stored(llama(), tmp_path)
    path = tmp_path / "model.safetensors"
    spoilers = {
        "truncate": lambda: os.truncate(path, path.stat().st_size - 1),
        "remove": path.unlink,
        "reshape": lambda: save_file({"lm_head.weight": torch.ones(3)}, path),
    }
    if dist.get_rank() == 0:
        spoilers[spoil]()
    dist.barrier()
    with pytest.raises(error, match=message):
        zcompile.from_pretrained(tmp_path)


@on_ranks(3)
def test_exports_are_cast_filtered_split_and_replace_each_other(tmp_path):
    job = Job().train(1)
    expected = zcompile.full_state_dict(job.model)
    zcompile.export(job.model, tmp_path, dtype="bfloat16", trainable_only=True)
    trainable = [key for key in expected if not key.startswith(("frozen", "norm.running", "norm.num"))]
    assert_same(load_file(tmp_path / "model.safetensors"), {key: expected[key].bfloat16() for key in trainable})
    with mock.patch.object(safetensors, "FILE_BYTES", 600):
        zcompile.export(job.model, tmp_path)
    files = set(json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"].values())
    assert len(files) > 2 and {path.name for path in tmp_path.iterdir()} == {*files, "model.safetensors.index.json"}
    loaded = {key: value for file in files for key, value in load_file(tmp_path / file).items()}
    Awkward().load_state_dict(loaded)
    if job.rank == 0:  # its buffers are the ones exported
        assert_same(loaded, expected)
    with pytest.raises(CheckpointError, match="Exporting a model failed on rank 0"):
        zcompile.export(job.model, tmp_path / "model.safetensors.index.json" / "below a file")


@on_ranks(2)
def test_the_command_exports_a_checkpoint(tmp_path):
    model = zcompile.shard(gpt2().eval())
    zcompile.save_checkpoint(tmp_path, model)
    out = tmp_path / f"out{dist.get_rank()}"
    assert main(["export", str(tmp_path), str(out), "--dtype=float16"]) == 0
    exported = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert_same(dict(exported.state_dict()), {k: v.half() for k, v in zcompile.full_state_dict(model).items()})
    with pytest.raises(SystemExit, match="2"):
        main(["export", str(out), str(out)])


@pytest.mark.oldest
@on_ranks(2)
def test_the_arguments_of_transformers_loader_apply(tmp_path):
    plain = stored(llama(), tmp_path / "inner")
    hub = {"subfolder": "inner", "token": False, "cache_dir": tmp_path, "local_files_only": True}
    model = zcompile.from_pretrained(
        tmp_path, **hub, attn_implementation="eager", dtype="auto", use_cache=False, stage=2
    )
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    torch.testing.assert_close(logits(model), logits(plain))
    assert zcompile.from_pretrained(tmp_path, **hub, torch_dtype=torch.bfloat16).dtype == torch.bfloat16
    head = transformers.AutoModelForSequenceClassification
    model, report = zcompile.from_pretrained(tmp_path, **hub, model_class=head, num_labels=5, output_loading_info=True)
    assert len(model.score.weight) == 5 and set(report["missing_keys"]) == {"score.weight"}
    wider = zcompile.from_pretrained(tmp_path, **hub, vocab_size=VOCABULARY + 1, ignore_mismatched_sizes=True)
    assert logits(wider).isfinite().all()
    with pytest.raises(ValueError, match=r"'memory_budgt'.*memory_budget"):
        zcompile.from_pretrained(tmp_path, **hub, memory_budgt="min")
    with pytest.raises(ValueError, match="leave out device_map"):
        zcompile.from_pretrained(tmp_path, **hub, device_map="auto")
    assert type(type(plain).from_pretrained(tmp_path, **hub).lm_head.weight) is torch.nn.Parameter


@pytest.mark.oldest
@on_ranks(2)
def test_a_pickled_file_and_a_url_load(tmp_path):
    plain = stored(MODELS["experts"](), tmp_path / "in", max_shard_size="8KB")
    fsspec.filesystem("memory").put(str(tmp_path / "in"), "/published", recursive=True)
    model = zcompile.from_pretrained("memory://published")
    assert_same(zcompile.full_state_dict(model), dict(plain.state_dict()))
    assert model.name_or_path == "memory://published"
    own = tmp_path / str(dist.get_rank())
    own.mkdir()
    plain.config.to_json_file(own / "config.json")
    torch.save(plain.state_dict(), own / "pytorch_model.bin")
    assert_same(zcompile.full_state_dict(zcompile.from_pretrained(own)), dict(plain.state_dict()))


OWN_CODE = """
import transformers

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class Own(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


@on_ranks(1)
def test_a_models_own_code_runs_only_if_it_is_trusted(tmp_path):
    plain = stored(llama(), tmp_path)
    (tmp_path / "own.py").write_text(OWN_CODE)
    auto = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    config = plain.config.to_dict() | {"model_type": "own", "architectures": ["Own"], "auto_map": auto}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        zcompile.from_pretrained(tmp_path)
    with mock.patch.object(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules")):
        model = zcompile.from_pretrained(tmp_path, trust_remote_code=True)
    assert type(model).__name__ == "Own"
    torch.testing.assert_close(logits(model), logits(plain))


@on_ranks(3)
def test_accelerates_name_for_the_cpu_gives_the_same_runtime_so_that_claiming_needs_no_gather():
    first = shard_on(torch.device("cpu", 0), llama(), {})
    second = zcompile.shard(llama())
    assert weight_of(first.lm_head.weight).comm is weight_of(second.lm_head.weight).comm
