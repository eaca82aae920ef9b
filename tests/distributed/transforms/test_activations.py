"""`activations`: the unsharded result whatever a block does with them, in the memory that was promised."""

import copy
import io
import random
from unittest import mock

import pytest
import torch
from support.memory import forget_models, peak_bytes
from support.models import WIDTH, Block, Blocks, Stack, language_loss, llama
from support.ranks import on_ranks
from support.reference import Trial, both_paths, count, matches_unsharded, patient
from support.simulator import Simulator
from torch import nn
from torch.utils.checkpoint import checkpoint

import zcompile
from zcompile.errors import ShardingError
from zcompile.planning.trace import Activations
from zcompile.runtime import startup
from zcompile.runtime.budget import Budget
from zcompile.transforms import products
from zcompile.transforms.recompute import Recomputation

DEPTH, WIDE, ROWS = 12, 32, 2048


def watching():
    """Counts the blocks that run a second time."""
    return mock.patch.object(Recomputation, "_run_again", autospec=True, side_effect=Recomputation._run_again)


def recomputes(script, path, times, **options):
    with watching() as again:
        matches_unsharded(script, path, **{"lockstep": True, "activations": "recompute"} | options)
    assert again.call_count == times


def of_blocks(*blocks):
    model = Blocks(0)
    model.blocks.extend(blocks)
    return model


class Stateful(Block):
    """It draws from both generators, and changes buffers and an attribute that it also reads."""

    def __init__(self):
        super().__init__(dropout=0.3)
        self.batch, self.mean = nn.BatchNorm1d(WIDTH), nn.Buffer(torch.zeros(WIDTH))
        self.calls = torch.zeros(())

    def forward(self, x):
        self.calls.add_(1)
        (self.mean if torch.compiler.is_compiling() else self.mean.data).lerp_(x.detach().mean(0), 0.5)
        return super().forward(self.batch(x) * (self.calls + self.mean))


@pytest.mark.rotated(3)
@pytest.mark.parametrize(("path", "regions"), [("eager", True), ("aot_eager", True), ("aot_eager", False)])
@on_ranks(3)
def test_dropout_is_repeated_and_buffers_change_once(path, regions):
    def script(trial):
        model = of_blocks(Stateful(), Stateful(), Stateful())
        trial.fit(model)
        trial.see([*model.buffers(), *(block.calls for block in model.blocks), torch.rand(1)])

    recomputes(script, path, 9 * regions, regions=regions)


@pytest.mark.parametrize("path", ["eager", "aot_eager"])
@on_ranks(2)
def test_hooks_run_once_and_their_effects_count(path):
    def script(trial):
        model, extras, calls = Blocks(dropout=0.2), [], []
        run = trial.prepare(model)
        first, second, third = model.blocks

        def in_place(module, args, output):
            output.mul_(torch.rand(()))

        def loss(step):
            handles = [
                first.linear.register_forward_hook(lambda module, args, output: extras.append(output.exp().mean())),
                first.register_forward_pre_hook(lambda module, args: calls.append(step)),
                second.norm.register_forward_hook(lambda module, args, output: output.sin()),
                second.register_forward_hook(lambda module, args, output: output * 0.9),
                third.linear.register_forward_pre_hook(lambda _, args, kw: ((args[0].cos(),), kw), with_kwargs=True),
                third.linear.register_forward_hook(in_place),
            ]
            value = trial.loss(run) + extras.pop()
            for handle in handles:
                handle.remove()
            return value

        trial.train(model, loss)
        assert calls == [0, 1, 2] and not extras and not second.norm._forward_hooks

    recomputes(script, path, 9)


@on_ranks(2)
def test_a_block_runs_again_as_it_was_then():
    class Moody(Block):
        def forward(self, x):
            return super().forward(x) * random.random()

    def script(trial):
        random.seed(0)
        model = of_blocks(Moody(dropout=0.3), Moody(dropout=0.3))
        run = trial.prepare(model)

        def loss(_):
            with torch.autocast("cpu", torch.bfloat16):
                value = trial.loss(run.train())
            model.eval()
            value.backward(retain_graph=True)
            assert not model.blocks[0].drop.training
            (slope,) = torch.autograd.grad(value, model.blocks[0].linear.weight, create_graph=True)
            return slope.square().sum()

        trial.train(model, loss, steps=2)
        trial.see(torch.tensor(random.random()))

    with watching() as again:
        matches_unsharded(script, "eager", 1e-3, activations="recompute")
    assert again.called


