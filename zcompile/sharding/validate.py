"""This module refuses what cannot be sharded, before anything has changed."""

from __future__ import annotations

import itertools

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from zcompile import compat
from zcompile.comm.layout import is_dense
from zcompile.errors import ShardingError
from zcompile.options import Options
from zcompile.sharding import four_bit
from zcompile.tensor import packed
from zcompile.tensor.extension import extension_of
from zcompile.tensor.subclass import ShardedTensor, weight_of

REPLICATING = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def check_model(root: nn.Module, options: Options) -> None:
    if wrapper := next((module for module in root.modules() if isinstance(module, REPLICATING)), None):
        raise replicated(wrapper)
    spans = []
    for name, param in root.named_parameters():
        if hasattr(param, "ds_tensor"):
            raise ShardingError(
                f"{name} was built in DeepSpeed's own deepspeed.zero.Init, which keeps its values out of reach. "
                "Build the model in zcompile.deepspeed.zero.Init, or on the meta device."
            )
        if isinstance(param, ShardedTensor) or weight_of(param) or is_lazy(param):
            continue
        if extension := extension_of(param):
            extension.check(name, param, options)
            continue
        if packed.is_4bit(param):
            four_bit.check(name, param)
        parts = [part for part in packed.parts(param).values() if not isinstance(part, ShardedTensor)]
        if packed.is_packed(param) and not any(map(compat.tensors.is_wrapper, parts)):
            continue
        if compat.tensors.is_wrapper(param) or param.layout != torch.strided or param.is_quantized:
            raise ShardingError(
                f"{name} is a {type(param).__name__} ({param.layout}); only dense tensors, and frozen wrappers of "
                "them, can be sharded."
            )
        if param.numel() and is_dense(param) and not param.is_meta:
            spans.append((str(param.device), param.data_ptr(), param.data_ptr() + param.nbytes, name))
    spans.sort()
    for (device, _, end, name), (next_device, start, _, other) in itertools.pairwise(spans):
        if device == next_device and start < end:
            raise ShardingError(
                f"{name} and {other} are different parameters over the same memory, which sharding would part. "
                "To tie them, assign the same Parameter to both."
            )


def replicated(wrapper: nn.Module) -> ShardingError:
    return ShardingError(
        f"A sharded model averages its own gradients, and cannot be inside {type(wrapper).__name__}. Drop that "
        "wrapper. If a library added it, use zcompile.integrations.transformers.Trainer (or its TrainerMixin), or "
        "zcompile.integrations.accelerate.Accelerator."
    )
