import random

import pytest
import torch

from zcompile.comm.layout import Layout


def test_the_ranks_rows_cover_every_element_once():
    rng = random.Random(0)
    for _ in range(300):
        shape = tuple(rng.randrange(9) for _ in range(rng.randrange(4)))
        layout = Layout(shape, rng.randrange(1, 12))
        whole = torch.arange(layout.numel).view(shape)
        parts = [layout.take(whole, rank) for rank in range(layout.world)]
        assert torch.cat(parts).flatten().tolist() == whole.flatten().tolist()
        for rank, part in enumerate(parts):
            assert part.shape == layout.local_shape(rank)
            assert part.flatten().tolist() == whole.flatten()[layout.elements(rank)].tolist()
            assert part.numel() <= layout.chunk
            assert not part.numel() or layout.elements(rank).start == rank * layout.chunk


def test_boxes_and_operands_line_up_with_the_rows():
    rng, folded = random.Random(1), 0
    for _ in range(300):
        shape = tuple(rng.choice([1, 2, 3, 5, 8, 17]) for _ in range(rng.randrange(1, 5)))
        layout = Layout(shape, rng.choice([2, 3, 7, 64]))
        whole = torch.arange(layout.numel).view(shape)
        turned = whole.transpose(0, -1).contiguous().transpose(0, -1)
        operand = torch.randint(99, [rng.choice([1, size]) for size in shape[rng.randrange(len(shape) + 1) :]])
        folded += layout.row_dims > 1
        for rank in rng.sample(range(layout.world), 2):
            rows = layout.take(whole, rank)
            assert [n for box in layout.boxes(rank) for n in whole[box].flatten().tolist()] == rows.flatten().tolist()
            assert torch.equal(layout.take(turned, rank), rows)
            assert torch.equal(rows + layout.take_operand(operand, rank), layout.take(whole + operand, rank))
    assert folded > 50


@pytest.mark.parametrize("world", [2, 3, 64, 512])
def test_padding_is_at_most_a_tenth(world):
    for shape in [(8, 512, 512), (1, 2**21), (1, 197, 768), (8, 4096), (100, 768), (3, 3, 3, 1024), (65, 129, 5)]:
        layout = Layout(shape, world)
        assert layout.chunk * world <= 1.1 * layout.numel
    assert Layout((32000, 4096), world).row_dims == 1
