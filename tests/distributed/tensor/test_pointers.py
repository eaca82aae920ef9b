"""Kernels that take a weight's raw pointer, through ctypes."""

import ctypes

import pytest
import torch
from support.memory import peak_bytes
from support.ranks import on_ranks
from support.reference import Trial, both_paths, count, matches_unsharded, patient
from torch import nn

import zcompile
from zcompile.errors import ShardingError

_move = ctypes.memmove


def by_number(weight):
    copy = torch.empty(weight.shape)
    ctypes.memmove(ctypes.c_void_p(copy.data_ptr()), int(weight.data_ptr()), 4 * weight.numel())
    return copy


def by_argument(weight):
    copy = torch.empty(weight.shape)
    _move(copy.data_ptr(), weight.data_ptr(), weight.nbytes)
    return copy


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, read):
        ctx.save_for_backward(x, weight)
        ctx.read = read
        return x @ read(weight).T + read(bias[1:])

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ ctx.read(weight), grad.T @ x, nn.functional.pad(grad.sum(0), (1, 0)), None


class Layer(nn.Module):
    def __init__(self, read, width=11):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(width, width) / width), nn.Parameter(torch.randn(width + 1))
        self.read = read

    def forward(self, x):
        return Product.apply(x, self.weight, self.bias, self.read).tanh()


@pytest.mark.rotated(3)
@pytest.mark.parametrize("read", [by_number, by_argument])
@pytest.mark.parametrize("transport", ["collective", pytest.param("shared_memory", marks=pytest.mark.exhaustive)])
@both_paths
@on_ranks(3)
def test_a_kernel_in_a_custom_function_gets_the_whole_weight(path, transport, read):
    def script(trial):
        trial.fit(nn.Sequential(Layer(read), Layer(read), Layer(read)))

    matches_unsharded(script, path, lockstep=True, transport=transport)


@on_ranks(2)
def test_the_copies_do_not_pile_up_and_are_the_prefetched_ones():
    depth, width = 32, 257

    def step(run):
        zcompile.comm_log.reset()
        with patient():
            run(torch.ones(1, width, requires_grad=True)).sum().backward()

    def prepare():
        run = Trial("eager").prepare(nn.Sequential(*(Layer(by_number, width) for _ in range(depth))))
        step(run), step(run)
        run.zero_grad()
        return run

    whole = depth * width**2 * 4
    assert peak_bytes(prepare, step)[0] < 1.9 * whole and count("allgather", "bytes") < 2.1 * whole


@on_ranks(2)
def test_a_caller_that_cannot_be_served_is_told_the_way_out():
    class Writing(torch.optim.SGD):
        def step(self):
            by_number(self.param_groups[0]["params"][0])

    model = zcompile.shard(nn.Linear(3, 3))
    for read in (by_number, by_argument):
        with pytest.raises((ShardingError, ctypes.ArgumentError), match=r"outside a custom autograd Function.*full_t"):
            read(model.weight)
    with pytest.raises(ShardingError, match="no address for a kernel that may write to it"):
        Writing(model.parameters()).step()


@on_ranks(2)
def test_a_kernel_sees_a_write_made_earlier_in_the_same_call():
    class Rereading(nn.Linear):
        def forward(self):
            before = by_number(self.weight)
            self.weight.data.add_(1)
            return by_number(self.weight) - before

    torch.testing.assert_close(zcompile.shard(Rereading(3, 3), transport="collective")(), torch.ones(3, 3))


WRITES = {
    "all": lambda weight: ctypes.memset(int(weight.data_ptr()), 0, weight.nbytes),
    "one element": lambda weight: ctypes.memset(int(weight.data_ptr() + 12), 1, 4),
    "a view": lambda weight: ctypes.memset(int(weight.data[2].data_ptr()), 0, 8),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("transport", ["collective", "shared_memory"])
@on_ranks(3)
def test_a_write_through_an_address_is_refused_and_changes_nothing(transport, write):
    class Writing(nn.Linear):
        def forward(self, x):
            WRITES[write](self.weight)
            return x

    model = zcompile.shard(Writing(5, 7), transport=transport)
    before = model.weight.full_tensor()
    with pytest.raises(ShardingError, match="A kernel has written to weight through its address"):
        model(torch.ones(5))
        torch.optim.SGD(model.parameters()).step()
    assert torch.equal(model.weight.full_tensor(), before)
