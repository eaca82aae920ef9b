"""Runs a test's body on every rank of a pool of real processes. Pools are reused until a test fails in one."""

import functools
import gc
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from _pytest.config import _prepareconfig

from support import strict
from zcompile.runtime import startup

TESTS = Path(__file__).parent.parent
SECONDS = 400
_pools = {}


def on_ranks(*worlds, backend="gloo"):
    """Make a test of a function that every rank runs, once for each size of world."""

    def decorate(body):
        @functools.wraps(body)
        def test(world, **arguments):
            run_on(world, body, backend, **arguments)

        extra = inspect.Parameter("world", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([extra, *inspect.signature(body).parameters.values()])
        return pytest.mark.parametrize("world", worlds, ids=lambda world: f"{world}ranks")(test)

    return decorate


def run_on(world, body, backend="gloo", **arguments):
    pool = _pools.pop((world, backend), None) or Pool(world, backend)
    pool.run(body, **arguments)
    _pools[world, backend] = pool


def close_pools():
    while _pools:
        _pools.popitem()[1].close()


class Pool:
    def __init__(self, world, backend="gloo"):
        os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([str(TESTS), *filter(None, _python_path())]))
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["support.preload"])
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self.processes = [], []
        for rank in range(world):
            ours, theirs = context.Pipe()
            arguments = (rank, world, backend, f"{self._folder.name}/store", theirs)
            self.processes.append(context.Process(target=_serve, args=arguments))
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


def _python_path():
    return os.environ.get("PYTHONPATH", "").split(os.pathsep)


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
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "zcompile often fetches")
                torch.manual_seed(0)
                inspect.unwrap(getattr(importlib.import_module(module), name))(**arguments)
            dist.barrier()
            torch._dynamo.reset()
            gc.collect()
            startup._teams.clear()  # the next test gets a new team, and this one's ends by itself
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())


def run_script(path, *arguments, ranks=None, cwd=None):
    """Run a script as a user would, under torchrun or (with no `ranks`) alone."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *(torchrun if ranks else []), str(path), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=SECONDS, cwd=cwd)
