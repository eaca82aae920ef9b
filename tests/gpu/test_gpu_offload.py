"""Offload on CUDA tensors."""

import contextlib
from unittest import mock

import pytest
import torch
from support.gpus import every_path
from support.models import Stack
from support.ranks import on_gpus
from support.reference import count, matches_unsharded, whole
from support.stress import SlowStreams
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import zcompile
from zcompile.comm import streams
from zcompile.runtime.context import runtime_of
from zcompile.sharding.contexts import sharded_weights


@pytest.mark.rotated(3)
@pytest.mark.sampled(5)
@pytest.mark.parametrize("offload", ["optimizer", "parameters"])
@pytest.mark.parametrize("kind", ["foreach", "fused"])
@every_path
@on_gpus(1, 2)
def test_offload(path, kind, offload):
    def script(trial):
        model = Stack(depth=8, width=301)
        run, optimizer = trial.prepare(model), torch.optim.AdamW(model.parameters(), eps=1e-3, **{kind: True})
        for _ in range(3):
            optimizer.zero_grad()
            run(trial.inputs(4, 301)).square().mean().backward()
            trial.sync(model)
            trial.see(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step()
        trial.see_model(model)
        for param in model.parameters() if trial.path != "whole" else ():
            assert param.is_cuda and param.to_local().is_pinned()
            assert param.grad.to_local().is_cpu and optimizer.state[param]["exp_avg"].to_local().is_cpu

    with mock.patch.object(streams, "streams_for", SlowStreams):
        matches_unsharded(script, path, 1e-4, lockstep=True, device="cuda", offload=offload)
    assert count("upload") and count("download")


@pytest.mark.parametrize("offload", ["optimizer", "parameters"])
@on_gpus(1)
def test_offloaded_rows_cross_the_bus_in_the_dtype_that_is_logged_and_are_cast_once(offload):
    class Copies(TorchDispatchMode):
        uploaded = cast = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if types and Tensor not in types:
                return NotImplemented
            if op is torch.ops.aten.copy_.default and args[1].is_cpu:
                self.uploaded += args[1].nbytes * args[0].is_cuda
                self.cast += args[1].numel() * (args[0].dtype != args[1].dtype)
            return op(*args, **kwargs or {})

    model = zcompile.shard(Stack(depth=8, width=301), offload=offload, param_dtype="bfloat16", memory_budget="min")
    x, optimizer = torch.ones(301, device="cuda"), torch.optim.SGD(model.parameters(), lr=1)
    for _ in range(2):
        zcompile.comm_log.reset()
        with torch.no_grad(), Copies() as copies:
            outputs = [model(x) for _ in range(2)]
        assert copies.uploaded == count("upload", "bytes") > 0
        assert copies.cast == sum(param.numel() for param in model.parameters())
        model(x).sum().backward()
        optimizer.step()
    whole = Stack(depth=8, width=301).cuda()
    whole.load_state_dict(zcompile.full_state_dict(model))
    with torch.autocast("cuda", torch.bfloat16):
        assert torch.equal(model(x), whole(x)) and not torch.equal(outputs[0], whole(x))


@pytest.mark.rotated(3)
@pytest.mark.sampled(3)
@pytest.mark.parametrize("options", [{}, {"stage": 2}, {"offload": "optimizer"}], ids=str)
@pytest.mark.parametrize("path", ["eager", "aot_eager"])
@on_gpus(1, 2)
def test_the_device_is_free_inside_offloaded_and_training_goes_on(path, options):
    def script(trial):
        model = Stack(depth=8, width=301)
        run, optimizer = trial.prepare(model), torch.optim.AdamW(model.parameters(), eps=1e-3)
        for step in range(4):
            run(trial.inputs(4, 301)).square().mean().backward()
            before = torch.cuda.memory_allocated() - others
            with zcompile.offloaded(model, optimizer) if step and trial.path != "whole" else contextlib.nullcontext():
                assert not step or trial.path == "whole" or torch.cuda.memory_allocated() - others < 0.02 * before
                if step == 2:
                    with torch.no_grad():
                        trial.see(run(trial.inputs(4, 301)).cpu())
                        model.layers[0].bias.add_(1)
            run(trial.inputs(4, 301)).square().mean().backward()
            trial.sync(model)
            optimizer.step()
            optimizer.zero_grad()
        trial.see([whole(param).cpu() for param in model.parameters()])
        assert trial.path == "whole" or all(p.to_local().is_cuda != ("offload" in options) for p in model.parameters())

    warm = zcompile.shard(Stack())  # its runtime has buffers that every model shares
    others = torch.cuda.memory_allocated()
    matches_unsharded(script, path, 1e-4, lockstep=True, device="cuda", **options)
    del warm


@on_gpus(2)
def test_an_error_inside_offloaded_brings_the_model_back_and_an_engines_peak_is_not_reserved():
    model = zcompile.shard(Stack(depth=8, width=301))
    optimizer, budget = torch.optim.SGD(model.parameters()), runtime_of(sharded_weights(model)[0]).budget
    with pytest.raises(KeyError), zcompile.offloaded(model):
        raise KeyError
    for _ in range(3):
        model(torch.ones(301, device="cuda")).sum().backward()
        optimizer.step()
        with zcompile.offloaded(model, optimizer):
            torch.empty(2**26, device="cuda")
    assert budget._unseen < 2**24
    with zcompile.offloaded(model, optimizer):
        left = torch.empty(2**26, device="cuda")
    assert budget._unseen >= left.nbytes
