"""Step time and bytes between two hosts of two ranks, for each option that spares the link between them."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from namespaces import two_hosts
from systems import ACROSS_HOSTS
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
            out, log = Path(folder, f"{system}.json"), Path(folder, "log")
            job = [str(Path(__file__).with_name("rank.py")), system, args.workload, str(args.steps), "cpu", str(out)]
            with log.open("w") as file:
                if any(launcher.wait() for launcher in hosts.torchrun(2, job, stdout=file, stderr=file)):
                    sys.exit(f"{system} failed:\n{log.read_text()[-6000:]}")
            result = json.loads(out.read_text())
            print(
                f"{system:28}{result['step_ms']:10.0f}{result['wire_mib']:20.0f}{result['losses'][-1]:11.4f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
