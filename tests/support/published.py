"""Tiny models of today's architectures, and their files in fp8 and MXFP4, laid out as the real ones are."""

import json

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file

from support.models import VOCABULARY

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2, "intermediate_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def expert_model(name, experts=6, **changes):
    own = {
        "qwen3_moe": {"num_experts": experts, "moe_intermediate_size": 24, "head_dim": 16},
        "mixtral": {"num_local_experts": experts},
        "gpt_oss": {"num_local_experts": experts, "head_dim": 16, "sliding_window": 4},
        "deepseek_v3": {"n_routed_experts": experts, "moe_intermediate_size": 24, "first_k_dense_replace": 0}
        | {"n_group": 2, "topk_group": 1, **_LATENT},
    }[name]
    config = transformers.AutoConfig.for_model(name, **SIZES | {"num_experts_per_tok": 2} | own | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for key, param in model.named_parameters():  # At the usual scale, the experts would hardly touch the loss.
        if "mlp" in key:
            torch.nn.init.normal_(param, std=0.2)
    return model


def save_encoded(model, folder, method, block=(16, 16), scale_dtype=torch.float32):
    """Write `folder/packed`, and the values that it stands for as `folder/dense`. With no `block`, a scale a tensor."""
    if not dist.get_rank():
        model.save_pretrained(folder / "dense")
        dense = load_file(folder / "dense/model.safetensors")
        packed = dict(dense)
        generator = torch.Generator().manual_seed(1)
        for key, value in list(dense.items()):
            if method == "mxfp4" and key.endswith(("gate_up_proj", "down_proj")):
                del packed[key]
                packed[f"{key}_blocks"], packed[f"{key}_scales"], dense[key] = _mxfp4(value, generator)
            elif method == "fp8" and value.ndim == 2 and "proj" in key:
                packed[key], scales, dense[key] = _fp8(value, block or value.shape, generator)
                packed[f"{key}_scale_inv"] = (scales if block else scales.view(())).to(scale_dtype)
        save_file(dense, folder / "dense/model.safetensors", {"format": "pt"})
        (folder / "packed").mkdir()
        save_file(packed, folder / "packed/model.safetensors", {"format": "pt"})
        index = {"metadata": {}, "weight_map": dict.fromkeys(packed, "model.safetensors")}
        (folder / "packed/model.safetensors.index.json").write_text(json.dumps(index))
        config = json.loads((folder / "dense/config.json").read_text())
        settings = {"quant_method": method} | ({"weight_block_size": block} if method == "fp8" else {})
        (folder / "packed/config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    dist.barrier()
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "dense")


def _fp8(value, block, generator):
    counts = [-(-size // step) for size, step in zip(value.shape, block)]
    scales = 2.0 ** -torch.randint(5, 9, counts, generator=generator)
    spread = torch.kron(scales, torch.ones(tuple(block)))[: value.shape[0], : value.shape[1]]
    codes = (value.float() / spread).to(torch.float8_e4m3fn)
    return codes, scales, (codes.float() * spread).to(value.dtype)


def _mxfp4(value, generator):
    experts, inputs, outputs = value.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator)
    scales = torch.randint(121, 125, blocks.shape[:-1], generator=generator)
    values = E2M1[torch.stack([blocks % 16, blocks // 16], -1).flatten(-2)] * 2.0 ** (scales[..., None] - 127)
    return blocks.byte(), scales.byte(), values.flatten(-2).mT.contiguous().to(value.dtype)
