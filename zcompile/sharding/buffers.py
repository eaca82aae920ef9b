"""This module gives every rank the first rank's buffers at the start of a call, as DDP does.

The first call is *due* for this sync, and so is any call whose previous call ran with gradients and outside `no_sync`.
A due call begins with an agreement, in which each rank says which buffers it has changed. That agreement also opens the
forward pass's replayed schedule, so the first gather needs no agreement of its own. A model whose buffers never change
therefore pays no extra round trip.

If the ranks are not in lockstep, a rank that has changed some buffers fetches their values from the first rank, without
a collective. So any rank may call the model alone.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zcompile import compat, compiler
from zcompile.control.ballots import Votes
from zcompile.control.wire import Connection, Message
from zcompile.interrupts import uninterrupted
from zcompile.planning.buckets import cut
from zcompile.profiling import logged
from zcompile.runtime.context import Runtime, runtime_of
from zcompile.runtime.state import ModelState
from zcompile.sharding.buffer_changes import BufferChanges, Buffers, can_travel, memory_of
from zcompile.sharding.module_state import module_state_of
from zcompile.tensor import sources
from zcompile.tensor.subclass import weight_of
from zcompile.timing import timer

_BUCKET_BYTES = 2**26
_MOST_PASSED = 8
_WHAT = "taking the first rank's buffers"
_NO_CHANGES = Votes.of(same={"changes": []})
_syncs: weakref.WeakValueDictionary[tuple[int, int], BufferSync] = weakref.WeakValueDictionary()


class _Table(NamedTuple):
    """This is one module's buffers."""

    prefix: str
    buffers: dict[str, Any]
    ignored: Collection[str]  # The script has told DDP to leave the buffers with these keys alone.


def watch_calls(root: nn.Module) -> None:
    """Add the hooks that sync buffers to `root`, which is a sharded model or wraps one."""
    if not compat.modules.has_forward_pre_hook(root, begin_call):
        root.register_forward_pre_hook(begin_call, prepend=True)
        root.register_forward_hook(end_call, always_call=True)


def begin_call(root: nn.Module, args: Any) -> None:
    """Sync buffers, as a forward pre-hook.

    If Dynamo traces this hook, the compiled graph calls `before_graph` instead. Pickled models refer to this function
    by name.
    """
    if compiler.is_compiling():
        compat.dynamo.note_root_in_trace()
    else:
        _enter(root, 1)


def end_call(root: nn.Module, args: Any, output: Any) -> None:
    """Count the end of a call, as a forward hook. Pickled models refer to this function by name."""
    if not compiler.is_compiling():
        _enter(root, -1)


compat.dynamo.only_inlined(begin_call.__code__)
compat.dynamo.only_inlined(end_call.__code__)


@compat.dynamo.never_traced
def _enter(root: nn.Module, calls: int) -> None:
    timer.count_calls(calls)
    if calls > 0:
        sources.check()
    if (state := module_state_of(root)) and (sync := _sync_of(state.model)):
        if calls > 0:
            sync.before_call(may_replace=True)
        sync.count_calls(calls)


def before_graph(model: ModelState) -> None:
    """Sync buffers before a graph. The graph has its inputs already, so the buffers must stay the same tensors."""
    sources.check()
    if sync := _sync_of(model):
        sync.before_call(may_replace=False)


def _sync_of(model: ModelState) -> BufferSync | None:
    if not model.options.broadcast_buffers or model.comm.topology.size == 1:
        return None
    runtime = runtime_of(model)
    if runtime.off_training_thread or runtime.write_phase or compat.autograd.in_backward():
        return None
    return model.buffer_sync or prepare(model)


def prepare(model: ModelState) -> BufferSync:
    """Make the model's `BufferSync`. From then on, peers can fetch the model's buffers."""
    model.buffer_sync = model.buffer_sync or BufferSync(model)
    return model.buffer_sync


