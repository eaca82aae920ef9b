"""Writes down what is issued to a CUDA device: kernels with their costs, collectives, events and waits.

It replaces kernels for the rest of the process, so only a process that ends after recording may install it.
"""

import functools
import itertools
import math
import re
import sys
import threading
import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

from zcompile import compat
from zcompile.control.agreement import Agreement

ENTRIES: list[dict] = []

# Each of these is one kernel on a GPU, where torch's CPU build has a composite or nothing.
_CUDA_ONLY = ("_foreach_", "_grouped_mm", "_chunk_cat", "split_with_sizes_copy", "_scaled_dot_product_", "copy_")
_NO_KERNEL = ("empty", "resize_", "set_", "is_set_to", "is_pinned", "record_stream", "_reshape_alias", "_fused_sdp")
_OVERWRITES = ("copy_", "_foreach_copy_", "fill_", "zero_", "_foreach_zero_")
_COLLECTIVES = {
    "all_?gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "alltoall_base": "all_to_all",
}
_MOVERS = re.compile(
    r".*/(zcompile/(?:comm|runtime/(?:gradients|grad_state|prefetcher)|tensor/read).*"
    r"|fsdp/_fully_shard/_fsdp_(?:collectives|param)\.py)"
)
_libraries: list[torch.library.Library] = []  # A library's kernels last as long as it does.
_weight_shapes: set[tuple[int, ...]] = set()
_thread = threading.local()


def add(kind: str, **fields: object) -> None:
    """`live` is the allocator's own count of bytes."""
    stream = torch._C._accelerator_getStream(torch.cuda.current_device()).stream_id
    ENTRIES.append({"kind": kind, "stream": stream, "live": live_bytes(), **fields})


def add_phase(name: str) -> None:
    add("phase", op=name)


def live_bytes() -> int:
    return torch.cuda.memory_allocated()


def note_weights(model: torch.nn.Module) -> None:
    """A cast of a tensor that is shaped like one of the model's weights then counts as a copy."""
    _weight_shapes.update(tuple(sorted(param.shape)) for param in model.parameters())


def tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def install(run_kernel: Callable | None = None, run_collective: Callable | None = None) -> None:
    """The two functions run in place of the real kernels and collectives, if they are given."""
    warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
    aten = torch.library.Library("aten", "IMPL")
    c10d = torch.library.Library("c10d", "IMPL")
    _libraries.extend([aten, c10d])
    for full_name in torch._C._dispatch_get_all_op_names():
        space, name, overload = re.fullmatch(r"(\w+)::(\w+)\.?(.*)", full_name).groups()
        kinds = [kind for pattern, kind in _COLLECTIVES.items() if re.search(pattern, name)]
        if space == "c10d" and kinds:
            op = getattr(torch.ops.c10d, name).default
            run = functools.partial(run_collective or _run_real, op, torch.library.get_kernel(op, "CUDA"))
            c10d.impl(op, functools.partial(_collective, kinds[0], run), "CUDA", with_keyset=True)
        elif space == "aten" and _is_kernel(full_name, name):
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            if not op.is_view and torch.Tag.inplace_view not in op.tags:
                run = functools.partial(run_kernel or _run_real, op, torch.library.get_kernel(op, "CUDA"))
                aten.impl(op, functools.partial(_kernel, op, run), "CUDA", with_keyset=True)
    _watch_triton(skip=run_kernel is not None)
    _watch_streams()
    _watch_zcompile()


