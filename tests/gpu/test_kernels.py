"""Kernels that only a GPU has, and kernels that take raw pointers."""

from unittest import mock

import pytest
import torch
from support.gpus import needs
from support.ranks import on_gpus
from support.reference import matches_unsharded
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
        with pytest.raises(ShardingError, match=r"weight is sharded, so it has no address.*full_tensor\(\)"):
            doubled(tensor)
    assert torch.equal(doubled(model.weight.full_tensor()), expected)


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
