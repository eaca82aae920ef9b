"""Plays the log of a step on a model of the hardware. Every time that comes from here is modelled."""

from collections import defaultdict
from typing import NamedTuple

from modelled.jobs import GPUS_PER_HOST


class Device(NamedTuple):
    matmul: float = 650e12  # FLOP/s achieved in bfloat16
    attention: float = 350e12  # FlashAttention-2, counting only the causal half
    memory: float = 2.8e12  # bytes/s
    least: float = 3e-6  # seconds for any kernel


class Link(NamedTuple):
    bandwidth: float  # NCCL's bus bandwidth in bytes/s. Between hosts it is that of a whole host.
    latency: float  # seconds for a launch
    message: float  # seconds for each further tensor in a coalesced launch


class Cluster(NamedTuple):
    ranks: int
    agreement: float  # seconds for one round trip of zcompile's control plane, which holds the host
    between_hosts: Link | None = None
    within_host: Link = Link(360e9, 30e-6, 5e-6)
    coalesced: float = 1.0  # the share of the bandwidth that a launch of several tensors gets


class HostTime(NamedTuple):
    """The seconds of Python that a step of 32 layers takes."""

    passes: float  # forward and backward
    update: float  # clipping and the optimizer


H100 = Device()
CLUSTERS = {
    "nvlink": Cluster(8, 0.5e-3),
    "3200gbit": Cluster(64, 1e-3, Link(320e9, 200e-6, 30e-6)),  # 80% of 8 x 400 Gbit/s
    "two-hosts": Cluster(16, 1e-3, Link(320e9, 200e-6, 30e-6)),
    "100gbit": Cluster(64, 1e-3, Link(11e9, 500e-6, 30e-6)),  # 88% of 100 Gbit/s
}
# FSDP2's times are fixed. zcompile's are 0.97 of those compiled, and 1.29 of them eager. Those are the ratios that
# `benchmarks/host.py` measures for Llama under `param_dtype`.
HOST_TIMES = {
    "fsdp2-eager": HostTime(0.107, 0.015),
    "fsdp2": HostTime(0.084, 0.015),
    "zcompile-eager": HostTime(0.141, 0.017),
    "zcompile": HostTime(0.080, 0.016),
}
# For Qwen3-MoE, it measures 1.26, 1.22 and 2.00 times the time of compiled FSDP2 on Llama.
EXPERT_HOST_TIMES = {
    "fsdp2": HostTime(0.111, 0.014),
    "zcompile": HostTime(0.105, 0.016),
    "zcompile-exchange": HostTime(0.182, 0.016),
}
LAUNCHES = ("kernel", "collective")


def with_host_times(log: list[dict], system: str, layers: int, scale: float = 1.0) -> list[dict]:
    """The log, with the host's time spread evenly over its launches."""
    if any(entry.get("op") == "_grouped_mm" for entry in log):
        times = EXPERT_HOST_TIMES[system]
    else:
        times = HOST_TIMES[system.split("-")[0] + ("-eager" if "eager" in system else "")]
    update = next(index for index, entry in enumerate(log) if entry.get("op") == "update")
    micro_batches = sum(entry.get("op") == "forward" for entry in log)
    timed = []
    for part, seconds in ((log[:update], times.passes * micro_batches), (log[update:], times.update)):
        each = scale * seconds * layers / 32 / sum(entry["kind"] in LAUNCHES for entry in part)
        timed += [entry | {"host": each * (entry["kind"] in LAUNCHES)} for entry in part]
    return timed


def kernel_seconds(entry: dict, device: Device = H100) -> float:
    rate = device.attention if "attention" in entry["op"] else device.matmul
    return max(entry["flops"] / rate, entry["bytes"] / device.memory, device.least)


def sent_bytes(entry: dict) -> float:
    """What one rank sends in a collective."""
    ranks = len(entry["ranks"])
    return entry["bytes"] * (ranks - 1) / ranks * (2 if entry["op"] == "all_reduce" else 1)


def link_seconds(entry: dict, cluster: Cluster) -> dict[str, float]:
    """For how long a collective occupies each level of the cluster."""

    def seconds(link: Link, nbytes: float) -> float:
        bandwidth = link.bandwidth * (cluster.coalesced if entry["messages"] > 1 else 1)
        return link.latency + (entry["messages"] - 1) * link.message + nbytes / bandwidth

    hosts = len({rank // GPUS_PER_HOST for rank in entry["ranks"]})
    neighbours = len(entry["ranks"]) // hosts
    levels = {}
    if neighbours > 1:
        levels["within host"] = seconds(cluster.within_host, sent_bytes(entry))
    if hosts > 1:
        # A ring leaves a host once for all its members there. In an all-to-all, each member sends the rows that are for
        # other hosts. The other ranks of the host are doing the same in groups of their own, over the same link.
        if entry["op"] == "all_to_all":
            crossing = GPUS_PER_HOST * entry["bytes"] * (hosts - 1) / hosts
        else:
            crossing = GPUS_PER_HOST // neighbours * sent_bytes(entry)
        levels["between hosts"] = seconds(cluster.between_hosts, crossing)
    return levels


def step_seconds(log: list[dict], cluster: Cluster | None, device: Device = H100) -> float:
    """The time of the third of three steps. With no `cluster`, communication is free.

    All ranks are taken to do the same at the same time. Streams, communicators and links each work in the order of
    issue, so one pass over the log orders all events.
    """
    host = 0.0
    free = defaultdict(float)  # when each stream, communicator and link has finished what it was given
    events = defaultdict(float)
    ends = []
    for _ in range(3):
        for entry in log:
            kind = entry["kind"]
            stream = entry["stream"]
            host += entry["host"]
            start = max(host, free[stream])
            if kind == "kernel":
                free[stream] = start + kernel_seconds(entry, device)
            elif kind == "collective" and cluster:
                communicator = ("group", entry["group"])
                start = end = max(start, free[communicator])
                for level, seconds in link_seconds(entry, cluster).items():
                    free[level] = max(start, free[level]) + seconds
                    end = max(end, free[level])
                free[stream] = free[communicator] = end
            elif kind == "record":
                events[entry["event"]] = start
            elif kind == "wait":
                free[stream] = max(free[stream], events[entry["event"]])
            elif kind == "agreement" and cluster:
                host += cluster.agreement
            elif kind == "sync":
                host = max(host, *free.values()) if entry["op"] == "device" else start
        ends.append(max(host, *free.values()))
    return ends[-1] - ends[-2]


class Counts(NamedTuple):
    """What a log shows with no model of the hardware."""

    peak_bytes: int
    kernels: int
    collectives: int
    sent_bytes: float
    copied_bytes: int  # read and written to copy, cast, scale or add up weights and gradients
    host_syncs: int
    agreements: int


def count(log: list[dict]) -> Counts:
    kernels = [entry for entry in log if entry["kind"] == "kernel"]
    collectives = [entry for entry in log if entry["kind"] == "collective"]
    return Counts(
        peak_bytes=max(entry["live"] for entry in log),
        kernels=len(kernels),
        collectives=len(collectives),
        sent_bytes=sum(map(sent_bytes, collectives)),
        copied_bytes=sum(entry["bytes"] for entry in kernels if entry["mover"]),
        host_syncs=sum(entry["kind"] == "sync" for entry in log),
        agreements=sum(entry["kind"] == "agreement" for entry in log),
    )
