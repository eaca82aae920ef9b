"""Options that are given to a model that is sharded already."""

import pytest
import torch
from support.models import Stack
from support.ranks import on_ranks

import zcompile


@on_ranks(2)
def test_an_option_that_comes_too_late_is_refused():
    model = zcompile.shard(Stack(), param_dtype="bfloat16")
    assert zcompile.shard(model, param_dtype=torch.bfloat16) is model
    with pytest.raises(ValueError, match="already sharded with reduce_dtype=None"):
        torch.compile(model, backend="zero3", options={"reduce_dtype": "float32"})
    model.compile(backend="zero3", options={"reduce_dtype": "float32"})
    with pytest.raises(ValueError, match="already sharded with reduce_dtype=None"):
        model(torch.ones(11))
