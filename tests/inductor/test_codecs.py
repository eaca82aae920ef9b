"""The kernels that quantize, as Inductor compiles them and as they run without it."""

import itertools

import pytest
import torch

from zcompile.comm import quantized
from zcompile.comm.side_streams import SideStreams
from zcompile.comm.streams import Streams


@pytest.mark.rotated(4)
@pytest.mark.sampled(3)
@pytest.mark.parametrize(("bits", "compiled"), [(8, False), (4, False), (8, True), (4, True)])
def test_the_error_is_at_most_half_a_step_and_an_overflow_shows(bits, compiled):
    side = SideStreams(Streams(), torch.device("cpu"), lambda: 60)
    codec, block = quantized.Codec(bits, torch.float32, side, compiled), quantized.BLOCKS[bits]
    generator = torch.Generator().manual_seed(0)
    buffers = [torch.randn(2, width, generator=generator) * 10.0**n for n, width in enumerate((1, 777, 4096, 9))]
    buffers[2][1, :block], buffers[3][1, 4] = 0, torch.inf
    coder, results = quantized.Coder(codec, buffers), [torch.empty_like(buffer) for buffer in buffers]
    for buffer, part, result in zip(buffers, coder.message()[1], results):
        coder.encode(buffer, part)
        coder.decode(part, result)
    for exact_row, row in list(zip(itertools.chain(*buffers), itertools.chain(*results)))[:-1]:
        for exact, found in zip(exact_row.split(block), row.split(block), strict=True):
            assert (exact - found).abs().max() <= exact.abs().max() / (2**bits - 2) * 1.001
    assert results[3][1].isnan().all()
