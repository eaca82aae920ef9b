"""Runs jobs side by side, one step of each in turn, and compares them round by round.

A shared machine's speed drifts from one minute to the next. Steps that are seconds apart meet the same speed.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

_MARK = "step done: "


def hand_over(step: dict) -> None:
    """In a job: report a step, and wait for the next turn. A job with no standard input goes straight on."""
    print(_MARK + json.dumps(step), flush=True)
    sys.stdin.readline()


def reported(output: str) -> list[dict]:
    return [json.loads(line.partition(_MARK)[2]) for line in output.splitlines() if _MARK in line]


class Job:
    def __init__(self, name: str, process: subprocess.Popen, errors) -> None:
        self.name, self.steps, self._process, self._errors = name, [], process, errors

    def step(self, count: int = 1) -> None:
        for _ in range(count):
            if self.steps:
                print(file=self._process.stdin, flush=True)
            if not (found := next(filter(None, map(reported, self._process.stdout)), None)):
                self._errors.seek(0)
                sys.exit(f"{self.name} failed:\n{self._errors.read()[-6000:]}")
            self.steps += found


@contextmanager
def started(name: str, command: Sequence[str], environment: Mapping[str, str]) -> Iterator[Job]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(command, env=environment, stderr=errors, **pipes) as process,
    ):
        try:
            yield Job(name, process, errors)
        except BaseException:
            process.terminate()
            raise
        process.communicate()


def alternate(jobs: Sequence[Job], steps: int) -> None:
    for _ in range(steps):
        for job in jobs:
            job.step()


def by_round(job: Job, key: str, rounds: int, steps: int) -> list[float]:
    """The median of each round, of the job's last `rounds * steps` steps."""
    values = [step[key] for step in job.steps[-rounds * steps :]]
    return [statistics.median(values[start : start + steps]) for start in range(0, len(values), steps)]


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """The median over the rounds, and the range."""
    ratios = [first / second for first, second in zip(above, below, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
