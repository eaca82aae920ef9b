"""A rank that raises, dies or stops gives the others an error that names it, never a hang."""

import contextlib
import os
import re
import signal
import socket
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import strict
from support.experts import loss_of
from support.models import Stack
from support.published import expert_model
from support.ranks import Pool, on_ranks, run_script
from support.reference import Trial, count

import zcompile
from zcompile import passes
from zcompile.comm import choice
from zcompile.parallel.experts.kernel import Kernel
from zcompile.runtime.context import runtime_of

TIMEOUT = 2


@torch.library.custom_op("tests::checkpoint", mutates_args=())
def checkpoint(x: torch.Tensor, place: str) -> torch.Tensor:
    reach(place)
    return x.clone()


checkpoint.register_fake(lambda x, place: torch.empty_like(x))
checkpoint.register_autograd(lambda ctx, grad: (checkpoint(grad, "backward"), None))
armed = {}


def reach(place):
    if place in armed:
        os.kill(os.getpid(), armed[place])


class Tripwire(Stack):
    def forward(self, x):
        return super().forward(checkpoint(super().forward(x, range(6)), "forward"), range(6, 12))


def shorten_timeout():
    """Models on the same ranks share the timeout that was given last."""
    dist.barrier()
    zcompile.shard(torch.nn.Identity(), timeout=TIMEOUT)


def train_until_lost(path, place, number, victim, carrier):
    choice.transport_for = strict.real_transport_for
    model = Tripwire(depth=12, width=300)
    run, optimizer = Trial(path, timeout=60, transport=carrier).prepare(model), torch.optim.SGD(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: reach("step"))
    for step in range(4):
        if step == 1:  # starting up on a loaded machine may take longer than the timeout under test
            shorten_timeout()
            armed.update({place: number} if dist.get_rank() == victim else {})
        run(torch.ones(2, 300)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.rotated(3)
@pytest.mark.sampled(5)
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["SIGKILL", "SIGSTOP"])
@pytest.mark.parametrize("place", ["forward", "backward", "step"])
@pytest.mark.parametrize(
    ("path", "victim", "carrier"),
    [("eager", 0, "collective"), ("eager", 2, "shared_memory"), ("aot_eager", 1, "collective")],
)
def test_a_lost_rank_is_named(path, victim, carrier, place, number):
    pool = Pool(3)
    try:
        pool.start(train_until_lost, path=path, place=place, number=number, victim=victim, carrier=carrier)
        outcomes = [pool.outcome(rank, 90) for rank in range(3) if rank != victim]
    finally:
        pool.close()
    fate = "has exited or was killed" if number == signal.SIGKILL else "stopped answering"
    for outcome in outcomes:
        assert re.search(rf"PeerError: Rank \d was waiting for .*layers\..*, but rank {victim} {fate}", outcome), (
            outcome
        )


def alone_while_the_peer_idles(action):
    model = zcompile.shard(Stack(), timeout=60)
    shorten_timeout()
    if dist.get_rank() == 1:
        time.sleep(60)
    elif action == "shard":
        zcompile.shard(Stack(), timeout=TIMEOUT)
    else:
        model.layers[0].bias.data.zero_()


@pytest.mark.rotated(2)
@pytest.mark.parametrize(
    ("action", "message"),
    [
        ("shard", "Rank 0 is sharding a model, but rank 1 did not do so within 2 s"),
        ("write", "rank 1 did not arrive within 2 s (rank 0: writing to layers.0.bias with zero_"),
    ],
)
def test_a_peer_that_never_comes_is_named(action, message):
    pool = Pool(2)
    try:
        pool.start(alone_while_the_peer_idles, action=action)
        assert message in pool.outcome(0, 50)
    finally:
        pool.close()


