"""The estimates of a graph's costs, for operators that only a GPU runs. They must never fail a compile."""

import logging
from unittest import mock

import pytest
import torch
from support.models import WIDTH, Custom
from support.ranks import on_ranks
from support.reference import matches_unsharded
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import flop_counter

from zcompile.passes import costs


def test_grouped_query_attention_counts_every_query_head():
    def attend(query, key, value):
        output = torch.ops.aten._scaled_dot_product_flash_attention(query, key, value)[0]
        return torch.autograd.grad(output.sum(), (query, key, value))

    def with_equal_heads(count):
        """As torch 2.11 demands."""

        def checked(*shapes):
            assert len({shape[1] for shape in shapes}) == 1
            return count(*shapes)

        return checked

    inputs = [torch.empty(2, heads, 8, 16, dtype=torch.half, device="meta", requires_grad=True) for heads in (4, 2, 2)]
    graph = make_fx(attend, tracing_mode="fake")(*inputs).graph
    counts = {
        name: with_equal_heads(getattr(flop_counter, name)) for name in ("sdpa_flop_count", "sdpa_backward_flop_count")
    }
    with mock.patch.multiple(flop_counter, **counts):
        found = [costs._flops(node, costs._Sizes(graph)) for node in graph.nodes if "attention" in str(node.target)]
    product = 2 * 2 * 4 * 8 * 8 * 16
    assert found == [{(): 2 * product}, {(): 5 * product}]


@pytest.mark.parametrize("broken", ["a formula", "the rest"])
@on_ranks(1)
def test_an_estimate_that_raises_is_logged_and_the_graph_runs(broken):
    fail = mock.Mock(side_effect=NotImplementedError("no estimate"))
    in_formula = mock.patch.dict(flop_counter.flop_registry, {torch.ops.aten.mm: fail})
    with (
        in_formula if broken == "a formula" else mock.patch.object(costs, "_bytes", fail),
        mock.patch.object(logging.getLogger("zcompile"), "info" if broken == "a formula" else "warning") as log,
    ):
        matches_unsharded(
            lambda trial: trial.fit(Custom(lambda net, x: x @ net.w, 0, w=torch.eye(WIDTH))),
            "aot_eager",
            memory_budget="1GiB",
        )
    assert fail.called and "the plan omits them" in log.call_args.args[0]
