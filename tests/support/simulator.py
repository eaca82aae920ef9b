"""CUDA's streams and allocator, simulated on the CPU, with a race detector.

Each stream has a vector clock. Every operator is an access by the current stream, and two accesses to one storage,
one of them a write, must be ordered by events. Memory belongs to the stream that allocated it, which may reuse it
at once: so that stream must have waited for every use before the free, and others must wait before the first.

An operator on pinned memory runs on the host, unless it is a copy that a side stream queues. All queued work
follows what the host has done, and the host follows only the events that it has waited for.
"""

import contextlib
import weakref
from collections import Counter, defaultdict
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from zcompile.comm import choice, streams, transport
from zcompile.ops.traits import describe
from zcompile.tensor.subclass import ShardedTensor


class Simulator(TorchDispatchMode, streams.Streams):
    has_queues = True

    def __init__(self, skip_wait=lambda stream, source: False):
        super().__init__()
        self.races, self.used = [], set()
        self.side_allocations = set()
        self._skip_wait, self._pinned = skip_wait, weakref.WeakSet()
        self._stream, self._clocks, self._storages = "compute", defaultdict(Counter), {}

    @classmethod
    def ignore_compile_internals(cls):
        return True

    @contextlib.contextmanager
    def installed(self):
        """Shard inside this, and the runtime runs the code that a GPU does: NCCL's collectives on side streams."""
        with (
            mock.patch.object(streams, "streams_for", lambda device: self),
            mock.patch.object(choice, "transport_for", lambda *_: _Network(self)),
            self,
        ):
            yield self

    @contextlib.contextmanager
    def on(self, name):
        before, self._stream = self._stream, name
        try:
            yield
        finally:
            self._stream = before

    def current(self):
        return self._stream

    def progress(self, stream):
        """How many of the accesses on `stream` compute has waited for, and how many there are."""
        return self._clocks["compute"][stream], self._clocks[stream][stream]

    def record(self):
        return self._stream, self._clocks[self._stream].copy()

    def wait(self, event):
        source, clock = event
        if not self._skip_wait(self._stream, source):
            self._clocks[self._stream] |= clock

    def hold_host(self, event):
        with self.on("host"):
            self.wait(event)

    def pinned(self, shape, dtype):
        with self.on("host"):
            tensor = torch.empty(shape, dtype=dtype)
        self._pinned.add(tensor.untyped_storage())
        return tensor

    def is_pinned(self, tensor):
        return tensor.is_cpu and tensor.untyped_storage() in self._pinned

    def access(self, tensor, write, what):
        if self._stream == "compute" and self.is_pinned(tensor):
            with self.on("host"):
                return self.access(tensor, write, what)
        if not tensor.is_cpu or not tensor.untyped_storage().nbytes():
            return
        storage, clock = tensor.untyped_storage(), self._clocks[self._stream]
        clock |= self._clocks["host"]
        clock[self._stream] += 1
        self.used.add(self._stream)
        if storage._cdata not in self._storages:
            self._storages[storage._cdata] = {}
            weakref.finalize(storage, self._free, storage._cdata, self._stream)
        history = self._storages[storage._cdata]
        for (stream, wrote), (time, earlier) in history.items():
            if (write or wrote) and clock[stream] < time:
                self.races.append(f"{what} on {self._stream} does not wait for {earlier} on {stream}")
        history[self._stream, write] = (clock[self._stream], what)

    def _free(self, key, owner):
        for (stream, _), (time, what) in self._storages.pop(key).items():
            if (
                owner != "host" and (self._clocks[owner] | self._clocks["host"])[stream] < time
            ):  # torch guards pinned memory
                self.races.append(f"memory of {owner} is freed before {what} on {stream} is done")

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if ShardedTensor in types:
            return NotImplemented
        if op.namespace == "zcompile":
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        operator, result = describe(op), op(*args, **kwargs)
        if operator.view or op.namespace != "aten":
            return result
        for name, value in operator.bind(args, kwargs).items():
            for tensor in _tensors(value) if not operator.geometry_only else ():
                self.access(tensor, name in operator.written, operator.name)
        for tensor in _tensors(result):
            if self._stream not in ("compute", "host") and tensor.untyped_storage()._cdata not in self._storages:
                self.side_allocations.add(f"{operator.name} on {self._stream}")
            self.access(tensor, True, operator.name)
        return result


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class _Network(transport.NativeTransport):
    """As NCCL does, runs each collective in the caller's stream, and after the one before on the same communicator."""

    def __init__(self, simulator, group=None):
        super().__init__(group or dist.group.WORLD)
        self._simulator = simulator
        self._name = "network" if self._group is dist.group.WORLD else f"network {self._group.group_name}"

    def _among(self, ranks, purpose):
        with mock.patch.object(self, "_nccl", True):
            return _Network(self._simulator, super()._among(ranks, purpose)._group)

    def all_to_all(self, sent, received):
        return self._on_network(super().all_to_all(sent, received), sent, received)

    def all_to_all_rows(self, sent, received, to_each, from_each):
        return self._on_network(super().all_to_all_rows(sent, received, to_each, from_each), [sent], [received])

    def all_gather(self, buffers):
        return self._on_network(super().all_gather(buffers), [], buffers)

    def reduce_scatter(self, buffers, sums):
        return self._on_network(super().reduce_scatter(buffers, sums), buffers, sums)

    def _on_network(self, finish, read, written):
        simulator = self._simulator

        def run():
            for tensors, write in ((read, False), (written, True)):
                for tensor in tensors:
                    simulator.access(tensor, write, "a collective")
            return simulator.record()

        called = run()
        with simulator.on(self._name):
            simulator.wait(called)
            done = run()
        simulator.wait(done)
        with _disable_current_modes():  # gloo copies from temporaries, which NCCL does not have
            finish(60)
        return lambda timeout: None