def _is_kernel(full_name: str, name: str) -> bool:
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, full_name)
    if name.startswith(_NO_KERNEL) or (has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")):
        return False
    return has_kernel("CPU") or name.startswith(_CUDA_ONLY)


def _run_real(op, real, keys, *args, **kwargs):
    """The dispatcher hands Python a number where `x + 1` had a tensor, and does not take that back."""

    def as_given(argument, value):
        if isinstance(value, int | float) and str(argument.type) == "Tensor":
            return torch.tensor(value, dtype=torch.result_type(tensors_in(args)[0], value), device="cpu")
        return value

    return real.call_boxed(keys, *map(as_given, op._schema.arguments, args), **kwargs)


# Kernels


def _kernel(op, run, keys, *args, **kwargs):
    if getattr(_thread, "in_kernel", False):  # The outer kernel's cost covers those that it calls.
        return run(keys, *args, **kwargs)
    _thread.in_kernel = True
    try:
        result = run(keys, *args, **kwargs)
    finally:
        _thread.in_kernel = False
    schema = op._schema
    name = schema.name.removeprefix("aten::")
    bound = dict(zip((argument.name for argument in schema.arguments), args)) | kwargs
    targets = [argument for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write]
    unread = {target.name for target in targets if target.is_out or name in _OVERWRITES}
    read = tensors_in([value for key, value in bound.items() if key not in unread])
    written = tensors_in([bound.get(target.name) for target in targets]) or tensors_in(result)
    if any(tensor.numel() for tensor in written):
        flops, nbytes = _cost(name, args, read, written)
        _add_kernel(name, flops, nbytes, read + written)
    crosses = name == "copy_" and args[0].is_cuda != args[1].is_cuda and not bound.get("non_blocking")
    if crosses or name == "_local_scalar_dense":
        add("sync", op=name)
    return result


def _add_kernel(name: str, flops: int, nbytes: int, tensors: list[Tensor]) -> None:
    shapes = " ".join(f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}" for tensor in tensors[:4])
    add("kernel", op=name, flops=flops, bytes=nbytes, mover=None if flops else _mover(tensors), shapes=shapes)


def _cost(name: str, args: tuple, read: list[Tensor], written: list[Tensor]) -> tuple[int, int]:
    """A kernel's operations, and the bytes that it reads and writes."""
    flops = 0
    if name in ("mm", "addmm", "bmm"):
        flops = 2 * written[0].numel() * read[-1].shape[-2]
    elif name == "_grouped_mm":
        flops = 2 * args[0].numel() * args[1].shape[-1]
    elif name.startswith("_scaled_dot_product_"):  # It is causal: half of two products forward, and of five backward.
        flops = args[0].numel() * args[0].shape[-2] * (5 if "backward" in name else 2)
    elif name == "index_select":  # An embedding reads only its rows.
        return 0, 2 * _bytes(written)
    elif name.startswith("nll_loss"):  # These read one logit a token.
        read = read[-1:]
    elif name == "_fused_adamw_":
        written = [*args[0], *args[2], *args[3]]
    return flops, _bytes(read) + _bytes(written)


def _bytes(tensors: list[Tensor]) -> int:
    distinct = {(tensor.data_ptr(), tensor.shape): tensor for tensor in tensors if tensor.is_cuda}.values()
    return sum(t.itemsize * math.prod(size for size, step in zip(t.shape, t.stride()) if step) for t in distinct)


def _mover(tensors: list[Tensor]) -> str | None:
    """Who issued this kernel, if all that it does is to copy, cast, scale or add up weights or gradients."""
    frame = sys._getframe()
    while frame:
        if found := _MOVERS.match(frame.f_code.co_filename):
            return f"{found[1]}:{frame.f_lineno}"
        frame = frame.f_back
    is_cast = len(tensors) == 2 and tensors[0].dtype != tensors[1].dtype and tensors[0].shape == tensors[1].shape
    if is_cast and tuple(sorted(tensors[0].shape)) in _weight_shapes:
        return "a cast of a whole weight or gradient"
    return None


def _watch_triton(skip: bool) -> None:
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    launch = CachingAutotuner.run

    def run(self, *args, **kwargs):
        """One of Inductor's kernels reads or writes each argument once, or does both."""
        names = getattr(self.fn, "arg_names", None) or self.triton_meta["signature"]
        both = [arg for arg, name in zip(args, names) if name.startswith("in_out")]
        tensors = tensors_in(args)
        _add_kernel(self.inductor_meta["kernel_name"], 0, _bytes(tensors) + _bytes(both), tensors)
        return None if skip else launch(self, *args, **kwargs)

    CachingAutotuner.run = run


# Collectives and streams


def _collective(kind: str, run, keys, *args):
    """An entry's `bytes` are those of the whole tensors."""
    whole = tensors_in(args[1] if kind == "reduce_scatter" else args[0])
    group = dist.ProcessGroup.unbox(args[1] if kind == "all_reduce" else args[2])
    ranks = dist.get_process_group_ranks(group)
    nbytes = sum(tensor.nbytes for tensor in whole)
    add("collective", op=kind, bytes=nbytes, messages=len(whole), group=group.group_name, ranks=ranks)
    return run(keys, *args)


def _watch_streams() -> None:
    stream = torch.cuda.Stream
    record_event, wait_event = stream.record_event, stream.wait_event
    synchronize = torch.cuda.synchronize
    numbers: dict[int, int] = {}  # by an event's id, which a later event may take over
    counter = itertools.count()

    def record(self, event=None):
        event = record_event(self, event) if event else record_event(self)
        numbers[id(event)] = next(counter)
        add("record", event=numbers[id(event)], stream=self.stream_id)
        return event

    def wait(self, event):
        add("wait", event=numbers.get(id(event), -1), stream=self.stream_id)
        wait_event(self, event)

    def wait_for_device(device=None):
        add("sync", op="device")
        synchronize(device)

    stream.record_event = record
    stream.wait_event = wait
    stream.wait_stream = lambda self, other: self.wait_event(other.record_event())
    torch.cuda.synchronize = wait_for_device


def _watch_zcompile() -> None:
    propose = Agreement._propose
    start_all_to_alls = compat.distributed.start_all_to_alls

    def agree(*args):
        add("agreement")
        return propose(*args)

    def exchange(*args):
        """NCCL makes one launch of these, which the dispatcher does not show."""
        first = len(ENTRIES)
        works = start_all_to_alls(*args)
        parts = [entry for entry in ENTRIES[first:] if entry["kind"] == "collective"]
        ENTRIES[first:] = [parts[0] | {"bytes": sum(part["bytes"] for part in parts), "messages": len(parts)}]
        return works

    Agreement._propose = agree
    compat.distributed.start_all_to_alls = exchange
