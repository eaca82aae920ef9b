"""Kernels that only a GPU has, and kernels that take raw pointers."""

import os
from unittest import mock

import pytest
import torch
from support import gpus
from support.gpus import needs
from support.models import llama
from support.ranks import Pool, on_gpus
from support.reference import Trial, matches_unsharded
from torch import nn

import zcompile
from zcompile.errors import ShardingError


@needs("triton")
@on_gpus(1, 2)
def test_a_triton_kernel_gets_no_null_pointer_and_works_on_the_whole_tensor():
    from support.kernels import doubled

    model = nn.Linear(4, 4).cuda()
    expected = 2 * model.weight.detach()
    zcompile.shard(model)
    for tensor in (model.weight, model.weight.data, model.weight.contiguous(), model.weight.view(-1)):
        assert torch.equal(doubled(tensor).view(4, 4), expected)
    assert torch.equal(doubled(model.weight[2:]), expected[2:])
    model(torch.ones(4, device="cuda")).sum().backward()
    with pytest.raises(ShardingError, match=r"no address for a kernel that may write to it.*full_tensor\(\)"):
        doubled(model.weight.grad)


@needs("triton")
@pytest.mark.parametrize("path", ["eager", "aot_eager"])
@on_gpus(3)
def test_a_triton_kernel_in_a_custom_function(path):
    from support.kernels import ScaleRows

    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.weight = nn.Linear(16, 16), nn.Parameter(torch.randn(16))

        def forward(self, x):
            return ScaleRows.apply(self.linear(x), self.weight).tanh()

    def script(trial):
        model = nn.Sequential(Scaled(), Scaled())
        run = trial.prepare(model)
        trial.train(model, lambda _: run(trial.inputs(3, 16)).square().mean())
        assert trial.path != "aot_eager" or "Graphs: 1." in str(zcompile.explain(model, None))

    matches_unsharded(script, path, 1e-4, lockstep=True, device="cuda")


@needs("triton")
@pytest.mark.parametrize("path", ["eager", "aot_eager"])
@on_gpus(2)
def test_a_triton_kernel_that_writes_a_weight_is_refused(path):
    from support.kernels import halve

    class Decaying(nn.Linear):
        def forward(self, x):
            halve[(1,)](self.bias.detach(), 16)
            return x * self.bias

    model = Decaying(16, 16)
    run = Trial(path, "cuda").prepare(model)
    with pytest.raises(ShardingError, match="A kernel has written to bias"):
        for _ in range(3):
            run(torch.ones(16, device="cuda"))
            torch.cuda.synchronize()


@pytest.mark.rotated(4)
@gpus.needs_gpus()
@needs("transformers", "accelerate", "liger_kernel")
@pytest.mark.sampled(2)
@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_trainer_with_ligers_kernels_matches_its_stock_self(compiler, tmp_path):
    """Liger patches transformers for the whole process, so these ranks serve no other test."""
    pool = Pool(2, "nccl" if gpus.COUNT > 1 else "gloo", "cuda")
    pool.run(_train_with_liger, folder=tmp_path, compiler=compiler)
    pool.close()


def _train_with_liger(folder, compiler):
    import transformers
    from support.trainers import arguments, assert_alike, launched, outcome, padded, sequences

    from zcompile.integrations.transformers import Trainer

    def train(kind, **options):
        with launched(), mock.patch.dict(os.environ, ACCELERATE_BYPASS_DEVICE_MAP="true"):
            torch.manual_seed(0)
            changes = {
                "use_cpu": False,
                "max_steps": 2,
                "gradient_accumulation_steps": 1,
                "dataloader_pin_memory": False,
            }
            args = arguments(folder, use_liger_kernel=True, ddp_backend=torch.distributed.get_backend(), **changes)
            trainer = kind(llama(), args, padded, sequences(8), **options)
            trainer.train()
            assert "Liger" in repr(trainer.model)
            return {name: value.cpu() for name, value in outcome(trainer).items()}

    expected = train(transformers.Trainer)
    assert_alike(train(Trainer, zcompile={"compiler": compiler}), expected, 1e-4)


@on_gpus(1, 2)
def test_a_recurrent_layer_whose_cuda_path_compares_pointers():
    def script(trial):
        model = nn.RNN(11, 7)
        run = trial.prepare(model)
        with mock.patch.object(torch.backends.cudnn, "is_acceptable", lambda _: trial.path != "whole"):
            model.flatten_parameters()  # the stand-in has no cuDNN, and would skip it
        trial.train(model, lambda _: run(trial.inputs(3, 2, 11))[0].square().mean())

    with torch.backends.cudnn.flags(enabled=torch.backends.cudnn.is_available(), allow_tf32=False):
        matches_unsharded(script, "eager", 1e-4, device="cuda")
