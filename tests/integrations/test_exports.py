"""An export is what the model's own library would have saved."""

import copy
import importlib
import json
import sys

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from huggingface_hub import PyTorchModelHubMixin
from safetensors.torch import load_file, save_file
from support.models import Stack, llama
from support.ranks import on_ranks
from support.trainers import arguments, launched

import zcompile
from zcompile.integrations.transformers import Trainer

TEXT = {"vocab_size": 53, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
CODE = """
import torch
from transformers import PretrainedConfig, PreTrainedModel

class TinyConfig(PretrainedConfig):
    model_type = "tiny"

class TinyModel(PreTrainedModel):
    config_class = TinyConfig

    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(4, 4)
        self.post_init()
"""


class OnTheHub(Stack, PyTorchModelHubMixin):
    pass


class Quantizing(OnTheHub):
    """Its state dict works in place on what it has computed from the weights."""

    def state_dict(self, *args, **kwargs):
        state = super().state_dict(*args, **kwargs)
        weight = state["layers.0.weight"] = state["layers.0.weight"].clone()
        state["scale"] = weight.abs().amax(1, keepdim=True)
        weight.div_(state["scale"])[0] = 0
        state["fused"] = weight.new_zeros(22, 11)
        state["fused"][11:] = state.pop("layers.1.weight")
        return state


def mixtral(**sizes):
    return hf.MixtralForCausalLM(hf.MixtralConfig(num_local_experts=2, num_key_value_heads=1, **TEXT | sizes))


def llava(folder):
    vision = hf.CLIPVisionConfig(image_size=8, patch_size=4, **{k: v for k, v in TEXT.items() if k != "vocab_size"})
    return hf.LlavaForConditionalGeneration(
        hf.LlavaConfig(vision_config=vision, text_config=hf.LlamaConfig(**TEXT), image_token_index=52)
    )


def custom_code(folder):
    (folder / "modeling_tiny.py").write_text(CODE)
    sys.path.insert(0, str(folder))
    tiny = importlib.import_module("modeling_tiny")
    tiny.TinyConfig.register_for_auto_class()
    tiny.TinyModel.register_for_auto_class("AutoModel")
    return tiny.TinyModel(tiny.TinyConfig())


MODELS = {
    "experts": lambda folder: mixtral(),
    "llava": llava,
    "tied": lambda folder: llama(tie_word_embeddings=True),
    "custom code": custom_code,
    "in place": lambda folder: Quantizing(),
    "hub mixin": lambda folder: OnTheHub(),
}


def assert_same_files(actual, expected):
    assert sorted(path.name for path in actual.iterdir()) == sorted(path.name for path in expected.iterdir())
    for path in expected.iterdir():
        if path.suffix == ".safetensors":
            torch.testing.assert_close(load_file(actual / path.name), load_file(path), rtol=0, atol=0)
        else:
            assert (actual / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("kind", MODELS)
@on_ranks(3)
def test_export_and_the_trainer_write_the_librarys_own_files(kind, tmp_path):
    (own := tmp_path / str(dist.get_rank())).mkdir()
    torch.manual_seed(0)
    model = MODELS[kind](own)
    if isinstance(model, hf.PreTrainedModel):
        model.config.use_cache = False  # as Trainer sets it
    copy.deepcopy(model).save_pretrained(tmp_path / "plain" if not dist.get_rank() else own / "unused")
    zcompile.export(zcompile.shard(model), tmp_path / "exported")
    assert_same_files(tmp_path / "exported", tmp_path / "plain")
    if isinstance(model, hf.PreTrainedModel):
        with launched():
            Trainer(model, arguments(own), zcompile={"compiler": None}).save_model(own / "saved")
        if not dist.get_rank():
            (own / "saved" / "training_args.bin").unlink()
            assert_same_files(own / "saved", tmp_path / "plain")


@on_ranks(2)
def test_converted_experts_pass_through_one_stack_at_a_time(tmp_path):
    model = zcompile.shard(mixtral(num_hidden_layers=12, intermediate_size=4096), transport="collective")
    stack = model.model.layers[0].mlp.experts.gate_up_proj.nbytes
    zcompile.comm_log.reset()
    with torch.profiler.profile(profile_memory=True) as profile:
        zcompile.export(model, tmp_path, dtype="bfloat16")
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = torch.tensor([0] + [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).cumsum(
        0
    )
    assert held.max() < 5 * stack
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "bfloat16"
    expected = {key: value.bfloat16() for key, value in zcompile.full_state_dict(model).items()}
    torch.testing.assert_close(dict(hf.MixtralForCausalLM.from_pretrained(tmp_path).state_dict()), expected)


@on_ranks(2)
def test_a_trainer_saves_the_state_dict_that_it_is_given(tmp_path):
    class HeadOnly(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, {"lm_head.weight": self.model.state_dict()["lm_head.weight"].half()})

    model = llama()
    with launched():
        HeadOnly(model, arguments(tmp_path), zcompile={"compiler": None}).save_model(tmp_path)
    dist.barrier()
    expected = {"lm_head.weight": model.lm_head.weight.detach().full_tensor().half()}
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), expected)


@on_ranks(2)
def test_every_dtype_of_safetensors_is_written(tmp_path):
    kinds = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"]
    values = {kind: torch.arange(15, dtype=torch.uint8).view(5, 3).view(getattr(torch, kind)) for kind in kinds}
    model = Stack(1)
    for kind, value in values.items():
        model.register_parameter(kind, torch.nn.Parameter(value.clone(), requires_grad=False))
    zcompile.export(zcompile.shard(model), tmp_path)
    save_file(model.state_dict(), direct := tmp_path / f"{dist.get_rank()}.safetensors")
    for loaded in (load_file(tmp_path / "model.safetensors"), load_file(direct)):
        for kind, value in values.items():
            assert loaded[kind].dtype == value.dtype
            assert torch.equal(loaded[kind].view(torch.uint8), value.view(torch.uint8))
