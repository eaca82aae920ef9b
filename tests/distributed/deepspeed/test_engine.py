"""`zcompile.initialize`, against a plain loop on the whole model."""

import argparse
import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.jobs import assert_same
from support.models import WIDTH, Stack, language_loss, llama
from support.ranks import on_ranks
from support.reference import Trial, both_paths, count, matches_unsharded, patient
from torch import nn
from torch._dynamo.utils import counters

import zcompile
from zcompile import logs
from zcompile.errors import ConfigError

EAGER = {"compile": {"disable": True}}
CONFIG = {
    "train_micro_batch_size_per_gpu": 5,
    "gradient_accumulation_steps": 2,
    "optimizer": {"type": "Adam", "params": {"lr": "1e-2", "eps": 1e-3, "weight_decay": 0.1}},
    "scheduler": {"type": "StepLR", "params": {"step_size": 1, "gamma": 0.5}},
    "zero_optimization": {"stage": 3},
    "zcompile": {"transport": "collective"},
}


def engine_for(model, **changes):
    return zcompile.initialize(model=model, config=CONFIG | EAGER | changes)[0]


def run(engine, trial, micro_steps, factor=1):
    for _ in range(micro_steps):
        engine.backward(trial.loss(engine) * factor)
        engine.step()
    return zcompile.full_state_dict(engine.module)


@pytest.mark.parametrize(
    ("stage", "clipping", "mode"), [(0, 0, EAGER), (2, 0.5, EAGER), (3, None, {"compile": {"backend": "aot_eager"}})]
)
@on_ranks(3)
def test_it_accumulates_clips_and_schedules(stage, clipping, mode):
    def script(trial):
        model = Stack()
        if trial.path == "whole":
            optimizer = torch.optim.AdamW(trial.prepare(model).parameters(), eps=1e-3, weight_decay=0.1)
        else:
            engine = engine_for(model, zero_optimization={"stage": stage}, gradient_clipping=clipping, **mode)
        for step in range(3):
            if trial.path == "whole":
                for _ in range(2):
                    (trial.loss(model) * 10).backward()
                trial.sync(model)
                trial.see(nn.utils.clip_grad_norm_(model.parameters(), clipping or 1e9).item())
                optimizer.param_groups[0]["lr"] = 0.01 * 0.5**step
                optimizer.step()
                optimizer.zero_grad()
            else:
                run(engine, trial, 2, factor=20)
                trial.see(engine.get_global_grad_norm())
                assert (engine.global_steps, engine.train_batch_size()) == (step + 1, 30)
        trial.see_model(model)

    matches_unsharded(script, "eager", lockstep=True)


@pytest.mark.rotated(2)
@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("section", "graphs"),
    [({"deepcompile": False}, 0), ({"disable": True, "deepcompile": True}, 0), ({"backend": "aot_eager"}, 1), ({}, 1)],
    ids=str,
)
@on_ranks(2)
def test_the_config_selects_the_compile_mode(section, graphs):
    counters.clear()
    with torch._dynamo.config.patch(error_on_recompile=True):
        engine, trial = (
            engine_for(llama(num_hidden_layers=1), compile=section, bf16={"enabled": bool(section)}),
            Trial("eager"),
        )
        engine.compile()
        for _ in range(4):
            engine.backward(language_loss(engine, trial))
            engine.step()
    breaks = counters["graph_break"].total() + counters["unimplemented"].total()
    assert (breaks, counters["stats"]["unique_graphs"], engine.is_compiled) == (0, graphs, bool(graphs))
    assert bool(counters["inductor"]) == (not section)


@on_ranks(3)
def test_an_overflow_on_one_rank_skips_the_step_on_all():
    fp16 = {"enabled": True, "initial_scale_power": 10, "hysteresis": 1}
    trial, model = Trial("eager"), Stack()
    engine, exact = engine_for(copy.deepcopy(model).half(), fp16=fp16), engine_for(model.half().float())
    assert {param.dtype for param in engine.parameters()} == {torch.float32}
    before = zcompile.full_state_dict(engine.module)
    assert_same(run(engine, trial, 2, factor=1e9 if trial.rank == 1 else 1), before)
    assert (engine.skipped_steps, engine.loss_scale(), engine.get_lr(), engine.was_step_applied()) == (
        1,
        512,
        [0.01],
        False,
    )
    zcompile.comm_log.reset()
    with patient():
        low = run(engine, Trial("eager"), 4)
    assert count("reduce_scatter", "bytes") == 4 * sum(param.numel() for param in model.parameters()) * 2
    torch.testing.assert_close(low, run(exact, Trial("eager"), 4), rtol=0, atol=1e-3)
    assert engine.get_global_grad_norm() == pytest.approx(exact.get_global_grad_norm(), rel=0.01)


