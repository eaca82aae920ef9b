"""Mixtures of experts are right with no annotation, and keep the ranks in step."""

import pytest
import torch
from support.models import VOCABULARY, language_loss
from support.ranks import on_ranks
from support.reference import both_paths, count, matches_unsharded
from torch import nn
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

WIDTH = 131


class Routed(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.gate, self.name = nn.Linear(WIDTH, WIDTH), name
        self.add_module(name, nn.ModuleList(Branch() for _ in range(6)))

    def forward(self, x, choice):
        x, out = self.gate(x), torch.zeros_like(x)
        for index in choice.unique().tolist():
            out[choice == index] = getattr(self, self.name)[index](x[choice == index])
        return out


class Branch(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 200), nn.Linear(200, WIDTH)

    def forward(self, x):
        return self.down(self.up(x).tanh())


class Layers(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.first, self.second = Routed(name), Routed(name)

    def forward(self, x, choice):
        return self.second(self.first(x, choice), choice.flip(0))


def routed(name):
    def script(trial):
        model = Layers(name)
        run = trial.prepare(model)
        # Ranks choose different experts, and different numbers of them. None chooses the last.
        choices = [torch.tensor([trial.rank, trial.rank, step, 4 * trial.rank % 5]) for step in range(3)]
        trial.train(model, lambda step: run(trial.inputs(4, WIDTH), choices[step]).square().mean())

    return script


@pytest.mark.rotated(3)
@pytest.mark.sampled(2)
@both_paths
@on_ranks(3)
def test_a_python_loop_over_experts_stays_in_step(path):
    matches_unsharded(routed("experts"), path, lockstep=True)


@pytest.mark.rotated(2)
@pytest.mark.parametrize("leaves", [[Routed], ["*.branches"], "Routed"], ids=["class", "pattern", "class name"])
@on_ranks(3)
def test_leaf_modules_names_a_block_that_is_not_recognised(leaves):
    matches_unsharded(routed("branches"), "eager", lockstep=True, leaf_modules=leaves)


@pytest.mark.rotated(2)
@pytest.mark.parametrize(("name", "options"), [("branches", {}), ("experts", {"leaf_modules": []})])
@on_ranks(3)
def test_without_a_leaf_the_result_is_the_same_on_demand(name, options):
    matches_unsharded(routed(name), "eager", **options)
    assert count("fetch")


@pytest.mark.rotated(3)
@pytest.mark.sampled(3)
@both_paths
@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
@on_ranks(3)
def test_qwen3_moe(implementation, path):
    def script(trial):
        sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
        routing = {"num_experts": 16, "num_experts_per_tok": 2, "experts_implementation": implementation}
        config = Qwen3MoeConfig(vocab_size=VOCABULARY, num_hidden_layers=2, use_cache=False, **sizes, **routing)
        model = Qwen3MoeForCausalLM(config)
        run = trial.prepare(model)
        trial.train(model, lambda _: language_loss(run, trial, 3))

    matches_unsharded(script, path, lockstep=True)
