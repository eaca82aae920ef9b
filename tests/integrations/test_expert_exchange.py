"""experts="exchange" gives DDP's result, whatever the ranks do, and gathers no expert."""

import contextlib
import copy
import gc
import pickle
import re
import time
import weakref
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from support.experts import ARCHITECTURES, EXPERTS, fit, fit_with_a_skipped_layer, loss_of, route_all_to, train
from support.jobs import assert_same
from support.models import VOCABULARY, llama
from support.published import expert_model, save_encoded
from support.ranks import on_ranks, run_on
from support.reference import Trial, both_paths, count, matches_unsharded, patient, whole
from support.simulator import Simulator
from torch.distributed.device_mesh import init_device_mesh

import zcompile
from zcompile.comm.layout import Layout
from zcompile.errors import ShardingError
from zcompile.parallel.experts import routing
from zcompile.parallel.experts.kernel import Kernel
from zcompile.runtime.context import runtime_of
from zcompile.runtime.unshard import Unsharder
from zcompile.sizes import format_bytes
from zcompile.tensor.subclass import weight_of

EXCHANGE = {"experts": "exchange"}


@contextlib.contextmanager
def gathering_no_expert():
    """Fail if an expert is gathered between the first call of a model and the last optimizer's step."""
    gathered = []
    gather = Unsharder.gather

    def spy(self, shards, *args, **kwargs):
        if not spy.is_looking:
            gathered.extend(shard.name for shard in shards)
        return gather(self, shards, *args, **kwargs)

    def see_model(self, model, see=Trial.see_model):
        spy.is_looking = True
        see(self, model)
        spy.is_looking = False

    spy.is_looking = False
    with mock.patch.object(Unsharder, "gather", spy), mock.patch.object(Trial, "see_model", see_model):
        yield
    assert gathered and count("experts")
    assert not [name for name in gathered if ".experts." in name and "lora_" not in name]


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", ARCHITECTURES)
@both_paths
@on_ranks(2, 3, 4)
def test_gradients_and_norms_are_ddps_with_unequal_batches(name, path):
    extra = {} if name == "deepseek_v3" else {"output_router_logits": True}
    with gathering_no_expert():
        matches_unsharded(lambda t: fit(t, expert_model(name, EXPERTS), 4, **extra), path, lockstep=True, **EXCHANGE)


@pytest.mark.oldest
@on_ranks(2)
def test_the_log_shows_that_no_expert_is_gathered_or_reduced():
    moved = {}
    for mode in ("gather", "exchange"):
        trial = Trial("eager", experts=mode, stage=2)
        model = trial.prepare(expert_model("mixtral", EXPERTS))
        zcompile.comm_log.reset()
        with patient():
            loss_of(trial, model).backward()
        moved[mode] = torch.tensor([count("allgather", "bytes"), count("reduce_scatter", "bytes")])
    experts = sum(param.nbytes for name, param in model.named_parameters() if ".experts." in name)
    assert (moved["gather"] - moved["exchange"]).tolist() == [experts, experts]


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
@on_ranks(3)
def test_one_owner_gets_every_token_in_bounded_rounds_and_the_others_get_zeros(implementation):
    def script(trial):
        model = route_all_to(expert_model("gpt_oss", 3), 2)
        model.set_experts_implementation(implementation)
        fit(trial, model, length=8)

    with mock.patch.object(Kernel, "run", autospec=True, side_effect=Kernel.run) as run:
        matches_unsharded(script, "eager", lockstep=True, **EXCHANGE)
    most = max((len(call.args[4]) for call in run.call_args_list), default=0)
    assert 0 < most <= routing.MOST_SKEW * 2 * 8 * 2 if dist.get_rank() == 2 else not most


