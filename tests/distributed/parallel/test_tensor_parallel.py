"""A model that torch's tensor parallelism has split, sharded over the other dimension of a 2 x 2 mesh."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from support.ranks import on_ranks
from support.reference import both_paths, count, patient
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import zcompile
from zcompile import compat
from zcompile.comm import process_group

pytestmark = pytest.mark.skipif(not compat.distributed.DTENSOR_SUBCLASSES, reason="needs torch 2.13")


@functools.cache
def mesh(names=("dp_shard", "tp")):
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=names)


def build(seed=0):
    torch.manual_seed(seed)
    layers = nn.Embedding(9, 7), nn.Linear(7, 10), nn.Tanh(), nn.Linear(10, 7), nn.LayerNorm(7), nn.Linear(7, 5)
    return nn.Sequential(*layers)


def split(model, names=("dp_shard", "tp")):
    plan = {"1": ColwiseParallel(), "3": RowwiseParallel(), "5": ColwiseParallel(output_layouts=Replicate())}
    return parallelize_module(model, mesh(names)["tp"], plan)


def train(run, optimizer, parts, steps=range(3)):
    """Of each step's batch of two parts, this rank takes `parts`."""
    norms = []
    for step in steps:
        tokens = torch.randint(9, (2, 6), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        run(tokens[parts].flatten()).square().mean().backward()
        norms.append(nn.utils.clip_grad_norm_(run.parameters(), 0.1, foreach=bool(step % 2)))
        optimizer.step()
    return norms


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-5)


@pytest.mark.rotated(3)
@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("path", "kind", "planned", "names"),
    [
        ("eager", {}, True, ("dp_shard", "tp")),
        ("eager", {"foreach": True}, True, ("tp", "dp_shard")),
        ("eager", {}, False, ("dp_shard", "tp")),
        ("aot_eager", {"fused": True}, True, ("dp_shard", "tp")),
        ("inductor", {"fused": True}, True, ("dp_shard", "tp")),
    ],
    ids=["default", "foreach", "no plan", "compiled", "inductor"],
)
@on_ranks(4)
def test_it_matches_with_an_optimizer_built_before(path, kind, planned, names):
    plain, grid = build(), mesh(names)
    expected = train(plain, torch.optim.AdamW(plain.parameters(), 0.01, eps=1e-3), [0, 1])
    model = build(dist.get_rank())
    run = split(model, names) if planned else model
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, **kind)
    options = {"mesh": grid, "transport": "collective"}
    if path == "eager":
        zcompile.shard(model, **options)
    else:
        run = torch.compile(model, backend="zero3", options=options | {"compiler": path})
    zcompile.comm_log.reset()
    with patient():
        close(train(run, optimizer, [grid.get_local_rank("dp_shard")]), expected)
    assert count("reduce_scatter") and not count("fetch")
    close(zcompile.full_state_dict(model), dict(plain.state_dict()))
    close([param.grad.full_tensor() for param in model.parameters()], [param.grad for param in plain.parameters()])
    moment = optimizer.state[model[1].weight]["exp_avg"].to_local()
    assert len(moment.to_local() if planned else moment) in ((2, 3) if planned else (5,))
    assert path == "eager" or "Graphs: 1." in str(zcompile.explain(model, picture=None))


@pytest.mark.rotated(2)
@pytest.mark.sampled(2)
@both_paths
@on_ranks(4)
def test_hooks_and_frozen_weights(path):
    plain, model, seen = build(), zcompile.shard(split(build()), compiler="aot_eager"), []
    for each in (plain, model):
        each[1].bias.requires_grad_(False)
        each[3].weight.register_hook(lambda grad: seen.append(grad.shape) or grad * 2)
    train(plain, torch.optim.SGD(plain.parameters(), 1), [0, 1])
    run = model if path == "eager" else torch.compile(model, backend="zero3")
    train(run, torch.optim.SGD(model.parameters(), 1), [mesh().get_local_rank("dp_shard")])
    close(zcompile.full_state_dict(model), dict(plain.state_dict()))
    assert seen == [(7, 10)] * 6 and model[1].bias.grad is None


