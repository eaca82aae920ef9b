"""Ranks that do different things still get the unsharded result."""

import contextlib
import io
import os
import random
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import VOCABULARY, WIDTH, Stack, llama
from support.ranks import on_ranks
from support.reference import Trial, both_paths, count, matches_unsharded, patient
from support.strict import StrictTransport
from torch import nn

import zcompile
from zcompile.control import agreement, relay
from zcompile.tensor import dispatch

SEEDS = int(os.environ.get("ZCOMPILE_TEST_SEEDS", 6))


def random_program(seed):
    def script(trial):
        shared, own = random.Random(seed), random.Random(f"{seed} {trial.rank}")
        width = shared.choice([5, 260])
        model = Stack(depth=5, width=width, checkpointed=shared.random() < 0.3)
        run = trial.prepare(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, weight_decay=0.1)
        clip, to_none = shared.random() < 0.5, shared.random() < 0.7
        for _ in range(4):
            rng = random.Random(shared.random()) if shared.random() < 0.4 else own  # some steps are the same on all
            optimizer.zero_grad(set_to_none=to_none)
            for _ in range(rng.randrange(3)):
                order = rng.choices(range(5), k=rng.randrange(1, 5))
                time.sleep(own.choice([0, 0, 0, 0.01, 0.15]) * (trial.path != "whole"))
                with torch.set_grad_enabled(rng.random() < 0.8):
                    loss = run(trial.inputs(3, width), order).square().mean()
                trial.see(loss)
                holds = rng.random() < 0.5 and trial.path != "whole"
                if loss.requires_grad:
                    with zcompile.no_sync(model) if holds else contextlib.nullcontext():
                        loss.backward()
            trial.sync(model)
            if clip:
                trial.see(nn.utils.clip_grad_norm_(model.parameters(), 0.05))
            optimizer.step()
        trial.see_model(model)

    return script


@pytest.mark.rotated(3)
@pytest.mark.parametrize("seed", range(SEEDS))
@on_ranks(3)
def test_a_random_program_on_each_rank(seed):
    path = "aot_eager" if seed % 4 == 3 else "eager"
    options = [{}, {"memory_budget": "1GiB"}, {"transport": "shared_memory"}, {}, {"stage": 1}][seed % 5]
    with mock.patch.object(StrictTransport, "max_delay", 0.003), torch._dynamo.config.patch(recompile_limit=4):
        matches_unsharded(random_program(seed), path, patience=0.02, **options)


@on_ranks(4)
def test_a_random_program_through_a_relay():
    with mock.patch.object(relay, "FAN_OUT", 2):
        matches_unsharded(random_program(0), "eager", patience=0.02)


@both_paths
@on_ranks(3)
def test_a_layer_that_no_rank_uses_keeps_no_gradient(path):
    def script(trial):
        model = Stack(depth=5)
        run = trial.prepare(model)
        trial.train(model, lambda _: trial.loss(run, [3, trial.rank]))
        assert model.layers[4].weight.grad is None and model.layers[0].weight.grad is not None

    matches_unsharded(script, path)


@pytest.mark.rotated(2)
@both_paths
@on_ranks(3)
def test_one_rank_evaluates_prints_and_saves_while_the_others_are_in_a_barrier(path):
    def script(trial):
        model = Stack()
        run, optimizer = trial.prepare(model), torch.optim.Adam(model.parameters(), eps=1e-3)
        for step in range(3):
            trial.loss(run, [0, 1]).backward()
            trial.sync(model)
            optimizer.step()
            if trial.rank == step:
                with torch.inference_mode():
                    trial.see(run(trial.inputs()))
                trial.see([param.grad.norm() for param in model.parameters() if param.grad is not None])
                assert str(model.layers[2].bias) == str(nn.Parameter(model.layers[2].bias.detach().clone()))
                torch.save([model.to("cpu").state_dict(), optimizer.state_dict()["state"]], file := io.BytesIO())
                assert b"zcompile" not in file.getvalue()
                trial.see(torch.load(io.BytesIO(file.getvalue())))
            optimizer.zero_grad()
            dist.barrier()

    matches_unsharded(script, path)


@on_ranks(2)
def test_a_rank_reads_what_its_peer_has_deleted():
    model = nn.Linear(3, 4)
    expected = model.weight.tolist()
    zcompile.shard(model, transport="collective")
    if dist.get_rank() == 1:
        del model
    dist.barrier()
    time.sleep(0.6)
    if dist.get_rank() == 0:
        assert model.weight.tolist() == expected


@on_ranks(2)
def test_another_thread_may_read_while_this_one_trains():
    def script(trial):
        model, frozen = Stack(), Stack().requires_grad_(False)
        trial.prepare(nn.ModuleList([model, frozen]))
        x = trial.inputs()
        with ThreadPoolExecutor(1) as pool:
            outputs = pool.submit(lambda: [frozen(x) for _ in range(20 + trial.rank)])
            trial.train(model, lambda _: trial.loss(model), steps=10)
        trial.see(outputs.result())

    matches_unsharded(script, "eager")


