"""Seeded property tests: whatever is done to a sharded parameter gives what it gives on a plain one."""

import random

import pytest
import torch
import torch.nn.functional as F
from support.ranks import on_ranks
from support.reference import count, patient, whole
from torch import nn

import zcompile
from zcompile.tensor.subclass import ShardedTensor

SHAPES = [(), (1,), (2,), (7,), (1, 5), (4, 4), (5, 3), (2, 7), (0, 3), (3, 0), (4, 1, 3), (5, 2, 3, 2)]

VIEWS = [
    lambda t, rng: t,
    lambda t, rng: t.data,
    lambda t, rng: t.detach(),
    lambda t, rng: t.unsqueeze(rng.randint(0, t.ndim)),
    lambda t, rng: t.squeeze(),
    lambda t, rng: t.permute(rng.sample(range(t.ndim), t.ndim)),
    lambda t, rng: t.reshape(-1),
    lambda t, rng: t[rng.randrange(len(t))] if t.ndim and len(t) else t,
    lambda t, rng: t[..., rng.randrange(2) :: rng.randint(1, 2)] if t.ndim else t,
    lambda t, rng: t.chunk(2)[-1] if t.ndim else t,
    lambda t, rng: t.diagonal() if t.ndim > 1 else t,
]
READS = [
    lambda t, x: t * x + 1,
    lambda t, x: x.clone().sub_(t),
    lambda t, x: (t.sum(), t.norm(), t.norm(1), t.norm(0), torch.linalg.vector_norm(t, dtype=torch.float64)),
    lambda t, x: (t.norm(float("inf")), t.norm(-float("inf")), t.norm(-1), t.abs().max()) if t.numel() else t.clone(),
    lambda t, x: (t.norm(dim=0), t.cumsum(0), t.softmax(-1)) if t.ndim else t.item(),
    lambda t, x: (t.tolist(), t.double(), t.to(torch.int32), torch.equal(t, x), t.view(torch.int32) + 0),
    lambda t, x: torch.stack([t, x, t.expand(2, *t.shape)[1]]),
    lambda t, x: (t[x > 0], torch.where(t > 0, t, x), torch.zeros_like(t) + x, t.new_ones(2)),
    lambda t, x: (torch._foreach_mul([t, x], 2), torch._foreach_norm([t, t]), torch._foreach_add([x, t], [t, t])),
    lambda t, x: (t.clone().stride(), torch.ones_like(t).stride()) if t.numel() > 1 else 0,
]
WRITES = [
    lambda t, x: t.mul_(0.5).add_(x, alpha=2),
    lambda t, x: t.copy_(x.double()),
    lambda t, x: t.lerp_(x, 0.3).clamp_(-1, 1),
    lambda t, x: t.addcmul_(t, x).tanh_(),
    lambda t, x: t.add_(x[:1] if t.ndim else x).sub_(x.sum(0) if t.ndim else 1),
    lambda t, x: t.masked_fill_(x > 0, 3.0),
    lambda t, x: t.__setitem__(x > 0, 2.0),
    lambda t, x: t.fill_(torch.tensor(0.25)),
    lambda t, x: t.normal_(),
    lambda t, x: F.dropout(t, inplace=True),
    lambda t, x: t.copy_(torch.randn_like(t)),
    lambda t, x: t.tril_() if t.ndim > 1 else t.zero_(),
    lambda t, x: t.cumsum_(0),
    lambda t, x: torch.add(x, 1, out=t),
    lambda t, x: t.copy_(t.flip(0) if t.ndim else -t),
    lambda t, x: torch._foreach_add_([t, x.clone()], [x, t.clone()]),
    lambda t, x: t.div_(t.norm() + 1).sub_((t * t + x).sqrt().nan_to_num()),
]


def pair(rng):
    """The same random parameter twice: plain, and sharded."""
    shape = rng.choice(SHAPES)
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.4 else range(len(shape))
    value = torch.empty_permuted(shape, list(order)).normal_()
    return nn.Parameter(value.clone()), nn.Parameter(value.clone())


