"""The hooks that record module order must cost no graph break and no recompile."""

import importlib
from unittest import mock

import pytest
import torch
from expecttest import assert_expected_inline
from support import experts
from support.experts import ARCHITECTURES
from support.models import Stack, gpt2, language_loss, llama
from support.published import expert_model
from support.ranks import on_ranks
from support.reference import Trial, matches_unsharded
from torch._dynamo.utils import counters

import zcompile
from zcompile.backend import compile as backend
from zcompile.sharding import module_state, record_order


def script(name, checkpointed, steps):
    def run(trial):
        model = Stack(checkpointed=checkpointed) if name == "mlp" else {"llama": llama, "gpt2": gpt2}[name]()
        if checkpointed and name != "mlp":
            model.gradient_checkpointing_enable({"use_reentrant": False})
            model.disable_input_require_grads()
        compiled = trial.prepare(model)
        loss = (lambda _: trial.loss(compiled)) if name == "mlp" else (lambda _: language_loss(compiled, trial))
        trial.train(model, loss, steps=steps)
        if trial.path != "whole":
            assert sum(len(module._forward_pre_hooks) for module in model.modules()) >= 3

    return run


def breaks():
    """Dynamo counts a break inside a loop, for which it gives up the whole frame, apart from the others."""
    return counters["graph_break"].total() + counters["unimplemented"].total()


def compile_counts(run):
    counters.clear()
    with mock.patch.object(backend, "mark_parameters", wraps=backend.mark_parameters) as scheduled:
        matches_unsharded(run, "aot_eager", tolerance=1e-4, lockstep=True, regions=False)
    graphs, frames = counters["stats"]["unique_graphs"], counters["frames"]["total"]
    return f"breaks={breaks()} {graphs=} scheduled={scheduled.call_count} {frames=}"


@pytest.mark.rotated(3)
@pytest.mark.sampled(3)
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("name", ["mlp", "llama", "gpt2"])
@on_ranks(2)
def test_one_graph_and_no_recompile_in_12_steps(name, checkpointed):
    # Hugging Face's checkpointed layers change Python state, which plain torch.compile refuses too without this.
    side_effects = checkpointed and name != "mlp"
    with torch._dynamo.config.patch(
        error_on_recompile=True, skip_fwd_side_effects_in_bwd_under_checkpoint=side_effects
    ):
        counts = compile_counts(script(name, checkpointed, steps=12))
    assert_expected_inline(counts, """breaks=0 graphs=1 scheduled=1 frames=1""")


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", ["mlp", "llama", "gpt2"])
@on_ranks(2)
def test_with_the_gate_shut_there_are_breaks_and_equal_results(name):
    spec = importlib.util.find_spec(record_order.__name__)
    shut = importlib.util.module_from_spec(spec)
    with mock.patch.object(torch, "__version__", "2.6.0"):
        spec.loader.exec_module(shut)
    with mock.patch.object(module_state, "record_module", shut.record_module):
        counters.clear()
        matches_unsharded(script(name, False, steps=3), "aot_eager", tolerance=1e-4)
    assert breaks() > 0


@on_ranks(2)
def test_equal_blocks_share_one_graph():
    model = zcompile.shard(llama(num_hidden_layers=4), compiler="aot_eager")
    for block in model.model.layers:
        block.mlp.compile(backend="zero3")
    counters.clear()
    language_loss(model, Trial("eager")).backward()
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.sampled(4)
@pytest.mark.parametrize("recomputing", [None, "transformers", "activations"])
@pytest.mark.parametrize("name", ARCHITECTURES)
@on_ranks(2)
def test_the_layers_of_an_expert_model_share_one_graph_under_the_routers_loss(name, recomputing):
    def run(trial):
        model = expert_model(name, num_hidden_layers=3, layer_types=["full_attention"] * 3)
        if recomputing == "transformers":
            model.gradient_checkpointing_enable({"use_reentrant": False})
        model.router_aux_loss_coef = 0.5
        experts.fit(trial, model, length=6, output_router_logits=True)

    counters.clear()
    options = {"activations": "recompute"} if recomputing == "activations" else {}
    with mock.patch.object(backend, "mark_parameters", wraps=backend.mark_parameters) as scheduled:
        matches_unsharded(run, "aot_eager", lockstep=True, **options)
    assert_expected_inline(f"breaks={breaks()} scheduled={scheduled.call_count}", """breaks=0 scheduled=1""")


@on_ranks(2)
def test_outputs_that_are_first_asked_for_after_compiling_are_captured():
    def run(trial):
        model = expert_model("mixtral").train()
        model.set_attn_implementation("eager")
        compiled = trial.prepare(model)
        tokens = torch.arange(6)[None]
        for asked in ([], ["router_logits"], [], ["hidden_states", "attentions"]):
            output = compiled(input_ids=tokens, use_cache=False, **{f"output_{key}": True for key in asked})
            trial.see(sorted(output) == sorted(["logits", *asked, *["aux_loss"] * (asked == ["router_logits"])]))
            for key in asked:
                trial.see(torch.stack(output[key]))

    matches_unsharded(run, "aot_eager")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("checkpointed", [False, True])
@on_ranks(2)
def test_the_routers_loss_alone_gives_the_last_experts_no_gradient(checkpointed):
    def run(trial):
        model = expert_model("mixtral").train()
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        compiled = trial.prepare(model)
        tokens = torch.arange(trial.rank, 6 + trial.rank)[None]
        for key in ("aux_loss", "loss", "aux_loss"):
            trial.train(
                model, lambda _, key=key: compiled(tokens, labels=tokens, output_router_logits=True)[key], steps=1
            )
            assert (model.model.layers[-1].mlp.experts.down_proj.grad is None) == (key == "aux_loss")

    matches_unsharded(run, "aot_eager", tolerance=1e-4)
