"""Makes the stand-in CUDA device hollow: its kernels are logged and skipped.

Tensors have their real shapes, and addresses that nothing touches, so they take no memory. A kernel's meta function
shapes its results. Only whole numbers, such as tokens and positions, are computed. Routing is even.
"""

import ctypes

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from modelled import log

CAPACITY = 78 << 30  # an H100 of 80 GB, less its context and NCCL's buffers
_TINY_BYTES = 4096  # A collective this small carries figures that the program reads.
_COUNTS_BYTES = 2**16  # A gather this small may carry each rank's count of tokens for each expert.
_PR_SET_THP_DISABLE = 41
_shapes = {}


def install() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)  # malloc's headers would fill huge pages.
    log.install(_skip_kernel, _skip_collective)
    log.live_bytes = _live_bytes
    torch.cuda.mem_get_info = lambda device=None: (CAPACITY - torch.cuda.memory_reserved(), CAPACITY)
    vars(torch.cuda.get_device_properties()).update(major=9, total_memory=CAPACITY, multi_processor_count=132)


def _live_bytes() -> int:
    """It is much quicker than `memory_allocated`. The stand-in's count of free bytes wraps around below zero."""
    free, total = torch._C._accelerator_getMemoryInfo(0)
    return (total - free) % 2**64


def _skip_kernel(op, real, keys, *args, **kwargs):
    schema = op._schema
    if schema.name == "aten::_local_scalar_dense":
        return _on_host(args[0]).item()
    bound = dict(zip((argument.name for argument in schema.arguments), args)) | kwargs
    targets = [argument for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write]
    written = log.tensors_in([bound.get(target.name) for target in targets])
    if not schema.returns:
        result = None
    elif not targets:
        result = tree_map(_allocate, _meta_results(op, args, kwargs))
    else:
        if targets[0].is_out:
            for out, like in zip(written, log.tensors_in(_meta_results(op, args, kwargs))):
                if out.shape != like.shape:
                    out.resize_(like.shape)
        result = written[0] if len(written) == 1 else tuple(written)
    if not any(tensor.is_floating_point() for tensor in log.tensors_in((args, kwargs, result))):
        values = op(*tree_map(_on_host, args), **tree_map(_on_host, kwargs))
        if not targets:
            for tensor, value in zip(log.tensors_in(result), log.tensors_in(values)):
                _on_host(tensor).copy_(value)
    elif schema.name == "aten::topk":  # The router sends equally many tokens to each expert.
        chosen = _on_host(result[1])
        chosen.copy_(torch.arange(chosen.numel()).view(chosen.shape) % args[0].shape[-1])
    elif not targets:  # A skipped comparison finds nothing. Its memory would otherwise hold whatever was there before.
        for tensor in log.tensors_in(result):
            if tensor.dtype is torch.bool and tensor.numel() < _TINY_BYTES:
                _on_host(tensor).zero_()
    return result


def _skip_collective(op, real, keys, *args):
    if log.ENTRIES[-1]["bytes"] < _TINY_BYTES:
        return real.call_boxed(keys, *args)
    if log.ENTRIES[-1]["op"] == "all_gather" and log.ENTRIES[-1]["bytes"] <= _COUNTS_BYTES:
        for result, source in zip(log.tensors_in(args[0]), log.tensors_in(args[1])):
            _on_host(result).view(-1, source.numel()).copy_(_on_host(source).clone())
    work = torch._C._distributed_c10d.FakeWork().boxed()
    return work if len(op._schema.returns) == 1 else (args[0], work)


def _on_meta(value):
    if isinstance(value, Tensor) and (value.is_cuda or value.ndim):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def _on_host(value):
    """The same memory, as a CPU tensor."""
    cpu = torch.device("cpu")
    if not (isinstance(value, Tensor) and value.is_cuda):
        return cpu if isinstance(value, torch.device) else value
    span = sum((size - 1) * step for size, step in zip(value.shape, value.stride())) + 1 if value.numel() else 0
    storage = torch._C._construct_storage_from_data_pointer(value.data_ptr(), cpu, span * value.itemsize)
    return torch.empty(0, dtype=value.dtype, device=cpu).set_(storage, 0, value.shape, value.stride())


def _meta_results(op, args, kwargs):
    leaves = tree_leaves((args, kwargs))
    key = (op, *((leaf.shape, leaf.stride(), leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves))
    if key not in _shapes:
        _shapes[key] = op(*tree_map(_on_meta, args), **tree_map(_on_meta, kwargs))
    return _shapes[key]


def _allocate(like):
    if not isinstance(like, Tensor):
        return like
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cuda")