class BufferSync:
    def __init__(self, model: ModelState) -> None:
        self._model = weakref.ref(model)
        runtime = runtime_of(model)
        self._changes = BufferChanges(runtime.checks)
        self._tables: list[_Table] = []
        self._is_due = True
        # Calls can nest, since a model that wraps another model also runs the inner model's hooks.
        self._open_calls = self._opened_in = 0
        self._alone_in = -1  # This was `write_count` when a call without gradients last found no peers.
        # It identifies a due call across ranks, by the number of write phases and of due calls since the last phase.
        self._moment = (0, 0)
        # On the first rank, this holds the changed buffers of recent calls out of lockstep, by `_moment`, for late
        # peers.
        self._passed: dict[tuple[int, ...], Buffers] = {}
        modules = [module for ref in model.modules if (module := ref()) is not None]
        weights = (weight_of(param) for module in modules for param in compat.modules.own_parameters(module).values())
        self._id = min((weight.id for weight in weights if weight), default=0)  # It is the same on all ranks.
        _syncs[id(model.comm), self._id] = self
        runtime.client.handlers["buffers"] = functools.partial(_serve, weakref.ref(runtime))

    @property
    def _runtime(self) -> Runtime:
        return runtime_of(self._model())  # type: ignore[arg-type]

    def count_calls(self, change: int) -> None:
        self._open_calls = max(self._open_calls + change, 0)
        self._opened_in = self._runtime.write_count

    def before_call(self, may_replace: bool) -> None:
        version = self._runtime.write_count
        model = self._model()
        trains = torch.is_grad_enabled()
        assert model is not None
        if self._opened_in != version:  # An interrupt may have skipped the hook that ends a call.
            self._open_calls = 0
        if self._open_calls:
            return
        if self._is_due and (trains or self._alone_in != version) and (buffers := self.buffers()):
            self._moment = (version, self._moment[1] + 1 if self._moment[0] == version else 0)
            if not model.comm.compute.run(self._synchronize, buffers, trains, may_replace) and not trains:
                self._alone_in = version
        # Under DDP, a rank that evaluates alone bypasses the wrapper, so the next call on all ranks is still due. To
        # match that, such a call leaves `_is_due` unchanged.
        if trains or self._alone_in != version:
            self._is_due = trains and not model.grads.no_sync

    def buffers(self) -> Buffers:
        """Return the model's buffers, by names that are the same on all ranks."""
        model = self._model()
        if model and len(model.modules) > len(self._tables):
            self._tables = _tables_of(model)
        return {
            prefix + key: buffer
            for prefix, table, ignored in self._tables
            if table
            for key, buffer in list(table.items())
            if key not in ignored and can_travel(buffer)
        }

    @uninterrupted
    def _synchronize(self, buffers: Buffers, trains: bool, may_replace: bool) -> bool:
        """Broadcast or fetch the buffers that have changed, and return whether the ranks were in lockstep."""
        runtime = self._runtime
        key = ("buffers", self._id)
        with compat.tensors.plain_ops():
            changed = self._changes.find(buffers)
            described = [_describe(name, buffers[name]) for name in changed]
            votes = Votes.of(same={"changes": described}) if changed else _NO_CHANGES
            verdict = runtime.agreement.decide(key, lambda: (_WHAT, 0), votes, trains)
            if not verdict.lockstep:
                self._go_alone({name: buffers[name] for name in changed}, trains, may_replace)
                return False
            runtime.agreement.met_at = runtime.write_count
            self._passed = {}
            if changed or not verdict.votes.same("changes"):
                # A rank that drained a replayed schedule could not join this broadcast.
                runtime.agreement.replay.leave_out_last()
                names = changed if verdict.votes.same("changes") else self._changed_on_any(changed, buffers)
                for bucket in cut(names, [buffers[name].nbytes for name in names], _BUCKET_BYTES):
                    self._broadcast({name: buffers[name] for name in bucket}, may_replace)
                present = self.buffers()
                self._changes.mark_synced({name: present[name] for name in {*names, *changed}})
        return True

    def _changed_on_any(self, changed: list[str], buffers: Buffers) -> list[str]:
        """Return the names of the buffers that any rank has changed.

        A buffer is left out, and stays rank-local, if some ranks lack it or have it with another shape, strides or
        dtype.
        """
        comm = self._runtime.comm
        described = {_describe(name, buffer): name for name, buffer in buffers.items()}
        everyones: list[Any] = [None] * comm.group.size()
        with torch.cuda.device(comm.device.index if comm.device.type == "cuda" else -1):
            dist.all_gather_object(everyones, (changed, set(described)), comm.group)
        wanted = {name for names, _ in everyones for name in names}
        common = set.intersection(*(theirs for _, theirs in everyones))
        return [described[text] for text in sorted(common) if described[text] in wanted]

    def _broadcast(self, buffers: Buffers, may_replace: bool) -> None:
        comm = self._runtime.comm
        flat = torch.cat([memory_of(buffer).view(torch.uint8).to(comm.device) for buffer in buffers.values()])
        with logged("buffers", flat.nbytes):
            dist.broadcast(flat, group=comm.group, group_src=0)
        if comm.group.rank():
            self._write(buffers, flat.split([buffer.nbytes for buffer in buffers.values()]), may_replace)

    def _write(self, buffers: Buffers, values: Sequence[Tensor], may_replace: bool) -> None:
        """Write `values` into the buffers.

        An earlier forward pass may have saved a buffer for its backward pass. If the model has assigned that buffer
        since the last sync, and `may_replace` is set, the module gets a new tensor and autograd keeps the old tensor.
        Otherwise the write raises the buffer's version so that autograd notices it, unless the model's own writes to
        the buffer are unversioned too.
        """
        targets = []
        versioned = []
        copies = dict[int, Tensor]()
        for name, buffer in buffers.items():
            is_new = may_replace and self._changes.was_replaced(name, buffer) and not buffer.requires_grad
            if is_new and compat.tensors.is_held_by_torch(buffer):
                number, _, key = name.partition(".")
                buffer = self._tables[int(number)].buffers[key] = copies.setdefault(
                    id(buffer), torch.empty_like(buffer)
                )
            elif name not in self._changes.unversioned:
                versioned.append(buffer)
            targets.append(memory_of(buffer).view(torch.uint8))
        compat.tensors.foreach_copy_(targets, list(values))
        torch.autograd.graph.increment_version(versioned)

    # Out of lockstep

    def _go_alone(self, changed: Buffers, trains: bool, may_replace: bool) -> None:
        """Fetch the first rank's values of the `changed` buffers, out of lockstep.

        The first rank fetches nothing, and instead keeps copies for late peers. The buffers still count as changed, so
        the next call in lockstep broadcasts them.
        """
        runtime = self._runtime
        streams = runtime.comm.streams
        if not runtime.client.rank:
            if trains and changed:  # A late peer must get the values from before this call's writes.
                copies = {name: buffer.detach().clone() for name, buffer in changed.items()}
                streams.hold_host(streams.record())
                recent = list(self._passed.items())[1 - _MOST_PASSED :]
                self._passed = dict([*recent, (self._moment, copies)])
        elif changed:
            found = torch.empty(len(changed), dtype=torch.bool, device="cpu")
            values = [torch.empty(buffer.nbytes, dtype=torch.uint8, device="cpu") for buffer in changed.values()]
            wanted = [(name, _describe(name, buffer), buffer.nbytes) for name, buffer in changed.items()]
            request = {"kind": "buffers", "model": self._id, "moment": self._moment, "wanted": wanted}
            with logged("fetch", sum(value.nbytes for value in values)):
                try:
                    runtime.client.request(0, request, [], [found, *values])
                except OSError as error:
                    raise runtime.client.blame(_WHAT, 0) from error
            if arrived := {name: value for name, value, is_found in zip(changed, values, found.tolist()) if is_found}:
                streams.hold_host(streams.record())
                self._write({name: changed[name] for name in arrived}, list(arrived.values()), may_replace)

    def served(self, moment: Sequence[int]) -> Buffers:
        """Return the buffers as they were at `moment`, for a thread that serves a peer."""
        return self.buffers() | self._passed.get(tuple(moment), {})


