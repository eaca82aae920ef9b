"""This module runs one host's ranks.

When run as a program, it is the far end of an ssh connection, and reads its `Node` from standard input.
"""

from __future__ import annotations

import dataclasses
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable

import psutil
from torch.distributed import DistError
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import elastic_launch
from torch.distributed.run import config_from_args, parse_args

from zcompile.launch import watchdog

STOPPED = 128 + signal.SIGTERM


@dataclasses.dataclass(frozen=True)
class Node:
    flags: list[str]  # These are torchrun's flags.
    command: list[str]  # This is the command line without the script's own arguments.
    arguments: list[str]
    passes_local_rank: bool
    folder: str
    variables: dict[str, str]
    expanded: dict[str, str]  # In these variables, $NAME stands for this host's value.


def run(node: Node) -> int:
    """Run this host's ranks, and return the job's exit status as far as this host can tell."""
    os.environ.update(node.variables)
    for name, value in node.expanded.items():
        os.environ[name] = os.path.expandvars(value)
    config = config_from_args(parse_args([*node.flags, "script"]))[0]
    # torchrun treats each word as a `string.Template`, so a literal $ must be doubled.
    before, after = ([word.replace("$", "$$") for word in words] for words in (node.command[1:], node.arguments))
    local_rank = ["--local_rank=${local_rank}"] * node.passes_local_rank
    try:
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
        return 128 + error.sigval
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


def _stop_at_the_end_of(connection: int) -> None:
    """Stop the ranks when the ssh connection closes.

    The launcher holds the connection open, so the ranks end even if the launcher is killed.
    """
    os.read(connection, 1)
    os.kill(os.getpid(), signal.SIGTERM)
    while psutil.Process().children():
        time.sleep(0.1)
    time.sleep(2)
    if not psutil.Process().children():
        os._exit(STOPPED)  # The agent is still waiting for the other hosts, in a call that no signal ends.


if __name__ == "__main__":
    given = Node(**json.loads(sys.stdin.readline()))
    connection = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(STOPPED))  # This applies until torchrun installs its handler.
    threading.Thread(target=_stop_at_the_end_of, args=[connection], daemon=True).start()
    sys.exit(run(given))
