"""This module runs bitsandbytes' optimizer kernels on local shards.

8-bit state has one scale for each *block* of 256 elements. If every local shard starts at a block boundary, each rank
can update its own shard, and the result is the same as without sharding. Any other call is an ordinary write, on
unsharded copies.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from zcompile import compat
from zcompile.ops.traits import Operator
from zcompile.runtime import offload
from zcompile.runtime.context import runtime_of
from zcompile.tensor.call import Call
from zcompile.tensor.subclass import covers_shard, shard_of

BLOCK = 256
SCALES = ("absmax1", "absmax2")


def is_update(operator: Operator) -> bool:
    return operator.op.namespace == "bitsandbytes" and operator.name.startswith("optimizer_update_")


def on_shards(call: Call) -> Any:
    bound = {name: value for name, value in call.bound.items() if value is not None}
    rows = [bound[name] for name in ("p", "g", "state1", "state2") if name in bound]
    # `max_unorm` needs the norm of the unsharded update.
    if bound.get("max_unorm") or not all(map(covers_shard, rows)):
        return NotImplemented
    like = shard_of(rows[0])
    scales = [name for name in SCALES if name in bound]
    blocks = like.layout.in_blocks(BLOCK)
    if not runtime_of(like).write_phase or (scales and blocks is None):
        return NotImplemented

    def local(name: str, value: Any) -> Any:
        if isinstance(value, Tensor) and covers_shard(value):
            return shard_of(value).local
        # New or loaded scales are unsharded. This rank updates only the scales of its local shard, and
        # `low_bit.shard_scales` shards them at the end of the step.
        return blocks.take(value, like.comm.shard_rank) if blocks and name in scales else value

    if like.local.numel():
        with compat.tensors.plain_ops():
            plain = {name: local(name, value) for name, value in call.bound.items()}
            offload.call_on_host(call.run, plain, call.operator.written) if like.on_host else call.run(plain)
    for target in call.targets:
        shard_of(target).note_write(target._versioned)
    return None