@on_ranks(2)
def test_a_loop_may_set_the_boundary_and_divide_the_loss_itself():
    model, trial = Stack(), Trial("eager")
    usual = engine_for(copy.deepcopy(model), gradient_clipping=0)
    manual = engine_for(model, gradient_clipping=0, gradient_accumulation_steps=7)
    for boundary in (False, True) * 2:
        manual.set_gradient_accumulation_boundary(boundary)
        manual.backward(trial.loss(manual) / 2, scale_wrt_gas=False)
        manual.step()
    torch.testing.assert_close(zcompile.full_state_dict(model), run(usual, Trial("eager"), 4))


@on_ranks(2)
def test_checkpoints(tmp_path):
    warm = {
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9}},
        "fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 1},
    }
    first, second = engine_for(Stack(), **warm), engine_for(Stack(), **warm)
    assert second.load_checkpoint(tmp_path) == (None, None)
    run(first, Trial("eager"), 6)
    first.save_checkpoint(tmp_path, client_state={"epoch": 7})
    path, state = second.load_checkpoint(tmp_path)
    assert (path, state["epoch"], second.global_steps) == (str(tmp_path / "global_step3"), 7, 3)
    assert_same(run(second, Trial("eager"), 4), run(first, Trial("eager"), 4))
    assert second.loss_scale() == first.loss_scale() > 256
    assert first.save_16bit_model(tmp_path) and (tmp_path / "model.safetensors").exists()


@on_ranks(2)
def test_the_callers_own_objects_and_data():
    model, data = Stack(), torch.arange(22.0)[:, None].expand(22, WIDTH)
    args = zcompile.add_config_arguments(argparse.ArgumentParser()).parse_args([])
    zcompile.init_distributed()
    engine, optimizer, loader, scheduler = zcompile.initialize(
        args,
        model,
        lambda params: torch.optim.SGD(params, lr=0.5),
        model.layers[0].parameters(),
        torch.utils.data.TensorDataset(data),
        lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.1),
        config=CONFIG | EAGER | {"dataloader_drop_last": True, "optimizer": {"type": "Lamb"}},
    )
    seen = [None, None]
    dist.all_gather_object(seen, [value for (batch,) in loader for value in batch[:, 0].tolist()])
    assert len(loader) == 2 and len({*seen[0], *seen[1]}) == 20
    run(engine, Trial("eager"), 2)
    assert engine.get_lr() == scheduler.get_last_lr() == [0.05] and len(optimizer.param_groups[0]["params"]) == 2
    assert engine.module is model and engine.layers is model.layers


@on_ranks(1)
def test_a_refused_config_leaves_the_model_alone():
    model = Stack()
    for changes, message in (({"train_batch_size": 20}, "cannot hold on 1 ranks"), ({"amp": {"enabled": 1}}, "amp = ")):
        with pytest.raises(ConfigError, match=message):
            engine_for(model, **changes)
    assert {type(param) for param in model.parameters()} == {nn.Parameter}
    with pytest.raises(ConfigError, match="needs an optimizer"):
        run(engine_for(model, optimizer=None), Trial("eager"), 1)


@both_paths
@on_ranks(3)
def test_fp32_modules_compute_and_travel_unrounded(path):
    def script(trial):
        model = Stack()
        run = trial.prepare(model)

        def by_hand(x):
            for index, layer in enumerate(model.layers):
                with torch.autocast("cpu", torch.bfloat16, enabled=index != 2):
                    x = layer(x.float()).tanh()
            return x

        (by_hand if trial.path == "whole" else run)(trial.inputs()).sum().backward()
        trial.sync(model)
        trial.see_model(model.layers[2])

    counters.clear()
    # Inductor would otherwise skip the rounding between the bfloat16 operators that it fuses.
    with torch._inductor.config.patch(emulate_precision_casts=True):
        matches_unsharded(script, path, 1e-6, param_dtype="bfloat16", fp32_modules=["layers.2"])
    assert not counters["graph_break"]


@pytest.mark.parametrize("fp16", [False, True])
@on_ranks(2)
def test_a_loop_with_its_own_backward_and_zero_grad(fp16):
    model, section = Stack(), {"enabled": fp16, "loss_scale": 64}
    usual, own, trial = engine_for(copy.deepcopy(model), fp16=section), engine_for(model, fp16=section), Trial("eager")
    for _ in range(4):
        own.zero_grad()
        (own.scale(trial.loss(own)) if fp16 else trial.loss(own)).backward()
        own.step()
    torch.testing.assert_close(zcompile.full_state_dict(model), run(usual, Trial("eager"), 4), rtol=0, atol=1e-4)
    assert own.get_global_grad_norm() == pytest.approx(usual.get_global_grad_norm(), rel=1e-3)
    with pytest.raises(ConfigError, match="needs a scaled loss") if fp16 else contextlib.nullcontext():
        for _ in range(2):
            trial.loss(own).backward()
            own.step()