def apply(function, tensor, seed):
    rng = random.Random(seed)
    for view in rng.choices(VIEWS, k=rng.choice([0, 0, 1, 2, 3])):
        tensor = view(tensor, rng)
    torch.manual_seed(seed)
    return function(tensor, torch.randn(tensor.shape))


def plain(value):
    return [plain(item) for item in value] if isinstance(value, list | tuple) else whole(value)


class Running(torch.optim.Optimizer):
    def step(self, *, work):
        return work()


@pytest.mark.rotated(3)
@pytest.mark.sampled(5)
@pytest.mark.parametrize("stepping", [False, True], ids=["outside a step", "inside a step"])
@on_ranks(1, 2, 3)
def test_random_reads_and_writes_through_random_views(stepping):
    rng = random.Random(0)
    expected, actual = zip(*(pair(rng) for _ in range(30)))
    holder = zcompile.shard(nn.ParameterList(actual))
    optimizer = Running(holder.parameters(), {})
    with torch.no_grad(), patient():
        for seed in range(500):
            index, function = rng.randrange(len(actual)), rng.choice(READS + WRITES)
            want = plain(apply(function, expected[index], seed))

            def work(index=index, function=function, seed=seed):
                return apply(function, actual[index], seed)

            got = plain(optimizer.step(work=work) if stepping else work())
            message = f"seed {seed}, line {function.__code__.co_firstlineno}: {{}}".format
            torch.testing.assert_close(got, want, msg=message)
            torch.testing.assert_close(whole(actual[index]), expected[index], check_stride=True, msg=message)


@on_ranks(3)
def test_gradients_through_random_views():
    rng = random.Random(1)
    expected, actual = zip(*(pair(rng) for _ in range(30)))
    zcompile.shard(nn.ParameterList(actual))
    for params in (expected, actual):
        terms = [apply(lambda t, x: (t * t * x).sum(), params[seed % 30], seed) for seed in range(120)]
        sum(terms).backward()
    torch.testing.assert_close([whole(param.grad) for param in actual], [param.grad for param in expected])


@on_ranks(2)
def test_pointwise_writes_and_norms_gather_no_weight():
    model = zcompile.shard(nn.Linear(100, 100))
    zcompile.comm_log.reset()
    with torch.no_grad(), patient():
        model.weight.mul_(2).add_(torch.ones(100, 100)).clamp_(max=3)
        torch._foreach_lerp_(list(model.parameters()), list(model.parameters()), 0.5)
        assert type(model.weight.t()[3:].unsqueeze(0)) is ShardedTensor and not count("allgather")
        torch._foreach_norm(list(model.parameters()))
    assert count("allgather") == 1 and count("allgather", "bytes") == 2 * 2 * 4


@on_ranks(2)
def test_a_random_fill_gives_ranks_different_rows():
    model = zcompile.shard(nn.Linear(5, 4))
    nn.init.normal_(model.weight)
    assert len(set(model.weight.flatten().tolist())) == 20


@on_ranks(2)
def test_what_would_lose_a_write_is_refused():
    model = zcompile.shard(nn.Linear(5, 4))
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"t_ cannot be applied to weight.*\.data"):
        model.weight.t_()
    with pytest.raises(ValueError, match="read-only"):
        model.weight.detach().numpy()[0] = 1
    with pytest.raises(RuntimeError, match="weight is sharded on cpu and cannot move to meta"):
        model.to("meta")
    with pytest.raises(RuntimeError, match="no local shard of its own"):
        model.weight.t().to_local()


@pytest.mark.skipif(not hasattr(torch, "_foreach_mm"), reason="needs a torch that has it")
@on_ranks(2)
def test_list_operators_that_are_not_pointwise():
    model, inputs = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(3, 4)), [torch.randn(3, 2)] * 2

    @torch.no_grad()
    def results():
        weights = [layer.weight for layer in model]
        return torch._foreach_mm(weights, inputs), torch._foreach_max(weights)

    expected = results()
    zcompile.shard(model)
    torch.testing.assert_close(results(), expected)
