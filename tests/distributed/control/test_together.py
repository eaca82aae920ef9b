"""Each operation that all ranks must do together gives all of them an error when one does it alone."""

import copy

import pytest
import torch
import torch.distributed as dist
from support.models import WIDTH, Stack
from support.ranks import on_ranks
from support.reference import Trial, both_paths
from torch import nn

import zcompile
from zcompile.errors import RankMismatchError

# What one rank does alone once the gradients are in, and how the error describes it.
ALONE = {
    "write": (lambda m: nn.init.zeros_(m.layers[0].weight), r"writing to layers\.0\.weight with zero_"),
    "write a view": (lambda m: m.layers[0].bias.data[3].fill_(1), r"a view at offset 3 of layers\.0\.bias"),
    "assign data": (lambda m: setattr(m.layers[0].bias, "data", torch.ones(3)), r"assigning .* to layers\.0\.bias"),
    "convert": (lambda m: m.double(), r"converting layers\.0\.weight to torch\.float64"),
    "deep copy": (copy.deepcopy, r"making a deep copy of layers\.0\.weight"),
    "add a parameter": (lambda m: setattr(m, "gain", nn.Parameter(torch.ones(2))), "adding parameter gain"),
    "add a module": (lambda m: m.layers.append(nn.Linear(2, 2)), r"adding parameter layers\.3\.weight"),
    "clip": (lambda m: nn.utils.clip_grad_norm_(m.parameters(), 1), r"writing to the gradient of layers\.0\.weight"),
    "assign a gradient": (lambda m: setattr(m.layers[0].bias, "grad", torch.ones(WIDTH)), "assigning the gradient"),
    "save": (lambda m: zcompile.save_checkpoint("unused", m), "saving a checkpoint"),
    "load": (lambda m: zcompile.load_checkpoint("unused", m), "loading a checkpoint"),
    "export": (lambda m: zcompile.export(m, "unused"), "exporting a model"),
    "step": (lambda m: torch.optim.Adam(m.layers[1].parameters()).step(), r"stepping Adam on layers\.1\.weight"),
}


def after_backward():
    model = zcompile.shard(Stack())
    model(torch.ones(WIDTH)).sum().backward()
    assert model.layers[0].weight.grad is not None
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


@pytest.mark.parametrize("name", ALONE)
@on_ranks(3)
def test_alone_it_is_an_error_on_all_ranks_and_changes_nothing(name):
    model, optimizer = after_backward()
    action, described = ALONE[name]
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RankMismatchError, match=f"ranks 0, 2: stepping SGD.*rank 1: .*{described}"):
        action(model) if dist.get_rank() == 1 else optimizer.step()
    torch.testing.assert_close(copy.deepcopy(model.state_dict()), before, rtol=0, atol=0)
    optimizer.step()


@on_ranks(2)
def test_clearing_gradients_alone():
    model, optimizer = after_backward()
    if dist.get_rank() == 1:
        model.layers[0].zero_grad()
    with pytest.raises(RankMismatchError, match=r"rank 1: stepping SGD.*after clearing 2 gradients"):
        optimizer.step()


@pytest.mark.parametrize("done_before", [0, 1], ids=["before any backward", "in mid-accumulation"])
@on_ranks(2)
def test_reading_a_gradient_alone_before_the_last_backward(done_before):
    model = zcompile.shard(Stack())
    for batch in range(2):
        if batch == done_before and dist.get_rank() == 0:
            _ = model.layers[0].weight.grad
        model(torch.ones(WIDTH)).sum().backward()
    with pytest.raises(RankMismatchError, match=r"rank 0: reading or clearing the gradient.*rank 1: stepping SGD"):
        nn.utils.clip_grad_norm_(model.parameters(), 1) if dist.get_rank() == 0 else None
        torch.optim.SGD(model.parameters()).step()


@pytest.mark.parametrize(
    ("differs", "message"),
    [
        ("shape", r"rank 0 has parameter layers\.0\.weight torch\.float32\[11, 11\], and rank 2 has .*\[12, 12\]"),
        ("depth", r"rank 0 has nothing more, and rank 2 has parameter layers\.3\.weight"),
        ("option", r"rank 0 has option param_dtype=None, and rank 2 has option param_dtype=torch\.bfloat16"),
    ],
)
@on_ranks(3)
def test_different_models_or_options_show_the_first_difference(differs, message):
    odd = differs if dist.get_rank() == 2 else ""
    model = Stack(depth=3 + (odd == "depth"), width=WIDTH + (odd == "shape"))
    with pytest.raises(RankMismatchError, match=message):
        zcompile.shard(model, param_dtype="bfloat16" if odd == "option" else None)
    assert type(model.layers[0].weight) is nn.Parameter


@both_paths
@on_ranks(2)
def test_a_rank_that_catches_an_error_in_forward_carries_on(path):
    model = nn.Sequential(nn.Embedding(4, 300), Stack(depth=6, width=300))
    expected = model(torch.tensor([1]))
    run = Trial(path).prepare(model)
    run(torch.tensor([1]))
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError if path == "inductor" else IndexError, match="index out of"):
            run(torch.tensor([99]))
    else:
        run(torch.tensor([1]))
    dist.barrier()
    torch.testing.assert_close(run(torch.tensor([1])), expected)
