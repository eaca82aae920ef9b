"""Runs a training script unsharded, with gradients averaged as DDP does, then sharded, and compares the two."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import zcompile
from support.models import WIDTH
from zcompile.control import agreement
from zcompile.tensor.subclass import ShardedTensor

both_paths = pytest.mark.parametrize(
    "path", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)


class Trial:
    """One run of a script. `path` is "whole", "eager", or the name of a compiler.

    The transport is the one that GPUs use, unless the test names another.
    """

    def __init__(self, path, device="cpu", **options):
        self.path, self.device, self.options = path, device, {"transport": "collective"} | options
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        self.generator = torch.Generator().manual_seed(7 + self.rank)
        self.seen, self._accumulating = {}, False
        torch.manual_seed(0)

    def prepare(self, model):
        model = model if self.device == "cpu" else model.to(self.device)
        if self.path == "eager":
            return zcompile.shard(model, **self.options)
        if self.path != "whole":
            return torch.compile(model, backend="zero3", options={"compiler": self.path} | self.options)
        for tensor in model.state_dict().values():
            tensor.copy_(_collective(dist.broadcast, tensor, 0))
        if self.options.get("broadcast_buffers", True):
            self._follow_first_ranks_buffers(model)
        return model

    def _follow_first_ranks_buffers(self, model):
        """As DDP does. A model whose buffers never change is left alone, so that its ranks may differ freely."""
        first, due = [buffer.clone() for buffer in model.buffers()], True

        def broadcast(module, args):
            nonlocal due
            if due and not all(map(torch.equal, first, model.buffers())):
                for buffer in model.buffers():
                    buffer.data.copy_(_collective(dist.broadcast, buffer, 0))
            due = torch.is_grad_enabled() and not self._accumulating

        if first:
            model.register_forward_pre_hook(broadcast, prepend=True)

    def inputs(self, *shape):
        return torch.randn(shape or (5, WIDTH), generator=self.generator).to(self.device)

    def loss(self, model, *args):
        output = model(self.inputs(), *args)
        return (output - self.inputs(*output.shape)).square().mean()

    def no_sync(self, model):
        """The reference's gradients are local until `sync`."""
        return mock.patch.object(self, "_accumulating", True) if self.path == "whole" else zcompile.no_sync(model)

    def sync(self, model):
        """Average the reference's gradients. A sharded model does it by itself."""
        for param in model.parameters() if self.path == "whole" else ():
            if _collective(dist.all_reduce, torch.tensor(float(param.grad is not None), device=self.device)):
                mine = torch.zeros_like(param) if param.grad is None else param.grad
                param.grad = mine.copy_(_collective(dist.all_reduce, mine) / self.world)

    def see(self, value):
        """Note a value that both runs must agree on."""
        self.seen[f"{len(self.seen)}"] = whole(value)

    def see_model(self, model):
        for name, param in model.named_parameters():
            self.seen[f"{len(self.seen)} {name}"] = whole(param)
            self.seen[f"{len(self.seen)} {name}.grad"] = whole(param.grad)

    def train(self, model, loss, optimizer=None, steps=3):
        """`loss` takes the step's number, and may run backward passes of its own and return None."""
        optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
        for step in range(steps):
            optimizer.zero_grad()
            if (value := loss(step)) is not None:
                value.backward()
            self.sync(model)
            optimizer.step()
        self.see_model(model)

    def fit(self, model, optimizer=None, steps=3):
        run = self.prepare(model)
        self.train(model, lambda _: self.loss(run), optimizer and optimizer(model.parameters()), steps)


def _collective(call, tensor, *args):
    value = tensor.detach().clone(memory_format=torch.contiguous_format)
    call(value, *args)
    return value


def whole(value):
    if isinstance(value, ShardedTensor):
        return value.detach().full_tensor()
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def matches_unsharded(script, path, tolerance=2e-5, lockstep=False, device="cpu", patience=0.3, **options):
    """With `lockstep`, also require that the ranks never fell back to peer fetches."""
    expected = Trial("whole", device)
    script(expected)
    zcompile.comm_log.reset()
    actual = Trial(path, device, **options)
    with patient(60 if lockstep else patience):
        script(actual)
    assert expected.seen
    torch.testing.assert_close(actual.seen, expected.seen, rtol=tolerance, atol=tolerance)
    if lockstep:
        assert not {"fetch", "push"} & set(zcompile.comm_log.summary())


def patient(seconds=60):
    """Set how long ranks wait for a silent peer: long, so that a loaded machine keeps them in step, or short.

    A pair gives the wait for a peer that is in a collective of the user's, and for one that is expected.
    """
    least, straggler = seconds if isinstance(seconds, tuple) else (seconds, seconds)
    return mock.patch.multiple(agreement, MIN_PATIENCE=least, STRAGGLER_PATIENCE=straggler)


def count(kind, field="count"):
    return zcompile.comm_log.summary().get(kind, {}).get(field, 0)
