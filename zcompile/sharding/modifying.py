"""This module provides a `with` block in which parameters are plain, rank-local tensors.

When the block ends, the values of one rank are written to the shards.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch.distributed as dist
from torch import Tensor, nn

from zcompile import compat
from zcompile.comm.process_group import broadcast_copy
from zcompile.errors import ShardingError
from zcompile.runtime.context import runtime_of
from zcompile.runtime.state import Shard
from zcompile.tensor.parameter import point_at
from zcompile.tensor.subclass import ShardedTensor, shard_of, weight_of, wrap


@contextlib.contextmanager
def modified_by(rank: int, params: Sequence[Tensor]) -> Iterator[None]:
    """Make `params` plain tensors inside the block, and afterwards keep the values that `rank` has.

    All ranks enter and leave together. Parameters that are not sharded are left alone. If the block raises, the sharded
    parameters keep their old values.
    """
    for param in params:
        if type(param) is not ShardedTensor and (weight := weight_of(param)):
            raise ShardingError(
                f"{weight.name} is quantized or split by tensor parallelism, so one rank cannot write to it alone. "
                "Leave modifier_rank out, and write on all ranks."
            )
    sharded = [param for param in dict.fromkeys(params) if type(param) is ShardedTensor]
    for shard in map(shard_of, sharded):
        if rank not in (ranks := dist.get_process_group_ranks(shard.comm.group)):
            raise ValueError(f"modifier_rank={rank!r} is none of the {len(ranks)} ranks that hold {shard.name}.")
    with contextlib.ExitStack() as stack:
        for param in sharded:
            stack.enter_context(_plain(param))
        yield
        values = [param.detach() for param in sharded]
    for param in sharded:
        _write(param, values.pop(0), rank)


@contextlib.contextmanager
def _plain(param: ShardedTensor) -> Iterator[None]:
    shard = shard_of(param)
    weight = param._weight
    unsharded = param.detach().full_tensor()  # type: ignore[attr-defined]
    compat.tensors.become(param, other := nn.Parameter(unsharded, requires_grad=False))
    # After the swap `other` is the tensor that the graphs of earlier forward passes refer to.
    other.__class__ = ShardedTensor  # type: ignore[assignment]
    for name in vars(param).keys() & {"_source", "_local", "_covers", "_weight"}:
        vars(other)[name] = vars(param).pop(name)
    try:
        yield
    finally:
        if weight:
            point_at(param, weight)
        else:
            compat.tensors.become(param, wrap(shard))


def _write(param: Tensor, value: Tensor, rank: int) -> None:
    shard: Shard = shard_of(param)
    comm = shard.comm
    what = f"taking {value.dtype}{list(value.shape)} for {shard.name} from rank {rank}"
    with runtime_of(shard).writing((shard.id, what), what, new=True), compat.tensors.plain_ops():
        value = broadcast_copy(value, comm.device, dist.get_group_rank(comm.group, rank), comm.group)
    if (value.shape, value.dtype) == (param.shape, param.dtype):
        param.data.copy_(value)
    else:
        param.data = value