@pytest.mark.rotated(3)
@on_ranks(2)
def test_a_rank_that_is_slow_to_compile_is_waited_for():
    model, schedule = Stack(), passes.schedule
    run = Trial("aot_eager").prepare(model)
    shorten_timeout()

    def slow(graph, plan):
        time.sleep(1.5 * TIMEOUT * dist.get_rank())
        return schedule(graph, plan)

    dist.barrier()
    zcompile.comm_log.reset()
    with mock.patch.object(passes, "schedule", slow):
        run(torch.ones(11)).sum().backward()
    assert model.layers[0].weight.grad is not None and not count("fetch")


SCRIPT = """
import os, sys, time, torch, zcompile
model, rank = zcompile.shard(torch.nn.Linear(3, 3)), int(os.environ["RANK"])
if sys.argv[1] == "raise":
    import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)  # outlive torchrun's own reaction
    if rank == 1:
        raise ValueError("a bad batch")
    model.bias.data.zero_()
if sys.argv[1] == "exit":
    import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if rank == int(sys.argv[2]):
        sys.exit(3)
    torch.distributed.all_reduce(torch.ones(1))
if sys.argv[1] == "0":  # gloo's own count of collectives differs by rank afterwards
    torch.distributed.monitored_barrier()
else:
    torch.distributed.destroy_process_group()
if rank == int(sys.argv[1]):
    time.sleep(3)
    print("read", len(model.weight.tolist()), "rows")
"""


@pytest.mark.rotated(3)
def test_a_rank_that_raises_tells_the_others_why(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    done = run_script(tmp_path / "job.py", "raise", ranks=2)
    assert "waiting for writing to bias with zero_, but rank 1 raised ValueError: a bad batch" in done.stderr


@pytest.mark.rotated(3)
@pytest.mark.sampled(2)
@pytest.mark.parametrize("leaver", ["1", "0"])
def test_a_rank_that_exits_does_not_leave_the_others_in_a_collective(leaver, tmp_path):
    """The default timeout is longer than this test's own."""
    (tmp_path / "job.py").write_text(SCRIPT)
    done = run_script(tmp_path / "job.py", "exit", leaver, ranks=2)
    assert done.returncode and re.search(r"exitcode *: 3", done.stderr), done.stderr


@pytest.mark.rotated(3)
@pytest.mark.sampled(2)
@pytest.mark.parametrize("last", ["0", "1"])
def test_a_rank_that_has_finished_serves_until_all_have(last, tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    done = run_script(tmp_path / "job.py", last, ranks=3)
    assert (done.returncode, done.stdout) == (0, "read 3 rows\n"), done.stderr


@on_ranks(2)
def test_a_rank_that_cannot_accept_connections_ends_the_job_and_says_so():
    model = Trial("eager").prepare(Stack())
    link = runtime_of(model.layers[0].weight._weight).client
    full = mock.patch.object(socket.socket, "accept", side_effect=OSError("Too many open files"))
    with full if dist.get_rank() == 0 else contextlib.nullcontext():
        dist.barrier()
        if dist.get_rank() == 1:
            socket.create_connection(link._address_of(0)).close()  # ends the accept that began before
        assert link._stopped.wait(30)
    with pytest.raises(RuntimeError, match="rank 0 cannot accept connections: Too many open files"):
        model(torch.ones(11))


def fail_as_an_owner():
    trial = Trial("eager", experts="exchange")
    model = trial.prepare(expert_model("mixtral"))
    loss_of(trial, model, 32).backward()
    shorten_timeout()  # The owner's process would usually exit, and so end the peer's wait.
    failing = mock.patch.object(Kernel, "run", side_effect=torch.OutOfMemoryError("no room"))
    with failing if trial.rank == 1 else contextlib.nullcontext():
        loss_of(trial, model, 32).backward()


@pytest.mark.rotated(2)
def test_an_owner_that_fails_in_an_exchange_is_named():
    pool = Pool(2)
    try:
        pool.start(fail_as_an_owner)
        peer, owner = (pool.outcome(rank, 90) for rank in range(2))
    finally:
        pool.close()
    assert re.search(r"PeerError: .*rank 1 failed while it ran .*experts.*no room", peer), peer
    assert "OutOfMemoryError" in owner
