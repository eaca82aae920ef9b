"""Runs a test's body on every rank of a pool of real processes. Pools are reused until a test fails in one."""

import functools
import gc
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from _pytest.config import _prepareconfig

from support import gpus, strict
from zcompile.runtime import startup
from zcompile.stopping import signals

TESTS = Path(__file__).parent.parent
SECONDS = 400
_SLOW = [
    *(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "gpt2")),
    *(f"trl.trainer.{name}_trainer" for name in ("sft", "dpo", "grpo")),
    "lightning.pytorch",
]
# The gloo groups that tests leave behind keep polling. So old pools are replaced, and few are left idle.
_MOST_RUNS, _MOST_POOLS = 50, 4
_pools = {}


def on_ranks(*worlds, backend="gloo", device="cpu"):
    """Make a test of a function that every rank runs, once for each size of world."""

    def decorate(body):
        @functools.wraps(body)
        def test(world, **arguments):
            run_on(world, body, backend, device, **arguments)

        extra = inspect.Parameter("world", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([extra, *inspect.signature(body).parameters.values()])
        cases = [
            pytest.param(world, marks=[gpus.needs_gpus(world if backend == "nccl" else 1)] * (device == "cuda"))
            for world in worlds
        ]
        return pytest.mark.parametrize("world", cases, ids=lambda world: f"{world}ranks")(test)

    return decorate


def on_gpus(*worlds, backend=None):
    """The same with CUDA tensors. By default on NCCL if each rank can have a GPU, and else on gloo, sharing one."""
    return on_ranks(*worlds, backend=backend, device="cuda")


def run_on(world, body, backend="gloo", device="cpu", /, **arguments):
    key = (world, backend or ("nccl" if world <= gpus.COUNT else "gloo"), device)
    pool = _pools.pop(key, None) or Pool(*key)
    pool.run(body, **arguments)
    pool.runs += 1
    if pool.runs == _MOST_RUNS:
        return pool.close()
    _pools[key] = pool
    if len(_pools) > _MOST_POOLS:
        _pools.pop(next(iter(_pools))).close()


def close_pools():
    while _pools:
        _pools.popitem()[1].close()


@functools.cache
def _fork_server(device):
    """One for each device, because a process has the stand-in from its start or not at all."""

    def wanted(module):
        """Each rank would import it again. The tests that were collected show whether any needs it."""
        library = module.partition(".")[0]
        return library == "transformers" if device == "cuda" else library in sys.modules

    # On torch 2.11 importing Inductor starts CUDA, which a forked process then cannot use.
    compilers = (
        [] if device == "cuda" and gpus.REAL else ["torch._functorch.aot_autograd", "torch._inductor.compile_fx"]
    )
    server = multiprocessing.forkserver.ForkServer()
    server.set_forkserver_preload(["zcompile", "torch.distributed.checkpoint", *compilers, *filter(wanted, _SLOW)])
    with mock.patch.dict(os.environ, environment_for(device)):
        server.ensure_running()
    return server


def environment_for(device):
    path = os.pathsep.join(
        filter(None, [str(TESTS), str(TESTS.parent), str(TESTS.parent / "benchmarks"), os.environ.get("PYTHONPATH")])
    )
    with mock.patch.dict(os.environ, PYTHONPATH=path):
        return os.environ | (gpus.environment() if device == "cuda" else {"CUDA_VISIBLE_DEVICES": ""})


class Pool:
    def __init__(self, world, backend="gloo", device="cpu"):
        context, connect = multiprocessing.get_context("forkserver"), _fork_server(device).connect_to_new_process
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self.processes, self.runs = [], [], 0
        for rank in range(world):
            ours, theirs = context.Pipe()
            arguments = (rank, world, backend, f"{self._folder.name}/store", theirs)
            self.processes.append(context.Process(target=_serve, args=arguments))
            with mock.patch.object(multiprocessing.forkserver, "connect_to_new_process", connect):
                self.processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def start(self, body, **arguments):
        for pipe in self._pipes:
            pipe.send((body.__module__, body.__name__, arguments))

    def outcome(self, rank, seconds=SECONDS):
        """None if the rank's body returned, and otherwise its traceback."""
        if not self._pipes[rank].poll(seconds):
            return f"no answer in {seconds} s"
        try:
            return self._pipes[rank].recv()
        except EOFError:
            return "the process died"

    def run(self, body, **arguments):
        self.start(body, **arguments)
        self.finish()

    def finish(self):
        """Wait for the body that was started, and fail at the first rank that does."""
        waiting, deadline = list(self._pipes), time.monotonic() + SECONDS
        try:
            while waiting:
                pipe, *_ = multiprocessing.connection.wait(waiting, deadline - time.monotonic()) or waiting
                waiting.remove(pipe)
                rank = self._pipes.index(pipe)
                if fault := self.outcome(rank, 0):
                    pytest.fail(f"rank {rank}: {fault}", pytrace=False)
        except BaseException:
            self.close()
            raise

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def _serve(rank, world, backend, store, pipe):
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=world)
    _prepareconfig([str(TESTS)])  # so that a failed assert shows its values here too
    strict.install()
    gc.set_threshold(20_000)  # compiling makes many objects, and few of them are garbage
    while True:
        gc.freeze()  # what has outlived a test is imports and caches, which each collection would walk again
        module, name, arguments = pipe.recv()
        try:
            # A body that calls stop_requested would otherwise leave its signal handlers to the next test.
            with warnings.catch_warnings(), signals.listening([]):
                warnings.filterwarnings("ignore", "zcompile often fetches")
                torch.manual_seed(0)
                inspect.unwrap(getattr(importlib.import_module(module), name))(**arguments)
            dist.barrier()
            torch._dynamo.reset()
            gc.collect()
            startup._runtimes_by_ranks.clear()  # the next test gets a new runtime, and this one's ends by itself
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())


def run_script(path, *arguments, ranks=None, cwd=None, device="cpu", variables=None):
    """Run a script as a user would, under torchrun or (with no `ranks`) alone."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *(torchrun if ranks else []), str(path), *arguments]
    environment = environment_for(device) | (variables or {})
    return subprocess.run(command, capture_output=True, text=True, timeout=SECONDS, cwd=cwd, env=environment)
