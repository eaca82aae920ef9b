"""`sequence_parallel`: the loss and the gradients of the unsplit model."""

import copy
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import Blocks
from support.ranks import on_ranks, run_on
from support.reference import Trial, both_paths, count, matches_unsharded, patient
from support.sequences import LENGTH, batch, language_model, train_on_every_style
from support.simulator import Simulator
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import zcompile
from zcompile.errors import RankMismatchError, ShardingError
from zcompile.parallel.sequence.group import Group


def matches_unsplit(script, path, size=None, **options):
    size = size or dist.get_world_size()
    matches_unsharded(script, path, **{"tolerance": 5e-5, "lockstep": True, "sequence_parallel": size} | options)
    assert count("sequence")


def every_style(path, kind, size):
    matches_unsplit(lambda trial: train_on_every_style(trial, kind, size), path, size)


USUAL = {
    (2, 2, "llama", "eager"),
    (3, 3, "qwen3_moe", "eager"),
    (3, 3, "mistral", "aot_eager"),
    (4, 4, "mistral", "eager"),
    (4, 2, "llama", "eager"),
}


def _case(*case):
    return pytest.param(*case, marks=[pytest.mark.exhaustive] * (case not in USUAL))


@pytest.mark.rotated(4)
@pytest.mark.parametrize(
    ("world", "size", "kind", "path"),
    [
        _case(world, size, kind, path)
        for world, size in [(2, 2), (3, 3), (4, 4), (4, 2)]
        for kind in ("llama", "mistral", "qwen3_moe")
        for path in ("eager", "aot_eager", "inductor")
    ],
)
def test_padded_packed_and_unlabelled_slices_train_as_one_process(world, size, kind, path):
    run_on(world, every_style, path=path, kind=kind, size=size)


@pytest.mark.rotated(4)
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gpt2", {}),
        ("llama", {"attn_implementation": "eager"}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 8}),
        ("qwen3_moe", {"output_router_logits": True, "router_aux_loss_coef": 1.0}),
        ("gemma2", {"sliding_window": 4, "attn_implementation": "eager", "final_logit_softcapping": 2.0}),
        ("gpt_oss", {"sliding_window": 4, "intermediate_size": 8, "num_local_experts": 4, "num_experts_per_tok": 2}),
    ],
    ids=["learned positions", "eager attention", "dynamic rope", "balancing loss", "softcaps", "sinks"],
)
@on_ranks(3)
def test_other_architectures(kind, changes):
    matches_unsplit(lambda trial: train_on_every_style(trial, kind, 3, **changes), "eager", tolerance=2e-4)


@on_ranks(3)
def test_no_mlp_or_head_sees_more_than_its_share():
    model, seen = language_model("llama"), []
    for module in (*(layer.mlp for layer in model.model.layers), model.lm_head):
        module.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1]))
    trial = Trial("eager", sequence_parallel=3)
    for length, share in ((LENGTH, 5), (12, 4), (2, 1)):
        with pytest.warns(UserWarning, match="is on or inside a block of layers, and so sees only this rank's slice"):
            output = trial.prepare(model)(**batch(trial, 3, length=length))
        output.loss.backward()
        assert seen == [share] * 3 and output.logits is None and output.loss.isfinite()
        seen.clear()


@pytest.mark.rotated(4)
@pytest.mark.parametrize("own_checkpoints", [False, True])
@both_paths
@pytest.mark.sampled(3)
@on_ranks(4)
def test_with_tiling_activations_lora_accumulation_and_replicas(path, own_checkpoints):
    import peft

    def script(trial):
        base = language_model("mistral")
        if own_checkpoints:
            base.gradient_checkpointing_enable({"use_reentrant": False})
        config = peft.LoraConfig(r=3, target_modules=["k_proj", "up_proj"], init_lora_weights=False)
        model = peft.get_peft_model(base, config)
        run = trial.prepare(model)

        def loss(step):
            with trial.no_sync(model):
                run(**batch(trial, 2, step)).loss.backward()
            return run(**batch(trial, 2, 10 + step), num_items_in_batch=torch.tensor(40)).loss

        trial.train(model, loss)

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_replicate", "dp_shard"))
    matches_unsplit(script, path, 2, tile_tokens=3, activations="auto", memory_budget="1GiB", mesh=mesh)


