"""This module wraps private parts of process groups, their collectives, and DTensor."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions, AllToAllOptions, ReduceScatterOptions

from zcompile.compat.collective_hook import messages, own_collectives

_CUDA = torch.device("cuda")

all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def _method(*names: str) -> Any:
    """Return the first of these methods that ProcessGroup has. torch has renamed its collectives."""
    return next(getattr(dist.ProcessGroup, name) for name in names if hasattr(dist.ProcessGroup, name))


_GATHER = _method("all_gather_single", "_allgather_base")
_GATHERS = _method("all_gather_single_coalesced", "allgather_into_tensor_coalesced")
_REDUCE = _method("reduce_scatter_single", "_reduce_scatter_base")
_REDUCES = _method("reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced")
_ALL_TO_ALL = _method("all_to_all_single", "alltoall_base")


def _on_callers_stream(options: Any) -> Any:
    """Make NCCL use the current stream and return no work object. gloo still returns one, which may be unfinished."""
    options.asyncOp = False
    return options


def start_all_gathers(group: dist.ProcessGroup, results: list[Tensor], sources: list[Tensor]) -> list[Any]:
    return _start(_GATHER, _GATHERS, group, results, sources, _on_callers_stream(AllgatherOptions()))


def start_reduce_scatters(group: dist.ProcessGroup, results: list[Tensor], sources: list[Tensor]) -> list[Any]:
    return _start(_REDUCE, _REDUCES, group, results, sources, _on_callers_stream(ReduceScatterOptions()))


def start_all_to_alls(group: Any, results: Sequence[Tensor], sources: Sequence[Tensor]) -> list[Any]:
    """Start several all-to-alls in a coalescing block, which NCCL launches as one kernel."""
    options = _on_callers_stream(AllToAllOptions())
    device = results[0].device
    several = len(results) > 1 and device.type == "cuda"
    coalesces = several and not _is_wrapped() and group._get_backend(device).supports_coalescing
    with own_collectives:
        if not coalesces:
            return [_ALL_TO_ALL(group, result, source, [], [], options) for result, source in zip(results, sources)]
        group._start_coalescing(device)
        try:
            for result, source in zip(results, sources):
                _ALL_TO_ALL(group, result, source, [], [], options)
        finally:
            work = group._end_coalescing(device)
        return [work]


def start_uneven_all_to_all(
    group: Any, result: Tensor, source: Tensor, result_rows: list[int], source_rows: list[int]
) -> Any:
    with own_collectives:
        return _ALL_TO_ALL(group, result, source, result_rows, source_rows, _on_callers_stream(AllToAllOptions()))


def _is_wrapped() -> bool:
    """Say whether TORCH_DISTRIBUTED_DEBUG=DETAIL wraps each backend. In torch 2.11, that wrapper cannot coalesce."""
    return dist.get_debug_level() == dist.DebugLevel.DETAIL


def _start(one: Any, several: Any, group: Any, results: list[Tensor], sources: list[Tensor], options: Any) -> list[Any]:
    unable = _is_wrapped() or (results[0].is_cuda and _has(group, "cuda:gloo"))  # gloo cannot coalesce CUDA tensors.
    with own_collectives:
        if unable or len(results) == 1:
            return [one(group, result, source, options) for result, source in zip(results, sources)]
        return [several(group, results, sources, options)]


def _has(group: dist.ProcessGroup, backend: str) -> bool:
    """Say whether `group` has `backend`. A prefix matches, because torch 2.16 has variants of NCCL such as nccl2."""
    return backend in dist.distributed_c10d._world.pg_backend_config.get(group, "")


def is_nccl(group: dist.ProcessGroup) -> bool:
    return _has(group, "cuda:nccl")


def nccl_groups() -> list[dist.ProcessGroup]:
    return list(filter(is_nccl, list(dist.distributed_c10d._world.pg_backend_config)))


def collectives_started(backend: str) -> dict[str, int]:
    """Return how many collectives this rank has started on each group that has `backend`, such as "cuda:nccl".

    gloo's count includes sends and receives. This function subtracts the sends and receives made since the first
    model was sharded, but earlier ones stay in the count. A group whose backend keeps no count is left out.
    """
    device = torch.device(backend.partition(":")[0])
    counts: dict[str, int] = {}
    group: Any
    for group in list(dist.distributed_c10d._world.pg_backend_config):
        try:
            if _has(group, backend):
                count = group._get_backend(device)._get_sequence_number_for_group()
                counts[group.group_name] = count - (messages[group.group_name] if "gloo" in backend else 0)
        except RuntimeError as error:  # Some backends, such as nccl-lazy, keep no count.
            if "sequence numbers" not in str(error):
                raise
    return counts


def abort_process_groups() -> None:
    dist.distributed_c10d._abort_process_group()


def default_timeout(backend: str) -> timedelta:
    return dist.distributed_c10d._get_default_timeout(dist.Backend(backend))


def timeout_of(group: Any) -> timedelta | None:
    """Return the group's timeout, or None if its backend does not say."""
    options = getattr(group._get_backend(_CUDA if is_nccl(group) else group._device_types[0]), "options", None)
    return options and options._timeout


def extend_timeout(group: Any, timeout: timedelta) -> None:
    if group in dist.distributed_c10d._world.pg_map and timeout > (timeout_of(group) or timeout):
        group.set_timeout(timeout)


@contextlib.contextmanager
def unprofiled() -> Iterator[None]:
    """Hide gloo work from torch's profiler. Work that ends after the profiler has stopped writes to freed records."""
    torch.autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch.autograd._enable_record_function(True)


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def group_number() -> int:
    """Return the counter that torch puts in the name of a locally created group.

    The counter goes up by one for each group that this rank joins.
    """
    c10d = dist.distributed_c10d
    return (
        len(c10d._world.pg_names)
        if "pg_names" in c10d._hash_ranks_to_str.__code__.co_names
        else c10d._world.group_count
    )


# Before torch 2.13, every subclass of DTensor takes DTensor's own dispatch path in C++.
DTENSOR_SUBCLASSES = torch.__version__ >= (2, 13)  # type: ignore[operator]


def is_dtensor(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_of(tensor: Any) -> Any:
    """Return a DTensor's local part, or any other value itself."""
    return getattr(tensor, "_local_tensor", tensor)


def set_local(tensor: Any, local: Tensor) -> None:
    tensor._local_tensor = local


def dtensor_like(cls: Any, model: Any, local: Tensor) -> Tensor:
    spec = model._spec
    if local.dtype != model.dtype:
        spec = spec.shallow_copy_with_tensor_meta(spec.tensor_meta._replace(dtype=local.dtype))
    return cls(local, spec, requires_grad=False)


def resolved(tensor: Any) -> Tensor:
    """Return the result of one of DTensor's collectives, once it has arrived."""
    return tensor.wait() if hasattr(tensor, "trigger_wait") else tensor


def root_mesh(mesh: Any) -> Any:
    return mesh._get_root_mesh()


def register_fake_backend() -> None:
    importlib.import_module("torch.testing._internal.distributed.fake_pg")


def wait_for_functional(tensors: Iterable[Tensor]) -> None:
    """Wait for any functional collective that is writing to `tensors`."""
    for tensor in tensors:
        torch.ops._c10d_functional.wait_tensor(tensor)


def only_sends(name: str, arguments: Mapping[str, Any]) -> bool:
    """Say whether this rank is the source of a broadcast."""
    if name != "broadcast_" or "root_rank" not in arguments:
        return False
    return arguments["root_rank"] == dist.ProcessGroup.unbox(arguments["process_group"]).rank()