@on_ranks(2)
def test_a_read_never_sees_the_values_from_before_a_write():
    model = zcompile.shard(nn.Linear(3, 4))
    nn.init.zeros_(model.weight)

    class Slow(torch.optim.Optimizer):
        def step(self):
            time.sleep(0.5 * dist.get_rank())
            model.weight.data.add_(1)

    with patient(0.01):
        Slow(model.parameters(), {}).step()
        assert model.weight.tolist() == [[1] * 3] * 4


@pytest.mark.parametrize("width", [150, 300], ids=["several layers to a bucket", "one"])
@on_ranks(2, 3)
def test_a_late_rank_falls_back_into_step_with_no_gradient_sync(width):
    model = zcompile.shard(Stack(depth=14, width=width), transport="collective")
    with torch.no_grad():
        with patient(0.05):
            time.sleep(0.5 * dist.get_rank())
            model(torch.ones(width), range(4 - 2 * dist.get_rank()))
        dist.barrier()
        in_step = []
        with patient(5):
            model(torch.ones(width), range(3 * dist.get_rank()))
            for _ in range(6):
                zcompile.comm_log.reset()
                model(torch.ones(width))
                in_step.append(bool(count("allgather") and not count("fetch")))
    assert in_step[-2]  # ranks may meet a whole pass apart, and then one runs its last alone


@on_ranks(2)
def test_a_run_that_often_falls_back_says_so_once_with_where():
    trial, model = Trial("eager"), Stack()
    trial.prepare(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trial.train(model, lambda _: trial.loss(model, [trial.rank]), steps=12)
    (message,) = (str(warning.message) for warning in caught)
    assert f"reading layers.{trial.rank}.weight" in message and "models.py:" in message


@pytest.mark.rotated(2)
@pytest.mark.sampled(3)
@both_paths
@pytest.mark.parametrize("keep_whole", [False, True])
@on_ranks(2)
def test_generation_between_checkpointed_steps(keep_whole, path):
    def script(trial):
        model = llama(pad_token_id=0)
        model.gradient_checkpointing_enable()
        run = trial.prepare(model)

        def generate():
            prompt = torch.randint(1, VOCABULARY, (1, 3), generator=trial.generator)
            return model.eval().generate(prompt, max_new_tokens=2 + 3 * trial.rank, do_sample=False, use_cache=True)

        def loss(_):
            if keep_whole and trial.path != "whole":
                with zcompile.gathered(model):
                    zcompile.comm_log.reset()
                    text = generate()
                    # The first call after training takes the first rank's buffers, as under DDP.
                    assert zcompile.comm_log.summary().keys() <= {"agreement", "buffers"} and count("agreement") <= 1
            else:
                text = generate()
            trial.see(text)
            model.train()
            return run(input_ids=text, labels=text).loss

        trial.train(model, loss)

    matches_unsharded(script, path)


@both_paths
@on_ranks(3)
def test_edits_inside_gathered_persist_and_the_copies_go(path):
    model = Stack(depth=1)
    run, layer = Trial(path).prepare(model), model.layers[0]
    with torch.no_grad():
        with zcompile.gathered(run):
            run(torch.ones(WIDTH))
            layer.weight.zero_()
            layer.bias[1:] = 0
            assert run(torch.ones(WIDTH))[1:].tolist() == [0] * (WIDTH - 1)
        zcompile.comm_log.reset()
        assert run(torch.ones(WIDTH))[1:].tolist() == [0] * (WIDTH - 1)
    assert count("allgather") + count("fetch")


@on_ranks(2)
def test_evaluation_waits_for_a_slow_rank_that_came_last_time_but_not_for_one_in_a_barrier():
    model = Trial("eager", timeout=10_000).prepare(Stack(depth=8, width=301))

    def evaluate():
        zcompile.comm_log.reset()
        with torch.no_grad():
            model(torch.ones(301))

    with patient():
        evaluate(), evaluate()
    with mock.patch.multiple(agreement, MIN_PATIENCE=0.05, STRAGGLER_PATIENCE=10_000):
        time.sleep(0.7 * dist.get_rank())
        evaluate()
        assert not count("fetch")
        if dist.get_rank() == 0:
            evaluate()
            assert count("fetch")
        dist.barrier()


@on_ranks(2)
def test_norms_taken_alone_hold_one_whole_gradient_at_a_time():
    model, wholes, held = Trial("eager").prepare(Stack(depth=4)), weakref.WeakSet(), []
    model(torch.ones(WIDTH)).sum().backward()
    grads, read = [param.grad for param in model.parameters()], dispatch.read
    expected = torch._foreach_norm(grads)

    def counted(*arguments):
        whole = read(*arguments)
        wholes.add(whole.untyped_storage())
        held.append(len(wholes))
        return whole

    with patient(0.01), mock.patch.object(dispatch, "read", counted):
        if dist.get_rank() == 0:
            torch.testing.assert_close(torch._foreach_norm(grads), expected)
            assert held == [1] * 8
        dist.barrier()