@on_ranks(3)
def test_experts_that_do_not_divide_but_pad_little_and_slots_without_an_expert():
    def script(trial):
        model = expert_model("mixtral", 32, intermediate_size=8)
        model.set_experts_implementation("eager")
        for layer in model.model.layers:
            layer.mlp.experts.register_forward_pre_hook(lambda _, a: (a[0], a[1].masked_fill(a[1] % 3 == 0, 32), a[2]))
        fit(trial, model)

    with gathering_no_expert():
        matches_unsharded(script, "eager", lockstep=True, **EXCHANGE)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("step", [0, 3], ids=["recording", "replaying"])
@pytest.mark.parametrize("what", ["forward", "backward", "second layer", "evaluates", "sleeps"])
@pytest.mark.parametrize("adapted", [False, True], ids=["full", "lora"])
@on_ranks(3)
def test_a_rank_that_skips_or_adds_a_pass(what, step, adapted):
    def script(trial):
        model = expert_model("qwen3_moe", EXPERTS).train()
        layers = model.model.layers
        model = trial.prepare(with_lora(model) if adapted else model)

        def loss(number):
            is_odd = number == step and trial.rank == 1
            if is_odd and what == "forward":
                return None
            if is_odd and what == "evaluates":
                with torch.no_grad():
                    trial.see(loss_of(trial, model))
            skip = mock.patch.object(layers[1], "forward", lambda hidden, **_: hidden)
            with skip if is_odd and what == "second layer" else contextlib.nullcontext():
                if is_odd and what == "sleeps":  # A background thread then computes for the other ranks.
                    pause = layers[0].register_forward_hook(lambda *_: pause.remove() or time.sleep(2.5))
                value = loss_of(trial, model)
            return None if is_odd and what == "backward" else value

        train(trial, model, loss, steps=5)

    matches_unsharded(script, "eager", **EXCHANGE)


