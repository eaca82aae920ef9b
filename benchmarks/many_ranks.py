"""What one agreement costs among many ranks, with the real control plane on loopback sockets and no model.

The first rank, and the relay with the most below it, each have a process. The others share processes, as threads. Every
process has the usual limit of 1,024 descriptors.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import torch.distributed as dist

from zcompile import compat
from zcompile.comm.rendezvous import Rendezvous
from zcompile.comm.streams import Streams
from zcompile.control.ballots import Ballot, Votes
from zcompile.control.client import ControlClient
from zcompile.control.relay import children_of, subtree
from zcompile.control.shard_server import ShardServer

PER_PROCESS, ROUNDS, AGREEMENTS, GRADIENTS = 96, 3, 12, 291


def join(rank: int, world: int, timeout: float = 300) -> ControlClient:
    rendezvous = Rendezvous(tuple(range(world)), rank, timeout)
    client = ControlClient(rank, rendezvous.members, ShardServer(Streams()), "127.0.0.1", "token", timeout)
    rendezvous.publish(client.address)
    client.start(rendezvous.address_of, lambda: None)
    return client


def agree(client: ControlClient, number: int) -> None:
    """As on GPUs with a hybrid mesh. Once in six, as once a step, each rank has dropped Llama-8B's gradients."""
    rank = client.rank
    started = {f"{number} {group}": [rank] for group in ("world", f"host {rank // 8}", f"replicas {rank % 8}")}
    client._server.dropped.extend(range(number * GRADIENTS, (number + 1) * GRADIENTS) if number % 6 == 0 else ())
    verdict = client.propose(
        Ballot([rank], str(number), "measuring", "try", 100, Votes.of(union={"weights": [rank % 256]}), started)
    )
    assert verdict.lockstep


def one_rank(rank: int, world: int) -> tuple[list[float], int, int]:
    client, seconds = join(rank, world), []
    agree(client, 0)
    for first in range(1, ROUNDS * AGREEMENTS, AGREEMENTS):
        start = time.process_time()
        for number in range(first, first + AGREEMENTS):
            agree(client, number)
        seconds.append((time.process_time() - start) / AGREEMENTS)
    held = psutil.Process().num_fds(), psutil.Process().num_threads()
    client.leave()
    client.close()
    return seconds, *held


def one_process(ranks: list[int], world: int, port, results) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    if len(ranks) > 1:
        sys.setswitchinterval(1.0)  # or hundreds of threads that wait for the interpreter each wake 200 times a second
    store = dist.TCPStore("127.0.0.1", port.get())
    with (
        mock.patch.object(compat.distributed, "default_store", lambda: store),
        ThreadPoolExecutor(len(ranks)) as threads,
    ):
        outcomes = list(threads.map(one_rank, ranks, [world] * len(ranks)))
    if len(ranks) == 1:
        results.put((ranks[0], *outcomes[0]))


def measure(world: int) -> None:
    alone = sorted({0, max(children_of(0, world), key=lambda child: len(subtree(child, world)))})
    others, context = [rank for rank in range(world) if rank not in alone], multiprocessing.get_context("fork")
    packs = [[rank] for rank in alone] + [others[n : n + PER_PROCESS] for n in range(0, len(others), PER_PROCESS)]
    port, results = context.Queue(), context.Queue()
    processes = [context.Process(target=one_process, args=(pack, world, port, results), daemon=True) for pack in packs]
    for process in processes:
        process.start()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # its thread must not be forked
    for _ in processes:
        port.put(store.port)
    for rank, seconds, descriptors, threads in sorted(results.get(timeout=120) for _ in alone):
        low, middle, high = (1000 * pick(seconds) for pick in (min, statistics.median, max))
        print(
            f"{world:5} ranks, rank {rank:3}: {middle:.1f} ms of CPU ({low:.1f}-{high:.1f}), "
            f"{len(children_of(rank, world))} children, {descriptors} descriptors, {threads} threads",
            flush=True,
        )
    for process in processes:
        process.join()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    measure(parser.parse_args().ranks)
