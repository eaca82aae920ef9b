"""Hand-written loops on Accelerate, against the stock Accelerator under DDP."""

import inspect
import os
from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
from accelerate.utils import ProjectConfiguration
from support.models import WIDTH, Stack
from support.ranks import on_ranks, run_on
from support.reference import count
from support.trainers import EAGER, assert_alike, forget_accelerate, launched
from torch.utils.data import DataLoader

import zcompile
from zcompile.errors import CheckpointError
from zcompile.integrations.accelerate import Accelerator
from zcompile.transforms.param_dtype import Narrowing


class Loop:
    """Two models, each with an optimizer that is built before them being prepared. An epoch is 2 steps of 12 rows."""

    def __init__(self, options, seed=0, **given):
        forget_accelerate()
        kind, own = (accelerate.Accelerator, {}) if options is None else (Accelerator, {"zcompile": options})
        self.accelerator = kind(cpu=True, gradient_accumulation_steps=2, **given, **own)
        torch.manual_seed(seed)
        models = [Stack(2), Stack(1)]
        optimizers = [torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3) for model in models]
        rows = torch.randn(24, WIDTH, generator=torch.Generator().manual_seed(1))
        prepared = self.accelerator.prepare(*models, *optimizers, DataLoader(rows, 6 // dist.get_world_size()))
        self.models, self.optimizers, self.loader = prepared[:2], prepared[2:4], prepared[4]
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.5)
        self.accelerator.register_for_checkpointing(self.scheduler)

    def epoch(self):
        for batch in self.loader:
            with self.accelerator.accumulate(*self.models):
                output = self.models[1](self.models[0](batch))
                assert output.dtype == torch.float32
                self.accelerator.backward((output - batch).square().mean())
                if self.accelerator.sync_gradients:
                    self.norm = self.accelerator.clip_grad_norm_(self.models[0].parameters(), 0.05)
                    self.accelerator.clip_grad_value_(self.models[1].parameters(), 0.01)
                for optimizer in self.optimizers:
                    optimizer.step()
                for optimizer in self.optimizers:
                    optimizer.zero_grad()
        self.scheduler.step()
        return self

    def state(self):
        return [self.norm, *(dict(self.accelerator.get_state_dict(model)) for model in self.models)]


@on_ranks(3)
@pytest.mark.parametrize(("compiler", "precision", "tolerance"), [(None, "no", 2e-5), ("aot_eager", "bf16", 2e-5)])
def test_a_loop_with_accumulation_clipping_and_autocast(compiler, precision, tolerance):
    with launched():
        expected = Loop(None, mixed_precision=precision).epoch().epoch().state()
        loop = Loop(EAGER | {"compiler": compiler, "stage": 1}, mixed_precision=precision)
        zcompile.comm_log.reset()
        loop.epoch().epoch()
        wire = (
            sum(param.numel() for model in loop.models for param in model.parameters()) * 4
        )  # They were held in float32.
        assert count("reduce_scatter", "bytes") == 4 * wire  # once a step, and not for each micro-batch
        assert_alike(loop.state(), expected, tolerance)


@on_ranks(2)
@pytest.mark.parametrize("replacement", ["none", "calls ours", "stands alone"])
def test_param_dtype_holds_when_other_code_has_replaced_forward(replacement):
    """TRL replaces it. However often the model is prepared, it is wrapped no more often than it must be."""
    with launched():
        model = zcompile.shard(torch.nn.Linear(4, 4), param_dtype="bfloat16", transport="collective")
        ours = model.forward
        if replacement != "none":
            model.forward = lambda x: ours(x) if replacement == "calls ours" else x @ model.weight
        accelerator = Accelerator(cpu=True, zcompile=EAGER)
        for _ in range(2):
            accelerator.prepare_model(model)
        with mock.patch.object(Narrowing, "begin", autospec=True, side_effect=Narrowing.begin) as begin:
            assert model(torch.ones(4)).dtype == torch.bfloat16
        assert begin.call_count == 1 + (replacement == "calls ours")


@on_ranks(2)
@pytest.mark.parametrize("param_dtype", [None, torch.bfloat16])
def test_taking_accelerates_autocast_off_leaves_param_dtype(param_dtype):
    with launched():
        accelerator = Accelerator(cpu=True, mixed_precision="bf16", zcompile=EAGER | {"param_dtype": param_dtype})
        model = accelerator.prepare(torch.nn.Linear(4, 4))
        assert list(inspect.signature(model.forward).parameters) == ["input"]
        plain = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        assert plain(torch.ones(4)).dtype == (param_dtype or torch.float32)


def _named(folder):
    return {"project_config": ProjectConfiguration(str(folder), automatic_checkpoint_naming=True)}


def _save(folder):
    with launched():
        loop = Loop(EAGER, **_named(folder)).epoch()
        loop.accelerator.save_state()
        state = loop.epoch().state()
        loop.accelerator.save(state, folder / "expected.pt")


def _load(folder):
    with launched():
        loop = Loop(EAGER, seed=3, **_named(folder))
        loop.accelerator.load_state()
        assert_alike(loop.epoch().state(), torch.load(folder / "expected.pt"))
        loop.accelerator.prepare(Stack())
        with pytest.raises(CheckpointError, match="does not suit the model"):
            loop.accelerator.load_state()
        assert loop.scheduler.last_epoch == 2


def test_saved_state_loads_on_other_ranks(tmp_path):
    run_on(2, _save, folder=tmp_path)
    run_on(3, _load, folder=tmp_path)


@on_ranks(2)
def test_set_ups_that_would_train_wrongly_are_refused():
    with launched():
        with pytest.raises(ValueError, match=r"For a DeepSpeed config use zcompile\.initialize"):
            Accelerator(zcompile={"zero_optimization": {"stage": 3}})
        with pytest.raises(RuntimeError, match="join_uneven_inputs is DDP's"):
            Accelerator(cpu=True).join_uneven_inputs([])
        mesh = dist.init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp_shard", "tp"))
        with pytest.raises(
            RuntimeError, match="averages gradients over 1 ranks on cpu, but Accelerate deals data to 2"
        ):
            Accelerator(cpu=True, zcompile={"mesh": mesh}).prepare(Stack())
        os.environ["WORLD_SIZE"] = "3"
        with pytest.raises(ValueError, match="3 ranks were started, but Accelerate sees 2"):
            Accelerator(cpu=True)


def _on_the_first_rank(edit):
    return lambda models, weights, folder: dist.get_rank() or edit(models, weights, folder)


def _write_the_last(models, weights, folder):
    torch.save(weights.pop(), f"{folder}/own.pt")


def _read_the_last(models, folder):
    models.pop().load_state_dict(torch.load(f"{folder}/own.pt"))


def _double_a_bias(models, weights, folder):
    key = next(key for key in weights[0] if key.endswith("0.bias"))
    weights[0][key] = weights[0][key] * 2


def _pop_the_first_and_rebuild(models, weights, folder):
    weights[:] = [{key: value * 2 for key, value in weights[1].items()}]


HOOKS = {
    "rebuilding": (_pop_the_first_and_rebuild, lambda models, folder: models.pop(0)),
    "popping": (_on_the_first_rank(_write_the_last), _read_the_last),
    "editing": (_double_a_bias, None),
    "editing on one rank": (_on_the_first_rank(_double_a_bias), None),
    "loading one model": (None, lambda models, folder: models.pop()),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("compiler", [None, "aot_eager"])
@pytest.mark.parametrize("case", HOOKS)
@on_ranks(3)
def test_state_hooks_see_and_change_what_they_would_under_ddp(compiler, case, tmp_path):
    on_save, on_load = HOOKS[case]

    def resumed(options, folder):
        first = Loop(options).epoch()
        if on_save:
            first.accelerator.register_save_state_pre_hook(on_save)
        first.accelerator.save_state(folder)
        dist.barrier()
        second = Loop(options, seed=1)
        if on_load:
            second.accelerator.register_load_state_pre_hook(on_load)
        second.accelerator.load_state(folder)
        return second.epoch().state()

    with launched():
        assert_alike(resumed({"compiler": compiler}, tmp_path / "ours"), resumed(None, tmp_path / "stock"))
    saved = (tmp_path / "ours/zcompile/checkpoint-000001/index.json").read_text()
    assert ("model.1.layers" in saved) is (case != "popping")
