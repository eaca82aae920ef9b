"""Ten times the tensors cost about ten times the Python calls."""

import cProfile
import pstats
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import Blocks
from support.ranks import on_ranks
from support.reference import Trial, patient

import zcompile
from zcompile.compat import accumulators


def calls(work):
    with cProfile.Profile() as profile:
        work()
    return pstats.Stats(profile).total_calls


def measure(depth, path, folder):
    model = Blocks(depth, width=4)
    run, optimizer = Trial(path, memory_budget="1GiB").prepare(model), torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        run(torch.ones(4, requires_grad=True)).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(4):
        step()
    with mock.patch.object(accumulators, "_hooks", side_effect=AssertionError("no user holds a node")):
        found = {"step": calls(step)}
    if path == "eager":
        found["save"] = calls(lambda: zcompile.save_checkpoint(folder, model, optimizer))
        found["load"] = calls(lambda: zcompile.load_checkpoint(folder, model, optimizer))
    return found


@pytest.mark.rotated(3)
@pytest.mark.parametrize("path", ["eager", "aot_eager"])
@on_ranks(2)
def test_a_step_a_save_and_a_load_grow_linearly(path, tmp_path):
    with patient():
        measure(2, path, tmp_path / "imports")
        few, many = (measure(depth, path, tmp_path / str(depth)) for depth in (5, 50))
    # The first rank reads and writes the index too. The other's count is mostly its polling of the store.
    if dist.get_rank() == 0:
        assert all(many[name] < 12 * few[name] for name in few), (few, many)
        assert many["step"] < 50 * 4 * 700  # 700 for each tensor