@pytest.mark.rotated(2)
@on_ranks(2)
def test_whatever_lies_outside_the_blocks_sees_whole_sequences():
    import transformers

    def script(trial):
        model = language_model("llama")
        sorter = transformers.AutoModelForSequenceClassification.from_config(model.config)
        run, sort = trial.prepare(model), trial.prepare(sorter)

        def loss(step):
            given = batch(trial, 2, step, "padded")
            del given["labels"]
            output = run(**given, output_hidden_states=True)
            trial.see([output.logits, *output.hidden_states])
            own = output.logits.logsumexp(-1).mean() + output.hidden_states[1].square().mean() * (1 + trial.rank)
            return own + sort(**given, labels=torch.tensor([0, 1])).loss + run(**batch(trial, 2), return_dict=False)[0]

        trial.train(nn.ModuleList([model, sorter]), loss)

    matches_unsplit(script, "eager", tolerance=2e-4)


@pytest.mark.rotated(3)
@pytest.mark.parametrize("path", ["eager", pytest.param("aot_eager", marks=pytest.mark.exhaustive)])
@on_ranks(2)
def test_evaluation_and_generation_alone_or_together(path):
    def script(trial):
        model = language_model("mistral")
        run, given = trial.prepare(model), batch(trial, 2)
        with torch.no_grad():
            output = run(**given)
            trial.see([output.loss, output.logits])
            split = count("sequence")
            trial.see(run(**batch(trial, 1)).logits)
            if trial.rank:
                trial.see(run(**given).loss)
            dist.barrier()
        trial.see(model.generate(given["input_ids"][:, : 3 + trial.rank], max_new_tokens=2 + trial.rank))
        assert count("sequence") == split
        trial.train(model, lambda step: run(**batch(trial, 2, step)).loss, steps=2)

    matches_unsplit(script, path, lockstep=False)


@on_ranks(2)
def test_a_penalty_on_the_inputs_gradient_and_a_checkpoint_around_the_model():
    def script(trial):
        model = language_model("llama", attn_implementation="eager")
        run = trial.prepare(model)

        def loss(step):
            given = batch(trial, 2, step)
            outer = checkpoint(lambda: run(**given).loss, use_reentrant=False)
            embedded = model.get_input_embeddings()(given["input_ids"])
            value = run(inputs_embeds=embedded, labels=given["labels"]).loss
            trial.see(slope := torch.autograd.grad(value, embedded, create_graph=True)[0])
            return outer + slope.square().sum()

        trial.train(model, loss, steps=2)

    matches_unsplit(script, "eager", tolerance=5e-4, lockstep=False)


@on_ranks(2)
def test_slices_draw_their_own_dropout_and_a_rank_in_evaluation_mode_may_call_alone():
    trial, model, seen = Trial("eager", sequence_parallel=2), language_model("llama"), []
    model.model.layers[0].mlp = nn.Sequential(model.model.layers[0].mlp, drop := nn.Dropout(0.5))
    drop.register_forward_hook(lambda module, args, output: seen.append(output == 0))
    for _ in range(2):
        trial.prepare(model)(**batch(trial, 2))
    both = [None, None]
    dist.all_gather_object(both, (seen[0], torch.rand(1)))
    assert not torch.equal(both[0][0], both[1][0]) and not torch.equal(*seen) and both[0][1] == both[1][1]
    if trial.rank:
        with pytest.warns(UserWarning, match="splits only a call that all ranks make"), patient(0.3):
            assert model.eval()(**batch(trial, 2)).logits.shape[1] == LENGTH
    dist.barrier()


@on_ranks(2)
def test_a_copy_splits_and_a_pickle_or_checkpoint_is_plain(tmp_path):
    trial, stream = Trial("eager", sequence_parallel=2), io.BytesIO()
    model, given = trial.prepare(language_model("llama")), batch(trial, 2)
    expected = model(**given).loss
    torch.save(model, stream)
    stream.seek(0)
    zcompile.save_checkpoint(tmp_path, model)
    loaded = zcompile.shard(language_model("llama"))
    zcompile.load_checkpoint(tmp_path, loaded)
    for other, splits in (
        (copy.deepcopy(model), True),
        (torch.load(stream, weights_only=False), False),
        (loaded, False),
    ):
        zcompile.comm_log.reset()
        torch.testing.assert_close(other(**given).loss, expected)
        assert bool(count("sequence")) == splits and other.config._attn_implementation == "sdpa"


