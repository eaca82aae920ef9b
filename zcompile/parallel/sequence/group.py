"""The ranks that split one batch, and their collectives.

To the runtime these are like the user's own: only the group takes part, so no lease spans one.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from zcompile import compat, compiler
from zcompile.comm.topology import neighbours
from zcompile.control.agreement import leave_any_pass
from zcompile.control.fingerprints import as_numbers, fingerprint
from zcompile.control.votes import VOTE_BITS, digest, unanimous, vote
from zcompile.errors import RankMismatchError, ranks
from zcompile.ops import library
from zcompile.profiling import logged
from zcompile.runtime.context import runtime_of
from zcompile.runtime.state import ModelState

_groups: weakref.WeakValueDictionary[int, Group] = weakref.WeakValueDictionary()
_serials = itertools.count()
_NAMED = ("input_ids", "inputs_embeds", "labels", "attention_mask", "position_ids")


class Group:
    """All ranks make theirs together. Its `key` names it to a graph, as a tensor, so models can share graphs."""

    def __init__(self, model: ModelState) -> None:
        self.model, self.size, comm = model, model.options.sequence_parallel, model.comm
        self.index, self.rank = divmod(comm.topology.rank, self.size)
        self._members = neighbours(comm.topology.rank, self.size)
        self._transport = comm.dp_group.among(self._members, "sequence")  # Exchanges must not queue behind prefetches.
        self.key, self.rank_tensor = (
            torch.tensor(next(_serials), device="cpu"),
            torch.tensor(self.rank, device=comm.device),
        )
        _groups[int(self.key)] = self

    def __deepcopy__(self, memo: dict[int, Any]) -> Group:
        return self

    def __reduce__(self) -> Any:
        """A pickled model is plain."""
        return tuple, ()

    # Slices. All are of one length, so that the ranks run the same graphs, and decide alike on activations.

    def places(self, tokens: int) -> Tensor:
        """Of this rank's tokens in a sequence. The last may lie past its end."""
        share = -(-tokens // self.size)
        return torch.arange(self.rank * share, (self.rank + 1) * share, device=self.model.comm.device)

    def slice(self, whole: Tensor, dim: int = 1) -> Tensor:
        """Places past the end repeat the last token, since zeros could give NaN. Their results are never used."""
        tokens = whole.shape[dim]
        return whole.index_select(dim, self.places(tokens).clamp(max=tokens - 1).to(whole.device))

    def join(self, part: Tensor, tokens: int) -> Tensor:
        """The whole of which each rank has its slice, along dimension 1."""
        return self.stack(part).movedim(0, 1).flatten(1, 2)[:, :tokens].contiguous()

    def stack(self, value: Tensor) -> Tensor:
        """Each rank's `value`."""
        return _Stack.apply(value, self)

    def alike(self, value: Any) -> Any:
        """For an argument that all ranks were given. Its gradient is then the unsplit one, on each of them."""
        return _Alike.apply(value, self) if isinstance(value, Tensor) and value.requires_grad else value

    # Collectives

    def exchange(self, parts: Tensor) -> Tensor:
        """Each rank gets its row of every rank's `parts`."""
        sent = parts.contiguous()
        received = torch.empty_like(sent)
        self._run("all_to_all", sent, [sent.view(self.size, -1)], [received.view(self.size, -1)])
        return received

    def all_gather(self, value: Tensor) -> Tensor:
        rows = value.new_empty((self.size, *value.shape))
        rows[self.rank].copy_(value)
        self._run("all_gather", rows, [rows.view(self.size, -1)])
        return rows

    def reduce_scatter(self, rows: Tensor) -> Tensor:
        rows, total = rows.contiguous(), rows.new_empty(rows.shape[1:])
        self._run("reduce_scatter", rows, [rows.view(self.size, -1)], [total.view(-1)])
        return total

    def _run(self, collective: str, whole: Tensor, *buffers: Any) -> None:
        """On the compute stream, which needs the result next."""
        leave_any_pass()
        with logged("sequence", whole.nbytes):
            finish = getattr(self._transport, collective)(*buffers)
            self.model.comm.complete(finish, "splitting a sequence, which a group's ranks must do together")

    # The batch

    def shares(self, batch: Mapping[str, Any]) -> bool | None:
        """Whether this group's ranks have the same batch, or None unless all ranks have come. Any may ask alone."""
        shift = self.index * VOTE_BITS
        flags = vote(_marks(batch)) << shift
        agreement, training = runtime_of(self.model).agreement, torch.is_grad_enabled()
        verdict = agreement.try_agree("split", "splitting a sequence in evaluation mode", 0, flags, training)
        return unanimous((verdict.flags >> shift) % 2**VOTE_BITS) if verdict.lockstep else None

    def require_same(self, batch: Mapping[str, Any]) -> None:
        mine = _marks(batch)
        with compat.plain_ops():
            rows = self.all_gather(torch.tensor(mine, device=self.model.comm.device))
        columns = () if rows.is_meta else zip((*_NAMED, "other arguments"), zip(*rows.tolist()))
        if differing := [name for name, column in columns if len(set(column)) > 1]:
            names = runtime_of(self.model).client.names
            raise RankMismatchError(
                f"With sequence_parallel={self.size}, {ranks(names[rank] for rank in self._members)} must get the same "
                f"batch, but their {' and '.join(differing)} differ. Deal batches to groups: this rank's is number "
                f"{self.index} of {self.model.comm.topology.size // self.size}, its rank // {self.size}."
            )


def _marks(batch: Mapping[str, Any]) -> list[int]:
    """One number for each of `_NAMED`, and one for all other tensors. This waits for the device."""
    with compat.plain_ops():
        found = {name: (v.shape, fingerprint(v)) for name, v in batch.items() if isinstance(v, Tensor)}
    numbers = {name: as_numbers(mark) for name, mark in found.items()}
    named = [numbers.pop(name, None) for name in _NAMED]
    return [int(digest(value), 16) % 2**63 for value in (*named, sorted(numbers.items()))]


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return group.all_gather(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _SumRows.apply(grad, ctx.group), None


class _SumRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return group.reduce_scatter(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _Stack.apply(grad, ctx.group), None


class _Alike(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        group = ctx.group
        rows = torch.nn.functional.pad(grad.flatten(), (0, -grad.numel() % group.size)).view(group.size, -1)
        return group.stack(_SumRows.apply(rows, group) / group.size).flatten()[: grad.numel()].view(grad.shape), None


@compiler.disable
def _exchange(parts: Tensor, key: Tensor, token: Tensor | None) -> Tensor:
    with compat.plain_ops():
        return _groups[int(key)].exchange(parts)


library.implement(library.exchange, _exchange)
torch.library.register_autograd(
    library.exchange,
    lambda ctx, grad: (library.exchange(grad, *ctx.saved_tensors, None), None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
    lib=library.library,
)
