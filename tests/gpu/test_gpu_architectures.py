"""Exchanging tokens, and float8 weights, on CUDA tensors."""

import pytest
import torch.distributed as dist
from support.gpus import needs
from support.ranks import on_gpus
from support.reference import count, matches_unsharded
from torch.distributed.device_mesh import init_device_mesh


@needs("transformers", "safetensors")
@pytest.mark.sampled(2)
@pytest.mark.parametrize("path", ["eager", "aot_eager"])
@on_gpus(2, 4)
def test_exchanging_gives_ddps_result_when_a_rank_skips_a_layer(path):
    from support import experts
    from support.published import expert_model

    def script(trial):
        model = expert_model("qwen3_moe", experts.EXPERTS).train()
        model.set_experts_implementation("eager")  # The grouped kernel of a GPU takes only bfloat16.
        experts.fit_with_a_skipped_layer(trial, model, model.model.layers[1])

    mesh = init_device_mesh("cuda", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp_replicate", "dp_shard"))
    matches_unsharded(script, path, 1e-4, patience=60, device="cuda", experts="exchange", mesh=mesh)
    assert count("experts")


@needs("transformers", "safetensors", "torchao")
@on_gpus(2)
def test_float8_weights_give_ddps_result():
    from support import experts
    from support.models import llama
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def script(trial):
        model = convert_to_float8_training(llama().to(trial.device), config=Float8LinearConfig(emulate=True))
        experts.fit(trial, model, steps=1)

    matches_unsharded(script, "eager", lockstep=True, device="cuda")
