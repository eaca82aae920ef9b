"""This module runs a causal language model's head and loss on slices, so that no rank has the logits of all tokens."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from zcompile.parallel.sequence import hooks
from zcompile.parallel.sequence.attention import names_used_by
from zcompile.parallel.sequence.backbone import Pass
from zcompile.parallel.sequence.calls import intercepted
from zcompile.transforms import tiled_loss

_LOSS = "_loss_function"


def can_split(model: Any, given: Mapping[str, Any]) -> bool:
    """Say whether the head and loss can run on slices. Otherwise each rank runs them on all tokens."""
    keeps_all = not isinstance(kept := given.get("logits_to_keep", 0), Tensor) and not kept
    head = getattr(model, "lm_head", None)
    # PEFT wraps the head in these attributes.
    inner = getattr(head, "base_layer", None) or getattr(head, "original_module", head)
    has_head = isinstance(inner, nn.Linear) and "loss_function" in names_used_by(model)
    return given.get("labels") is not None and keeps_all and has_head and tiled_loss.is_causal(model.loss_function)


def run(current: Pass, model: Any, inner: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Run the model with its head on slices.

    `inner` must return a `ModelOutput`. The output of this function has logits only in an evaluation that needs them.
    """
    tokens = 0

    def project(head: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        nonlocal tokens
        tokens = args[0].shape[1]
        current.record_nodes()
        return head(current.enter(current.slice_again(args[0])), *args[1:], **kwargs)

    own = vars(model).get(_LOSS)
    vars(model)[_LOSS] = functools.partial(_loss, current, model, model.loss_function)
    current.splits_head = True
    current.watched_hooks += hooks.watch(model.lm_head)
    try:
        with intercepted({model.lm_head: project}):
            output = inner(*args, **kwargs)
    finally:
        current.close()
        vars(model).pop(_LOSS)
        vars(model).update({} if own is None else {_LOSS: own})
    if not tokens or output.get("logits") is None:
        return output
    logits = current.slices.join(output["logits"], tokens, "the logits") if tiled_loss.wants_logits() else None
    return type(output)(**dict(output) | {"logits": logits})


def _loss(
    current: Pass, model: nn.Module, plain: Callable[..., Tensor], logits: Any, labels: Tensor, vocab_size: int,
    num_items_in_batch: Any = None, ignore_index: int = -100, shift_labels: Tensor | None = None, **kwargs: Any,
) -> Tensor:  # fmt: skip
    """Compute the loss of the full sequence from each rank's slice of the logits.

    The labels are shifted before they are sliced. Each rank divides its sum by the label count of the full sequence,
    and the results are added up. A mean over each slice would not work, since a slice may have no label.
    """
    current.inspect("the code from lm_head to the loss", model, logits)
    current.end_slices(at_loss=True)
    slices = current.slices
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    past_end = slices.places(shift_labels.shape[1]).to(shift_labels.device) >= shift_labels.shape[1]
    targets = slices.slice(shift_labels).masked_fill(past_end, ignore_index)
    count = shift_labels.ne(ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    own = {"num_items_in_batch": count, "ignore_index": ignore_index, "shift_labels": targets}
    return slices.stack(plain(logits, targets, vocab_size, **own), "the loss").sum(0)
