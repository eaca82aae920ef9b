"""How many collectives and kernels a step launches, which on a GPU decides much of its time."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from support.ranks import Pool, on_ranks
from support.reference import Trial, both_paths, patient
from torch.utils._python_dispatch import TorchDispatchMode
from workload import llama

import zcompile
from zcompile import compat
from zcompile.comm import choice, quantized, transport
from zcompile.comm.side_streams import SideStreams
from zcompile.comm.streams import Streams

LLAMA_8B = {
    **{"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "use_cache": False},
}


def steps(model, run, **inputs):
    """The norms are those of clipping, whose foreach form refuses the meta device."""
    optimizer = torch.optim.SGD(model.parameters(), foreach=True)
    while True:
        run(**inputs).loss.backward()
        torch._foreach_norm([param.grad for param in model.parameters()])
        optimizer.step()
        optimizer.zero_grad()
        yield


def llama_8b_among_8_ranks(compiled):
    """On the transport that NCCL gets. The meta device has no collectives, so these only count."""
    dist.destroy_process_group()
    compat.distributed.register_fake_backend()
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=8)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**LLAMA_8B), dtype="bfloat16")
        tokens, mask = torch.zeros(1, 16, dtype=torch.long), torch.zeros(1, 1, 16, 16, dtype=torch.bfloat16)
    launch = mock.Mock(return_value=None)
    with (
        mock.patch.object(choice, "transport_for", lambda *_: transport.NativeTransport(dist.group.WORLD)),
        mock.patch.multiple(compat.distributed, _GATHER=launch, _GATHERS=launch, _REDUCE=launch, _REDUCES=launch),
        mock.patch.object(compat.distributed, "start_all_to_alls", lambda *_: [launch()]),
    ):
        zcompile.shard(model, compiler="aot_eager")
        for block in model.model.layers if compiled else ():
            block.compile(backend="zero3")
        training = steps(model, model, input_ids=tokens, labels=tokens, attention_mask=mask)
        next(training)
        launch.reset_mock()
        next(training)
    assert 96 < launch.call_count <= 110


@pytest.mark.sampled(2)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_step_of_llama_8b_makes_about_three_launches_a_block(compiled):
    pool = Pool(1)
    try:
        pool.run(llama_8b_among_8_ranks, compiled=compiled)
    finally:
        pool.close()


@pytest.mark.rotated(3)
@pytest.mark.sampled(2)
@both_paths
@on_ranks(2)
def test_the_reference_model_makes_few_c10d_calls_at_the_least_budget(path):
    model, tokens = llama(), torch.arange(4)[None]
    with mock.patch.object(choice, "transport_for", lambda group, *_: transport.NativeTransport(group)):
        run = Trial(path, memory_budget="min").prepare(model)
    training = steps(model, run, input_ids=tokens, labels=tokens)
    with patient():
        next(training)
        # The transport hides its calls from the profiler, in case they outlast it. Here the step waits for them all.
        with mock.patch.object(torch.autograd, "_enable_record_function"), torch.profiler.profile() as profiler:
            next(training)
    assert 24 < sum(event.name.startswith("c10d::") for event in profiler.events()) <= 40


class Kernels(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += 1
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("side", [1024, 1001])
@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_coding_takes_as_many_operators_at_any_world_size(bits, side):
    codec = quantized.Codec(
        bits, torch.float32, SideStreams(Streams(), torch.device("cpu"), lambda: 60), compiled=False
    )

    def operators(world):
        rows, carrier = torch.ones(world, -(-side // world) * side), transport.FakeTransport(3, world)
        with Kernels() as kernels:
            if bits == 8:
                quantized.QuantizedAllGather(carrier, codec).all_gather([rows])(60)
            else:
                quantized.QuantizedReduceScatter(carrier, codec).reduce_scatter([rows], [torch.empty(rows.shape[1])])(
                    60
                )
        return kernels.count

    assert operators(8) == operators(64) == operators(1024) < 100
