"""A Triton kernel, as libraries of custom kernels have them. It takes raw pointers."""

import torch
import triton
import triton.language as tl


@triton.jit
def _double(source, result, count: tl.constexpr):
    places = tl.arange(0, count)
    tl.store(result + places, 2 * tl.load(source + places))


def doubled(tensor):
    result = torch.empty(tensor.shape, device=tensor.device)
    _double[(1,)](tensor, result, tensor.numel())
    return result
