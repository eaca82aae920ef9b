"""Time workloads on zcompile and its peers, and check that their losses agree.

Each link is the loopback interface of a network namespace of its own, so this needs Linux, `unshare`, `ip` and `tc`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from systems import SYSTEMS, TRAINER, ZERO3_PEERS
from workload import WORKLOADS

LINKS = {"loopback": "true", "4gbit": "tc qdisc add dev lo root tbf rate 4gbit burst 1mb latency 200ms"}
LOSS_TOLERANCE = 1e-3


def measure(system: str, workload: str, link: str, steps: int, args: argparse.Namespace) -> dict:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": args.device}
    with tempfile.TemporaryDirectory() as folder:
        environment |= {"HF_HUB_OFFLINE": "1"}
        if args.cache == "cold":  # Inductor keeps its precompiled headers in the temporary folder
            environment |= {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache", "TMPDIR": folder}
        out = Path(folder, "result.json")
        namespace = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        shell = ["sh", "-ec", f'ip link set lo up; {LINKS[link]}; exec "$@"', "sh"]
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={args.ranks}"]
        job = [str(Path(__file__).with_name("rank.py")), system, workload, str(steps), args.device, str(out)]
        done = subprocess.run([*namespace, *shell, *torchrun, *job], env=environment, capture_output=True, text=True)
        if not out.exists():
            sys.exit(f"{system} failed on {link}:\n{done.stdout[-2000:]}\n{done.stderr[-6000:]}")
        return json.loads(out.read_text())


def report(title: str, runs: dict[str, list[dict]]) -> bool:
    """Print one table, and return whether the losses agree."""
    keys = ("step_ms", "first_s", "peak_mib", "wire_mib")
    rows = {system: {key: statistics.median(run[key] for run in runs[system]) for key in keys} for system in runs}
    peers = [rows[system] for system in ZERO3_PEERS if system in rows]
    heads = (
        "step, ms",
        "range",
        "first, s",
        "peak, MiB",
        "wire, MiB",
        "last loss",
        *(("speed", "memory") * bool(peers)),
    )
    print(f"\n{title}\n{'system':28}" + "".join(f"{head:>11}" for head in heads))
    for system, row in rows.items():
        times = [run["step_ms"] for run in runs[system]]
        line = (
            f"{system:28}{row['step_ms']:11.0f}{f' {min(times):.0f}-{max(times):.0f}':>11}{row['first_s']:11.1f}"
            f"{row['peak_mib']:11.0f}{row['wire_mib']:11.0f}{runs[system][0]['losses'][-1]:11.4f}"
        )
        if peers:
            line += f"{min(peer['step_ms'] for peer in peers) / row['step_ms']:10.2f}x"
            line += f"{row['peak_mib'] / min(peer['peak_mib'] for peer in peers):10.2f}x"
        print(line)
    if peers:
        print("speed and memory are against the fastest and the smallest ZeRO-3 peer")
    curves = [run["losses"] for system, results in runs.items() if system != "no-communication" for run in results]
    spread = max((max(step) - min(step) for step in zip(*curves)), default=0.0)
    print(f"losses differ by at most {spread:.1e} (allowed: {LOSS_TOLERANCE:g})", flush=True)
    return spread <= LOSS_TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = ["no-communication", "ddp", *ZERO3_PEERS, "zcompile", "zcompile-ample", "zcompile-defaults"]
    parser.add_argument("--systems", nargs="+", choices=[*SYSTEMS, TRAINER, "all"], default=usual)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["reference"])
    parser.add_argument("--links", nargs="+", choices=LINKS, default=list(LINKS))
    parser.add_argument("--steps", type=int, default=10, help="timed steps, after 3 that are not")
    parser.add_argument("--rounds", type=int, default=1, help="times to go through the systems; medians are shown")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--cache",
        choices=["warm", "as-is", "cold"],
        default="warm",
        help="torch's compile cache: filled by an untimed run first, left as it is, or empty for each run",
    )
    args = parser.parse_args()
    systems, agree = list(SYSTEMS) if "all" in args.systems else args.systems, True
    for workload in args.workloads:
        if workload in ("pretrained", "lora"):
            WORKLOADS[workload].build_model()  # downloads it: the ranks have no network
        for system in systems if args.cache == "warm" else ():
            if system in ("no-communication", "fsdp2-compiled") or system.startswith("zcompile"):
                measure(system, workload, "loopback", 1, args)
        for link in args.links:
            runs: dict[str, list[dict]] = {system: [] for system in systems}
            for system in systems * args.rounds:
                runs[system].append(measure(system, workload, link, args.steps, args))
            agree &= report(f"{workload}, {link}", runs)
    sys.exit(0 if agree else "The losses do not agree.")


if __name__ == "__main__":
    main()
