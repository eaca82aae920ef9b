"""NCCL pairs collectives by order alone, and its kernels wait on the GPU while the host goes on.

The stand-in's blocking calls hold the host, so where that matters the user's collectives here are asynchronous.
"""

import contextlib
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.gpus import needs_gpus
from support.models import WIDTH, Blocks, Stack
from support.ranks import Pool, on_gpus, run_script
from support.reference import Trial, both_paths, count, matches_unsharded, patient
from support.stress import collectives
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import zcompile
from zcompile import compat
from zcompile.comm import process_group, streams
from zcompile.control import shard_server
from zcompile.errors import RankMismatchError
from zcompile.runtime.context import runtime_of
from zcompile.tensor.subclass import weight_of


def evaluating_alone(group_ranks):
    """The first rank evaluates while its peers are past a collective of the user's, and in their next forward pass."""

    def script(trial):
        group = dist.new_group(group_ranks) if group_ranks else None
        member = trial.rank in (group_ranks or [trial.rank])
        model, total = Stack(), torch.ones(1, device="cuda")
        run = trial.prepare(model)
        if member:
            dist.all_reduce(total, group=group)  # NCCL connects at the first call, which does hold the host

        def loss(step):
            if trial.rank == 0 and step < 2:
                trial.see(run(trial.inputs()))
            work = dist.all_reduce(total, group=group, async_op=True) if member else None
            zcompile.comm_log.reset()
            value = trial.loss(run)
            if work:
                work.wait()
            trial.see(total)
            return value

        trial.train(model, loss, steps=4)

    return script


@pytest.mark.rotated(2)
@pytest.mark.parametrize(("path", "group_ranks"), [("eager", None), ("aot_eager", None), ("eager", [0, 1])], ids=str)
@on_gpus(2, 3, backend="nccl")
def test_a_rank_that_evaluates_alone_starts_no_collective_before_the_users(path, group_ranks):
    matches_unsharded(evaluating_alone(group_ranks), path, device="cuda", patience=60)
    assert count("allgather") and not count("fetch")  # in the last step: they are back in step


@on_gpus(2, backend="gloo")
def test_the_same_on_gloo():
    matches_unsharded(evaluating_alone(None), "eager", device="cuda", patience=60)


def evaluate_alone_uncounted():
    with mock.patch.object(compat.distributed, "collectives_started", lambda backend: {}), patient():
        evaluating_alone(None)(Trial("eager", "cuda"))


@needs_gpus(2)
def test_the_strict_transport_catches_an_order_that_ignores_the_users_collectives():
    pool = Pool(2, "nccl", "cuda")
    try:
        pool.start(evaluate_alone_uncounted)
        assert "OrderError: another rank started all_gather" in pool.outcome(0, 90)
    finally:
        pool.close()


@on_gpus(2, backend="nccl")
def test_a_step_on_either_side_of_the_users_collective_is_an_error_and_changes_nothing():
    model, total = zcompile.shard(Stack()), torch.ones(1, device="cuda")
    optimizer, before = torch.optim.SGD(model.parameters()), model.layers[0].bias.tolist()
    model(torch.ones(WIDTH, device="cuda")).sum().backward()
    work = dist.all_reduce(total, async_op=True) if dist.get_rank() == 1 else None
    with pytest.raises(RankMismatchError, match=r"different orders: rank 0 came to stepping SGD.* before a collective"):
        optimizer.step()
    (work or dist.all_reduce(total, async_op=True)).wait()
    assert model.layers[0].bias.tolist() == before
    optimizer.step()
    assert model.layers[0].bias.tolist() != before


@both_paths
@on_gpus(1, backend="nccl")
def test_collectives_run_on_our_own_streams_one_launch_for_a_bucket(path):
    launches = []

    def noting(start):
        def noted(group, *arguments):
            launches.append((torch.cuda.current_stream(), arguments[-1].asyncOp))
            return start(group, *arguments)

        return noted

    with collectives(slow=False):
        model = Stack(depth=16, width=301)
        run = Trial(path, "cuda").prepare(model)
    starts = {
        name: noting(getattr(compat.distributed, name)) for name in ("_GATHER", "_GATHERS", "_REDUCE", "_REDUCES")
    }
    zcompile.comm_log.reset()
    with mock.patch.multiple(compat.distributed, **starts):
        run(torch.ones(301, device="cuda")).sum().backward()
    assert len(launches) == count("allgather") + count("reduce_scatter")
    assert not any(stream == torch.cuda.current_stream() or asynchronous for stream, asynchronous in launches)


class DeviceWork(TorchDispatchMode):
    """Notes what could wait for a pending kernel: pinning, allocating on the device, and all but plain copies."""

    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
        if op is torch.ops.aten.copy_.default and args[1].is_cuda:
            plain = args[0].dtype == args[1].dtype and args[0].is_pinned() and args[1].is_contiguous()
            self.seen.add("plain copy" if plain else "other copy")
        elif (kwargs or {}).get("pin_memory") or (not op.is_view and any(tensor.is_cuda for tensor in tensors)):
            self.seen.add(str(op))
        return result


