"""The transport for CPU ranks on one host."""

import os
import random
import resource
import stat
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import WIDTH, Custom, Stack, language_loss, llama
from support.ranks import on_ranks
from support.reference import Trial, both_paths, count, matches_unsharded

import zcompile
from zcompile.comm import shared_memory
from zcompile.errors import ShardingError


@pytest.mark.rotated(2)
@pytest.mark.sampled(3)
@both_paths
@on_ranks(2, 3)
def test_it_is_the_default_and_gathers_nothing(path):
    def script(trial):
        model = llama(tie_word_embeddings=True)
        run = trial.prepare(model)
        zcompile.comm_log.reset()
        trial.train(model, lambda _: gathers.append(count("allgather")) or language_loss(run, trial))

    gathers = []
    matches_unsharded(script, path, 1e-4, lockstep=True, transport="auto")
    assert count("shared_read") and count("reduce_scatter") and not any(gathers)


@on_ranks(3)
def test_gradients_larger_than_the_outbox_and_ranks_at_random_speeds_give_the_same_bits():
    def train():
        trial, rng = Trial("eager", transport="shared_memory", param_dtype="bfloat16"), random.SystemRandom()
        model = Stack(4, 301)
        for layer in model.layers:
            layer.register_full_backward_pre_hook(lambda *_: time.sleep(rng.random() / 50))
        run = trial.prepare(model)
        trial.train(model, lambda _: run(trial.inputs(2, 301)).square().mean())
        return trial.seen

    with mock.patch.object(shared_memory, "SLOT_BYTES", 5000):
        torch.testing.assert_close(train(), train(), rtol=0, atol=0)
        matches_unsharded(
            lambda t: t.fit(Custom(lambda net, x: x @ net.wide, wide=torch.randn(WIDTH, 3001))),
            "eager",
            transport="auto",
        )


@pytest.mark.rotated(2)
@both_paths
@on_ranks(2)
def test_a_rank_does_not_read_rows_that_a_slower_one_is_still_writing(path):
    class Slow(torch.optim.SGD):
        def step(self):
            time.sleep(0.4 * dist.get_rank())
            super().step()

    matches_unsharded(
        lambda t: t.fit(Stack(), lambda params: Slow(params, lr=0.5)), path, patience=0.05, transport="auto"
    )


@pytest.mark.rotated(2)
@pytest.mark.parametrize("path", ["eager", "inductor"])
@on_ranks(2)
def test_a_copy_of_a_weight_is_not_the_weight(path):
    model = Custom(lambda net, x: (net.table.clone(), net.table * 1, x + 1), depth=0, table=torch.ones(4, 4))
    run = Trial(path, transport="shared_memory").prepare(model)
    with torch.no_grad():
        for copy in (*run(torch.ones(4)), model.table.full_tensor()):
            copy.zero_()
    dist.barrier()
    assert model.table.full_tensor().eq(1).all()


@pytest.mark.parametrize("fault", ["too small", "another host"])
@on_ranks(2)
def test_it_falls_back_on_all_ranks_and_says_why_if_it_was_asked_for(fault):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    elsewhere = fault == "another host" and dist.get_rank() == 1
    if fault == "too small":
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        with mock.patch.object(os, "readlink", (lambda _: "/dev/null") if elsewhere else os.readlink):
            matches_unsharded(lambda trial: trial.fit(Stack()), "eager", lockstep=True, transport="auto")
            assert count("allgather") and not count("shared_read")
            model = Stack()
            with pytest.raises(ShardingError, match="shared memory cannot be had"):
                zcompile.shard(model, transport="shared_memory")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {type(param) for param in model.parameters()} == {torch.nn.Parameter}


@on_ranks(2)
def test_the_memory_is_private_and_has_no_name_to_leave_behind():
    model = zcompile.shard(Stack())
    links = [path for path in Path("/proc/self/fd").iterdir() if path.exists() and "zcompile" in os.readlink(path)]
    assert {(stat.S_IMODE(path.stat().st_mode), path.stat().st_nlink) for path in links} == {(0o600, 0)}
    assert model.layers[0].weight.to_local().untyped_storage().nbytes() <= 6 * WIDTH * 4
