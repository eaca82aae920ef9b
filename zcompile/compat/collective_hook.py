"""This module intercepts every collective before it starts, through torch's dispatcher.

torch has no hook for this purpose.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

AfterCollective = Callable[[str, torch.Tensor], None]  # It takes the operator's name and its first tensor.
# BackendSelect is active in every call, and ADInplaceOrView outside inference mode. Each operator is intercepted at the
# first of these keys for which it has no kernel yet.
_KEYS = (torch._C.DispatchKey.BackendSelect, torch._C.DispatchKey.ADInplaceOrView)


class _Own(threading.local):
    """Inside this context, collectives are zcompile's own, and the hook ignores them."""

    inside = False

    def __enter__(self) -> None:
        self.inside = True

    def __exit__(self, *error: object) -> None:
        self.inside = False


own_collectives = _Own()
# The hook dispatches to these tensor subclasses when it finds one in a list of lists, such as the inputs of `scatter`.
# torch does not look for subclasses there.
in_nested_lists: set[type] = set()
# This counts the script's sends and receives, by group name. gloo includes them in its count of collectives.
messages: Counter[str] = Counter()
# This counts the script's collectives that need all of a group's ranks, by group name. Unlike gloo's count, it leaves
# out monitored barriers.
collectives: Counter[str] = Counter()
_POINT_TO_POINT = ("c10d::send", "c10d::recv_", "c10d::recv_any_source_")


def _is_nccl(boxed_group: Any) -> bool:
    configs = dist.distributed_c10d._world.pg_backend_config
    return "cuda:nccl" in configs.get(dist.ProcessGroup.unbox(boxed_group), "")


def wait_for_c10d(result: Any) -> None:
    """Wait for the work object among the results of a `c10d` operator. A functional collective returns none."""
    for item in result if isinstance(result, tuple) else (result,):
        if isinstance(item, torch.ScriptObject) and (work := dist.Work.unbox(item)) is not None:
            work.wait()


@functools.cache
def _argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


@functools.cache
def before_each_collective(
    callback: Callable[[], None], after: AfterCollective, timed: Callable[[], AbstractContextManager[None] | None]
) -> torch.library.Library:
    """Call `callback` before each collective, and call `after` once a blocking NCCL collective has returned.

    If `timed` returns a context, a blocking collective runs inside it, together with the wait for its result.
    `functools.cache` keeps the returned library alive, and so keeps its kernels registered.
    """
    library = torch.library.Library("c10d", "IMPL")

    @torch.compiler.disable
    def kernel(op: Any, key: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        if own_collectives.inside:
            return op.redispatch(keys.remove(key), *args, **kwargs)
        nested = (item for arg in args if type(arg) is list for row in arg if type(row) is list for item in row)
        if kind := next((type(item) for item in nested if type(item) in in_nested_lists), None):
            return kind.__torch_dispatch__(op, (kind,), args, kwargs)
        callback()
        if op.name() in _POINT_TO_POINT:
            messages[dist.ProcessGroup.unbox(args[1]).group_name] += 1
        elif op.name() != "c10d::monitored_barrier_":
            collectives[dist.ProcessGroup.unbox(args[_argument_names(op).index("process_group")]).group_name] += 1
        named = dict(zip(_argument_names(op), args)) | kwargs
        if named.get("async_op", True):
            return op.redispatch(keys.remove(key), *args, **kwargs)
        on_gpu = keys.has(torch._C.DispatchKey.CUDA)
        with (timing := timed()) or contextlib.nullcontext():
            result = op.redispatch(keys.remove(key), *args, **kwargs)
            # NCCL has queued the collective on the caller's stream. With gloo, the caller would wait for it next.
            if timing and not on_gpu:
                wait_for_c10d(result)
        if on_gpu and _is_nccl(named["process_group"]):
            after(op.name(), tree_leaves(args)[0])
        return result

    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, short = name.partition("::")
        if namespace == "c10d" and "." not in short:
            op = getattr(torch.ops.c10d, short).default
            if any("ProcessGroup" in str(argument.type) for argument in op._schema.arguments):
                key = next(key for key in _KEYS if not op.has_kernel_for_dispatch_key(key))
                library.impl(op, functools.partial(kernel, op, key), key.name, with_keyset=True)
    return library
