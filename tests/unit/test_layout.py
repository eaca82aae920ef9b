import random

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
