"""This module runs one host's ranks.

When run as a program, it is the far end of an ssh connection, and reads its `Node` from standard input.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable
from typing import BinaryIO

import psutil
import torch
from torch.distributed import DistError
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import elastic_launch
from torch.distributed.run import config_from_args, parse_args

from zcompile.control.address import own_address
from zcompile.launch import watchdog
from zcompile.stopping.signals import STOP_SIGNALS

STOPPED = 128 + signal.SIGTERM
FAILURE_GRACE = 30  # Once the job has failed or lost its launcher, a rank has this many seconds to exit.


@dataclasses.dataclass(frozen=True)
class Node:
    flags: list[str]  # These are torchrun's flags.
    command: list[str]  # This is the command line without the script's own arguments.
    arguments: list[str]
    passes_local_rank: bool
    folder: str
    variables: dict[str, str]
    expanded: dict[str, str]  # In these variables, $NAME stands for this host's value.
    shutdown_timeout: int  # After a stop signal, the ranks have this many seconds to save and exit.
    finds_own_address: bool = False


class _Forwarder:
    """This handler passes a stop signal on to the ranks, and waits for them to exit.

    torchrun's own handler allows them only 30 seconds before torch 2.13, and gives up on them when the signal is
    repeated, as Slurm and the launcher may do. Waiting inside the handler also keeps the agent from restarting them.
    """

    def __init__(self) -> None:
        self.seconds: float = 0
        self.deadline = math.inf
        self.first: int | None = None

    def __call__(self, number: int, frame: object) -> None:
        ranks = psutil.Process().children()
        for rank in ranks:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # The rank has ended already.
                os.killpg(rank.pid, number)
        if self.first:
            return
        self.first = number
        self.deadline = min(self.deadline, time.monotonic() + self.seconds)
        while any(map(_is_running, ranks)) and time.monotonic() < self.deadline:
            time.sleep(0.05)
        raise SignalException("The ranks were asked to stop.", signal.SIGKILL)


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


_forwarder = _Forwarder()


def run(node: Node) -> int:
    """Run this host's ranks, and return the job's exit status as far as this host can tell."""
    os.environ.update(node.variables)
    for name, value in node.expanded.items():
        os.environ[name] = os.path.expandvars(value)
    config = config_from_args(parse_args([*node.flags, "--signals-to-handle=SIGINT,SIGHUP,SIGQUIT", "script"]))[0]
    if node.finds_own_address:  # Any host may become the first, and the others may be unable to resolve its name.
        os.environ["MASTER_ADDR"] = config.rdzv_endpoint.rpartition(":")[0].strip("[]")
        config.local_addr = own_address(one_host=False, on_gpu=torch.cuda.device_count() > 0)
    _forwarder.seconds = node.shutdown_timeout
    # torchrun treats each word as a `string.Template`, so a literal $ must be doubled.
    before, after = ([word.replace("$", "$$") for word in words] for words in (node.command[1:], node.arguments))
    local_rank = ["--local_rank=${local_rank}"] * node.passes_local_rank
    try:
        for number in STOP_SIGNALS:
            signal.signal(number, _forwarder)
        os.chdir(node.folder)
        with watchdog.watching():
            elastic_launch(config, node.command[0])(*before, *local_rank, *after)
    except ChildFailedError as error:
        statuses = {rank: status_of(failure.exitcode) for rank, failure in error.failures.items()}
        status = cause_among(statuses.values())
        rank = min(rank for rank in statuses if statuses[rank] == status)
        print(f"zcompile launch: rank {rank} ended with status {status}.", file=sys.stderr)
        return status
    except SignalException as error:
        return 128 + (_forwarder.first or error.sigval)
    except (OSError, DistError) as error:
        print(f"zcompile launch: {error}", file=sys.stderr)
        return 1
    return 0


def status_of(returncode: int) -> int:
    """Return the exit status that a shell would give for `returncode`."""
    return returncode if returncode >= 0 else 128 - returncode


def cause_among(statuses: Iterable[int]) -> int:
    """Pick the status that caused a failure.

    A failed rank's peers exit with status 1 or are stopped, so any other nonzero status is the likelier cause.
    """
    return min(statuses, key=lambda status: {1: 1, STOPPED: 2, 0: 3}.get(status, 0))


def _obey(connection: BinaryIO) -> None:
    """Raise each signal that the launcher names on the ssh connection, and stop the ranks when that closes.

    The launcher holds the connection open, so the ranks end even if the launcher is killed.
    """
    for line in connection:
        _signal_agent(signal.Signals[line.decode().strip()])
    _forwarder.deadline = min(_forwarder.deadline, time.monotonic() + FAILURE_GRACE)
    _signal_agent(signal.SIGTERM)


def _signal_agent(number: int) -> None:
    def end_if_stuck() -> None:
        while any(map(_is_running, psutil.Process().children())):
            time.sleep(0.1)
        time.sleep(2)
        if not any(map(_is_running, psutil.Process().children())):
            os._exit(128 + number)  # The agent is still waiting for the other hosts, in a call that no signal ends.

    os.kill(os.getpid(), number)
    threading.Thread(target=end_if_stuck, daemon=True).start()


if __name__ == "__main__":
    connection = os.fdopen(os.dup(0), "rb", buffering=0)
    given = Node(**json.loads(connection.readline()))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_obey, args=[connection], daemon=True).start()
    sys.exit(run(given))