def _serve(runtime_ref: weakref.ref[Runtime], connection: Connection, request: Message) -> None:
    runtime = runtime_ref()
    assert runtime is not None
    runtime.server.await_version(request["moment"][0])
    sync = _syncs.get((id(runtime.comm), request["model"]))
    held = sync.served(request["moment"]) if sync else {}
    found = [name in held and _describe(name, held[name]) == text for name, text, _ in request["wanted"]]
    values = [
        runtime.server.on_host(memory_of(held[name]))
        if is_found
        else torch.zeros(nbytes, dtype=torch.uint8, device="cpu")
        for (name, _, nbytes), is_found in zip(request["wanted"], found)
    ]
    payload = [torch.tensor(found, device="cpu"), *values]
    connection.send({"sizes": [value.nbytes for value in payload]}, payload)


def _describe(name: str, buffer: Tensor) -> str:
    return f"{name} {buffer.dtype} {tuple(buffer.shape)} {buffer.stride()}"


def _tables_of(model: ModelState) -> list[_Table]:
    modules = [nn.Module() if (module := ref()) is None else module for ref in model.modules]
    names = [state.name if (state := module_state_of(module)) else "" for module in modules]
    ignored: dict[str, set[str]] = {}
    for root in (module for module, name in zip(modules, names) if not name):
        for owner, _, key in (name.rpartition(".") for name in getattr(root, compat.modules.DDP_IGNORED, ())):
            ignored.setdefault(owner, set()).add(key)
    return [
        _Table(f"{number}.", compat.modules.own_buffers(module), ignored.get(name, ()))
        for number, (module, name) in enumerate(zip(modules, names))
    ]