@on_ranks(1)
def test_what_is_widened_and_what_is_refused(tmp_path):
    model = Stack().bfloat16()
    model.layers[:2].requires_grad_(False)
    engine = engine_for(model, bf16={"enabled": True}, data_types={"keep_in_fp32_modules": ["1.bias"]})
    assert [param.itemsize for param in model.parameters()] == [2, 2, 2, 4, 4, 4]
    assert engine(torch.ones(WIDTH)).dtype == torch.bfloat16
    engine.save_16bit_model(tmp_path, "pytorch_model.bin", exclude_frozen_parameters=True)
    assert list(torch.load(tmp_path / "pytorch_model.bin")) == ["layers.2.weight", "layers.2.bias"]
    with pytest.raises(ConfigError, match="parameter that the model does not"):
        zcompile.initialize(model=Stack(), model_parameters=[nn.Parameter(torch.ones(1))], config=CONFIG | EAGER)


@on_ranks(1)
def test_a_compile_mode_is_taken_and_tied_frozen_weights_are_left_out(tmp_path):
    model = llama(tie_word_embeddings=True)
    model.lm_head.requires_grad_(False)
    engine, *_ = zcompile.initialize(model=model, config={"train_batch_size": 1})
    engine.compile(compile_kwargs={"mode": "max-autotune-no-cudagraphs"})
    with pytest.raises(ValueError, match="is Inductor's"):
        engine.compile("aot_eager", {"mode": "max-autotune-no-cudagraphs"})
    engine.save_16bit_model(tmp_path, "weights.bin", exclude_frozen_parameters=True)
    assert set(torch.load(tmp_path / "weights.bin")) == {n for n, p in model.named_parameters() if p.requires_grad}


PASSES = {
    "the first engine's": lambda engines, loss, number: engines[0].backward(loss),
    "each in turn": lambda engines, loss, number: engines[number % 2].backward(loss),
    "plain": lambda engines, loss, number: engines[1].scale(loss).backward(),
    "mixed": lambda engines, loss, number: (
        engines[0].backward(loss) if number % 2 else engines[0].scale(loss).backward()
    ),
}


@pytest.mark.sampled(5)
@pytest.mark.parametrize("way", PASSES)
@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [({}, 2e-5), ({"compile": {"backend": "aot_eager"}}, 2e-5), ({"fp16": {"enabled": True, "loss_scale": 64}}, 2e-3)],
    ids=["eager", "compiled", "fp16"],
)
@on_ranks(3)
def test_engines_that_share_a_loss_each_scale_their_gradients_once(changes, tolerance, way):
    def script(trial):
        models, sgd = [Stack(1), Stack(2)], {"type": "SGD", "params": {"lr": 1.0}}
        if trial.path == "whole":
            both = trial.prepare(nn.Sequential(*models))
            loss = lambda _: (trial.loss(both) + trial.loss(both)) / 2  # noqa: E731
            return trial.train(both, loss, torch.optim.SGD(both.parameters(), 1.0), steps=2)
        engines = [engine_for(model, optimizer=sgd, scheduler=None, gradient_clipping=0, **changes) for model in models]
        for number in range(4):
            PASSES[way](engines, trial.loss(lambda x: engines[1](engines[0](x))), number)
            for engine in engines:
                engine.step()
        trial.see_model(nn.Sequential(*models))

    def weights_only(trial):
        script(trial)
        trial.seen = {key: value for key, value in trial.seen.items() if not key.endswith("grad")}

    matches_unsharded(weights_only, "eager", tolerance)


@on_ranks(1)
def test_clipping_that_the_config_does_not_name_is_announced_once():
    logs.announce.cache_clear()
    with mock.patch.object(logs, "log") as log:
        engine_for(Stack(), gradient_clipping=1.0)
        assert "clipped" not in str(log.warning.call_args_list)
        engine_for(Stack()), engine_for(Stack())
    assert str(log.warning.call_args_list).count("clipped to a norm of 1.0") == 1


@on_ranks(1)
def test_each_engine_divides_a_shared_loss_by_its_own_accumulation_steps():
    engines = [engine_for(nn.Linear(1, 1), gradient_accumulation_steps=steps) for steps in (4, 1)]
    engines[0].backward(sum(engine(torch.ones(1)).sum() for engine in engines))
    engines[0].backward(sum(engine(torch.ones(1)).sum() for engine in engines))
    assert [engine.module.bias.grad.item() for engine in engines] == [0.5, 2]