@on_ranks(4)
def test_checkpoints_move_between_split_and_unsplit_models(tmp_path):
    plain = build()
    train(plain, torch.optim.Adam(plain.parameters(), 0.01, eps=1e-3), [0, 1], range(3))
    for step, is_split in enumerate((True, False, True)):
        model = zcompile.shard(split(build(step)) if is_split else build(step))
        optimizer = torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)
        if step:
            zcompile.load_checkpoint(tmp_path, model, optimizer)
        train(model, optimizer, [dist.get_rank() // 2], [step])
        zcompile.save_checkpoint(tmp_path, model, optimizer)
    close(load_file(zcompile.export(model, tmp_path / "out") / "model.safetensors"), dict(plain.state_dict()))
    dcp.save(model.state_dict(), checkpoint_id=tmp_path / "stock")
    other = zcompile.shard(split(build(7)))
    dcp.load(other.state_dict(), checkpoint_id=tmp_path / "stock")
    close(zcompile.full_state_dict(other), dict(plain.state_dict()))


@on_ranks(4)
def test_what_is_refused():
    with pytest.raises(ValueError, match="'dp_replicate', 'dp_shard' or 'tp'"):
        zcompile.shard(split(build(), ("data", "tp")), mesh=mesh(("data", "tp"))["data"])
    model = zcompile.shard(split(build()))
    assert model.to("cpu") is model
    with pytest.raises(RuntimeError, match="cannot be copied or pickled"):
        copy.deepcopy(model[1].weight)
    with pytest.raises(RuntimeError, match="Convert the model before splitting"):
        model[1].double()


@on_ranks(4)
def test_the_data_dimension_alone_stands_for_the_whole_mesh():
    options = {"mesh": mesh()["dp_shard"], "compiler": "aot_eager"}
    model, tokens = zcompile.shard(split(build()), **options), torch.arange(6)
    torch.testing.assert_close(zcompile.shard(model, **options)(tokens), build()(tokens))


class Scaled(torch.optim.Optimizer):
    """Its operands include a partial sum, and a split tensor that is smaller than the result."""

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            rows = param.abs().mean(-1, keepdim=True)
            torch.mul(rows, param.grad, out=(update := torch.empty_like(param)))
            param.sub_(update / (param.square().sum() * 0.01 + param.grad.abs() + 1))


@on_ranks(4)
def test_a_hand_written_step_a_whole_weight_in_the_loss_and_an_assigned_gradient():
    def run(model, replicas):
        weight = model[1].weight
        noise = sum(torch.full(weight.shape, replica + 1.0) for replica in replicas) / len(replicas)
        weight.grad = noise
        whole = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
        (model(torch.arange(6)).square().mean() + whole.square().sum()).backward()
        Scaled(model.parameters(), {}).step()
        return zcompile.full_state_dict(model)

    model = zcompile.shard(split(build()), mesh=mesh())
    torch.testing.assert_close(run(model, [dist.get_rank() // 2]), run(build(), [0, 1]))
    with pytest.raises(RuntimeError, match=r"\.data cannot be replaced"):
        model[1].weight.data = torch.ones(10, 7)


@on_ranks(4)
def test_what_is_refused_or_left_exact():
    with pytest.raises(ValueError, match="tensor parallelism has split it"):
        zcompile.shard(split(build()), mesh=mesh(), tile_tokens=2, tile_modules=["1"])
    model = zcompile.shard(split(build()), mesh=mesh(), quantize_weights=True, compiler="aot_eager")
    assert [bool(compat.distributed.local_of(model[n].weight)._weight.quantizer) for n in (0, 1)] == [False, True]
    with pytest.raises(RuntimeError, match="Call parallelize_module first"):
        parallelize_module(
            zcompile.shard(build(), mesh=mesh()), mesh()["tp"], {"1": ColwiseParallel()}, src_data_rank=None
        )


@on_ranks(4)
def test_ranks_that_belong_to_different_numbers_of_groups_can_make_one():
    dist.new_group([0, 3])
    assert (
        process_group.group_of((0, 1, 2)).size() == 3
        if dist.get_rank() < 3
        else process_group.group_of((3,)).size() == 1
    )