def with_lora(model, targets=("gate_up_proj", "down_proj")):
    torch.manual_seed(0)
    stacks = [f"mlp.experts.{target}" for target in targets]
    config = peft.LoraConfig(r=2, target_modules=["o_proj"], target_parameters=stacks, init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
@both_paths
@on_ranks(2, 3)
def test_lora_on_the_experts(name, path):
    with gathering_no_expert():
        matches_unsharded(lambda t: fit(t, with_lora(expert_model(name, EXPERTS))), path, lockstep=True, **EXCHANGE)


@on_ranks(2)
def test_adapters_can_be_disabled_and_merged_and_may_adapt_a_bias():
    def script(trial):
        for targets in (("down_proj",), ("down_proj", "down_proj_bias")):
            model = fit(trial, with_lora(expert_model("gpt_oss", EXPERTS), targets), steps=2)
            with model.disable_adapter():
                trial.see(loss_of(trial, model))
            trial.see(loss_of(trial, model.merge_and_unload()))

    matches_unsharded(script, "eager", **EXCHANGE)


@pytest.mark.parametrize(("name", "method"), [("gpt_oss", "mxfp4"), ("deepseek_v3", "fp8")])
@on_ranks(3)
def test_packed_frozen_experts_under_lora(name, method, tmp_path):
    dense = save_encoded(expert_model(name, 6), tmp_path, method)

    def script(trial):
        base = dense if trial.path == "whole" else zcompile.from_pretrained(tmp_path / "packed", **trial.options)
        fit(trial, with_lora(base, ["down_proj"]))

    with gathering_no_expert():
        matches_unsharded(script, "eager", lockstep=True, **EXCHANGE)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("how", ["reentrant", "non-reentrant", "recompute"])
@both_paths
@on_ranks(3)
def test_recomputation_and_accumulation(how, path):
    def script(trial):
        model = expert_model("mixtral", EXPERTS).train()
        if how != "recompute":
            model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
        run = trial.prepare(model)

        def loss(_):
            with trial.no_sync(model):
                loss_of(trial, run, 6, output_router_logits=True).backward()
            return loss_of(trial, run, 6, output_router_logits=True)

        train(trial, model, loss)

    options = {"activations": "recompute"} if how == "recompute" else {}
    with gathering_no_expert():
        matches_unsharded(script, path, lockstep=True, **EXCHANGE | options)


@pytest.mark.parametrize("skips", [False, True])
@on_ranks(4)
def test_more_ranks_than_experts_are_refused_with_a_mesh_that_works(skips):
    with pytest.raises(ShardingError, match=r"2 experts .* among 4 ranks.*init_device_mesh\(device, \(2, 2\)"):
        zcompile.shard(expert_model("mixtral", 2), **EXCHANGE)

    def script(trial):
        model = trial.prepare(expert_model("mixtral", 2).train())
        train(trial, model, lambda n: None if skips and n == 3 and trial.rank > 1 else loss_of(trial, model), 5)

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_replicate", "dp_shard"))
    matches_unsharded(script, "eager", lockstep=not skips, mesh=mesh, **EXCHANGE)


@pytest.mark.oldest
@on_ranks(2, 4)
def test_split_sequences():
    def script(trial):
        trial.generator.manual_seed(trial.rank // 2)
        fit(trial, length=9, output_router_logits=False)

    with gathering_no_expert():
        matches_unsharded(script, "eager", lockstep=True, sequence_parallel=2, **EXCHANGE)


@pytest.mark.parametrize(
    "options", [{"transport": "shared_memory"}, {"stage": 1}, {"tile_tokens": 4}, {"memory_budget": "1GiB"}], ids=str
)
@on_ranks(2)
def test_other_options(options):
    matches_unsharded(lambda trial: fit(trial, steps=4, length=6), "eager", lockstep=True, **EXCHANGE | options)


@pytest.mark.parametrize("how", ["param_dtype", "bfloat16", "float16"])
@on_ranks(3)
def test_mixed_precision_is_as_close_to_float32_as_gathering_is(how):
    grads = {}
    for mode in ("whole", "gather", "exchange"):
        options = {"param_dtype": "bf16"} if how == "param_dtype" else {}
        trial = Trial("whole") if mode == "whole" else Trial("eager", experts=mode, **options)
        model = trial.prepare(route_all_to(expert_model("qwen3_moe", EXPERTS), 5))
        model.set_experts_implementation("eager")
        with torch.autocast("cpu", getattr(torch, how, None), enabled=mode != "whole" and not options):
            loss = loss_of(trial, model)
        (loss * 1024).backward()
        trial.sync(model)
        grads[mode] = whole(model.model.layers[0].mlp.experts.down_proj.grad)
    gathering, exchanging = ((grads[mode] - grads["whole"]).norm() for mode in ("gather", "exchange"))
    assert 0 < exchanging < 1.5 * gathering < 0.1 * grads["whole"].norm()


@on_ranks(2)
def test_code_that_needs_a_rank_local_gradient_gets_it():
    def script(trial):
        model = expert_model("qwen3_moe", EXPERTS).train()
        model.set_experts_implementation("eager")
        trial.prepare(model)
        stack = model.model.layers[0].mlp.experts.down_proj
        trial.see(torch.autograd.grad(loss_of(trial, model), stack)[0])
        hook = stack.register_hook(lambda grad: trial.see(grad) or grad.clamp(-0.01, 0.01))
        train(trial, model, lambda _: loss_of(trial, model), steps=2)
        hook.remove()

        def with_penalty(_):
            with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
                loss = loss_of(trial, model)
            return loss + torch.autograd.grad(loss, stack, create_graph=True)[0].square().sum()

        train(trial, model, with_penalty, steps=2)
        train(trial, model, lambda _: loss_of(trial, model).backward(inputs=[stack]), steps=2)

    matches_unsharded(script, "eager", **EXCHANGE)


@on_ranks(2)
def test_a_rank_local_gradient_under_no_sync_and_a_stale_weight_are_refused():
    trial = Trial("eager", **EXCHANGE)
    model = trial.prepare(expert_model("mixtral", EXPERTS))
    stack = model.model.layers[0].mlp.experts.down_proj
    with zcompile.no_sync(model):
        loss_of(trial, model).backward()
    with pytest.raises(ShardingError, match='only with experts="gather"'):
        stack.grad.norm()
    model.zero_grad()
    loss = loss_of(trial, model)
    with torch.no_grad():
        stack.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on_ranks(2)
def test_one_rank_generates_alone_and_copies_and_pickles_work():
    expected = expert_model("gpt_oss", EXPERTS).eval()
    model = zcompile.shard(copy.deepcopy(expected), transport="collective", **EXCHANGE)
    prompt = torch.arange(2, 6)[None] % VOCABULARY
    wanted = expected.generate(prompt, max_new_tokens=3, do_sample=False)
    with zcompile.gathered(model):
        assert dist.get_rank() or torch.equal(model.generate(prompt, max_new_tokens=3, do_sample=False), wanted)
    for other in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other.generate(prompt, max_new_tokens=3, do_sample=False), wanted)


@on_ranks(2)
def test_a_trained_model_can_be_freed():
    model = fit(Trial("eager", **EXCHANGE))
    kept = zcompile.shard(torch.nn.Linear(2, 2), transport="collective")
    assert runtime_of(weight_of(kept.weight)) is runtime_of(weight_of(model.lm_head.weight))
    state = weakref.ref(weight_of(model.lm_head.weight).model)
    del model
    gc.collect()
    gc.collect()
    assert state() is None


@pytest.mark.parametrize("modes", [("gather", "exchange"), ("exchange", "gather")])
@on_ranks(3)
def test_a_checkpoint_resumes_in_the_other_mode(modes, tmp_path):
    def run(mode, steps):
        trial = Trial("eager", experts=mode)
        model = trial.prepare(expert_model("mixtral", EXPERTS))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        if steps.start:
            zcompile.load_checkpoint(tmp_path / "run", model, optimizer)
        for step in steps:
            trial.generator.manual_seed(step * 10 + trial.rank)
            optimizer.zero_grad()
            loss_of(trial, model).backward()
            optimizer.step()
        zcompile.save_checkpoint(tmp_path / "run", model, optimizer)
        return zcompile.full_state_dict(model)

    unbroken = run(modes[0], range(4))
    run(modes[0], range(2))
    torch.testing.assert_close(run(modes[1], range(2, 4)), unbroken)


@on_ranks(2)
def test_what_cannot_exchange_is_refused_before_anything_is_sharded():
    with pytest.raises(ShardingError, match="LlamaForCausalLM has none"):
        zcompile.shard(llama(), **EXCHANGE)
    model = expert_model("mixtral", EXPERTS)
    before = copy.deepcopy(dict(model.state_dict()))
    model.model.layers[1].mlp.experts.drop = torch.nn.Dropout()
    with pytest.raises(ShardingError, match=r"layers\.1\.mlp\.experts cannot .* dropout"):
        zcompile.shard(model, **EXCHANGE)
    assert_same(dict(model.state_dict()), before)


def test_every_row_reaches_its_owner_once_in_rounds_of_bounded_size():
    generator = torch.Generator().manual_seed(0)
    for world, experts in [(2, 2), (3, 32), (7, 100), (26, 100), (8, 8)] * 4:
        layout = Layout((experts, 100), world)
        odds = torch.rand(experts + 1, generator=generator) ** 30
        sizes = torch.randint(1, 40, (world,), generator=generator).tolist()
        indices = [torch.multinomial(odds, 2 * size, True, generator=generator).view(-1, 2) for size in sizes]
        counts = torch.stack([routing.count_rows(index, experts) for index in indices])
        ranks = [routing.Routing(index, counts, layout, rank) for rank, index in enumerate(indices)]
        rounds = [list(one) for one in ranks]
        for steps in zip(*rounds, strict=True):
            sent = [index.flatten()[step.slots].split(step.sent) for index, step in zip(indices, steps)]
            for owner, step in enumerate(steps):
                assert step.received == [len(parts[owner]) for parts in sent]
                assert torch.equal(step.ids + layout.rows(owner).start, torch.cat([parts[owner] for parts in sent]))
                assert len(step.ids) <= ranks[0].most_rows + world
        for index, steps in zip(indices, rounds):
            slots = sorted(slot for step in steps for slot in step.slots.tolist())
            assert slots == (index.flatten() < experts).nonzero().flatten().tolist()


@pytest.mark.parametrize("mode", ["gather", "exchange"])
@pytest.mark.parametrize("path", ["eager", pytest.param("aot_eager", marks=pytest.mark.exhaustive)])
@on_ranks(2)
def test_explain_gives_the_bytes_that_each_mode_moves(mode, path):
    trial = Trial(path, experts=mode, memory_budget="min")
    with patient():
        model = fit(trial, expert_model("mixtral", EXPERTS, tie_word_embeddings=True), length=16)
        zcompile.comm_log.reset()
        loss_of(trial, model, 16).backward()
    text = str(zcompile.explain(model, None))
    rows = 5 * 2 * 32 * 2 * 32 * 4  # These are transfers, layers, tokens, choices, width and bytes.
    assert "Experts, at 32 tokens a rank" in text and f'experts="{mode}" (in use)' in text
    assert re.search(rf'experts="exchange".* {format_bytes(rows)} .* ms\nChoose experts=', text)
    assert mode == "gather" or 0.8 * rows < count("experts", "bytes") < 1.3 * rows


@on_ranks(2)
def test_the_engine_scales_the_gradients_of_accumulated_passes():
    weights = {}
    for mode in ("gather", "exchange"):
        config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3, "gradient_clipping": 0}
        config |= {"optimizer": {"type": "SGD", "params": {"lr": 0.1}}, "zero_optimization": {"stage": 3}}
        config["zcompile"] = {"experts": mode, "compiler": None}
        trial = Trial("eager")
        engine = zcompile.initialize(model=with_lora(expert_model("mixtral", EXPERTS)).requires_grad_(), config=config)[
            0
        ]
        for _ in range(6):
            engine.backward(loss_of(trial, engine))
            engine.step()
        weights[mode] = zcompile.full_state_dict(engine.module)
    torch.testing.assert_close(weights["exchange"], weights["gather"])


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "options", [{}, {"offload": "optimizer"}, {"offload": "parameters"}, {"mesh": (2, 2)}], ids=str
)
def test_no_race_under_the_simulator(options):
    run_on(4 if "mesh" in options else 2, _under_the_simulator, options=options)


