"""Files in fp8 and MXFP4: decoded for full fine-tuning, and packed under LoRA."""

import copy
import json
import pickle

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from support.jobs import assert_same
from support.models import VOCABULARY, llama
from support.published import expert_model, save_encoded
from support.ranks import on_ranks
from support.reference import both_paths, count, matches_unsharded
from support.trainers import EAGER, arguments, assert_alike, launched, outcome, padded, sequences
from torch.distributed.checkpoint.quantized_hf_storage import QuantizedHuggingFaceStorageReader
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import zcompile
from zcompile import cli
from zcompile.encoded import formats
from zcompile.encoded.tensor import Encoded
from zcompile.errors import CheckpointError, ShardingError
from zcompile.integrations.transformers import Trainer

DENSE = {"fp8": transformers.FineGrainedFP8Config(dequantize=True), "mxfp4": transformers.Mxfp4Config(dequantize=True)}
CASES = {
    "partial blocks": (lambda: llama(hidden_size=24, intermediate_size=41), "fp8", {}),
    "one scale a tensor": (llama, "fp8", {"block": None, "scale_dtype": torch.bfloat16}),
    "experts, exponents": (lambda: expert_model("deepseek_v3"), "fp8", {"scale_dtype": torch.float8_e8m0fnu}),
    "gpt-oss": (lambda: expert_model("gpt_oss"), "mxfp4", {}),
}


def stored(case, folder):
    build, method, settings = CASES[case]
    return save_encoded(build(), folder, method, **settings)


def encoded_in(model):
    return [param for param in model.parameters() if isinstance(param, Encoded)]


