"""A loop written for DDP, with only its wrapper line replaced."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from support.models import Stack
from support.ranks import on_ranks
from torch import nn


def compiled(model):
    return torch.compile(model, backend="zero3", options={"compiler": "aot_eager", "stage": 1})


def loop(wrap, by_flag, folder):
    torch.manual_seed(dist.get_rank())
    model = Stack(3, 7)
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)
    model, data, own = wrap(model), torch.Generator().manual_seed(dist.get_rank()), []
    for _ in range(3):
        for last in (False, False, True):
            if by_flag:
                model.require_backward_grad_sync = last
            with contextlib.nullcontext() if by_flag or last else model.no_sync():
                model(torch.randn(2, 7, generator=data)).square().mean().backward()
            own.append(model.module.layers[0].weight.grad.clone())  # until the last pass, it differs by rank
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    if not dist.get_rank():
        torch.save([model.module.state_dict(), optimizer.state_dict()["state"]], folder / "run.pt")
    dist.barrier()
    saved = torch.load(folder / "run.pt")
    dist.barrier()
    return own, saved


@pytest.mark.rotated(3)
@pytest.mark.parametrize("by_flag", [True, False])
@on_ranks(3)
def test_it_has_ddps_gradients_and_saves_ddps_state(by_flag, tmp_path):
    expected = loop(nn.parallel.DistributedDataParallel, by_flag, tmp_path)
    torch.testing.assert_close(loop(compiled, by_flag, tmp_path), expected)


@on_ranks(1)
def test_the_models_own_attribute_comes_first_and_a_copy_has_its_own_module():
    model = compiled(nn.ModuleDict({"module": (inner := nn.Linear(2, 2))}))
    assert model.module is inner and not hasattr(torch.compile(nn.Linear(2, 2), backend="eager"), "module")
    model = compiled(nn.Linear(2, 2))
    assert model.require_backward_grad_sync
    model.require_backward_grad_sync = False
    model(torch.ones(2))
    assert copy.deepcopy(model).module is not model.module
