"""This module works out which rows go to which owner, in how many rounds.

A *slot* is one of a sender's (token, choice) pairs, numbered as in the router's flattened indices.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from zcompile.comm.layout import Layout

# In one round, an owner gets at most about this many times as many rows as the sender with the most rows has.
MOST_SKEW = 2


class Round(NamedTuple):
    slots: Tensor  # This rank sends the rows of these slots, in this order.
    sent: list[int]  # It sends this many rows to each owner.
    received: list[int]  # It receives this many rows from each sender.
    ids: Tensor  # These are the received rows' experts, counted from this rank's first expert.


def count_rows(index: Tensor, experts: int) -> Tensor:
    """Count the rows for each expert. An index of `experts` or more stands for no expert, as in transformers."""
    ids = index.flatten().clamp(max=experts).long()
    return ids.new_zeros(experts + 1).scatter_add_(0, ids, torch.ones_like(ids))[:experts]


def even_counts(slots: int, experts: int, world: int) -> Tensor:
    """Return all ranks' counts under even routing, for a dry run whose tensors have no values."""
    return (torch.arange(experts + 1, device="cpu") * slots // experts).diff().expand(world, -1)


class Routing:
    """This is one rank's part in an exchange. All ranks derive the same number of rounds from the same `counts`.

    `counts` is on the host, and has a row for each sender and a column for each expert. Round `r` of `n` carries every
    `n`-th row of each sender, in the order of their experts. So each round carries about an `n`-th of each owner's rows.
    """

    def __init__(self, index: Tensor, counts: Tensor, layout: Layout, rank: int) -> None:
        self._rank = rank
        self.experts = layout.rows(rank)
        # `_starts[s, e]` is where expert `e` starts among the sorted rows of sender `s`.
        self._starts = torch.nn.functional.pad(counts.cumsum(1), (1, 0))
        self._first_experts = (torch.arange(layout.world + 1, device="cpu") * layout.rows(0).stop).clamp(
            max=counts.shape[1]
        )
        self._slots = index.flatten().argsort(stable=True)[: int(self._starts[rank, -1])]
        self.most_rows = max(MOST_SKEW * int(self._starts[:, -1].max()), 1)
        busiest = int(self._starts.sum(0)[self._first_experts].diff().max())
        self._rounds = -(-busiest // self.most_rows)

    def __iter__(self) -> Iterator[Round]:
        for number in range(self._rounds):
            starts = (self._starts + (self._rounds - 1 - number)) // self._rounds
            sent = starts[self._rank, self._first_experts].diff()
            received = starts[:, self.experts.start : self.experts.stop + 1].diff()
            ids = torch.arange(received.shape[1], device="cpu").repeat(len(received))
            ids = ids.repeat_interleave(received.flatten()).to(self._slots.device, non_blocking=True)
            yield Round(self._slots[number :: self._rounds], sent.tolist(), received.sum(1).tolist(), ids)
