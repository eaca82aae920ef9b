"""Run the CUDA tests, time a model of 1B parameters beside FSDP2 and beside modelled H100s, all within 8 minutes.

It uses the Python that runs it, and installs nothing. What needs a missing library, or does not fit in the time, is
named in the report.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

START = time.monotonic()
ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # the checkout need not be installed

SYSTEMS = ("zcompile", "fsdp2-tuned-prefetch", "zcompile-eager", "fsdp2-eager")
TESTS_SHARE = 0.4  # of the time
BARRIER_TEST = "tests/gpu/test_nccl_rules.py::test_a_rank_in_a_barrier_serves_with_plain_copies_alone"
LOSS_TOLERANCE = 0.02  # relative, in bfloat16
TITLES = {
    "nccl": "NCCL, a rank on each GPU",
    "forced": "One NCCL rank. zcompile's collectives are forced on, and FSDP2 skips its own",
    "fake": "The first of 8 ranks on torch's fake process group, where nothing is sent and losses mean nothing",
    "gloo": "Two gloo ranks that share one GPU, where the time is mostly gloo's",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"), help="the report (default: gpu-report.md)")
    parser.add_argument("--minutes", type=float, default=8.0, help="the most that it may take (default: 8)")
    parser.add_argument("--arrangements", nargs="+", choices=TITLES, help="default: nccl, or on one GPU the others")
    parser.add_argument("--tiny", action="store_true", help="a few tests and a tiny model, to check this script")
    return parser.parse_args()


def run_tests(folder: Path, tiny: bool, deadline: float) -> tuple[list[str], bool]:
    """The report's lines, and whether none failed. The files run side by side, as most of their time is compiling."""
    if not importlib.util.find_spec("pytest"):
        return ["Skipped: they need pytest."], True
    files = sorted(ROOT.glob("tests/gpu/test_kernels.py" if tiny else "tests/gpu/test_*.py"))
    # Each run has a name, what pytest is given, and further variables.
    runs = {file.stem: (str(file.relative_to(ROOT)), {}) for file in files}
    if not tiny:
        runs["one hardware queue"] = (BARRIER_TEST, {"CUDA_DEVICE_MAX_CONNECTIONS": "1"})
    jobs = {}
    for name, (tests, variables) in runs.items():
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--junitxml={folder / name}.xml"]
        command += ["-k", "not liger"] if tiny else ["--unrotated"]
        with open(folder / f"{name}.log", "w") as log:
            options = {"cwd": ROOT, "env": os.environ | variables, "start_new_session": True}
            jobs[name] = subprocess.Popen([*command, tests], stdout=log, stderr=log, **options)
    passed, notes, good = 0, [], True
    try:
        for name, job in jobs.items():
            if not finishes(job, deadline - 5):
                notes.append(f"- **Out of time:** the rest of `{name}`. Run `python -m pytest {runs[name][0]}`.")
                job.send_signal(signal.SIGINT)  # pytest then reports what has run
        for job in jobs.values():
            finishes(job, deadline)
    finally:
        for job in jobs.values():
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)
    for name in runs:
        if not (folder / f"{name}.xml").exists():
            notes += [f"- **No result:** `{name}`", *quoted((folder / f"{name}.log").read_text())]
            good = False
            continue
        for case in ElementTree.parse(folder / f"{name}.xml").iterfind(".//testcase[@name]"):
            if (skipped := case.find("skipped")) is not None:
                notes.append(f"- Skipped: `{case.get('name')}` {skipped.get('message')}")
            elif faults := [*case.findall("failure"), *case.findall("error")]:
                notes += [f"- **Failed:** `{case.get('name')}`, in `{name}`", *quoted(faults[0].text or "")]
                good = False
            else:
                passed += 1
    return [f"{passed} passed.", "", *notes], good


def finishes(job: subprocess.Popen, deadline: float) -> bool:
    try:
        job.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        return False
    return True


def quoted(text: str) -> list[str]:
    return ["", *(f"      {line[:300]}" for line in text.splitlines()[-25:]), ""]


def measure(arrangement: str, system: str, gpus: int, folder: Path, tiny: bool, deadline: float) -> dict:
    """One system, in processes of its own. The first rank's figures, with the largest peak; or else the `fault`."""
    import gpu_rank

    context, world = (
        multiprocessing.get_context("forkserver"),
        {"nccl": min(gpus, 2) if tiny else gpus, "gloo": 2}.get(arrangement, 1),
    )
    context.set_forkserver_preload(["gpu_rank"])  # not Inductor, which may start CUDA
    job = Path(tempfile.mkdtemp(dir=folder))
    arguments = (world, arrangement, system, tiny, job, folder / f"cache of {system}")
    ranks = [context.Process(target=gpu_rank.main, args=(rank, *arguments)) for rank in range(world)]
    if time.monotonic() > deadline:
        return {}
    try:
        for rank in ranks:
            rank.start()
        while (running := [rank for rank in ranks if rank.is_alive()]) and not any(rank.exitcode for rank in ranks):
            if not multiprocessing.connection.wait([rank.sentinel for rank in running], deadline - time.monotonic()):
                return {}
        codes = [rank.exitcode for rank in ranks]
    finally:
        for rank in filter(multiprocessing.process.BaseProcess.is_alive, ranks):
            rank.kill()
            rank.join()
    if any(codes):
        return {"fault": "".join(path.read_text() for path in job.glob("*.fault")) or f"The exit codes were {codes}."}
    results = [json.loads((job / f"{rank}.json").read_text()) for rank in range(world)]
    return results[0] | {"peak_mib": max(result.get("peak_mib", 0) for result in results)}


