"""Every way to export writes the keys that the model's library writes, and nothing outside its folder."""

import copy
import json
import resource
import signal

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers as hf
from safetensors.torch import load_file
from support.jobs import assert_same
from support.models import Stack, llama
from support.ranks import on_ranks
from test_exports import llava, mixtral
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import zcompile
from zcompile import cli
from zcompile.checkpoint import folder as folders
from zcompile.deepspeed.utils import zero_to_fp32
from zcompile.errors import CheckpointError
from zcompile.integrations.hf.saving import streaming

CONFIG = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "SGD"}, "compile": {"disable": True}}


def loaded_from_stacks(folder):
    """transformers writes such a model back in the form that it was loaded from."""
    mixtral().save_pretrained(folder / "stacks", save_original_format=False)
    return hf.AutoModelForCausalLM.from_pretrained(folder / "stacks")


def with_two_adapters(folder):
    model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"]))
    model.add_adapter("other", peft.LoraConfig(r=3, target_modules=["v_proj"], use_dora=True))
    return model


def with_another_head(folder):
    model = mixtral()
    model.lm_head = torch.nn.Sequential(model.lm_head)
    return model


def with_an_added_adapter(folder):
    model = llama()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]), "mine")
    return model


MODELS = {"head": with_another_head, "added": with_an_added_adapter}
MODELS |= {"experts": lambda _: mixtral(), "llava": llava, "stacks": loaded_from_stacks, "lora": with_two_adapters}


def weights_in(folder):
    return {str(path.relative_to(folder)): load_file(path) for path in folder.rglob("*.safetensors")}


def stock(kind, tmp_path):
    (own := tmp_path / str(dist.get_rank())).mkdir()
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hf.PreTrainedModel, "should_save_on_this_rank", bool, raising=False)
        model = MODELS[kind](own)
        copy.deepcopy(model).save_pretrained(own / "stock")
    return model, own, weights_in(own / "stock")


def rewrite_index(checkpoint, change):
    index = json.loads((checkpoint / folders.INDEX).read_text())
    (checkpoint / folders.INDEX).write_text(json.dumps(change(index)))
    files = {path.name: folders.describe(path) for path in checkpoint.iterdir() if path.name != folders.MANIFEST}
    manifest = {"format": 1, "files": files}
    (checkpoint / folders.MANIFEST).write_text(json.dumps(manifest | {"sha256": folders.seal(manifest)}))


@pytest.mark.rotated(3)
@pytest.mark.parametrize("kind", MODELS)
@on_ranks(3)
def test_the_command_and_the_engine(kind, tmp_path):
    model, own, expected = stock(kind, tmp_path)
    engine = zcompile.initialize(model=model, config=CONFIG)[0]
    engine.save_checkpoint(tmp_path / "run")
    engine.save_16bit_model(tmp_path / "engine")
    engine.save_16bit_model(tmp_path / "engine", "weights")
    cli.main(["export", str(tmp_path / "run"), str(own / "command")])
    zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(tmp_path / "run", own / "fp32", safe_serialization=True)
    for written in (tmp_path / "engine", own / "command", *[own / "fp32"] * (kind not in ("lora", "added"))):
        assert_same(weights_in(written), expected)
    if kind == "lora":
        assert weights_in(own / "fp32")["model.safetensors"].keys() == model.state_dict().keys()
        ours, theirs = (json.loads((own / name / "adapter_config.json").read_text()) for name in ("command", "stock"))
        assert ours["auto_mapping"] == theirs["auto_mapping"]
        reloaded = peft.PeftModel.from_pretrained(llama(), own / "command")
        assert reloaded.peft_config["default"].modules_to_save == ["norm"]
    elif kind != "added":
        assert_same(dict(torch.load(tmp_path / "engine/weights")), expected["model.safetensors"])


@on_ranks(1)
def test_a_checkpoint_without_the_newer_facts(tmp_path):
    model, own, expected = stock("experts", tmp_path)
    checkpoint = zcompile.save_checkpoint(tmp_path / "run", zcompile.shard(model))
    rewrite_index(checkpoint, lambda index: {k: v for k, v in index.items() if k not in ("conversions", "unsaved")})
    cli.main(["export", str(checkpoint), str(own / "out"), "--dtype", "bfloat16"])
    narrowed = {key: value.bfloat16() for key, value in expected["model.safetensors"].items()}
    assert_same(load_file(own / "out/model.safetensors"), narrowed)


@on_ranks(3)
def test_only_the_trainable_weights(tmp_path):
    model, own, expected = stock("experts", tmp_path)
    model.requires_grad_(False).model.layers[1].mlp.requires_grad_()
    expected = {key: value for key, value in expected["model.safetensors"].items() if "1.block_sparse_moe" in key}
    zcompile.export(zcompile.shard(model), tmp_path / "live", trainable_only=True)
    checkpoint = zcompile.save_checkpoint(tmp_path / "run", model)
    cli.main(["export", str(checkpoint), str(own / "command"), "--trainable-only"])
    assert len(expected) == 7
    for written in (tmp_path / "live", own / "command"):
        assert_same(weights_in(written), {"model.safetensors": expected})


@on_ranks(4)
def test_under_tensor_parallelism(tmp_path):
    model, _, expected = stock("experts", tmp_path)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_shard", "tp"))
    parallelize_module(model, mesh["tp"], {"model.layers.*.self_attn.q_proj": ColwiseParallel()})
    assert_same(weights_in(zcompile.export(zcompile.shard(model, mesh=mesh), tmp_path / "out")), expected)


@on_ranks(1)
def test_a_name_in_a_checkpoint_never_leads_outside(tmp_path):
    model, mine = zcompile.shard(Stack()), tmp_path / "mine"
    adapter = {"keys": {"a": "layers.0.bias"}, "config": {}}
    for change in (
        {"configs": {"../../mine": {}}},
        {"configs": {str(mine): {}}},
        {"configs": {"model.safetensors": {}}},
        {"adapters": {"../../mine": adapter}},
        {"adapters": {str(mine): adapter}},
    ):
        rewrite_index(checkpoint := zcompile.save_checkpoint(tmp_path / "run", model), change.__ror__)
        with pytest.raises(SystemExit, match="2"):
            cli.main(["export", str(checkpoint), str(tmp_path / "out")])
        assert not mine.exists()
    llama().save_pretrained(tmp_path / "hub")
    (tmp_path / "hub/model.safetensors").rename(mine)
    (tmp_path / "hub/model.safetensors.index.json").write_text('{"weight_map": {"a": "../mine"}}')
    with pytest.raises(CheckpointError, match="outside its folder"):
        zcompile.from_pretrained(tmp_path / "hub")


@on_ranks(1)
def test_a_save_that_fails_leaves_the_earlier_file(tmp_path):
    engine = zcompile.initialize(model=Stack(1, 300), config=CONFIG)[0]
    engine.save_checkpoint(tmp_path / "run")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    for save in (
        lambda folder: engine.save_16bit_model(folder, "pytorch_model.bin"),
        lambda folder: zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(tmp_path / "run", folder),
    ):
        save(tmp_path / "out")
        before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            with pytest.raises(RuntimeError):
                save(tmp_path / "out")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before


def test_a_writer_that_was_imported_during_an_export_is_the_librarys_afterwards(tmp_path):
    original = safetensors.torch.save_file
    with streaming(Stack(), torch.bfloat16):
        kept = safetensors.torch.save_file
    kept({"a": torch.ones(1)}, tmp_path / "file")
    assert safetensors.torch.save_file is original and load_file(tmp_path / "file")["a"].dtype == torch.float32
