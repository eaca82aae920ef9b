"""Replicas, secondary shards and quantized communication, on 2 x 2 ranks."""

import contextlib
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.jobs import Job, assert_same
from support.models import Stack
from support.ranks import on_ranks, run_on
from support.reference import Trial, both_paths, count, matches_unsharded, patient
from support.simulator import Simulator
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import zcompile
from zcompile.comm import transport
from zcompile.comm.layout import Layout
from zcompile.comm.topology import counterparts, neighbours, per_host, run_size

QUANTIZED = {"quantize_weights": True, "quantize_gradients": True, "compiler": "aot_eager"}
_meshes = {}


def hybrid(shape=(2, 2), names=("dp_replicate", "dp_shard")):
    if (shape, names) not in _meshes:
        _meshes[shape, names] = DeviceMesh("cpu", torch.arange(4).view(shape), mesh_dim_names=names)
    return {"mesh": _meshes[shape, names]}


SETUPS = {
    "hybrid": hybrid,
    "transposed": lambda: hybrid(names=("dp_shard", "dp_replicate")),
    "replicas only": lambda: hybrid((4, 1)),
    "secondary": lambda: {"secondary_shards": 2},
    "secondary, larger than the world": lambda: {"secondary_shards": 16},
    "both": lambda: hybrid() | {"secondary_shards": 1},
}


def train(trial, width=301):
    """The last layer has fewer rows than a group has ranks."""
    model = nn.Sequential(Stack(8, width), nn.Linear(width, 1))
    run, optimizer = trial.prepare(model), torch.optim.AdamW(model.parameters(), eps=1e-3)
    for _ in range(2):
        optimizer.zero_grad()
        for _ in range(2):
            run(trial.inputs(2, width)).square().mean().backward()
        trial.sync(model)
        trial.see(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        optimizer.step()
    trial.see_model(model)
    return model


def step_with_values_that_differ(model):
    model(torch.ones(11)).sum().backward()
    with pytest.warns(match="hold different values") if dist.get_rank() else contextlib.nullcontext():
        torch.optim.SGD(model.parameters(), lr=0.1).step()


def same_everywhere(model):
    states = [None] * 4
    dist.all_gather_object(states, zcompile.full_state_dict(model))
    for state in states:
        assert_same(state, states[0])


@pytest.mark.rotated(3)
@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("setup", "path"), [*((setup, "eager") for setup in SETUPS), ("hybrid", "aot_eager"), ("secondary", "aot_eager")]
)
@on_ranks(4)
def test_it_matches_the_unsharded_model(setup, path):
    matches_unsharded(train, path, lockstep=True, **SETUPS[setup]())


@pytest.mark.parametrize("setup", ["hybrid", "secondary"])
@on_ranks(4)
def test_ranks_may_differ_and_replicas_stay_the_same(setup):
    def script(trial):
        model = Stack(4)
        run, rng = trial.prepare(model), random.Random(trial.rank)

        def loss(step):
            trial.loss(run, [0, 1]).backward()
            for _ in range((trial.rank + step) % 3):
                trial.loss(run, rng.sample(range(3), 2)).backward()

        trial.train(model, loss, steps=4)
        if trial.path != "whole":
            torch.manual_seed(trial.rank)
            nn.init.normal_(model.layers[0].weight)
            model.layers[1].weight.data.copy_(torch.randn(11, 11))
            model.layers[1].bias.data = torch.randn(11)
            step_with_values_that_differ(model)
            same_everywhere(model)

    matches_unsharded(script, "eager", **SETUPS[setup]())


