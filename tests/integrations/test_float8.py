"""Models that torchao has converted to float8 training, in its emulation."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import experts
from support.models import llama
from support.ranks import on_ranks
from support.reference import Trial, both_paths, matches_unsharded, patient
from support.simulator import Simulator
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic

import zcompile
from zcompile.backend import eager
from zcompile.comm.transport import PairwiseTransport
from zcompile.parallel.sequence.mixers import is_mixer
from zcompile.runtime.context import runtime_of
from zcompile.tensor.subclass import weight_of

RECIPES = {
    "tensorwise": {},
    "powers of two": {"round_scales_to_power_of_2": True},
    "for fsdp": {"enable_fsdp_float8_all_gather": True},
    "rowwise": vars(Float8LinearConfig.from_recipe_name("rowwise")),
}


def converted(model, recipe="tensorwise"):
    return convert_to_float8_training(model, config=Float8LinearConfig(**RECIPES[recipe] | {"emulate": True}))


def same_grads(script, path, **options):
    """One flipped rounding changes a later step by far more than the tolerance, so scripts take one step."""
    with mock.patch.object(eager, "run", side_effect=eager.run) as ran_eagerly:
        matches_unsharded(script, path, 2e-3 if path == "inductor" else 1e-6, lockstep=True, **options)
    return ran_eagerly.called


@pytest.mark.sampled(3)
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("tied", [False, True])
@both_paths
@on_ranks(2, 3)
def test_training_gives_ddps_result(recipe, tied, path):
    def script(trial):
        own = "tensorwise" if recipe == "for fsdp" and trial.path == "whole" else recipe
        experts.fit(trial, converted(llama(tie_word_embeddings=tied), own), steps=3 if trial.world == 2 else 1)

    assert not same_grads(script, path)


@pytest.mark.parametrize("recipe", ["tensorwise", "for fsdp"])
@both_paths
@on_ranks(2)
def test_converting_after_sharding_and_checkpointing(recipe, path):
    def script(trial):
        model = llama(tie_word_embeddings=False).train()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        if trial.path != "whole":
            zcompile.shard(model, **trial.options)
        experts.fit(trial, converted(model, "tensorwise" if trial.path == "whole" else recipe))
        assert trial.path == "whole" or weight_of(model.lm_head.weight).travels_in_float8

    assert not same_grads(script, path)


@both_paths
@on_ranks(2)
def test_every_other_reader_gets_the_exact_weight(path):
    def script(trial):
        model = converted(llama())
        for layer in model.model.layers:
            layer.mlp.register_forward_hook(
                lambda mlp, args, y: y + args[0] @ mlp.up_proj.weight.T @ mlp.up_proj.weight
            )
        experts.fit(trial, model, steps=2)
        trial.seen["state"] = zcompile.full_state_dict(copy.deepcopy(model))

    assert same_grads(script, path, stage=2) == (path != "eager")


@pytest.mark.parametrize("recipe", ["tensorwise", "powers of two"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_ranks(3)
def test_the_rounded_copy_gives_torchao_the_same_operand(recipe, dtype):
    generator = torch.Generator().manual_seed(0)
    model = zcompile.shard(converted(torch.nn.Linear(37, 50), recipe).to(dtype), transport="collective")
    weight = weight_of(model.weight)
    for magnitude in (0, 1e-14, 1e-5, 0.02, 1, 3e4, *torch.rand(30, generator=generator).tolist()):
        exact = (magnitude * torch.randn(50, 37, generator=generator)).to(dtype)
        with torch.no_grad(), patient():
            model.weight.copy_(exact)
            rounded = runtime_of(weight).unshard(weight.shard, dtype, for_float8=True)
        settings = {"round_scales_to_power_of_2": recipe == "powers of two"}
        ours, theirs = (
            hp_tensor_to_float8_dynamic(value, torch.float8_e4m3fn, model.linear_mm_config, **settings)
            for value in (rounded, exact)
        )
        assert torch.equal(ours._data.float() / ours._scale, theirs._data.float() / theirs._scale)
        assert not magnitude or not torch.equal(rounded, exact)


@pytest.mark.parametrize("path", ["eager", "aot_eager"])
@on_ranks(2)
def test_weights_travel_in_8_bits_under_param_dtype_with_the_same_loss(path):
    sent = {}
    losses = {}
    for transport, recipe in (("collective", "rowwise"), ("collective", "tensorwise"), ("shared_memory", "tensorwise")):
        trial = Trial(path, param_dtype="bf16", transport=transport)
        run = trial.prepare(converted(llama(hidden_size=128, intermediate_size=256), recipe))
        spy = mock.patch.object(
            PairwiseTransport, "all_gather", autospec=True, side_effect=PairwiseTransport.all_gather
        )
        with spy as gathers, patient():
            losses[transport, recipe] = experts.loss_of(trial, run)
            losses[transport, recipe].backward()
        dist.barrier()
        sent[transport, recipe] = sum(rows.nbytes for call in gathers.call_args_list for rows in call.args[1])
    assert 0.45 < sent["collective", "tensorwise"] / sent["collective", "rowwise"] < 0.55
    assert losses["collective", "tensorwise"] == losses["shared_memory", "tensorwise"]


@on_ranks(2)
def test_no_race_under_the_simulator():
    with Simulator().installed() as simulator:
        same_grads(lambda trial: experts.fit(trial, converted(llama())), "eager", memory_budget="min")
    assert not simulator.races and not simulator.side_allocations


@pytest.mark.parametrize("options", [{"sequence_parallel": 2}, {"tile_tokens": 8}], ids=str)
@on_ranks(2)
def test_slices_and_tiles_take_their_own_scales_and_round_no_worse(options):
    grads = {}
    for name in ("float32", "whole", "parts"):
        trial = Trial("eager", **options if name == "parts" else {})
        trial.generator.manual_seed(0)
        model = trial.prepare(llama() if name == "float32" else converted(llama()))
        with patient():
            experts.loss_of(trial, model, 16).backward()
        grads[name] = torch.cat([param.grad.full_tensor().flatten() for param in model.parameters()])
    assert not any(map(is_mixer, model.modules()))
    assert (grads["parts"] - grads["float32"]).norm() < 1.2 * (grads["whole"] - grads["float32"]).norm()
