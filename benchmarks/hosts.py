"""Step time and bytes between two hosts of two ranks, for each option that spares the link between them."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from namespaces import two_hosts
from systems import ACROSS_HOSTS
from turns import reported
from workload import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=ACROSS_HOSTS, default=list(ACROSS_HOSTS))
    parser.add_argument("--workload", choices=WORKLOADS, default="few-tokens")
    parser.add_argument("--rate", default="500mbit", help="of the link, each way")
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    print(f"{'system':28}{'step, ms':>10}{'between hosts, MiB':>20}{'last loss':>11}")
    with two_hosts() as hosts, tempfile.TemporaryDirectory() as folder:
        hosts.limit(args.rate)
        for system in args.systems:
            log = Path(folder, "log")
            job = [str(Path(__file__).with_name("rank.py")), system, args.workload, str(args.steps), "cpu"]
            with log.open("w") as file:
                launchers = hosts.torchrun(2, job, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
                if any(launcher.wait() for launcher in launchers):
                    sys.exit(f"{system} failed:\n{log.read_text()[-6000:]}")
            *_, last = steps = reported(log.read_text())[-args.steps :]
            milliseconds = statistics.median(step["ms"] for step in steps)
            print(f"{system:28}{milliseconds:10.0f}{last['wire_mib']:20.0f}{last['loss']:11.4f}", flush=True)


if __name__ == "__main__":
    main()
