"""What a machine that lacks something is told."""

import pytest
import torch
from support.models import WIDTH, Stack
from support.ranks import on_ranks

from zcompile.compat.checks import check_torch
from zcompile.errors import ShardingError


@pytest.mark.filterwarnings("error")
def test_a_torch_that_is_too_old_is_refused_and_a_newer_one_gets_a_warning():
    with pytest.raises(ImportError, match=r"needs torch 2\.11 to 2\.16, and this is 2\.9\.1\+cu128"):
        check_torch("2.9.1+cu128")
    with pytest.raises(UserWarning, match=r"has not been tried on 2\.17\.0"):
        check_torch("2.17.0")
    for version in ("2.11.0a0+git1234", "2.16.3"):
        check_torch(version)


@on_ranks(1)
def test_a_missing_compiler_is_named_with_the_way_out():
    with torch._inductor.config.patch({"cpp.cxx": ("/no/such/g++",)}):
        run = torch.compile(Stack(), backend="zero3")
        with pytest.raises(ShardingError, match=r'needs a C\+\+ compiler.*compiler="aot_eager"'):
            run(torch.ones(WIDTH))
        run = torch.compile(Stack(), backend="zero3", options={"compiler": "aot_eager"})
        assert run(torch.ones(WIDTH)).shape == (WIDTH,)