@pytest.mark.sampled(4)
@pytest.mark.parametrize("how", ["around", "reentrant", "the library's"])
@both_paths
@on_ranks(2)
def test_the_users_own_checkpointing_is_not_repeated(path, how):
    def script(trial):
        if how == "the library's":
            model = llama()
            model.gradient_checkpointing_enable({"use_reentrant": False})
            run = trial.prepare(model)
            return trial.train(model, lambda _: language_loss(run, trial))
        model = Blocks()
        run = trial.prepare(model)

        def call(number, block, x):
            return checkpoint(block, x, use_reentrant=how == "reentrant") if number == 1 else block(x)

        trial.train(model, lambda _: trial.loss(run, call))

    recomputes(script, path, 0 if how == "the library's" else 6)


@pytest.mark.rotated(4)
@pytest.mark.sampled(2)
@both_paths
@on_ranks(3)
def test_lora_tiling_and_the_default_cache(path):
    import peft

    def script(trial):
        base = llama(num_hidden_layers=3)
        base.config.use_cache = True
        config = peft.LoraConfig(r=3, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        model = peft.get_peft_model(base, config)
        run = trial.prepare(model)
        trial.train(model, lambda step: language_loss(run, trial, 7 + step) + language_loss(run, trial, 5))

    recomputes(script, path, 18, tile_tokens=4)


@pytest.mark.rotated(3)
@pytest.mark.parametrize("options", [{"regions": False}, {"activations": "auto", "regions": False}])
@pytest.mark.sampled(2)
@on_ranks(2)
def test_one_graph_for_the_model_recomputes_inside_it(options):
    def script(trial):
        model = llama()
        model.config.use_cache = True
        run, saved = trial.prepare(model), []
        trial.train(model, lambda _: language_loss(run, trial))
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape), id):
            language_loss(run, trial)
        assert any(37 in shape for shape in saved) == (trial.path == "whole")

    recomputes(script, "aot_eager", 0, **options)


@on_ranks(1)
def test_what_cannot_be_repeated_is_kept_or_refused_by_name():
    class InPlace(Block):
        def forward(self, x):
            return super().forward(x.mul_(2))

    def script(trial):
        trial.fit(of_blocks(InPlace(), InPlace()))

    with pytest.warns(UserWarning, match="A block of blocks keeps its activations, because it changes its input"):
        recomputes(script, "eager", 0)
    model = zcompile.shard(llama(), activations="recompute")
    with pytest.warns(UserWarning, match="it is given a KV cache"):
        assert model(torch.ones(1, 3).long(), use_cache=True).past_key_values.get_seq_length() == 3
    model, x = zcompile.shard(Blocks(), activations="recompute"), torch.ones(2, WIDTH)
    loss = model(x).sum()
    with torch.no_grad():
        model.blocks[2].linear.bias.add_(1)
    with pytest.raises(ShardingError, match=r"blocks\.2 is recomputed, and has a parameter that has been modified"):
        loss.backward()
    loss = model(x).sum()
    x.add_(1)
    with pytest.raises(ShardingError, match=r"blocks\.0 is recomputed, and needs a tensor of shape \[2, 11\]"):
        loss.backward()
    with pytest.raises(ValueError, match="activations='auto' finds no block in Stack"):
        zcompile.shard(Stack(), activations="auto")


@on_ranks(1)
def test_a_copy_recomputes_and_a_pickle_is_plain():
    model, stream = zcompile.shard(Blocks(), activations="recompute"), io.BytesIO()
    torch.save(model, stream)
    stream.seek(0)
    for other, times in ((copy.deepcopy(model), 3), (torch.load(stream, weights_only=False), 0)):
        with watching() as again:
            other(torch.ones(2, WIDTH)).sum().backward()
        assert again.call_count == times


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(WIDE), nn.Dropout(0.1)
        self.up, self.down = nn.Linear(WIDE, 4 * WIDE), nn.Linear(4 * WIDE, WIDE)

    def forward(self, x):
        return x + self.down(self.drop(nn.functional.gelu(self.up(self.norm(x)))))


