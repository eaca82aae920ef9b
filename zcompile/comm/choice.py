"""This module chooses the transport for a set of ranks.

It is separate from `transport.py` so that it can import a transport from any module.
"""

from __future__ import annotations

import torch
import torch.distributed as dist

from zcompile import compat
from zcompile.comm import process_group
from zcompile.comm.transport import FakeTransport, NativeTransport, PairwiseTransport, SoloTransport, Transport


def transport_for(group: dist.ProcessGroup, store: dist.Store, device: torch.device, timeout: float) -> Transport:
    if process_group.is_fake(group):
        return FakeTransport(group.rank(), group.size())
    if group.size() == 1:
        return SoloTransport()
    if device.type == "cpu":
        return PairwiseTransport(store, group.rank(), group.size(), timeout)
    if compat.distributed.is_nccl(group):
        return NativeTransport(group)
    # gloo needs no order between groups, so a private group keeps our collectives apart from the user's.
    return NativeTransport(process_group.private_group(tuple(dist.get_process_group_ranks(group)), "gloo"))
