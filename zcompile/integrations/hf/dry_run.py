"""Records a training step of a Hugging Face model as one rank of many, with no values and no cluster."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.utils.flop_counter import register_flop_formula

from zcompile import compat
from zcompile.planning.trace import Event, Trace
from zcompile.runtime.context import runtime_of
from zcompile.sharding.contexts import accumulating, sharded_weights
from zcompile.sharding.shard import shard

_ATTENTION = "zcompile_rehearsal"
_FULL = torch.float32.itemsize


def load_config(name: str) -> Any:
    """From a config file, a folder with one, or a model's name on the Hub."""
    if name.endswith(".json") and not Path(name).is_file():
        raise FileNotFoundError("there is no such file")
    return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def dry_run(
    config: Any, ranks: int, batch: tuple[int, int], micro_batches: int, dtype: torch.dtype, checkpointing: bool,
    stage: int,
) -> Trace:  # fmt: skip
    """A step with float32 shards and AdamW, computed in `dtype`. Equal blocks are compiled once."""
    transformers.AttentionInterface.register(_ATTENTION, _attention)
    config.use_cache = False
    # The meta device has no autocast, so the model is built in `dtype` and its float32 state is added afterwards.
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=_ATTENTION
        ).train()
    model.loss_type = model.loss_type or "ForCausalLM"
    if checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
        enable({"use_reentrant": False})
    with _fake_world(ranks), compat.side_effects_in_checkpoints():
        shard(model, compiler="aot_eager", stage=stage)
        for block in max((m for m in model.modules() if isinstance(m, nn.ModuleList)), key=len, default=()):
            block.compile(backend="zero3")
        tokens = torch.zeros(batch, dtype=torch.long, device="meta")
        for left in reversed(range(micro_batches)):
            with accumulating(model) if left else contextlib.nullcontext():
                model(input_ids=tokens, labels=tokens).loss.backward()
        trace = runtime_of(sharded_weights(model)[0]).recorder.so_far()
    assert trace is not None
    return _with_optimizer(trace, _FULL // dtype.itemsize)


@contextlib.contextmanager
def _fake_world(ranks: int) -> Iterator[None]:
    compat.register_fake_backend()
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Fused attention, as on an accelerator. On the meta device torch's own would keep every score."""
    return _fused(query, key, value).transpose(1, 2).contiguous(), None


# torch's fused operators count as random, and so cannot be recomputed on the meta device. These have only shapes.


@torch.library.custom_op("zcompile::rehearsed_attention", mutates_args=())
def _fused(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return query.new_empty((*query.shape[:-1], value.shape[-1]))


@torch.library.custom_op("zcompile::rehearsed_attention_backward", mutates_args=())
def _fused_backward(query: Tensor, key: Tensor, value: Tensor, result: Tensor, grad: Tensor) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in (query, key, value)]


def _flops(query: Any, key: Any, *others: Any, out_shape: Any) -> int:
    """Causal, so half of each product is skipped. The backward pass has five of them, where forward has two."""
    return math.prod(query) * key[-2] * (2 if len(others) == 1 else 5)


_fused.register_fake(lambda query, key, value: query.new_empty((*query.shape[:-1], value.shape[-1])))
_fused_backward.register_fake(lambda *tensors: [torch.empty_like(tensor) for tensor in tensors[:3]])
_fused.register_autograd(
    lambda ctx, grad: tuple(_fused_backward(*ctx.saved_tensors, grad)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, output),
)
register_flop_formula([torch.ops.zcompile.rehearsed_attention, torch.ops.zcompile.rehearsed_attention_backward])(_flops)


def _with_optimizer(trace: Trace, widening: int) -> Trace:
    narrow = sum(sizes.rows for sizes in trace.sizes.values())
    full = narrow * widening
    sizes = {
        weight: dataclasses.replace(old, rows=old.rows * widening, accumulated=old.accumulated * widening, frugal=False)
        for weight, old in trace.sizes.items()
    }
    # Shards and two moments throughout; in the update, also the gradients and a temporary of their size.
    update = Event("update", memory=narrow + 2 * full, traffic=8 * full)
    return dataclasses.replace(trace, events=[*trace.events, update], sizes=sizes, reserve=3 * full - narrow)
