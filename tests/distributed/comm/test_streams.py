"""The code that a GPU runs, under a simulator that finds races between streams."""

import pytest
import torch
import torch.distributed as dist
from support.models import Stack
from support.ranks import on_ranks, run_on
from support.reference import Trial, both_paths, count, matches_unsharded, patient
from support.simulator import Simulator
from torch import nn

import zcompile
from zcompile.comm.packing import BucketItem
from zcompile.runtime.context import runtime_of
from zcompile.tensor.subclass import shard_of, weight_of


def train(trial):
    model = Stack(depth=6, width=301)
    run, optimizer = trial.prepare(model), torch.optim.AdamW(model.parameters(), eps=1e-3)
    for _ in range(3):
        optimizer.zero_grad()
        for _ in range(2):
            run(trial.inputs(2, 301)).square().mean().backward()
        trial.sync(model)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    trial.see_model(model)


@pytest.mark.rotated(2)
@both_paths
@on_ranks(1, 3)
def test_training_has_no_race(path):
    with Simulator().installed() as simulator:
        matches_unsharded(train, path, lockstep=True)
    assert simulator.races == []
    assert simulator.used - {"host"} == {"compute", "gather", "reduce", "network"} and not simulator.side_allocations


@pytest.mark.parametrize(
    ("stream", "source"),
    [("compute", "gather"), ("compute", "reduce"), ("gather", "compute"), ("reduce", "compute"), ("reduce", "network")],
)
@on_ranks(1)
def test_the_simulator_catches_a_removed_wait(stream, source):
    with Simulator(skip_wait=lambda *pair: pair == (stream, source)).installed() as simulator, patient():
        train(Trial("eager"))
    assert any("does not wait for" in race and source in race for race in simulator.races)


def test_the_simulator_catches_a_free_before_the_last_use():
    with Simulator() as simulator:
        buffer, ready = torch.ones(4), simulator.record()
        with simulator.on("gather"):
            simulator.wait(ready)
            buffer.add_(1)
        del buffer
    assert simulator.races == ["memory of compute is freed before add_ on gather is done"]


@pytest.mark.rotated(3)
@pytest.mark.parametrize("offload", ["optimizer", "parameters"])
@pytest.mark.parametrize(("path", "world_size"), [("eager", 1), ("aot_eager", 3)])
def test_offload_has_no_race(path, world_size, offload):
    run_on(world_size, offloaded, path=path, offload=offload)


def offloaded(path, offload):
    with Simulator().installed() as simulator:
        matches_unsharded(train, path, lockstep=True, offload=offload)
    assert simulator.races == []
    assert simulator.used >= {"upload", "download", "host"}
    # Two micro-batches a step: resident rows go up once a step, and the others for every gather.
    assert (count("upload", "bytes") < count("download", "bytes")) == (offload == "optimizer")


@pytest.mark.parametrize(
    ("stream", "source"), [("upload", "compute"), ("gather", "upload"), ("download", "compute"), ("host", "download")]
)
@on_ranks(1)
def test_the_simulator_catches_a_removed_wait_in_offload(stream, source):
    with Simulator(skip_wait=lambda *pair: pair == (stream, source)).installed() as simulator, patient():
        train(Trial("eager", offload="parameters"))
    assert any("does not wait for" in race and source in race for race in simulator.races)


@on_ranks(2)
def test_offloaded_rows_are_prefetched_and_kept_by_the_planner():
    with Simulator().installed() as simulator, patient():
        model = Trial("eager", offload="parameters", memory_budget="1GiB").prepare(Stack(depth=8, width=301))
        optimizer, ahead = torch.optim.SGD(model.parameters()), []
        model.layers[0].register_forward_hook(lambda *_: ahead.append(count("upload", "bytes")))
        for _ in range(2):
            zcompile.comm_log.reset()
            model(torch.ones(301)).sum().backward()
            optimizer.step()
    rows = [param.to_local() for param in model.parameters()]
    assert all(map(simulator.is_pinned, rows))
    assert ahead[-1] > 2 * rows[0].nbytes and count("upload", "bytes") == sum(part.nbytes for part in rows)


@on_ranks(2)
def test_waiting_for_an_offloaded_gather_waits_for_no_later_one():
    with Simulator().installed() as simulator:
        model = Trial("eager", offload="parameters").prepare(Stack(depth=3, width=301))
        shards = [shard_of(layer.weight) for layer in model.layers]
        waited, gathers = (
            [],
            [runtime_of(shard).start_gather([shard], lockstep=True) for shard in shards],
        )
        for gather in gathers:
            gather.wait()
            waited.append(simulator.progress("upload"))
    assert waited == [(3, 9), (6, 9), (9, 9)]


@on_ranks(4)
def test_waiting_for_a_hybrid_reduction_waits_for_no_later_one_and_gathers_wait_for_no_other_host():
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_replicate", "dp_shard"))
    with Simulator().installed() as simulator:
        model = Trial("eager", mesh=mesh).prepare(Stack(depth=3, width=301))
        weights = [weight_of(layer.weight) for layer in model.layers]
        runtime = runtime_of(weights[0])
        between_hosts = runtime.comm.replicate_group._name
        for weight in weights:
            part = BucketItem(torch.ones(301, 301), weight.shard.layout, *weight.gradient_route(torch.float32))
            runtime.comm.collectives.reduce([part], weight.name, lambda rows: None)
        runtime.start_gather([weights[0].shard], lockstep=True).wait()
        waited = [simulator.progress(between_hosts)]
        for left in (2, 1, 0):
            runtime.comm.collectives.reductions.finish(keep=left)
            waited.append(simulator.progress(between_hosts))
    assert waited == [(0, 9), (3, 9), (6, 9), (9, 9)] and not simulator.races


@on_ranks(1)
def test_the_host_does_not_write_rows_that_a_step_has_just_read_whole():
    class Reading(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for param in self.param_groups[0]["params"]:
                param.mean(), param.mul_(0.9)

    with Simulator().installed() as simulator:
        Trial("eager", offload="parameters").fit(Stack(), Reading, 1)
    assert simulator.races == [] and count("upload")
