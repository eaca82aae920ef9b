"""Gets the logs of jobs, recording those that a folder does not have yet."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from modelled.jobs import Job

_ROOT = Path(__file__).resolve().parents[2]


def logs_of(jobs: Iterable[Job], folder: Path, workers: int = 1) -> dict[Job, list[dict]]:
    recorded_as = {job: _as_recorded(job) for job in jobs}
    missing = [job for job in dict.fromkeys(recorded_as.values()) if not (folder / job.file_name).exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(workers) as pool:
        shares = [missing[first::workers] for first in range(min(workers, len(missing)))]
        for future in [pool.submit(_record, share, folder) for share in shares]:
            future.result()
    return {job: json.loads((folder / same.file_name).read_text()) for job, same in recorded_as.items()}


def _as_recorded(job: Job) -> Job:
    """FSDP2 issues the same work on any link."""
    return job._replace(cluster="3200gbit") if job.words[0] == "fsdp2" and job.cluster == "100gbit" else job


def _record(jobs: list[Job], folder: Path) -> None:
    path = os.pathsep.join(str(_ROOT / part) for part in ("tests", "benchmarks", ""))
    environment = os.environ | {"PYTHONPATH": path, "TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "support.standin", "-m", "modelled.record", str(folder), json.dumps(jobs)]
    subprocess.run(command, env=environment, check=True)
