"""This module implements DeepSpeed's learning-rate schedules.

Each schedule is a function from the number of steps taken to a parameter group's settings.

As in DeepSpeed, a warm-up starts one step late, so the first two steps both have the lowest rate.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from zcompile.deepspeed.reading import choice, number, whole
from zcompile.errors import ConfigError, nearest

Rates = float | list[float]


class Schedule:
    def __init__(self, optimizer: Optimizer, settings: Callable[[int, int], dict[str, Any]], last: int) -> None:
        """Make a schedule.

        `settings` takes the count of steps and a group's index, and returns that group's settings.
        """
        self.optimizer = optimizer
        self._settings = settings
        self.step(whole(-1)(last))

    def step(self, last_batch_iteration: int | None = None) -> None:
        self.last_batch_iteration: int = (
            self.last_batch_iteration + 1 if last_batch_iteration is None else last_batch_iteration
        )
        for index, group in enumerate(self.optimizer.param_groups):
            group.update(self._settings(self.last_batch_iteration + 1, index))

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    get_lr = get_last_lr

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step(state["last_batch_iteration"])


def _per_group(optimizer: Optimizer, value: Rates) -> list[float]:
    count = len(optimizer.param_groups)
    if isinstance(value, list) and len(value) != count:
        raise ValueError(f"{value} has {len(value)} values, for {count} parameter groups")
    return [number(item) for item in (value if isinstance(value, list) else [value] * count)]


def _warm_up(length: int, kind: str, after: Callable[[int, int], float]) -> Callable[[int], float]:
    """Return a function that maps the step count to a fraction of the way from the lowest rate to the peak rate.

    Once the warm-up is over, `after(count, length)` gives that fraction.
    """
    length = max(2, whole()(length))
    logarithmic = choice("log", "linear")(kind) == "log"

    def share(count: int) -> float:
        if count > length:
            return after(count, length)
        return math.log(max(count, 1), length) if logarithmic else max(count - 1, 0) / length

    return share


def _between(optimizer: Optimizer, low: Rates, high: Rates, share: Callable[[int], float], last: int) -> Schedule:
    lows = _per_group(optimizer, low)
    highs = _per_group(optimizer, high)
    return Schedule(optimizer, lambda count, n: {"lr": lows[n] + (highs[n] - lows[n]) * share(count)}, last)


def warmup(
    optimizer: Optimizer, warmup_min_lr: Rates = 0.0, warmup_max_lr: Rates | None = None,
    warmup_num_steps: int = 1000, warmup_type: str = "log", last_batch_iteration: int = -1,
) -> Schedule:  # fmt: skip
    high = [group["lr"] for group in optimizer.param_groups] if warmup_max_lr is None else warmup_max_lr
    share = _warm_up(warmup_num_steps, warmup_type, lambda *_: 1.0)
    return _between(optimizer, warmup_min_lr, high, share, last_batch_iteration)


def warmup_decay(
    optimizer: Optimizer, total_num_steps: int, warmup_min_lr: Rates = 0.0, warmup_max_lr: Rates = 0.001,
    warmup_num_steps: int = 1000, warmup_type: str = "log", last_batch_iteration: int = -1,
) -> Schedule:  # fmt: skip
    total = whole(1)(total_num_steps)
    share = _warm_up(warmup_num_steps, warmup_type, lambda count, up: max(0, total + 1 - count) / max(1, total - up))
    return _between(optimizer, warmup_min_lr, warmup_max_lr, share, last_batch_iteration)


def warmup_cosine(
    optimizer: Optimizer, total_num_steps: int, warmup_min_ratio: float = 0.0, warmup_num_steps: int = 1000,
    cos_min_ratio: float = 0.0001, warmup_type: str = "log", last_batch_iteration: int = -1,
) -> Schedule:  # fmt: skip
    total = whole(1)(total_num_steps)
    start = number(warmup_min_ratio)
    end = number(cos_min_ratio)

    def fall(count: int, up: int) -> float:
        return math.cos(math.pi / 2 * min(1, (count - up) / max(1, total - up))) ** 2

    share = _warm_up(warmup_num_steps, warmup_type, fall)

    def ratio(count: int) -> float:
        floor = end if count > max(2, warmup_num_steps) else start
        return (floor + (1 - floor) * share(count)) * (count > 0)

    return _between(optimizer, 0.0, [group["lr"] for group in optimizer.param_groups], ratio, last_batch_iteration)


def range_test(
    optimizer: Optimizer, lr_range_test_min_lr: Rates = 1e-3, lr_range_test_step_size: int = 2000,
    lr_range_test_step_rate: float = 1.0, lr_range_test_staircase: bool = False, last_batch_iteration: int = -1,
) -> Schedule:  # fmt: skip
    size = whole(1)(lr_range_test_step_size)
    rate = number(lr_range_test_step_rate)

    def growth(count: int) -> float:
        return 1 + rate * (count // size if lr_range_test_staircase else count / size)

    return _between(optimizer, 0.0, lr_range_test_min_lr, growth, last_batch_iteration)


def one_cycle(
    optimizer: Optimizer, cycle_min_lr: Rates, cycle_max_lr: Rates, decay_lr_rate: float = 0.0,
    cycle_first_step_size: int = 2000, cycle_second_step_size: int | None = None, cycle_first_stair_count: int = 0,
    cycle_second_stair_count: int | None = None, decay_step_size: int = 0, cycle_momentum: bool = True,
    cycle_min_mom: Rates = 0.8, cycle_max_mom: Rates = 0.9, decay_mom_rate: float = 0.0, last_batch_iteration: int = -1,
) -> Schedule:  # fmt: skip
    up = whole(1)(cycle_first_step_size)
    up_stairs = whole()(cycle_first_stair_count)
    down = up if cycle_second_step_size is None else whole()(cycle_second_step_size)
    down_stairs = up_stairs if cycle_second_stair_count is None else whole()(cycle_second_stair_count)
    lows, highs, slow, fast = (
        _per_group(optimizer, v) for v in (cycle_min_lr, cycle_max_lr, cycle_min_mom, cycle_max_mom)
    )
    period = number(decay_step_size)
    lr_decay = number(decay_lr_rate)
    momentum_decay = number(decay_mom_rate)

    def settings(count: int, n: int) -> dict[str, Any]:
        place = count % (up + down) if count <= up + down else 0
        done, length, stairs = (place, up, up_stairs) if place <= up else (up + down - place, down, down_stairs)
        height = done * stairs // length / stairs if stairs else done / length
        periods = max(0, count - up - down) / period if period else 0
        found: dict[str, Any] = {"lr": (lows[n] + (highs[n] - lows[n]) * height) / (1 + lr_decay * periods)}
        if cycle_momentum and "betas" in optimizer.defaults:
            momentum = (fast[n] - (fast[n] - slow[n]) * height) * (1 + momentum_decay * periods)
            found["betas"] = (momentum if count else slow[n], 0.99)
        return found

    return Schedule(optimizer, settings, last_batch_iteration)


OURS: dict[str, Any] = {
    "WarmupLR": warmup,
    "WarmupDecayLR": warmup_decay,
    "WarmupCosineLR": warmup_cosine,
    "LRRangeTest": range_test,
    "OneCycle": one_cycle,
}


def find(name: str) -> Callable[..., Any]:
    torchs = [key for key in lr_scheduler.__all__ if key not in ("LRScheduler", "ReduceLROnPlateau")]
    known = {key: getattr(lr_scheduler, key) for key in torchs} | OURS
    if name not in known:
        raise ConfigError(f"there is no such scheduler that a config can drive{nearest(name, known)}")
    return known[name]


def build(name: str, arguments: dict[str, Any], optimizer: Optimizer) -> Any:
    make = find(name)
    counts = {key: int(v) for key, v in arguments.items() if isinstance(v, float) and v > 1 and v.is_integer()}
    try:
        return make(optimizer, **arguments | counts)
    except Exception as error:  # torch's constructors raise many kinds of error for a bad value.
        cause = f"a value must be {error}" if str(error).startswith(("a ", "'")) else error
        raise ConfigError(f"{name} cannot be built from scheduler.params: {cause}") from error
