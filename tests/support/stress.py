"""Makes the CUDA tests harder to pass by luck, and gives a lone GPU something to communicate."""

import contextlib
import random
from unittest import mock

import torch
import torch.distributed as dist

from zcompile.comm import choice, streams, transport


class SlowStreams(streams.CudaStreams):
    """Stalls whichever stream has just waited, so that a missing wait elsewhere reads stale memory."""

    def wait(self, event):
        super().wait(event)
        torch.cuda._sleep(random.randrange(5_000_000))


@contextlib.contextmanager
def collectives(slow=True):
    """A world of one would skip them."""
    with (
        mock.patch.object(choice, "transport_for", lambda group, *_: transport.NativeTransport(group))
        if dist.get_world_size() == 1
        else contextlib.nullcontext(),
        mock.patch.object(streams, "streams_for", SlowStreams if slow else streams.CudaStreams),
    ):
        yield
