"""Prints modelled H100 step times, and recorded counts, for zcompile and FSDP2. It needs no GPU.

Each job takes about 10 seconds to record, and all of them about 8 minutes on 2 cores.
"""

import argparse
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from modelled.jobs import Job
from modelled.logs import logs_of
from modelled.replay import CLUSTERS, H100, Cluster, Device, count, step_seconds, with_host_times

TOKENS = (1024, 4096, 8192)
TUNED = ("fsdp2-tuned", "fsdp2-tuned-prefetch")
MIXTURE = {"model": "qwen3-30b-a3b", "cluster": "two-hosts"}
EXPERT_TOKENS = (1024, 2048, 4096)
RESHARDING = ("fsdp2",)  # Tuned FSDP2 would keep 57 GiB of unsharded weights, which do not fit.
GIB = 2**30


class Comparison(NamedTuple):
    """zcompile's job, and the systems that it is set against. The fastest of those counts."""

    title: str
    ours: Job
    peers: Sequence[str] = TUNED

    @property
    def peer_jobs(self) -> list[Job]:
        return [self.ours._replace(system=peer, budget_gib=None) for peer in self.peers]


def _each(title: str, tokens: Iterable[int], peers: Sequence[str] = TUNED, **fields: object) -> list[Comparison]:
    fields = {"system": "zcompile"} | fields
    return [Comparison(title, Job(tokens=count, **fields), peers) for count in tokens]


TABLES = {
    "headline": _each("8 GPUs", TOKENS),
    "hosts": [
        *_each("64 GPUs, 3,200 Gbit/s a host", TOKENS, cluster="3200gbit"),
        *_each("64 GPUs, 100 Gbit/s a host", TOKENS, cluster="100gbit"),
    ],
    "accumulation": _each("4 micro-batches", TOKENS[:2], micro_batches=4),
    "recomputation": [
        *_each('`activations="auto"`', [16384], ["fsdp2-recompute"], system="zcompile-recompute"),
        *_each("That, given 49 GiB", [16384], ["fsdp2-recompute"], system="zcompile-recompute", budget_gib=49),
    ],
    "workloads": [*_each("LoRA", TOKENS[:2], lora=True), *_each("Qwen3-4B", TOKENS[:2], model="qwen3-4b")],
    "experts": [
        *_each(
            'Qwen3-30B-A3B, 16 GPUs, `"exchange"`', EXPERT_TOKENS, RESHARDING, system="zcompile-exchange", **MIXTURE
        ),
        *_each('That, with `"gather"`', EXPERT_TOKENS, RESHARDING, **MIXTURE),
    ],
    "settings": [
        *_each("The least budget", TOKENS[:2], ["fsdp2"], system="zcompile-min"),
        *_each("Eager", TOKENS[2:], ["fsdp2-eager"], system="zcompile-eager"),
        *_each("Autocast", TOKENS[:2], system="zcompile-autocast"),
    ],
}


class Assumptions(NamedTuple):
    device: Device = H100
    host_scale: float = 1.0
    coalesced: float = 1.0


OTHER_ASSUMPTIONS = {
    "As stated": Assumptions(),
    "Kernels 25% slower": Assumptions(device=Device(*(0.75 * rate for rate in H100[:3]))),
    "Attention at 600 TFLOP/s": Assumptions(device=H100._replace(attention=600e12)),
    "The host twice as slow": Assumptions(host_scale=2.0),
    "Coalesced launches get 80% of the bandwidth": Assumptions(coalesced=0.8),
}


def modelled_ms(job: Job, log: list[dict], given: Assumptions = OTHER_ASSUMPTIONS["As stated"]) -> float:
    cluster: Cluster = CLUSTERS[job.cluster]._replace(coalesced=given.coalesced)
    return 1000 * step_seconds(with_host_times(log, job.system, job.layers, given.host_scale), cluster, given.device)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n## {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")


def speed_row(comparison: Comparison, logs: dict[Job, list[dict]]) -> list[object]:
    ours = comparison.ours
    peer = min(comparison.peer_jobs, key=lambda job: modelled_ms(job, logs[job]))
    times = [modelled_ms(job, logs[job]) for job in (ours, peer)]
    peaks = [count(logs[job]).peak_bytes / GIB for job in (ours, peer)]
    speed = [f"{times[0]:,.0f}", f"{times[1]:,.0f}", f"{times[1] / times[0]:.3f}x"]
    return [comparison.title, f"{ours.tokens:,}", peer.system, *speed, *(f"{peak:.1f}" for peak in peaks)]


def count_row(job: Job, log: list[dict]) -> list[object]:
    counts = count(log)
    moved = [f"{nbytes / 1e9:.1f}" for nbytes in (counts.sent_bytes, counts.copied_bytes)]
    return [job.file_name.removesuffix(".json"), counts.kernels, counts.collectives, *moved, *counts[-2:]]


def assumption_row(name: str, logs: dict[Job, list[dict]]) -> list[object]:
    def speed(comparison: Comparison) -> str:
        jobs = (comparison.ours, *comparison.peer_jobs)
        ours, *peers = (modelled_ms(job, logs[job], OTHER_ASSUMPTIONS[name]) for job in jobs)
        return f"{min(peers) / ours:.2f}x"

    return [name, *map(speed, TABLES["headline"])]


def main() -> None:
    parser = argparse.ArgumentParser(prog="make modelled", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES), help="default: all")
    parser.add_argument("--logs", type=Path, help="a folder that keeps the logs. Those in it are not recorded again")
    parser.add_argument("--workers", type=int, choices=range(1, 17), default=2, metavar="N", help="default: 2")
    args = parser.parse_args()
    comparisons = [comparison for name in args.tables for comparison in TABLES[name]]
    jobs = [job for comparison in comparisons for job in (comparison.ours, *comparison.peer_jobs)]
    with tempfile.TemporaryDirectory() as temporary:
        logs = logs_of(jobs, args.logs or Path(temporary), args.workers)

    print("# zcompile and FSDP2 on modelled H100s\n")
    print("No GPU ran this. The model is Llama-3-8B, unless a row names another.")
    times = ["zcompile, modelled ms", "Peer, modelled ms", "Modelled speed"]
    header = ["Job", "Tokens a rank", "Peer", *times, "zcompile, peak GiB", "Peer, peak GiB"]
    print_table("Modelled speed, and recorded memory", header, (speed_row(one, logs) for one in comparisons))
    header = ["Log", "Kernels", "Collectives", "Sent, GB", "Copied, GB", "Host syncs", "Agreements"]
    print_table("Recorded counts", header, (count_row(job, log) for job, log in logs.items()))
    if "headline" in args.tables:
        header = ["If", *(f"{tokens:,} tokens" for tokens in TOKENS)]
        rows = (assumption_row(name, logs) for name in OTHER_ASSUMPTIONS)
        print_table("Modelled speed on 8 GPUs, under other assumptions", header, rows)


if __name__ == "__main__":
    main()