@on_gpus(2)
def test_a_rank_in_a_barrier_serves_with_plain_copies_alone():
    """On NCCL with real GPUs, this also shows that they do not wait for the barrier's kernel."""
    seen, serve = set(), shard_server.ShardServer.serve_fetch

    def watched(*arguments):
        with DeviceWork(seen):
            serve(*arguments)

    whole, x = Stack(depth=2, width=301).cuda(), torch.ones(301, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        expected = whole(x)
    with (
        mock.patch.object(shard_server, "_STAGING_BYTES", 50_002),
        mock.patch.object(shard_server.ShardServer, "serve_fetch", watched),
    ):
        model = zcompile.shard(whole, param_dtype="bfloat16")
        dist.barrier()
        if dist.get_rank() == 0:
            with torch.no_grad(), mock.patch.object(streams.Streams, "pinned", side_effect=AssertionError("it pins")):
                assert torch.equal(model(x), expected)
        dist.barrier()
    assert seen == ({"plain copy"} if dist.get_rank() == 1 else set())


@pytest.mark.parametrize("where", ["before the forward pass", "before clipping"])
@on_gpus(2)
def test_a_slow_rank_is_waited_for(where):
    model = zcompile.shard(Stack().cuda())
    dist.barrier()
    zcompile.comm_log.reset()
    time.sleep(2 * dist.get_rank() * (where == "before the forward pass"))
    model(torch.ones(WIDTH, device="cuda")).sum().backward()
    assert model.layers[0].weight.grad is not None
    time.sleep(2 * dist.get_rank() * (where == "before clipping"))
    gathers = count("allgather")
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    assert not count("fetch") and count("allgather") == gathers + 1  # of the norms, and of no gradient


ENDING = """
import os, signal, sys, torch, torch.distributed as dist, zcompile
signal.signal(signal.SIGTERM, signal.SIG_IGN)  # outlive torchrun's own reaction
rank, c10d = os.environ["RANK"], dist.distributed_c10d

def noting(name, call):
    return lambda: (os.write(1, f"{name} {rank}\\n".encode()), call())

dist.destroy_process_group = noting("destroyed", dist.destroy_process_group)
c10d._abort_process_group = noting("aborted", c10d._abort_process_group)
if sys.argv[1] == "raises in the user's group":
    torch.cuda.set_device(int(rank))
    dist.init_process_group("nccl")
model = zcompile.shard(torch.nn.Linear(3, 3))
if sys.argv[1] != "ends" and rank == "1":
    raise ValueError("a bad batch")
try:
    model.bias.data.zero_()
except zcompile.errors.PeerError:
    sys.exit(1)
"""


@pytest.mark.rotated(4)
@needs_gpus(2)
@pytest.mark.sampled(2)
@pytest.mark.parametrize("how", ["raises", "raises in the user's group", "ends"])
def test_a_job_that_fails_aborts_its_groups_and_one_that_ends_does_not(how, tmp_path):
    (tmp_path / "job.py").write_text(ENDING)
    done = run_script(tmp_path / "job.py", how, ranks=2, device="cuda")
    verb = "destroyed" if how == "ends" else "aborted"
    assert [line for line in sorted(done.stdout.splitlines()) if line.startswith(("destroyed", "aborted"))] == [
        f"{verb} 0",
        f"{verb} 1",
    ], done.stderr
    assert (done.returncode == 0) == (how == "ends") and "atexit" not in done.stderr


@on_gpus(2, backend="nccl")
def test_the_host_waits_for_a_collective_of_the_users_only_where_it_is_new():
    model = Trial("eager", "cuda").prepare(Blocks())
    optimizer, total = torch.optim.SGD(model.parameters()), torch.ones(1, device="cuda")
    streams, waits = runtime_of(weight_of(model.blocks[0].norm.weight)).comm.streams, []
    for step in range(6):
        with mock.patch.object(streams, "hold_host", wraps=streams.hold_host) as hold_host, patient():
            model(torch.ones(11, device="cuda")).sum().backward()
            optimizer.step()
            dist.all_reduce(total)
            dist.all_reduce(total, async_op=True).wait()
            if step % 3 == 2:
                dist.broadcast(total, 0)
        waits.append(hold_host.call_count)
    assert waits == [1, 0, 1, 0, 0, 1]


@on_gpus(2)
def test_one_hardware_queue_draws_a_warning():
    with mock.patch.dict("os.environ", CUDA_DEVICE_MAX_CONNECTIONS="1"), pytest.warns(match="Unset the variable"):
        zcompile.shard(Blocks().cuda())


@on_gpus(3, backend="nccl")
def test_a_group_of_some_ranks_needs_no_others_when_the_world_has_a_device():
    """torch would split the world's communicator, which waits for all ranks."""
    world = dist.group.WORLD
    world.bound_device_id = torch.device("cuda", dist.get_rank())
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, world, "bound_device_id", None)
        stack.enter_context(mock.patch.object(dist.distributed_c10d, "_get_split_source", side_effect=AssertionError))
        if dist.get_rank():
            assert process_group.private_group((1, 2), purpose="a test").size() == 2
        assert world.bound_device_id.index == dist.get_rank()
