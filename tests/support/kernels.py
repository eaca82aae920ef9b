"""Triton kernels, as libraries of custom kernels have them. They take raw pointers."""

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


def traceable(kernel):
    """Dynamo puts a launch in its graph, but knows only compiled kernels. This is one that runs in the interpreter."""
    if isinstance(kernel, triton.JITFunction):
        return kernel
    compiled = triton.JITFunction(kernel.fn)
    compiled.run = kernel.run
    return compiled


@traceable
@triton.jit
def _scale_rows(rows, weight, result, width: tl.constexpr):
    places, start = tl.arange(0, width), tl.program_id(0) * width
    tl.store(result + start + places, tl.load(rows + start + places) * tl.load(weight + places))


def scale_rows(rows, weight):
    rows, result = rows.contiguous(), torch.empty(rows.shape, device=rows.device)
    _scale_rows[(len(rows),)](rows, weight, result, rows.shape[1])
    return result


class ScaleRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, weight):
        ctx.save_for_backward(rows, weight)
        return scale_rows(rows, weight.contiguous())

    @staticmethod
    def backward(ctx, grad):
        rows, weight = ctx.saved_tensors
        return scale_rows(grad, weight), (grad * rows).sum(0)


@traceable
@triton.jit
def halve(values, count: tl.constexpr):
    places = tl.arange(0, count)
    tl.store(values + places, tl.load(values + places) / 2)
