"""`zcompile.optim.Muon`, against torch's on the whole model."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import language_loss, llama
from support.ranks import on_ranks
from support.reference import Trial, count, matches_unsharded
from support.simulator import Simulator
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import zcompile
from zcompile import compat

SHAPES = [(37, 16), (16, 37), (16, 16), (2, 300), (5, 3), (1, 1), (7, 9, 5), (2, 40, 12), (12, 4, 6)]


def script(trial, **settings):
    """The reference holds each matrix of a stack as a parameter of its own. The last parameter has no gradient."""
    model = trial.prepare(nn.ParameterList(torch.randn(shape) for shape in [*SHAPES, (3, 3)]))
    whole = trial.path == "whole"
    matrices = [[nn.Parameter(m) for m in p.detach().view(-1, *p.shape[-2:])] if whole else [p] for p in model]
    kind = torch.optim.Muon if whole else zcompile.optim.Muon
    optimizer = kind([matrix for own in matrices for matrix in own], lr=0.02, **settings)
    for _ in range(3):
        model.zero_grad()
        sum((param * trial.inputs(*param.shape)).sum() for param in list(model)[:-1]).backward()
        trial.sync(model)
        for param, own in zip(model, matrices) if whole else ():
            for matrix, grad in zip(own, () if param.grad is None else param.grad.view(-1, *param.shape[-2:])):
                matrix.grad = grad
        optimizer.step()
    trial.see_model(model)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "settings", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}], ids=str
)
@on_ranks(1, 2, 3, 4)
def test_it_gives_torchs_weights(settings):
    matches_unsharded(lambda trial: script(trial, **settings), "eager", 1e-3, lockstep=True)


@pytest.mark.parametrize("replicas", [1, 2])
@on_ranks(4)
def test_each_matrix_is_orthogonalized_once_and_replicas_stay_equal(replicas):
    mesh = init_device_mesh("cpu", (replicas, 4 // replicas), mesh_dim_names=("dp_replicate", "dp_shard"))
    matches_unsharded(script, "eager", 1e-3, mesh=mesh)
    trial, calls = Trial("eager", mesh=mesh), [None] * 4
    with mock.patch.object(compat.optimizers, "newton_schulz", wraps=compat.optimizers.newton_schulz) as counted:
        script(trial)
    dist.all_gather_object(calls, (counted.call_count, trial.seen))
    assert sum(number for number, _ in calls) == 3 * (6 + 7 + 2 + 12)
    torch.testing.assert_close(calls[0][1], calls[-1][1], rtol=0, atol=0)


@pytest.mark.parametrize("offload", [None, "optimizer"])
@on_ranks(3)
def test_no_race(offload):
    with Simulator().installed() as simulator:
        matches_unsharded(script, "eager", 1e-3, offload=offload)
    assert not simulator.races


@on_ranks(2)
def test_state_goes_to_torchs_and_back_and_the_step_gathers_nothing():
    model = Trial("eager").prepare(nn.Linear(8, 6, bias=False))
    ours = zcompile.optim.Muon(model.parameters(), 0.1, momentum=0.9)
    for optimizer in (theirs := torch.optim.Muon(model.parameters()), ours):
        model(torch.ones(8)).sum().backward()
        zcompile.comm_log.reset()
        ours.step()
        assert not count("allgather") and count("all_to_all") == 2
        optimizer.load_state_dict(copy.deepcopy((ours if optimizer is theirs else theirs).state_dict()))
    assert ours.param_groups[0].keys() == theirs.param_groups[0].keys() and theirs.param_groups[0]["momentum"] == 0.9
    with pytest.raises(ValueError, match=r"not torch.float32\[3\]\. Give other parameters to AdamW"):
        zcompile.optim.Muon([torch.ones(3)])


@on_ranks(2)
def test_a_config_leaves_embeddings_the_head_and_vectors_to_adamw(tmp_path):
    def train(trial):
        model = llama()
        hidden = [param for name, param in model.named_parameters() if "proj" in name]
        if trial.path == "whole":
            others = [param for param in trial.prepare(model).parameters() if not any(param is p for p in hidden)]
            optimizers = [torch.optim.Muon(hidden, 0.02, 0.1), torch.optim.AdamW(others, 0.01, (0.9, 0.95), 1e-3, 0.1)]
        else:
            params = {"muon_lr": 0.02, "lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}
            config = {"train_batch_size": 4, "optimizer": {"type": "Muon", "params": params}}
            optimizers = [zcompile.initialize(model=model, config=config | {"compile": {"disable": True}})[1]]
        for _ in range(3):
            language_loss(model, trial).backward()
            trial.sync(model)
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()
            if trial.path != "whole":
                zcompile.save_checkpoint(tmp_path, model, optimizers)
                zcompile.load_checkpoint(tmp_path, model, optimizers)
        copy.deepcopy(optimizers)[0].step()
        trial.see_model(model)

    matches_unsharded(train, "eager", 1e-3)


def _muon_engine(model):
    params = {"lr": 0.02, "eps": 1e-3, "weight_decay": 0.0}
    config = {"train_batch_size": 3, "optimizer": {"type": "Muon", "params": params}, "compile": {"disable": True}}
    return zcompile.initialize(model=model, config=config | {"gradient_clipping": 0})[0]


@pytest.mark.parametrize(("shape", "matrices"), [((5, 4, 3, 2), (1, 5, 24)), ((2, 2, 2, 7, 5), (8, 7, 5))])
@on_ranks(3)
def test_a_config_orthogonalizes_convolutions_as_deepspeed_does(shape, matrices):
    torch.manual_seed(0)
    start, gradient = torch.randn(shape), torch.randn(shape)
    expected = [nn.Parameter(matrix) for matrix in start.clone().view(matrices)]
    for matrix, own in zip(expected, gradient.view(matrices)):
        matrix.grad = own
    torch.optim.Muon(expected, 0.02, 0.0).step()
    engine = _muon_engine(model := nn.ParameterList([start]))
    engine.backward((model[0] * gradient).sum())
    engine.step()
    torch.testing.assert_close(model[0].full_tensor().view(matrices), torch.stack(expected), rtol=0, atol=1e-3)


@on_ranks(3)
def test_a_checkpoint_in_which_adamw_had_the_convolutions_resumes_so(tmp_path):
    def build():
        torch.manual_seed(0)
        return _muon_engine(nn.Sequential(nn.Conv2d(2, 5, 2), nn.Flatten(), nn.Linear(5, 4)))

    def step(engine):
        engine.backward(engine(torch.ones(1, 2, 2, 2)).square().sum())
        engine.step()
        return zcompile.full_state_dict(engine.module)

    with mock.patch("zcompile.deepspeed.optimizers._is_hidden_matrix", lambda param: param.ndim == 2):
        older = build()
    step(older)
    older.save_checkpoint(tmp_path)
    (resumed := build()).load_checkpoint(tmp_path)
    torch.testing.assert_close(step(resumed), step(older), rtol=0, atol=0)
