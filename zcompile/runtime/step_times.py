"""This module keeps the times of a rank's recent steps, and compares them with the other ranks'.

All ranks take equally long over a step, so the slowest rank is the one that works longest and waits least. Each rank
sends its medians with its ballot for an optimizer's step, and the relays merge them into a sum and a maximum. So the
comparison needs no message of its own, does not grow with the ranks, and compares no two hosts' clocks.
"""

from __future__ import annotations

import statistics
from collections import deque
from typing import NamedTuple

from zcompile.comm.streams import Streams
from zcompile.control.ballots import NO_VOTES, Votes
from zcompile.logs import log
from zcompile.profiling import comm_log
from zcompile.timing import OUTSIDE, PHASES, WORKING, timer

RECENT_STEPS = 10
# Stamping a step on a GPU takes about 200 events. So once it has enough figures, a GPU times one step in this many.
_SAMPLING = 4
_STEPS_TO_NAME = 3
_STEPS_TO_WARN = 5
_LAG_SHARE = 1 / 5
_LEAST_LAG = 0.02  # The operating system's scheduling alone can delay a rank by nearly this many seconds.
_WHERE = {
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in clipping and the optimizer",
    "outside": "outside the model, as in its data loader",
}


class Straggler(NamedTuple):
    """This rank works `lag` seconds longer in a step than the others do on average, mostly in `phase`."""

    rank: int
    phase: str
    lag: float

    def __str__(self) -> str:
        return f"Rank {self.rank} keeps the others waiting for {self.lag * 1000:,.0f} ms a step, {_WHERE[self.phase]}."


class StepTimes:
    def __init__(self, streams: Streams, rank: int, world: int) -> None:
        self._streams = streams
        self._rank = rank
        self._world = world
        self._count = 0
        self._has_warned = False
        self._one_sided = _one_sided_transfers()
        self.recent: deque[dict[str, float]] = deque(maxlen=RECENT_STEPS)
        self.one_sided: deque[int] = deque(maxlen=RECENT_STEPS)  # These count each step's peer fetches and pushes.
        self.votes = NO_VOTES
        self.straggler: Straggler | None = None

    def median(self, *phases: str) -> float:
        """Return the median, over the recent steps, of the seconds spent in `phases` together."""
        return statistics.median([sum([step[phase] for phase in phases]) for step in list(self.recent)])

    def end_step(self) -> None:
        """Note that an optimizer has stepped. An optimizer that follows it with no backward pass ends no step."""
        if not timer.has_run_backward:
            timer.enter(OUTSIDE)
            return
        self._count += 1
        before = self._one_sided
        self._one_sided = _one_sided_transfers()
        self.one_sided.append(max(self._one_sided - before, 0))
        is_sampled = self._streams.has_queues and len(self.recent) == RECENT_STEPS
        steps = timer.end_step(self._streams, times_next=not is_sampled or self._count % _SAMPLING == 0)
        self.recent += steps
        if steps and len(self.recent) >= _STEPS_TO_NAME and self._world > 1:
            work = [self.median(*WORKING), *map(self.median, WORKING)]
            self.votes = Votes.of(
                total={"work": [1, self.median(*PHASES), *work]}, highest={"work": [*work, self._rank]}
            )

    def compare(self, votes: Votes) -> None:
        """Find the slowest rank from all ranks' `votes`, and warn of it once."""
        if not (total := votes.total("work")) or total[0] < self._world:
            return
        count, steps, *sums = total
        *slowest, rank = votes.highest("work")
        lag, *by_phase = [own - (whole - own) / (count - 1) for own, whole in zip(slowest, sums)]
        is_slow = lag > max(steps / count * _LAG_SHARE, _LEAST_LAG)
        self.straggler = Straggler(int(rank), max(zip(by_phase, WORKING))[1], lag) if is_slow else None
        if self.straggler and len(self.recent) >= _STEPS_TO_WARN and not self._has_warned:
            self._has_warned = True
            if self._rank == rank:
                log.warning("%s zcompile.report(model) shows where a step's time goes.", self.straggler)


def _one_sided_transfers() -> int:
    summary = comm_log.summary()
    return int(sum([summary[kind]["count"] for kind in ("fetch", "push") if kind in summary]))
