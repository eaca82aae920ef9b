"""Time workloads on zcompile and its peers, and check that their losses agree.

Each link is the loopback interface of a network namespace of its own, so this needs Linux, `unshare`, `ip` and `tc`.
The systems take turns step by step, so all of them are in memory at once: about 2 GiB each for the reference workload.
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rank import WARM_UP
from systems import SYSTEMS, TRAINER, ZERO3_PEERS
from turns import Job, alternate, by_round, ratio, started
from workload import WORKLOADS

LINKS = {"loopback": "true"} | {
    rate: f"tc qdisc add dev lo root tbf rate {rate} burst 1mb latency 200ms" for rate in ("4gbit", "2gbit", "1gbit")
}
LOSS_TOLERANCE = 1e-3


@contextlib.contextmanager
def warmed_up(system: str, workload: str, link: str, steps: int, args: argparse.Namespace) -> Iterator[Job]:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": args.device}
    with tempfile.TemporaryDirectory() as folder:
        environment |= {"HF_HUB_OFFLINE": "1"}
        if args.cache == "cold":  # Inductor keeps its precompiled headers in the temporary folder
            environment |= {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache", "TMPDIR": folder}
        namespace = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        shell = ["sh", "-ec", f'ip link set lo up; {LINKS[link]}; exec "$@"', "sh"]
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={args.ranks}"]
        script = [str(Path(__file__).with_name("rank.py")), system, workload, str(steps), args.device]
        with started(f"{system} on {link}", [*namespace, *shell, *torchrun, *script], environment) as job:
            job.step(WARM_UP)
            yield job


def report(title: str, jobs: dict[str, Job], args: argparse.Namespace) -> bool:
    """Print one table, and return whether the losses agree."""
    times = {system: by_round(job, "ms", args.rounds, args.steps) for system, job in jobs.items()}
    peers = [system for system in ZERO3_PEERS if system in jobs]
    rivals = {system: times[system] for system in args.against if system in jobs}
    if peers:
        rivals["the fastest peer"] = min((times[peer] for peer in peers), key=statistics.median)
    heads = ("step, ms", "first, s", "peak, MiB", "wire, MiB", "last loss", *["memory"] * bool(peers))
    print(f"\n{title}\n{'system':28}", *(f"{head:>9}" for head in heads), *(f"{rival:>18}" for rival in rivals))
    for system, job in jobs.items():
        first, *_, last = job.steps
        cells = [f"{statistics.median(times[system]):9.0f}", f"{first['ms'] / 1000:9.1f}", f"{last['peak_mib']:9.0f}"]
        cells += [f"{last['wire_mib']:9.0f}", f"{last['loss']:9.4f}"]
        if peers:
            cells.append(f"{last['peak_mib'] / min(jobs[peer].steps[-1]['peak_mib'] for peer in peers):8.2f}x")
        print(f"{system:28}", *cells, *(f"{ratio(rival, times[system]):>18}" for rival in rivals.values()))
    print("memory is against the smallest ZeRO-3 peer; the last columns give the speed against each system named")
    curves = [[step["loss"] for step in job.steps] for system, job in jobs.items() if system != "no-communication"]
    spread = max((max(step) - min(step) for step in zip(*curves)), default=0.0)
    print(f"losses differ by at most {spread:.1e} (allowed: {LOSS_TOLERANCE:g})", flush=True)
    return spread <= LOSS_TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = ["no-communication", "ddp", *ZERO3_PEERS, "zcompile", "zcompile-ample", "zcompile-defaults"]
    parser.add_argument("--systems", nargs="+", choices=[*SYSTEMS, TRAINER, "all"], default=usual)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["reference"])
    parser.add_argument("--links", nargs="+", choices=LINKS, default=["loopback", "4gbit"])
    parser.add_argument("--steps", type=int, default=5, help=f"in a round, after {WARM_UP} that are not timed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", nargs="+", choices=SYSTEMS, default=["ddp", "no-communication"])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--cache",
        choices=["warm", "as-is", "cold"],
        default="warm",
        help="torch's compile cache: filled by an untimed run first, left as it is, or empty for each run",
    )
    args = parser.parse_args()
    everything = [system for system in SYSTEMS if system != "zcompile-exchange"]  # That one needs experts.
    systems, agree = everything if "all" in args.systems else args.systems, True
    for workload in args.workloads:
        if workload in ("pretrained", "lora"):
            WORKLOADS[workload].build_model()  # downloads it: the ranks have no network
        for system in systems if args.cache == "warm" else ():
            if system in ("no-communication", "fsdp2-compiled") or system.startswith("zcompile"):
                with warmed_up(system, workload, "loopback", 0, args):
                    pass
        for link in args.links:
            with contextlib.ExitStack() as stack:
                steps = args.rounds * args.steps
                jobs = {name: stack.enter_context(warmed_up(name, workload, link, steps, args)) for name in systems}
                alternate(list(jobs.values()), steps)
                agree &= report(f"{workload}, {link}", jobs, args)
    sys.exit(0 if agree else "The losses do not agree.")


if __name__ == "__main__":
    main()
