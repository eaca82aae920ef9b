import pytest
import torch
from support.models import Stack
from torch import nn

import zcompile
from zcompile.options import Options


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"param_dtpye": "bfloat16"}, "Did you mean 'param_dtype'"),
        ({"zzz": 1}, "The options are compiler"),
        ({"compiler": "tvm"}, "'inductor' or 'aot_eager'"),
        ({"stage": 4}, "stage=4 is not supported"),
        ({"memory_budget": "20 GiBs"}, "a size like '20GiB'"),
        ({"memory_budget": 0.9}, "a number of bytes"),
        ({"memory_budget": True}, "a number of bytes"),
        ({"param_dtype": torch.int8}, "bfloat16, float16 or float32"),
        ({"reduce_dtype": "nn"}, "reduce_dtype='nn'"),
        ({"timeout": -1}, "positive"),
        ({"timeout": "5"}, "number of seconds"),
        ({"mesh": [0, 1]}, "DeviceMesh"),
        ({"leaf_modules": [3]}, "classes and name patterns"),
        ({"leaf_modules": ["experts"]}, "matches no module of Stack"),
    ],
)
def test_a_bad_option_is_refused_and_the_model_is_untouched(options, message):
    model = Stack()
    with pytest.raises(ValueError, match=message):
        zcompile.shard(model, **options)
    with pytest.raises(ValueError, match=message):
        torch.compile(model, backend="zero3", options=options)
    assert {type(param) for param in model.parameters()} == {nn.Parameter}


@pytest.mark.parametrize("name", ["bfloat16", "bf16", "torch.bfloat16", torch.bfloat16])
def test_a_dtype_may_be_named(name):
    assert Options.parse({"param_dtype": name}).param_dtype is torch.bfloat16


@pytest.mark.parametrize(
    ("given", "nbytes"), [("20GiB", 20 * 2**30), ("1.5 mb", 1_500_000), ("1e3", 1000), (2e9, 2 * 10**9)]
)
def test_a_budget_may_have_a_unit(given, nbytes):
    assert Options.parse({"memory_budget": given}).memory_budget == nbytes


def test_cuda_graphs_are_refused():
    with pytest.raises(ValueError, match="cannot run under CUDA graphs"):
        torch.compile(Stack(), backend="zero3", mode="reduce-overhead")


def test_what_cannot_be_sharded_is_named():
    with pytest.raises(TypeError, match="not list"):
        zcompile.shard([])
    model = Stack()
    model.layers[1].weight.data = model.layers[0].weight.data
    with pytest.raises(RuntimeError, match=r"layers\.0\.weight and layers\.1\.weight are different parameters"):
        zcompile.shard(model)
