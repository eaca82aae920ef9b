import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from support.ranks import on_ranks
from support.strict import OrderError, StrictTransport

from zcompile import compat
from zcompile.comm.collectives import Collectives
from zcompile.comm.layout import Layout
from zcompile.comm.packing import BucketItem
from zcompile.comm.side_streams import SideStreams
from zcompile.comm.streams import Streams
from zcompile.comm.transport import NativeTransport, PairwiseTransport, SoloTransport


def store(name):
    return dist.PrefixStore(name, compat.distributed.default_store())


@pytest.mark.parametrize("kind", ["native", "pairwise"])
@on_ranks(2, 3)
def test_random_buckets_are_gathered_and_reduced(kind):
    rank, world, rng = dist.get_rank(), dist.get_world_size(), random.Random(0)
    transport = (
        NativeTransport(dist.group.WORLD) if kind == "native" else PairwiseTransport(store(kind), rank, world, 60)
    )
    collectives = Collectives(
        transport, SideStreams(Streams(), torch.device("cpu"), lambda: 60), lambda finish, _: finish(60)
    )
    shapes = [(), (0, 3), (1,), (2, 5), (7, 0), (13, 3, 2), (300, 250), (301, 251)]
    dtypes = [torch.float32, torch.float64, torch.bfloat16, torch.complex64]
    for _ in range(20):
        wholes = [torch.randint(9, rng.choice(shapes)).to(rng.choice(dtypes)) for _ in range(rng.randrange(1, 6))]
        layouts = [Layout(tuple(whole.shape), world) for whole in wholes]
        rows = [layout.take(whole, rank) for layout, whole in zip(layouts, wholes)]
        gather = collectives.gather([BucketItem(*part, part[0].dtype) for part in zip(rows, layouts)], "a bucket")
        sums = []
        grads = [
            BucketItem(whole * rank if rank else None, layout, whole.dtype) for whole, layout in zip(wholes, layouts)
        ]
        collectives.reduce(grads, "a bucket", sums.extend)
        collectives.reductions.finish()
        torch.testing.assert_close(gather.wait(), wholes, rtol=0, atol=0)
        torch.testing.assert_close(sums, [part * sum(range(world)) for part in rows], rtol=0, atol=0)


@on_ranks(2)
def test_the_strict_transport_refuses_another_order_and_another_thread():
    transport = StrictTransport(SoloTransport(), store("order"), dist.get_rank(), 2)
    buffers = [torch.zeros(2, 3), torch.zeros(2, 5)][:: 1 if dist.get_rank() else -1]
    for finish in [transport.all_gather([buffer]) for buffer in buffers]:
        with pytest.raises(OrderError, match="something else"):
            finish(60)
    with ThreadPoolExecutor() as pool, pytest.raises(OrderError, match="second thread"):
        pool.submit(transport.all_gather, buffers).result()


@pytest.mark.parametrize("kind", ["native", "pairwise"])
@on_ranks(3)
def test_uneven_and_empty_runs_of_rows_are_exchanged(kind):
    rank = dist.get_rank()
    transport = NativeTransport(dist.group.WORLD) if kind == "native" else PairwiseTransport(store("rows"), rank, 3, 60)
    generator = torch.Generator().manual_seed(0)
    for most in (1, 2, 2, 2, 9):
        counts = torch.randint(most, (3, 3), generator=generator)
        sent = (10 * rank + torch.arange(3.0)).repeat_interleave(counts[rank])[:, None].repeat(1, 5)
        expected = (10 * torch.arange(3.0) + rank).repeat_interleave(counts[:, rank])[:, None].repeat(1, 5)
        received = torch.empty_like(expected)
        transport.all_to_all_rows(sent, received, counts[rank].tolist(), counts[:, rank].tolist())(60)
        assert torch.equal(received, expected)