def table(arrangement: str, results: dict[str, dict]) -> tuple[list[str], bool]:
    columns = ["System", "Step, ms", "Range", "Modelled, ms", "Host, ms", "Peak, MiB", "First step, s", "Last loss"]
    lines = [f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
    notes, losses = [], []
    for system, result in results.items():
        if not result:
            notes.append(f"- **Out of time:** {system}. Pass `--arrangements {arrangement}`, or more `--minutes`.")
        elif "fault" in result:
            notes += [f"- **Failed:** {system}", *quoted(result["fault"])]
        else:
            losses.append(result["loss"])
            modelled = f"{result['modelled_ms']:.1f}" if "modelled_ms" in result else ""
            lines.append(
                f"| {system} | {result['step_ms']:.1f} | {min(result['steps_ms']):.1f}-{max(result['steps_ms']):.1f} "
                f"| {modelled} | {result['host_ms']:.1f} | {result['peak_mib']:.0f} "
                f"| {result['first_s']:.1f} | {result['loss']:.4f} |"
            )
    agree = arrangement == "fake" or all(abs(loss / losses[0] - 1) <= LOSS_TOLERANCE for loss in losses)
    notes += [] if agree else [f"- **Failed:** the losses differ by more than {LOSS_TOLERANCE:.0%}."]
    return [*lines, "", *notes], agree and not any("fault" in result for result in results.values())


def launches_table(result: dict) -> tuple[list[str], bool]:
    if not result:
        return ["- **Out of time.** Pass `--arrangements nccl`, or more `--minutes`."], True
    if "fault" in result:
        return ["- **Failed.**", *quoted(result["fault"])], False
    rows = [
        f"| {name} | {measured:.3f} | {modelled:.3f} |" for name, (measured, modelled) in result["launches"].items()
    ]
    return ["| Transfer of one block of Llama-3-8B | Measured, ms | Modelled, ms |", "|---|---|---|", *rows], True


def versions() -> str:
    names = (name for name in ("torch", "triton", "transformers") if importlib.util.find_spec(name))
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names)


def main() -> None:
    args = parse_arguments()
    # The fork server takes its path from here, and not from this process.
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(ROOT), str(ROOT / "benchmarks"), os.getenv("PYTHONPATH")])
    )
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that a library that looks for a GPU can still be forked
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU. `make test-cuda` runs the CUDA tests on a stand-in for one.")
    gpus, seconds = torch.cuda.device_count(), 60 * args.minutes - 10  # the rest is for ending processes
    report, good = [], True

    def add(title: str, lines: list[str], passed: bool = True) -> None:
        """The file is whole after each part, in case the run is cut short."""
        nonlocal good
        good, text = good and passed, "\n".join([title, "", *lines, ""])
        report.append(text)
        args.out.write_text("\n".join(report), encoding="utf-8")
        print(text, flush=True)

    add("# GPU check", [f"{gpus} x {torch.cuda.get_device_name(0)}, {versions()}{', tiny mode' * args.tiny}."])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        add("## Tests", *run_tests(folder, args.tiny, START + TESTS_SHARE * seconds))
        if importlib.util.find_spec("transformers"):
            import gpu_rank

            add("## Speed and memory", [gpu_rank.describe(args.tiny)])
            arrangements = args.arrangements or (["nccl"] if gpus > 1 else ["forced", "fake", "gloo"])
            for number, arrangement in enumerate(arrangements):
                systems = SYSTEMS[2:] if args.tiny and number else SYSTEMS
                results = {
                    name: measure(arrangement, name, gpus, folder, args.tiny, START + seconds) for name in systems
                }
                add(f"### {TITLES[arrangement]}", *table(arrangement, results))
                if arrangement == "nccl":
                    result = measure(arrangement, gpu_rank.LAUNCHES, gpus, folder, args.tiny, START + seconds)
                    add("### Coalesced launches against flat ones", *launches_table(result))
        else:
            add("## Speed and memory", ["Skipped: the model needs transformers."])
    late, took = "".join(report).count("**Out of time"), time.monotonic() - START
    add(
        "## Result",
        [f"{'Nothing' if good else 'Something'} failed, and {late} parts ran out of time, in {took:.0f} s."],
    )
    sys.exit(0 if good else f"Something failed. See {args.out}.")


if __name__ == "__main__":
    main()