@on_ranks(4)
def test_different_batches_are_refused_and_training_goes_on():
    trial = Trial("eager", sequence_parallel=2)
    model = trial.prepare(language_model("llama"))
    names = "0, 1" if trial.rank < 2 else "2, 3"
    given = batch(trial, 2)
    for wrong, fault in (
        (batch(trial, 1), "input_ids and labels"),
        (batch(trial, 2, length=7 + trial.rank), "input_ids and labels"),
        (given | {"labels": given["labels"].roll(trial.rank)}, "labels"),
    ):
        with pytest.raises(RankMismatchError, match=f"ranks {names} must get the same batch, but their {fault} differ"):
            model(**wrong)
    assert model(**given).loss.isfinite()


class Transposed(nn.Sequential):
    __module__ = nn.Sequential.__module__

    def forward(self, x):
        return super().forward(x.mT).mT


class ChannelsFirst(nn.Conv1d):
    def __init__(self):
        super().__init__(16, 16, 3, padding=1)


@pytest.mark.parametrize(
    ("layer", "fault"),
    [
        (lambda: nn.GRU(16, 16), r"\(GRU\) is recurrent"),
        (lambda: nn.Conv1d(16, 16, 3), r"\(Conv1d\) is a convolution over time"),
        (lambda: nn.AvgPool1d(3), r"\(AvgPool1d\) pools over tokens"),
        (ChannelsFirst, r"\(ChannelsFirst\) mixes tokens, and does not take \[batch, tokens, width\]"),
    ],
    ids=["recurrent", "convolution", "pooling", "another layout"],
)
def test_a_layer_that_would_be_wrong_on_a_slice_is_refused_by_name(layer, fault):
    run_on(2, refused, layer=layer(), fault=fault)


def refused(layer, fault):
    trial, model = Trial("eager", sequence_parallel=2), language_model("llama")
    model.model.layers[1].mlp = Transposed(layer)
    with pytest.raises(ShardingError, match=fault), patient():
        trial.prepare(model)(**batch(trial, 2))


@on_ranks(2)
def test_other_refusals():
    import peft

    with pytest.raises(ValueError, match=r"sequence_parallel=3 does not divide the 2 ranks\. Use 1, 2"):
        zcompile.shard(language_model("llama"), sequence_parallel=3)
    with pytest.raises(ShardingError, match="needs a Hugging Face text model, and Blocks has none"):
        zcompile.shard(Blocks(), sequence_parallel=2)
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", alora_invocation_tokens=[3])
    with pytest.raises(ShardingError, match=r"q_proj \(Linear\) has an activated LoRA"):
        zcompile.shard(peft.get_peft_model(language_model("llama"), config), sequence_parallel=2)


@pytest.mark.rotated(3)
@pytest.mark.parametrize("path", ["eager", pytest.param("aot_eager", marks=pytest.mark.exhaustive)])
@on_ranks(2)
def test_no_race(path):
    def script(trial):
        model = language_model("llama")
        run = trial.prepare(model)
        trial.train(model, lambda step: run(**batch(trial, 2, step)).loss)

    with Simulator().installed() as simulator, mock.patch.object(simulator, "hold_host") as hold_host:
        matches_unsplit(script, path, activations="auto", memory_budget="min")
    assert not simulator.races and not hold_host.called and count("upload")


@on_ranks(2)
def test_an_exchange_among_all_ranks_does_not_wait_for_the_prefetch():
    exchange, waited = Group.run, []

    def watched(*arguments):
        before = simulator.progress("network")[0]
        exchange(*arguments)
        waited.append(simulator.progress("network")[0] - before)

    with Simulator().installed() as simulator, mock.patch.object(Group, "run", watched), patient():
        trial, model = Trial("eager", sequence_parallel=2), language_model("llama")
        trial.train(trial.prepare(model), lambda step: model(**batch(trial, 2, step)).loss)
    assert waited and not any(waited)
