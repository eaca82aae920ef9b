"""A repeated block is compiled once, whatever the depth."""

import copy
import io
from unittest import mock

import peft
import pytest
import torch
import transformers
from support.models import VOCABULARY, WIDTH, Block, Blocks, Stack, gpt2, language_loss, llama
from support.ranks import on_ranks
from support.reference import Trial, count, matches_unsharded
from torch import nn
from torch._dynamo.comptime import comptime
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import zcompile
from zcompile.backend import compile as backend
from zcompile.errors import ShardingError
from zcompile.transforms.blocks import find_regions


def graphs():
    """Calls of the backend."""
    return counters["stats"]["unique_graphs"]


def with_cache(depth):
    model = llama(num_hidden_layers=depth)
    model.config.use_cache = True
    return model


def checkpointed(depth):
    model = llama(num_hidden_layers=depth)
    model.gradient_checkpointing_enable()
    return model


def lora(depth):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(with_cache(depth), config)


def gpt2_with_cache(depth):
    model = gpt2(n_layer=depth)
    model.config.use_cache = True
    return model


# A block and the loss. Under LoRA the first block's input needs no gradient. Changing lengths compile once more.
@pytest.mark.rotated(3)
@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("build", "lengths", "expected"),
    [
        (with_cache, [7], 2),
        (gpt2_with_cache, [7], 2),
        (checkpointed, [7], 2),
        (lora, [7], 3),
        (with_cache, [7, 5, 9], 4),
    ],
    ids=["llama", "gpt2", "checkpointing", "lora", "lengths"],
)
@on_ranks(2)
def test_the_graphs_do_not_multiply_with_depth(build, lengths, expected):
    def script(trial):
        for depth in (2, 5):
            model = build(depth)
            run = trial.prepare(model)
            trial.train(model, lambda step, run=run: language_loss(run, trial, lengths[step % len(lengths)]))
            assert trial.path == "whole" or graphs() == expected

    counters.clear()
    matches_unsharded(script, "aot_eager", tolerance=1e-4, lockstep=True)


@pytest.mark.parametrize("how", [{"options": {"regions": False}}, {"fullgraph": True}, {}], ids=str)
@on_ranks(1)
def test_one_graph_on_request(how):
    model = zcompile.shard(Blocks(), compiler="aot_eager")
    with mock.patch.object(backend, "mark_parameters", wraps=backend.mark_parameters) as marked:
        torch.compile(model, backend="zero3", **how)(torch.ones(WIDTH, requires_grad=True))
    assert [len(call.args[1]) for call in marked.mock_calls] == [12 if how else 4]


@on_ranks(1)
def test_the_loss_has_the_compiler_that_the_model_was_sharded_with():
    model = zcompile.shard(llama(), compiler="aot_eager")
    with mock.patch.object(backend, "_compile", wraps=backend._compile) as compiled:
        language_loss(torch.compile(model, backend="zero3"), Trial("eager"))
    assert [call.args[3] for call in compiled.mock_calls] == ["aot_eager"] * 2


@pytest.mark.rotated(2)
@on_ranks(3)
def test_a_block_that_differs_from_the_first_keeps_its_hooks_and_settings():
    def script(trial):
        model = Blocks(depth=5)
        model.blocks[1].linear.register_forward_hook(lambda module, args, output: output * 2)
        model.blocks[2].norm.eps = 0.5
        model.blocks[3].linear.requires_grad_(False)
        run = trial.prepare(model)
        trial.train(model, lambda _: trial.loss(run), steps=1)
        model.blocks[4].register_forward_pre_hook(lambda module, args: args[0] + 1)
        trial.train(model, lambda _: trial.loss(run), steps=1)

    matches_unsharded(script, "aot_eager", lockstep=True)


