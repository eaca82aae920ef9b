"""bitsandbytes' and torchao's optimizers, against themselves on the whole model."""

import importlib
import io

import pytest
import torch
import torch.distributed as dist
from support.ranks import on_ranks, run_on
from support.reference import Trial, count, matches_unsharded
from support.simulator import Simulator
from torch import nn

import zcompile

# On 2 and 3 ranks, whole blocks: evenly, and with a last rank that has fewer. Then cut blocks, and too few to quantize.
ALIGNED, OTHERS = [(48, 256), (35, 256)], [(67, 65), (64, 64), (9,)]
OPTIMIZERS = [
    "bitsandbytes.AdamW8bit",
    "bitsandbytes.Lion8bit",
    "bitsandbytes.PagedAdamW32bit",
    "bitsandbytes.AdEMAMix8bit",
]
AO = ["torchao.AdamW8bit", "torchao.AdamW4bit", "torchao.AdamWFp8"]


def build(trial, name, shapes):
    library, kind = name.split(".")
    model = trial.prepare(nn.ParameterList(torch.randn(shape) for shape in shapes))
    return model, getattr(importlib.import_module(f"{library}.optim"), kind)(model.parameters(), lr=0.01)


@torch.compiler.set_stance("force_eager")  # torchao would compile a kernel for each shape
def steps(model, optimizer, numbers):
    """With gradients that are the same on all ranks, and that add up exactly."""
    for number in numbers:
        generator = torch.Generator().manual_seed(number)
        optimizer.zero_grad()
        sum((param * torch.randint(-99, 99, param.shape, generator=generator) * 3).sum() for param in model).backward()
        assert model[0].grad is not None
        zcompile.comm_log.reset()
        optimizer.step()


def local_bytes(value):
    if hasattr(value, "to_local"):
        return value.to_local().nbytes
    if hasattr(value, "codes"):
        return local_bytes(value.codes) + local_bytes(value.scale)
    return value.nbytes if torch.is_tensor(value) and value.numel() != 256 else 0  # not the shared table


@pytest.mark.parametrize("name", [OPTIMIZERS[0], *AO])
@on_ranks(2, 3)
def test_an_aligned_step_gathers_nothing_and_each_rank_has_its_share(name):
    sizes = []

    def script(trial):
        model, optimizer = build(trial, name, ALIGNED)
        steps(model, optimizer, range(3))
        assert not count("allgather") and not count("fetch")
        sizes.append(sum(local_bytes(value) for state in optimizer.state.values() for value in state.values()))
        trial.see_model(model)

    matches_unsharded(script, "eager", 1e-6, lockstep=True)
    assert sizes[1] < 1.1 * sizes[0] / dist.get_world_size()


@pytest.mark.parametrize("name", [*OPTIMIZERS, AO[0]])
@on_ranks(3)
def test_cut_blocks_and_small_tensors(name):
    def script(trial):
        model, optimizer = build(trial, name, ALIGNED + OTHERS)
        steps(model, optimizer, range(3))
        trial.see_model(model)

    # There torchao's state stays in floating point, so it differs by what quantizing would have lost.
    matches_unsharded(script, "eager", 0.02 if name in AO else 1e-6)


@pytest.mark.exhaustive
@on_ranks(2)
def test_torchaos_compiled_step():
    def script(trial):
        model, optimizer = build(trial, AO[0], ALIGNED[:1])
        steps.__wrapped__(model, optimizer, range(2))
        trial.see_model(model)

    matches_unsharded(script, "eager")


@pytest.mark.parametrize("name", [OPTIMIZERS[0], AO[0]])
@on_ranks(2)
def test_with_offload(name):
    def script(trial):
        model, optimizer = build(trial, name, ALIGNED)
        steps(model, optimizer, range(3))
        trial.see_model(model)

    with Simulator().installed():
        matches_unsharded(script, "eager", 1e-6, offload="optimizer")


@pytest.mark.parametrize("name", [OPTIMIZERS[0], *AO[:2]])
@on_ranks(2)
def test_a_step_hook_is_obeyed_and_a_saved_state_dict_loads_exactly(name):
    def hook(optimizer, args, kwargs):
        (group,) = optimizer.param_groups
        group["lr"] = group["lr"] / 2
        group["params"][0].grad, group["params"][1].grad = group["params"][0].grad.clamp(-9, 9), None

    def script(trial):
        model, optimizer = build(trial, name, ALIGNED)
        steps(model, optimizer, range(2))
        torch.save(optimizer.state_dict(), stream := io.BytesIO())
        optimizer = type(optimizer)(model.parameters())
        optimizer.load_state_dict(torch.load(io.BytesIO(stream.getvalue()), weights_only=False))
        optimizer.register_step_pre_hook(hook)
        steps(model, optimizer, range(2, 4))
        trial.see_model(model)

    matches_unsharded(script, "eager", 1e-6)


def _stretch(folder, name, numbers):
    trial = Trial("eager")
    model, optimizer = build(trial, name, ALIGNED + OTHERS[1:])
    if numbers[0]:
        zcompile.load_checkpoint(folder, model, optimizer)
        moment = optimizer.state[model[0]].get("state1", optimizer.state[model[0]].get("exp_avg"))
        assert local_bytes(moment) < 1.1 * model[0].numel() / trial.world
    steps(model, optimizer, numbers)
    zcompile.save_checkpoint(folder, model, optimizer)
    expected, unbroken = build(Trial("whole"), name, ALIGNED + OTHERS[1:])
    steps(expected, unbroken, range(numbers[-1] + 1))
    for index, (ours, theirs) in enumerate(zip(model, expected)):
        torch.testing.assert_close(ours.full_tensor(), theirs, rtol=0, atol=0.03 if index == 2 and name in AO else 1e-6)


@pytest.mark.parametrize("name", [OPTIMIZERS[0], *AO[:2]])
def test_the_state_resumes_on_other_numbers_of_ranks(name, tmp_path):
    for world, numbers in ((2, [0, 1]), (3, [2, 3]), (2, [4])):
        run_on(world, _stretch, folder=tmp_path, name=name, numbers=numbers)
