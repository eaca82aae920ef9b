"""What only Inductor can get wrong: the order of the code it generates, and the memory that code reuses."""

from unittest import mock

import pytest
import torch
from support.models import WIDTH, Custom, Stack, language_loss, llama
from support.ranks import on_ranks
from support.reference import matches_unsharded
from torch.profiler import profile

import zcompile
from zcompile import passes

_WATCHED = ("allgather", "wait", "release", "reduce_scatter")


@on_ranks(2)
def test_generated_code_runs_in_the_scheduled_order():
    planned, schedule = [], passes.schedule

    def keep(graph, plan):
        names = (str(node.target).split(".") for node in schedule(graph, plan).nodes if node.op == "call_function")
        planned.extend(name[1] for name in names if name[1:] and name[1] in (*_WATCHED, "mm", "addmm"))

    run = torch.compile(Stack(depth=8, width=300), backend="zero3")
    with mock.patch.object(passes, "schedule", keep), torch._inductor.config.patch(fx_graph_cache=False):
        run(torch.ones(4, 300)).sum().backward()
    with profile() as profiler:
        run(torch.ones(4, 300)).sum().backward()
    events = sorted(profiler.events(), key=lambda event: event.time_range.start)
    wanted = {f"zcompile::{name}" for name in _WATCHED} | {"aten::mm", "aten::addmm"}
    ran = [event.name.partition("::")[2] for event in events if event.name in wanted]
    assert ran == planned
    assert ran.count("reduce_scatter") >= 8 and ran.index("wait") > 1


@pytest.mark.exhaustive
@on_ranks(2, 3)
def test_llama_with_dynamic_lengths():
    def script(trial):
        model = llama(num_hidden_layers=1, tie_word_embeddings=True)
        run = trial.prepare(model) if trial.path == "whole" else torch.compile(model, backend="zero3", dynamic=True)
        trial.train(model, lambda step: language_loss(run, trial, 5 + step + trial.rank))

    matches_unsharded(script, "inductor", lockstep=True)


@pytest.mark.rotated(3)
@on_ranks(1, 2)
def test_weights_lent_to_the_graph_and_gradients_sent_from_it_are_not_overwritten():
    def body(net, x):
        # Pointwise uses invite Inductor to work in place, and both parameters get the very same gradient.
        return ((x.repeat(1, 4096) + net.first + net.second) * net.third.exp()).view(5, -1, WIDTH).mean(1)

    def script(trial):
        model = Custom(body, depth=0, **{name: torch.randn(5, WIDTH * 4096) for name in ("first", "second", "third")})
        run = trial.prepare(model)

        def loss(_):
            if trial.path == "whole":
                return 4096 * (trial.loss(run) + trial.loss(run))
            with zcompile.gathered(model):
                (4096 * (trial.loss(run) + trial.loss(run))).backward()

        trial.train(model, loss, torch.optim.SGD(model.parameters(), lr=0.01))

    matches_unsharded(script, "inductor", lockstep=True)


@pytest.mark.rotated(2)
@on_ranks(2)
def test_mixed_precision_with_checkpointing():
    def script(trial):
        model = Stack(checkpointed=True)
        run = trial.prepare(model)

        def loss(_):
            with torch.autocast("cpu", torch.bfloat16, enabled=trial.path == "whole"):
                return trial.loss(run)

        trial.train(model, loss, torch.optim.SGD(model.parameters(), lr=0.1))

    matches_unsharded(script, "inductor", 3e-3, lockstep=True, param_dtype="bfloat16")


@on_ranks(2)
def test_a_cached_backward_graph_is_not_reused_to_run_twice():
    def script(trial):
        model = Stack()
        run = trial.prepare(model)
        trial.loss(run).backward()
        torch._dynamo.reset()
        with torch._functorch.config.patch(donated_buffer=False):
            loss = trial.loss(run)
            loss.backward(retain_graph=True)
            loss.backward()
        trial.sync(model)
        trial.see_model(model)

    matches_unsharded(script, "inductor")