@on_ranks(2)
def test_the_model_itself_stays_eager_and_so_do_its_copies():
    model = Blocks()
    run, x = Trial("aot_eager").prepare(model), torch.ones(WIDTH, requires_grad=True)
    counters.clear()
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    slope.sum().backward()  # a compiled graph has no second derivative
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(loaded(x), copy.deepcopy(model)(x)) and not graphs()
    twin = copy.deepcopy(run)
    torch.testing.assert_close(run(x), twin(x))
    with torch.no_grad():
        twin.blocks[2].linear.bias.add_(1)
    assert graphs() == 1 and not torch.allclose(run(x), twin(x))


@pytest.mark.parametrize("reentrant", [True, False])
@on_ranks(1)
def test_a_checkpoint_recomputes_as_its_forward_pass_ran(reentrant):
    """Or Inductor and eager code would draw different masks for dropout."""
    model, ran = Blocks(depth=2), []
    run = Trial("aot_eager").prepare(model)
    mark = torch.compiler.disable(ran.append)
    for block in model.blocks:
        block.register_forward_pre_hook(lambda *_: mark(torch.compiler.is_compiling()))

    def loss(call):
        x = torch.ones(WIDTH, requires_grad=True)
        return call(x, lambda _, block, x: checkpoint(block, x, use_reentrant=reentrant)).sum()

    loss(run).backward()
    assert ran == [True] * 4
    for first, second in ((run, model), (model, run)):
        ran.clear()
        (loss(first) + loss(second)).backward()
        assert ran == ran[::-1] and ran.count(True) == 4


class Checkpointed(Blocks):
    def forward(self, x):
        return super().forward(x, lambda _, block, x: checkpoint(block, x, use_reentrant=False))


class Nested(Checkpointed):
    def forward(self, x):
        return checkpoint(super().forward, x.requires_grad_(), use_reentrant=True)


class Slope(Checkpointed):
    @torch.compiler.disable
    def forward(self, x):
        return torch.autograd.grad(super().forward(x.requires_grad_()).square().sum(), x, create_graph=True)[0]


@pytest.mark.parametrize(("kind", "stance"), [(Nested, "default"), (Slope, "default"), (Checkpointed, "force_eager")])
@on_ranks(2)
def test_nested_checkpoints_and_code_that_the_user_keeps_eager(kind, stance):
    def script(trial):
        model = kind(depth=2)
        run = trial.prepare(model)
        with torch.no_grad():
            Blocks.forward(model, trial.inputs())

        def loss(_):
            with torch.compiler.set_stance(stance):
                return trial.loss(run)

        trial.train(model, loss, steps=2)
        assert trial.path == "whole" or bool(graphs()) == (kind is Nested)

    counters.clear()
    matches_unsharded(script, "aot_eager")


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.side = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = self.main(x)
        return x, self.side(x) + (x * (x > 0)).sqrt()  # its slope at 0, times no gradient, is NaN


@on_ranks(3)
def test_an_unused_result_of_a_block_gives_no_gradient():
    def script(trial):
        model = Blocks(depth=0)
        model.blocks.extend([Forked(), Forked()])
        run = trial.prepare(model)
        trial.train(model, lambda _: run(trial.inputs(), lambda _, block, x: block(x)[0]).square().mean())
        assert model.blocks[1].side.weight.grad is None
        assert trial.path == "whole" or [len(call.args[1]) for call in marked.mock_calls] == [8]

    with mock.patch.object(backend, "mark_parameters", wraps=backend.mark_parameters) as marked:
        matches_unsharded(script, "aot_eager", lockstep=True)


@on_ranks(2)
def test_a_copy_of_a_block_that_copies_its_own_attributes_runs_its_own_weights():
    def script(trial):
        model = nn.Sequential(*(nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)) for _ in range(2)))
        run, twin = trial.prepare(model), copy.deepcopy(model)
        trial.train(model, lambda _: trial.loss(run), steps=1)
        trial.see(twin(trial.inputs()))

    matches_unsharded(script, "aot_eager")


@pytest.mark.parametrize("use_cache", [True, False])
@on_ranks(1)
def test_positions_that_restart_are_masked_as_the_library_would(use_cache):
    def script(trial):
        model = llama()
        model.config.use_cache = use_cache
        trial.see(trial.prepare(model)(torch.arange(8)[None], position_ids=torch.arange(8)[None] % 4).logits)

    matches_unsharded(script, "aot_eager")