@contextlib.contextmanager
def bytes_between_hosts():
    sent, exchange = [0], transport.PairwiseTransport._exchange

    def counted(self, pairs):
        sent[0] += sum(data.nbytes for peer, data, _ in pairs if self._members[peer] // 2 != dist.get_rank() // 2)
        return exchange(self, pairs)

    with mock.patch.object(transport.PairwiseTransport, "_exchange", counted):
        yield sent


@pytest.mark.rotated(4)
@pytest.mark.sampled(2)
@both_paths
@on_ranks(4)
def test_what_crosses_between_hosts(path):
    def crossing(**options):
        model = Stack(16, 256)
        run, optimizer = Trial(path, **options).prepare(model), torch.optim.SGD(model.parameters())
        for _ in range(2):
            with patient(), bytes_between_hosts() as sent:
                run(torch.ones(2, 256)).sum().backward()
                optimizer.step()
        return round(4 * sent[0] / sum(param.nbytes for param in model.parameters()), 1)

    assert crossing() > 5.4
    assert crossing(secondary_shards=2) == 4
    assert crossing(**hybrid()) == 2
    assert crossing(secondary_shards=2, **QUANTIZED) == 0.7


@pytest.mark.parametrize("setup", ["secondary", "hybrid", "secondary, larger than the world"])
@on_ranks(4)
def test_quantized_training_is_close_and_reads_stay_exact(setup):
    def script(trial):
        model = Stack(3, 301)
        plain = {key: value.clone() for key, value in model.state_dict().items()}
        run = trial.prepare(model)
        trial.train(
            model, lambda _: run(trial.inputs(8, 301)).square().sum(), torch.optim.SGD(model.parameters(), 0), 2
        )
        run(trial.inputs(8, 301))
        assert_same({key: value.clone() for key, value in model.state_dict().items()}, plain)
        with zcompile.gathered(model) if trial.path != "whole" else contextlib.nullcontext():
            assert_same(model.layers[2].weight * 1, plain["layers.2.weight"])
        return model, trial.seen

    with patient():
        _, exact = script(Trial("whole"))
        model, seen = script(Trial("eager", memory_budget="1GiB", **SETUPS[setup](), **QUANTIZED))
        for key in (key for key in exact if key.endswith("weight.grad")):
            assert 0.01 < (seen[key] - exact[key]).norm() / exact[key].norm() < 0.15
        torch.optim.SGD(model.parameters(), 0.1).step()
        same_everywhere(model)


@pytest.mark.parametrize("setup", ["hybrid", "secondary"])
@on_ranks(4)
def test_there_is_no_race(setup):
    with Simulator().installed() as simulator, patient():
        train(Trial("eager", **SETUPS[setup](), **QUANTIZED), 64)
    assert simulator.races == [] and count("reduce_scatter")
    assert not simulator.side_allocations


def go_on(folder, setup):
    job = Job(0, noisy=False, **SETUPS[setup]() if setup else {})
    (job.load(folder) if any(folder.iterdir()) else job).train(1).save(folder)
    zcompile.export(job.model, folder / "export")


def test_checkpoints_move_between_layouts(tmp_path):
    for world, setup in ((4, "hybrid"), (4, "secondary"), (3, None), (4, "transposed")):
        run_on(world, go_on, folder=tmp_path, setup=setup)
    resumed, unbroken = Job(9, noisy=False, path="whole").load(tmp_path), Job(0, noisy=False, path="whole").train(4)
    torch.testing.assert_close(resumed.state(), unbroken.state(), rtol=1e-4, atol=1e-5)


@on_ranks(4)
def test_config_keys_and_sizes_that_do_not_divide():
    zero = {"stage": 3, "mics_shard_size": 2, "zero_quantized_weights": True}
    config = {"train_batch_size": 8, "zero_optimization": zero, "compile": {"disable": True, "backend": "aot_eager"}}
    engine, *_ = zcompile.initialize(model=Stack(1, 12), config=config)
    assert engine.train_micro_batch_size_per_gpu() == 2 and len(engine.layers[0].weight.to_local()) == 6
    model = Stack()
    with pytest.raises(ValueError, match=r"secondary_shards=3 does not divide the 4 ranks.*Use 2, 4"):
        zcompile.initialize(model=model, config=config | {"zero_optimization": {"zero_hpz_partition_size": 3}})
    assert type(model.layers[0].weight) is nn.Parameter


@pytest.mark.parametrize("seed", range(4))
def test_primary_and_secondary_shards_cover_every_element_once(seed):
    rng = random.Random(seed)
    cases = [(32, 2048), (0, 4096), (10**6, 4096)]
    cases += [
        (int(10 ** rng.uniform(0, 6)), rng.choice([rng.randint(1, 4096), 2 ** rng.randint(0, 12)])) for _ in range(12)
    ]
    for elements, world in cases:
        width = rng.choice([n for n in range(1, 65) if elements % n == 0])
        for size in [n for n in range(1, world + 1) if world % n == 0] + [world + rng.randint(1, 99)]:
            layout, place = Layout((elements // width, width), run_size(size, world)), rng.randrange(world)
            spans = [layout.elements(rank % layout.world) for rank in neighbours(place, layout.world)]
            assert [span.start for span in spans] == [0, *(span.stop for span in spans[:-1])]
            assert spans[-1].stop == elements and all(0 <= span.stop - span.start <= layout.chunk for span in spans)
            across = (counterparts(rank, layout.world, world) for rank in neighbours(place, layout.world))
            assert sorted(rank for ranks in across for rank in ranks) == list(range(world))


def test_hosts_are_found_in_equal_runs():
    whole = [per_host((tuple(range(len(hosts))),), hosts) for hosts in ("aaaa", "aabb", "abab", "aaaabb")]
    assert whole == [4, 2, 1, 2]
    assert per_host(((0, 2), (1, 3)), "aabb") == 1


@on_ranks(4)
def test_replicas_follow_the_first_after_a_list_of_plain_values():
    model = zcompile.shard(Stack(1), **hybrid())
    with torch.no_grad():
        torch._foreach_copy_(
            list(model.parameters()), [torch.full(p.shape, dist.get_rank() + 0.0) for p in model.parameters()]
        )
    step_with_values_that_differ(model)
    same_everywhere(model)
