"""The measured report. The delays are sleeps that dwarf the work, so that a loaded machine gives the same answers."""

import contextlib
import io
import json
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import WIDTH, Blocks
from support.ranks import on_gpus, on_ranks
from support.reference import Trial, patient

import zcompile
from zcompile import timing
from zcompile.errors import ShardingError
from zcompile.runtime import step_times

DELAY = 0.2


class Sleeps(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seconds):
        ctx.seconds = seconds
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        time.sleep(ctx.seconds)
        return grad, None


def train(model, optimizer, steps, slow_phase=None, slow_rank=1, gathers=False, device="cpu"):
    def delay(phase):
        return DELAY * (phase == slow_phase and slow_rank in (dist.get_rank(), "all"))

    def call(number, block, x):
        time.sleep(delay("forward") * (number == 0))
        return Sleeps.apply(block(x), delay("backward") * (number == 0))

    with patient():
        for _ in range(steps):
            time.sleep(delay("outside"))
            if gathers:  # Trainer counts the tokens so. The other ranks then wait in a collective of the script's.
                dist.all_reduce(torch.ones(1))
            model(torch.ones(2, WIDTH, device=device), call).sum().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            time.sleep(delay("optimizer"))
            optimizer.step()
            optimizer.zero_grad()
    return zcompile.report(model)


def build(path="eager", device="cpu"):
    model = Trial(path, device).prepare(Blocks(2))
    return model, torch.optim.SGD(model.parameters())


@pytest.mark.parametrize(("path", "gathers"), [("eager", False), ("aot_eager", True)])
@on_ranks(3)
def test_a_rank_that_is_late_in_its_loader_and_then_in_forward_is_named_with_one_warning(path, gathers):
    model, optimizer = build(path)
    with mock.patch.object(step_times, "log") as log:
        for phase in ("outside", "forward"):
            report = train(model, optimizer, 8, phase, gathers=gathers)
            assert (report.slowest_rank, report.slowest_phase, report["slowest_rank"]) == (1, phase, 1)
            assert "Rank 1 keeps the others waiting" in str(report)
            waited = report["waiting_for_ranks_seconds"] + report["waiting_for_transfers_seconds"]
            assert (report[f"{phase}_seconds"] if dist.get_rank() == 1 else waited) > 0.7 * DELAY
    assert log.warning.call_count == (dist.get_rank() == 1)


@pytest.mark.parametrize("phase", ["backward", "optimizer"])
@on_ranks(2)
def test_the_other_phases(phase):
    report = train(*build(), 6, phase, slow_rank=0)
    assert (report.slowest_rank, report.slowest_phase) == (0, phase)


@on_ranks(3)
def test_nobody_is_named_if_no_rank_is_late_or_all_are():
    model, optimizer = build()
    assert zcompile.report(model) == {} and zcompile.report(model).slowest_rank is None
    with mock.patch.object(step_times, "log") as log:
        assert train(model, optimizer, 12).slowest_rank is None
        report = train(model, optimizer, 7, "outside", "all")
    assert report.slowest_rank is None and report["slowest_rank"] == -1 and not log.warning.called
    assert report["step_seconds"] >= report["outside_seconds"] >= DELAY
    assert all(type(value) in (int, float) for value in json.loads(json.dumps(report)).values())
    assert min(report[key] for key in ("predicted_step_seconds", "predicted_peak_bytes", "peak_bytes")) > 0
    with pytest.raises(ShardingError, match="not sharded"):
        zcompile.report(Blocks())


@on_gpus(2)
def test_on_a_gpu_steps_are_timed_by_events_and_the_host_never_waits_for_them():
    model, optimizer = build(device="cuda")
    train(model, optimizer, 2, device="cuda")
    streams = timing.timer._clock
    with (
        mock.patch.object(streams, "stamp", wraps=streams.stamp) as stamp,
        mock.patch.object(streams, "is_done", return_value=False),
        mock.patch.object(streams, "seconds_between", side_effect=AssertionError("an unfinished event was read")),
    ):
        train(model, optimizer, 3, device="cuda")
    assert stamp.called
    report = train(model, optimizer, 8, "forward", device="cuda")
    assert (report.slowest_rank, report.slowest_phase) == (1, "forward")


@on_ranks(2)
def test_the_engine_prints_the_report_for_wall_clock_breakdown():
    config = {"train_batch_size": 2, "optimizer": {"type": "Adam"}, "compile": {"disable": True}, "steps_per_print": 4}
    engine = zcompile.initialize(model=Blocks(), config=config | {"wall_clock_breakdown": True})[0]
    with contextlib.redirect_stdout(printed := io.StringIO()):
        for _ in range(9):
            engine.backward(engine(torch.ones(WIDTH)).sum())
            engine.step()
    assert printed.getvalue().count("Waiting for transfers") == 2 * (dist.get_rank() == 0)