def _under_the_simulator(options):
    if "mesh" in options:
        options = {"mesh": init_device_mesh("cpu", options["mesh"], mesh_dim_names=("dp_replicate", "dp_shard"))}

    def script(trial):
        model = expert_model("qwen3_moe", EXPERTS)
        model.set_experts_implementation("batched_mm")  # It takes float64, in which eight steps amplify no rounding.
        fit_with_a_skipped_layer(trial, with_lora(model).requires_grad_().double(), model.model.layers[1])

    with Simulator().installed() as simulator:
        matches_unsharded(script, "eager", patience=5, memory_budget="min", **EXCHANGE | options)
    assert count("experts") and not simulator.races and not simulator.side_allocations


@pytest.mark.parametrize("what", ["a hook during forward", "a hook during backward", "a parameter"])
@on_ranks(2)
def test_what_is_added_to_the_activation_function_counts_as_under_ddp(what):
    def script(trial):
        model = trial.prepare(expert_model("qwen3_moe", EXPERTS).train())
        layer = model.model.layers[0].mlp.experts
        if what == "a parameter":
            layer.act_fn = torch.nn.Sequential(layer.act_fn, torch.nn.PReLU())

        def loss(_):
            value = loss_of(trial, model) if what == "a hook during backward" else 0
            with layer.act_fn.register_forward_hook(lambda module, args, output: output * (2 + trial.rank)):
                value = value + loss_of(trial, model)
                return value.backward() if what == "a hook during backward" else value

        train(trial, model, (lambda _: loss_of(trial, model)) if what == "a parameter" else loss)

    matches_unsharded(script, "eager", **EXCHANGE)
