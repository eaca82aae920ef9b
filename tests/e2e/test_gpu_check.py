"""`make gpu-check` in its tiny mode, so that its first run on a GPU does not fail on a slip."""

import re
import subprocess
import sys

import pytest
from support import gpus
from support.ranks import SECONDS, TESTS, environment_for


def gpu_check(arguments, device):
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", f"ARGS={arguments}"]
    return subprocess.run(
        command, cwd=TESTS.parent, env=environment_for(device), capture_output=True, text=True, timeout=SECONDS + 100
    )


@pytest.mark.rotated(4)
@gpus.needs_gpus()
def test_it_runs_the_tests_and_every_arrangement_and_writes_one_report(tmp_path):
    done = gpu_check(f"--tiny --out '{tmp_path}/report.md' --arrangements forced fake gloo nccl", "cuda")
    report = (tmp_path / "report.md").read_text()
    assert done.returncode == 0 and "Nothing failed, and 0 parts ran out of time" in report, report + done.stderr
    assert re.search(r"^[1-9]\d* passed", report, re.MULTILINE)
    rows = re.findall(r"^\| ([a-z]\S+) \| \d", report, re.MULTILINE)
    assert rows == ["zcompile", "fsdp2-tuned-prefetch", *["zcompile-eager", "fsdp2-eager"] * 4]
    beside_modelled = re.findall(r"^\| \S+ \| [\d.]+ \| [\d.-]+ \| [\d.]+ \|", report, re.MULTILINE)
    assert len(beside_modelled) == len(rows) - 2  # The model has no gloo.
    assert re.search(r"^\| Gather, coalesced \| [\d.]+ \| [\d.]+ \|\n\| Gather, flat", report, re.MULTILINE)


def test_without_a_gpu_it_says_so(tmp_path):
    done = gpu_check(f"--out '{tmp_path}/report.md'", "cpu")
    assert done.returncode and "sees no GPU" in done.stderr and not list(tmp_path.iterdir())
