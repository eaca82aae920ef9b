"""This module measures a model's expert layers for the planner, whether they are gathered or exchange tokens."""

from __future__ import annotations

import itertools
from typing import Any

from torch import nn

from zcompile.parallel.experts import layers
from zcompile.parallel.experts.kernel import operands_of, parameters_of
from zcompile.planning.experts import ExpertLoad
from zcompile.planning.trace import Trace
from zcompile.tensor.subclass import weight_of

_CHOICES = ("num_experts_per_tok", "top_k_experts", "moe_topk")  # Configs have these names for the router's k.


def load_of(root: nn.Module, trace: Trace) -> ExpertLoad | None:
    """Return the load of the step `trace`, or None if the model has no expert layers or its tokens are not known."""
    found: list[Any] = [module for module in root.modules() if layers.is_expert_layer(module)]
    if not found or not hasattr(root, "get_input_embeddings"):
        return None
    embedding = root.get_input_embeddings().weight  # type: ignore[operator]
    choices = next(filter(None, (getattr(found[0].config, name, None) for name in _CHOICES)), None)
    tokens = _tokens(embedding, trace)
    operands = {weight: part for layer in found for part in operands_of(layer) if (weight := weight_of(part))}
    if not (isinstance(choices, int) and tokens and operands):
        return None
    first = next(iter(operands))
    if first.comm.solo:
        return None
    matrices = [param for layer in found for param in parameters_of(layer).values() if param.ndim == 3]
    trained = [weight for weight, part in operands.items() if part.requires_grad]
    is_checkpointed = any(vars(module).get("gradient_checkpointing") is True for module in root.modules())
    row_dtype = first.model.options.wire_dtype(embedding.dtype)
    return ExpertLoad(
        mode=first.model.options.experts,
        divides=all(layers.divides(layer, first.comm.world) for layer in found),
        weights=frozenset(weight.id for weight in operands),
        layers=len(found),
        gathered=sum(weight.nbytes for weight in operands),
        reduced=sum(w.shard.layout.numel * w.gradient_route(w.wire_dtype)[0].itemsize for w in trained),
        row_bytes=len(found) * choices * embedding.shape[1] * row_dtype.itemsize,
        flops=2 * choices * sum(param.shape[1:].numel() for param in matrices),
        is_half=first.wire_dtype.itemsize < 4,
        recomputes=any(event.repeated for event in trace.events) or is_checkpointed,
        slowdown=first.comm.all_to_all_slowdown,
        tokens=tuple(-(-count // first.model.options.sequence_parallel) for count in tokens),
    )


def _tokens(embedding: nn.Parameter, trace: Trace) -> list[int]:
    """Return each micro-batch's number of tokens, from the size of the embeddings that the recorder saw for it.

    That costs a step nothing. A tied head uses the weight again at the end of a pass, and that use does not count.
    """
    if (weight := weight_of(embedding)) is None:
        return []
    forward = [event for event in trace.events if not event.backward and event.kind == "use"]
    sizes = []
    for event, following in itertools.pairwise(forward):
        if weight.id in event.weights and weight.id not in following.weights and not event.graph:
            sizes.append(event.size)
    return [size // (embedding.shape[1] * weight.usual_wire_dtype.itemsize) for size in sizes if size]
