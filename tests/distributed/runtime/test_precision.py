"""Mixed precision narrows what it should, and nothing else."""

import pytest
import torch
import transformers
from support.ranks import on_ranks
from support.reference import Trial, both_paths
from torch import nn

import zcompile


@pytest.mark.rotated(3)
@on_ranks(3)
def test_bits_that_are_packed_into_floats_are_never_rounded():
    class Packed(nn.Module):
        """As bitsandbytes marks a 4-bit weight."""

        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(bits.clone().view(torch.float32), requires_grad=False)
            self.weight.quant_state, self.linear = object(), nn.Linear(2, 2)

        def forward(self):
            return self.weight.clone().view(torch.int32)

    bits = torch.arange(1, 15, dtype=torch.int32).view(7, 2) * 0x01020304
    options = {"param_dtype": "bfloat16", "transport": "collective", "quantize_weights": True}
    assert torch.equal(zcompile.shard(Packed(), **options)(), bits)
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "optimizer": {"type": "Adam"}}
    assert torch.equal(zcompile.initialize(model=Packed(), config=config)[0].module(), bits)


@pytest.mark.parametrize("trains", [False, True])
@on_ranks(2)
def test_only_a_model_with_an_optimizer_gets_master_weights(trains):
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}} | (
        {"optimizer": {"type": "Adam"}} if trains else {}
    )
    engine = zcompile.initialize(model=nn.Linear(4, 4).bfloat16(), config=config)[0]
    assert engine.module.weight.to_local().dtype == (torch.float32 if trains else torch.bfloat16)


@pytest.mark.rotated(2)
@both_paths
@on_ranks(2)
def test_stacked_experts_multiply_in_param_dtype(path):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.MixtralConfig(vocab_size=53, num_key_value_heads=1, num_local_experts=2, **sizes)
    tokens, grads = torch.arange(32).view(2, 16), []
    for trial in (Trial("whole"), Trial(path, param_dtype="bfloat16")):
        torch.manual_seed(0)
        model = transformers.MixtralForCausalLM(config)
        run = trial.prepare(model)
        run(input_ids=tokens, labels=tokens).loss.backward()
        grads.append(model.model.layers[0].mlp.experts.gate_up_proj.grad * 1)
    assert grads[1].dtype == torch.float32 and (grads[1] - grads[0]).norm() < 0.03 * grads[0].norm()
    with torch.profiler.profile(record_shapes=True) as profile:
        run(input_ids=tokens, labels=tokens)
    products = [e for e in profile.profiler.kineto_results.events() if e.name() in ("aten::mm", "aten::_grouped_mm")]
    assert {dtype for event in products for dtype in event.dtypes()[:2]} == {"c10::BFloat16"}