@on_ranks(2)
def test_a_cache_is_made_when_it_is_asked_for_and_its_absence_is_an_error():
    def script(trial):
        model = with_cache(3)
        run, tokens = trial.prepare(model), torch.randint(VOCABULARY, (1, 5), generator=trial.generator)
        cache = run(tokens[:, :3], use_cache=True).past_key_values
        trial.see(run(tokens[:, 3:], past_key_values=cache).logits)
        with torch.no_grad():
            trial.see(run(tokens).past_key_values.get_seq_length())
        if trial.path != "whole":
            assert not graphs()
            with pytest.raises(ShardingError, match="Pass use_cache=True"):
                run(tokens[:, 3:], past_key_values=run(tokens[:, :3]).past_key_values)

    counters.clear()
    matches_unsharded(script, "aot_eager")


@pytest.mark.rotated(3)
@on_ranks(1)
def test_an_encoder_decoder_that_fills_in_the_default_itself_is_compiled_too():
    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_heads": 2, "num_layers": 3, "decoder_start_token_id": 0}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=VOCABULARY, **sizes)).eval()
    tokens, ran = torch.arange(5)[None], []
    expected = model(tokens, labels=tokens).loss
    mark = torch.compiler.disable(ran.append)
    model.decoder.block[2].register_forward_pre_hook(lambda *_: mark(torch.compiler.is_compiling()))
    torch.testing.assert_close(Trial("aot_eager").prepare(model)(tokens, labels=tokens).loss, expected)
    assert ran == [True]


@on_ranks(2)
def test_prefetch_crosses_blocks_and_explain_names_them(tmp_path):
    trial, model = Trial("aot_eager"), Blocks(depth=8, width=260)
    run, ahead = trial.prepare(model), []

    def call(number, block, x):
        ahead.append(count("allgather") - number)
        return block(x)

    def loss(_):
        ahead.clear(), zcompile.comm_log.reset()
        return run(torch.ones(260, requires_grad=True), call).sum()

    trial.train(model, loss)
    assert min(ahead[1:5]) >= 2
    text = str(zcompile.explain(model, None))
    assert "Block" in text and "blocks.0." in text and "blocks.7." in text


@pytest.mark.parametrize("options", [{"param_dtype": "bfloat16"}, {"fp32_modules": ["Broken"]}], ids=str)
@on_ranks(1)
def test_our_wrappers_add_no_tracing_around_a_graph_break(options):
    traces = []

    def note(_):
        traces[-1] += 1

    class Broken(Stack):
        def forward(self, x):
            comptime(note)
            x = self.layers[0](x)
            torch._dynamo.graph_break()
            return x.sum()

    for given in ({}, options):
        torch._dynamo.reset()
        traces.append(0)
        Trial("aot_eager", **given).prepare(Broken())(torch.ones(WIDTH))
    assert traces[0] == traces[1] > 0


@on_ranks(1)
def test_one_of_torchs_own_modules_is_still_compiled_inside_our_wrapper():
    counters.clear()
    Trial("aot_eager", param_dtype="bfloat16").prepare(nn.Sequential(nn.Linear(3, 3), nn.Tanh()))(torch.ones(3))
    assert graphs() == 1


def test_which_modules_are_regions():
    def named(model):
        return {name for name, module in model.named_modules() if module in find_regions(model)}

    assert named(llama()) == {"model.layers.0", "model.layers.1"}
    assert not named(Stack()) and not named(Blocks(depth=1))
    stages = nn.Sequential(Block(3), Blocks(2, 4), nn.Linear(4, 5), Blocks(2, 5))
    assert named(stages) == {"0", "1.blocks.0", "1.blocks.1", "3.blocks.0", "3.blocks.1"}
    assert not named(nn.ModuleDict({"experts": nn.ModuleList([Block(), Block()])}))