def training(path, **options):
    """A function that runs one step of a model whose activations dominate, and says how many blocks it recomputed."""
    trial, model = Trial(path, **options), of_blocks(*(Wide() for _ in range(DEPTH)))
    run, optimizer = trial.prepare(model), torch.optim.AdamW(model.parameters(), eps=1e-3)

    def step(rows=ROWS):
        with patient(), watching() as again:
            run(trial.inputs(rows, WIDE)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        times = again.call_count
        again.reset_mock()
        return times

    step.model, step.optimizer = model, optimizer
    return step


def measured(path, batches=(ROWS,) * 3, **options):
    """The peak of all steps, the first among them; what each recomputed; and the weights."""
    counts = []
    peak, step = peak_bytes(lambda: training(path, **options), lambda step: counts.extend(map(step, batches)))
    weights = zcompile.full_state_dict(step.model)
    del step
    forget_models()
    return peak, counts, weights


@pytest.mark.rotated(4)
@pytest.mark.sampled(2)
@both_paths
@on_ranks(2)
def test_the_memory_of_each_choice(path):
    keep, _, weights = measured(path, memory_budget="min")
    least, counts, same = measured(path, memory_budget="min", activations="recompute")
    assert least < 0.4 * keep and counts == [DEPTH] * 3
    torch.testing.assert_close(same, weights, rtol=0, atol=0)
    budget = torch.tensor((keep + least) // 2)
    torch.distributed.broadcast(budget, 0)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    peak, counts, same = measured(path, memory_budget=int(budget), activations="auto")
    assert peak <= budget and counts[0] == DEPTH and counts[1] == counts[2] <= 2 * DEPTH // 3
    assert counts[1] or path == "inductor"  # Inductor's blocks can fit by recomputing single operators.
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs <= 2  # the first block, and the others
    torch.testing.assert_close(same, weights, rtol=0, atol=0)


@pytest.mark.rotated(4)
@pytest.mark.parametrize("path", ["eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
@on_ranks(2)
def test_a_longer_batch_on_one_rank_stays_within_the_budget_and_is_planned_for_once(path):
    long = ROWS + ROWS // 2 * torch.distributed.get_rank()
    peak, counts, _ = measured(path, (ROWS, ROWS, long, ROWS, long, ROWS), memory_budget="24MiB", activations="auto")
    assert peak <= 24 * 2**20 and counts[1] <= counts[3] == counts[4] == counts[5] < DEPTH
    assert counts[1] < counts[3] or path != "eager"  # Compiled blocks make room by recomputing single operators.


@on_ranks(2)
def test_a_checkpoint_resumes_with_the_plan(tmp_path):
    first = training("eager", memory_budget="24MiB", activations="auto")
    counts = [first(), first()]
    zcompile.save_checkpoint(tmp_path, first.model, first.optimizer)
    assert "Blocks' activations:" in str(zcompile.explain(first.model, picture=None))
    del first
    forget_models()
    startup._runtimes_by_ranks.clear()
    second = training("eager", memory_budget="24MiB", activations="auto")
    zcompile.load_checkpoint(tmp_path, second.model, second.optimizer)
    assert second() == counts[1] < counts[0]


@pytest.mark.rotated(2)
@pytest.mark.parametrize("path", ["eager", "aot_eager"])
@on_ranks(2)
def test_offloaded_inputs_cross_beside_compute_with_no_race(path):
    def script(trial):
        trial.fit(Blocks(depth=5, dropout=0.2))

    with Simulator().installed() as simulator:
        waits = {}

        def wait(event, wait=simulator.wait):
            """How much compute was queued between the start of a copy and the wait for it."""
            if simulator.current() == "compute" and event[0] in ("upload", "download"):
                waits.setdefault((event[0], event[1][event[0]]), simulator.progress("compute")[1] - event[1]["compute"])
            wait(event)

        with mock.patch.object(simulator, "wait", wait), mock.patch.object(simulator, "hold_host") as hold_host:
            recomputes(script, path, 15, activations="auto", memory_budget="min")
    assert not simulator.races and not simulator.side_allocations and not hold_host.called
    assert count("download") == count("upload") == 15 and count("download", "bytes") == 15 * 5 * WIDTH * 4
    # Only the last block's input, in each step, is needed as soon as it is sent for.
    assert sum(between < 5 for between in waits.values()) <= 3 and len(waits) == 30


@pytest.mark.parametrize("source", ["download", "upload"])
@on_ranks(1)
def test_the_simulator_would_see_a_missing_wait(source):
    with Simulator(skip_wait=lambda *pair: pair == ("compute", source)).installed() as simulator:
        Trial("eager", activations="auto", memory_budget="min").fit(Blocks())
    assert simulator.races


class Gated(nn.Module):
    """Two of its three products are needed in the backward pass, and so is a mask."""

    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(0.2)
        self.gate, self.up, self.down = nn.Linear(WIDTH, 29), nn.Linear(WIDTH, 29, bias=False), nn.Linear(29, WIDTH)

    def forward(self, x):
        normed = self.norm(x)
        return x + self.down(self.drop(nn.functional.silu(self.gate(normed)) * self.up(normed)))


@pytest.mark.rotated(4)
@pytest.mark.parametrize("path", ["aot_eager", "inductor"])
@on_ranks(3)
def test_each_mode_multiplies_as_often_as_it_says_with_one_graph(path):
    def script(trial):
        model = of_blocks(Gated(), Gated())
        run = trial.prepare(model.train(path != "inductor"))  # Inductor draws other masks.
        for mode, again in (("KEEP", 0), ("SELECTIVE", 4), ("RECOMPUTE", 4), ("KEEP", 0)):
            with mock.patch.object(Budget, "activations_for", lambda *_, mode=mode: Activations[mode]):
                loss = trial.loss(run)
            with mock.patch.object(products, "torch", wraps=torch) as multiplier:
                loss.backward(retain_graph=True)
            assert trial.path == "whole" or multiplier.mm.call_count + multiplier.addmm.call_count == again, mode
            loss.backward()
        trial.sync(model)
        trial.see_model(model)

    with torch._functorch.config.patch(donated_buffer=False):
        matches_unsharded(script, path, lockstep=True, activations="auto", memory_budget="1GiB")


@on_ranks(2)
def test_between_the_budgets_of_keeping_and_recomputing_the_plan_drops_only_products():
    def step(run, optimizer):
        run(torch.ones(ROWS, WIDTH)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def train(budget):
        def prepare():
            model = of_blocks(*(Gated().eval() for _ in range(8)))
            run = Trial("aot_eager", activations="auto", memory_budget=budget).prepare(model)
            step(run, optimizer := torch.optim.SGD(model.parameters()))
            again.reset_mock()
            return run, optimizer

        with patient(), watching() as again:
            peak, (run, _) = peak_bytes(prepare, lambda job: step(*job))
        return peak, again.call_count, str(zcompile.explain(run, None))

    budget = train("1GiB")[0] // 2**20 * 2**20 * 9 // 10  # The same on all ranks.
    forget_models()
    peak, runs, report = train(budget)
    assert peak <= budget and not runs and "kept without matrix products" in report


class Centered(Gated):
    """Eager autograd saves neither its buffer nor its first graph's result, so later code may write to both."""

    def __init__(self):
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(1, 29))

    def forward(self, x):
        result = self.down((self.gate(x) - self.mean[0]).tanh())
        squashed = result.tanh().square()
        torch._dynamo.graph_break()
        return result.add_(x) + squashed


@pytest.mark.parametrize("mode", ["KEEP", "SELECTIVE"])
@on_ranks(2)
def test_no_operator_is_recomputed_from_what_the_caller_has_written(mode):
    def script(trial):
        model = of_blocks(Centered(), Centered())
        run = trial.prepare(model)
        with mock.patch.object(Budget, "activations_for", lambda *_: Activations[mode]):
            loss = trial.loss(run)
        for block in model.blocks:
            block.mean.data.add_(1)
        loss.backward()
        trial.sync(model)
        trial.see_model(model)

    matches_unsharded(script, "aot_eager", activations="auto", memory_budget="1GiB")
