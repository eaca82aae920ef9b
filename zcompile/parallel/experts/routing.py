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
    `n`-th row of each sender, in the order of their experts. So a round carries about an `n`-th of each owner's rows.
    """

    def __init__(self, index: Tensor, counts: Tensor, layout: Layout, rank: int) -> None:
        self._rank = rank
        self.experts = layout.rows(rank)
        padding = layout.rows(0).stop * layout.world - counts.shape[1]
        self._counts = torch.nn.functional.pad(counts, (0, padding)) if padding else counts
        self._by_owner = _by_owner(self._counts)
        of_senders = self._by_owner.sum(1).tolist()
        self._slots = index.flatten().argsort(stable=True)[: of_senders[rank]]
        self.most_rows = max(MOST_SKEW * max(of_senders), 1)
        self._rounds = -(-max(self._by_owner.sum(0).tolist()) // self.most_rows)

    def __iter__(self) -> Iterator[Round]:
        if self._rounds == 1:
            yield self._round(self._slots, self._counts, self._by_owner)
            return
        starts = torch.nn.functional.pad(self._counts.cumsum(1), (1, 0))
        for number in range(self._rounds):
            counts = ((starts + (self._rounds - 1 - number)) // self._rounds).diff()
            yield self._round(self._slots[number :: self._rounds], counts, _by_owner(counts))

    def _round(self, slots: Tensor, counts: Tensor, by_owner: Tensor) -> Round:
        mine = counts[:, self.experts]
        ids = torch.repeat_interleave(mine.flatten()).remainder_(max(mine.shape[1], 1))
        ids = ids.to(slots.device, non_blocking=True)
        return Round(slots, by_owner[self._rank].tolist(), by_owner[:, self._rank].tolist(), ids)


def _by_owner(counts: Tensor) -> Tensor:
    """Add up each sender's counts for the experts of each owner."""
    return counts.reshape(len(counts), len(counts), -1).sum(2)
