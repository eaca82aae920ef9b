"""Time the reference workload on zcompile and its peers, and check that their losses agree.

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

from systems import SYSTEMS, ZERO3_PEERS

LINKS = {"loopback": "true", "4gbit": "tc qdisc add dev lo root tbf rate 4gbit burst 1mb latency 200ms"}
LOSS_TOLERANCE = 1e-3


def measure(system: str, link: str, steps: int, args: argparse.Namespace) -> dict:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": args.device}
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "result.json")
        namespace = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        shell = ["sh", "-ec", f'ip link set lo up; {LINKS[link]}; exec "$@"', "sh"]
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={args.ranks}"]
        job = [str(Path(__file__).with_name("rank.py")), system, str(steps), args.device, str(out)]
        done = subprocess.run([*namespace, *shell, *torchrun, *job], env=environment, capture_output=True, text=True)
        if not out.exists():
            sys.exit(f"{system} failed on {link}:\n{done.stdout[-2000:]}\n{done.stderr[-6000:]}")
        return json.loads(out.read_text())


def report(link: str, runs: dict[str, list[dict]]) -> bool:
    """Print one link's table, and return whether the losses agree."""
    rows = {
        system: {key: statistics.median(run[key] for run in results) for key in ("step_ms", "peak_mib", "wire_mib")}
        for system, results in runs.items()
    }
    print(f"\n{link}\n{'system':18}{'step, ms':>10}{'range':>13}{'peak, MiB':>11}{'wire, MiB':>11}{'last loss':>11}")
    for system, row in rows.items():
        times = [run["step_ms"] for run in runs[system]]
        print(
            f"{system:18}{row['step_ms']:10.0f}{f'{min(times):.0f}-{max(times):.0f}':>13}"
            f"{row['peak_mib']:11.0f}{row['wire_mib']:11.0f}{runs[system][0]['losses'][-1]:11.4f}"
        )
    peers = [rows[system] for system in ZERO3_PEERS if system in rows]
    if peers and "zcompile" in rows:
        speed = min(peer["step_ms"] for peer in peers) / rows["zcompile"]["step_ms"]
        memory = rows["zcompile"]["peak_mib"] / min(peer["peak_mib"] for peer in peers)
        print(f"zcompile: {speed:.2f}x as fast as the fastest ZeRO-3 peer, {memory:.2f}x the peak of the smallest")
    curves = [run["losses"] for system, results in runs.items() if system != "no-communication" for run in results]
    spread = max((max(step) - min(step) for step in zip(*curves)), default=0.0)
    print(f"losses differ by at most {spread:.1e} (allowed: {LOSS_TOLERANCE:g})")
    return spread <= LOSS_TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--links", nargs="+", choices=LINKS, default=list(LINKS))
    parser.add_argument("--steps", type=int, default=10, help="timed steps, after 3 that are not")
    parser.add_argument("--rounds", type=int, default=1, help="times to go through the systems; medians are shown")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--cold", action="store_true", help="skip the untimed run that fills torch's compile cache")
    args = parser.parse_args()
    for system in args.systems:
        if not args.cold and system in ("no-communication", "fsdp2-compiled", "zcompile"):
            measure(system, "loopback", 1, args)
    agree = True
    for link in args.links:
        runs: dict[str, list[dict]] = {system: [] for system in args.systems}
        for system in args.systems * args.rounds:
            runs[system].append(measure(system, link, args.steps, args))
        agree &= report(link, runs)
    sys.exit(0 if agree else "The losses do not agree.")


if __name__ == "__main__":
    main()
