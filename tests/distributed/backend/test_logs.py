"""What a user is told: one line for sharding, one for compiling, and one whenever code runs eagerly instead."""

import contextlib
import logging
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from support.ranks import on_ranks
from torch import nn

import zcompile
import zcompile.deepspeed
from zcompile import logs


@contextlib.contextmanager
def logged():
    lines = []
    logs.announce.cache_clear()
    with mock.patch.object(logging.getLogger("zcompile"), "handle", lambda record: lines.append(record.getMessage())):
        yield lines
    assert not lines or dist.get_rank() == 0
    shared = [lines]
    dist.broadcast_object_list(shared)
    lines[:] = shared[0]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 5)

    def forward(self, x):
        return self.layer(x).tanh()


class Writing(Block):
    def forward(self, x):
        with torch.no_grad():
            self.layer.weight.mul_(0.5)
        return self.layer(x)


class Forked(Block):
    def forward(self, x):
        x = x[0] if isinstance(x, tuple) else x
        return self.layer(x), x.sin()


class Untraceable(Block):
    def forward(self, x):
        return torch.compiler.disable(self.layer)(x)


def compiled(model, **options):
    return torch.compile(model, backend="zero3", options={"compiler": "aot_eager", **options})


def call_twice(model):
    for _ in range(2):
        model(torch.ones(2, 5))


@on_ranks(3)
def test_the_first_rank_says_what_it_has_sharded_and_that_it_is_compiling():
    with logged() as lines:
        call_twice(compiled(nn.Sequential(Block(), Block()), param_dtype="bfloat16"))
    assert lines == [
        "zcompile sharded Sequential: 60 parameters over 3 ranks, stored in float32 and computed in bfloat16.",
        "zcompile is compiling Block. With an empty cache that can take a minute.",
    ]


@pytest.mark.parametrize("blocks", [1, 3])
@pytest.mark.parametrize("kind, reason", [(Writing, "writes a weight"), (Untraceable, "captured no graph")])
@on_ranks(2)
def test_one_line_says_why_code_runs_eagerly(kind, reason, blocks):
    with logged() as lines:
        call_twice(compiled(nn.Sequential(*(kind() for _ in range(blocks))) if blocks > 1 else kind()))
    (line,) = [line for line in lines if "eagerly" in line]
    assert (kind.__name__ in line or "test_logs.py" in line) and reason in line


@on_ranks(2)
def test_one_line_says_that_blocks_with_several_results_become_one_graph():
    with logged() as lines:
        call_twice(compiled(nn.Sequential(Forked(), Forked())))
    (line,) = [line for line in lines if "eagerly" in line]
    assert "Forked" in line and "compiled as one graph" in line


@on_ranks(2)
def test_one_line_says_that_a_kv_cache_keeps_blocks_eager():
    config = transformers.LlamaConfig(
        vocab_size=11, hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2
    )
    with logged() as lines, torch.no_grad():
        compiled(transformers.LlamaModel(config))(torch.ones(1, 3, dtype=torch.long), use_cache=True)
    (line,) = [line for line in lines if "eagerly" in line]
    assert "LlamaDecoderLayer" in line and "KV cache" in line


@on_ranks(2)
def test_taking_over_another_backend_is_logged_once():
    with logged() as lines:
        for model in (Block(), Block()):
            call_twice(torch.compile(zcompile.shard(model), backend="aot_eager"))
    assert sum("takes over" in line for line in lines) == 1


@pytest.mark.parametrize("way", ["compile", "shard", "second shard", "method", "engine"])
@on_ranks(2)
def test_no_compiler_means_that_nothing_is_compiled_and_nothing_is_excused(way):
    model = nn.Sequential(Block(), Block())
    with logged() as lines:
        if way == "compile":
            model = compiled(model, compiler=None)
        elif way == "shard":
            model = torch.compile(zcompile.shard(model, compiler=None), backend="zero3")
        elif way == "second shard":
            model = torch.compile(zcompile.shard(zcompile.shard(model), compiler=None), backend="zero3")
        elif way == "method":
            zcompile.shard(model, compiler=None).compile(backend="zero3")
        else:
            config = {"train_micro_batch_size_per_gpu": 2, "zcompile": {"compiler": None}}
            model, *_ = zcompile.deepspeed.initialize(model=model, config=config)
            model.compile()
        call_twice(model)
    assert not [line for line in lines if "is compiling" in line or "eagerly" in line]
    assert sum("zcompile sharded" in line for line in lines) == 1