def with_lora(model):
    torch.manual_seed(0)
    stacks = ["mlp.experts.down_proj"] * any("experts.down_proj" in name for name, _ in model.named_parameters())
    config = peft.LoraConfig(r=2, target_modules=["o_proj"], target_parameters=stacks, init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("dtype", formats.EXPONENT_BITS)
def test_every_finite_code_decodes_as_torch_does(dtype):
    codes = torch.arange(256, dtype=torch.uint8)[None]
    expected = codes.view(dtype).float()
    actual = formats.decode(codes, torch.ones(1, 1), formats.Format(formats.EXPONENT_BITS[dtype], 1, 1, 256))
    assert torch.equal(actual[expected.isfinite()], expected[expected.isfinite()])


def test_inductor_decodes_partial_blocks():
    generator = torch.Generator().manual_seed(0)
    shapes = [(16, 24), (12, 41), (41, 24), (41, 1)]
    codes = [torch.randint(120, shape, generator=generator).byte() for shape in shapes]
    scales = [torch.rand([-(-size // 16) for size in shape], generator=generator) for shape in shapes]

    def decode_all():
        return [formats.decode(*pair, formats.Format(4, 1, 16, 16)) for pair in zip(codes, scales)]

    assert_same(torch.compile(decode_all, fullgraph=True)(), decode_all())


@pytest.mark.filterwarnings("error:.*(does not use|has no)")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.oldest
@on_ranks(3)
def test_packed_and_decoded_weights_have_the_stored_values_and_export_dense(case, tmp_path):
    expected = dict(stored(case, tmp_path).state_dict())
    decoded = zcompile.from_pretrained(tmp_path / "packed", quantization_config=DENSE[CASES[case][1]])
    assert all(param.requires_grad for param in decoded.parameters())
    assert_same(zcompile.full_state_dict(decoded), expected)
    model = zcompile.from_pretrained(tmp_path / "packed")
    assert len(encoded_in(model)) >= 4
    assert_same(zcompile.full_state_dict(model), expected)
    assert_same(zcompile.full_state_dict(copy.deepcopy(model)), expected)
    assert_same(dict(pickle.loads(pickle.dumps(model.state_dict()))), expected)
    zcompile.export(model, tmp_path / "out")
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()
    assert_same(dict(type(model).from_pretrained(tmp_path / "out").state_dict()), expected)
    zcompile.save_checkpoint(tmp_path / "run", model)
    encoded_in(model)[0].codes.zero_()
    zcompile.load_checkpoint(tmp_path / "run", model)
    assert_same(zcompile.full_state_dict(model), expected)
    with pytest.raises(SystemExit):
        cli.main(["export", str(tmp_path / "run"), str(tmp_path / "refused")])


@pytest.mark.parametrize("case", ["partial blocks", "gpt-oss"])
@on_ranks(1)
def test_decoding_equals_that_of_torchs_reader_and_of_transformers(case, tmp_path):
    stored(case, tmp_path)
    ours = {
        k: p.decode()
        for k, p in zcompile.from_pretrained(tmp_path / "packed").named_parameters()
        if isinstance(p, Encoded)
    }
    if case == "gpt-oss":  # torch's reader takes MXFP4's count of blocks for its columns, and leaves the rest unread.
        files = load_file(tmp_path / "packed/model.safetensors")
        theirs = {
            key: convert_moe_packed_tensors(files[f"{key}_blocks"], files[f"{key}_scales"], dtype=torch.float32)
            for key in ours
        }
    else:
        theirs = {key: torch.empty_like(value) for key, value in ours.items()}
        dcp.load(theirs, storage_reader=QuantizedHuggingFaceStorageReader(str(tmp_path / "packed"), block_size=16))
    assert_same(ours, theirs)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("case", ["partial blocks", "experts, exponents", "gpt-oss"])
@both_paths
@on_ranks(2, 3)
def test_lora_gradients_equal_ddps_on_the_decoded_model(path, case, tmp_path):
    dense = stored(case, tmp_path)

    def script(trial):
        model = with_lora(
            dense if trial.path == "whole" else zcompile.from_pretrained(tmp_path / "packed", **trial.options)
        )
        run = trial.prepare(model.train())
        batches = torch.randint(VOCABULARY, (2, 2, 7), generator=trial.generator)
        trained = torch.nn.ParameterList(param for param in model.parameters() if param.requires_grad)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        trial.train(trained, lambda step: run(input_ids=batches[step], labels=batches[step]).loss, optimizer, steps=2)
        assert trial.path == "whole" or encoded_in(model)
        trial.seen["merged"] = zcompile.full_state_dict(model.merge_and_unload())

    matches_unsharded(script, path)


@pytest.mark.parametrize(("method", "most"), [("fp8", 0.55), ("mxfp4", 0.3)])
@on_ranks(2)
def test_weights_stay_packed_in_memory_on_the_wire_and_in_autograd(method, most, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 8}
    base = llama(**sizes) if method == "fp8" else expert_model("gpt_oss", 8, **sizes)
    save_encoded(base.bfloat16(), tmp_path, method, block=(128, 128))
    model = zcompile.from_pretrained(tmp_path / "packed", **EAGER).requires_grad_(False)
    dense_bytes = sum(2 * weight.numel() for weight in encoded_in(model))
    held = sum(part.to_local().nbytes for weight in encoded_in(model) for part in (weight.codes, weight.scales))
    assert 2 * held <= most * dense_bytes
    other_bytes = sum(param.nbytes for param in model.parameters() if not isinstance(param, Encoded))
    inputs = torch.randn(1, 4, 128, dtype=torch.bfloat16, requires_grad=True)
    saved = []
    zcompile.comm_log.reset()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss = model(inputs_embeds=inputs).logits.sum()
    assert 0 < count("allgather", "bytes") <= most * dense_bytes + other_bytes
    assert max(tensor.numel() for tensor in saved if type(tensor) is torch.Tensor) < 128 * 128
    loss.backward()
    assert inputs.grad.abs().sum() > 0


@pytest.mark.oldest
@on_ranks(2)
def test_a_full_fine_tuning_decodes_the_weights_or_is_refused(tmp_path):
    dense = stored("partial blocks", tmp_path)
    model = zcompile.from_pretrained(tmp_path / "packed", **EAGER)
    with pytest.raises(ShardingError, match=r"would not be trained.*dequantize=True"):
        torch.optim.SGD([param for param in model.parameters() if param.requires_grad]).step()
    with pytest.raises(ShardingError, match="cannot write to a weight that is stored in fp8"):
        encoded_in(model)[0].mul_(2)
    outcomes = []
    for each in (dense, model):
        with launched():
            trainer = Trainer(each, arguments(tmp_path), padded, sequences(32), zcompile=EAGER)
            trainer.train()
            outcomes.append(outcome(trainer))
    assert_alike(*outcomes)


@on_ranks(2)
def test_packed_weights_compute_under_param_dtype_and_autocast(tmp_path):
    dense = stored("partial blocks", tmp_path)
    tokens = torch.arange(3, 10)[None]
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(zcompile.from_pretrained(tmp_path / "packed")(tokens).logits, dense(tokens).logits)
    narrow = [zcompile.from_pretrained(tmp_path / name, param_dtype="bf16") for name in ("packed", "dense")]
    assert_same(*(model(tokens).logits for model in narrow))


UP = "model.layers.0.mlp.up_proj.weight"
SPOILS = {
    "no scales that zcompile knows for .*up_proj": lambda weights, settings: weights.pop(f"{UP}_scale_inv"),
    "but the files have no such weight": lambda weights, settings: weights.pop(UP),
    "have that weight as torch.int8": lambda weights, settings: weights.update({UP: weights[UP].view(torch.int8)}),
    r"blocks of \[8, 8\] need": lambda weights, settings: settings.update(weight_block_size=[8, 8]),
    "is quantized by awq": lambda weights, settings: settings.update(quant_method="awq"),
    "scales that nothing uses": lambda weights, settings: settings.clear(),
}


@pytest.mark.parametrize("message", SPOILS)
@on_ranks(1)
def test_scales_that_do_not_fit_and_unknown_formats_are_refused(message, tmp_path):
    stored("partial blocks", tmp_path)
    weights = load_file(tmp_path / "packed/model.safetensors")
    config = json.loads((tmp_path / "packed/config.json").read_text())
    SPOILS[message](weights, config["quantization_config"])
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    (tmp_path / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value != {}}))
    with pytest.raises(CheckpointError, match=message):
        zcompile.from_pretrained(tmp_path)
