"""This module computes a Hugging Face causal language model's loss in tiles, so that its full logits never exist."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from zcompile import compat, compiler
from zcompile.errors import ShardingError
from zcompile.runtime.context import runtime_of
from zcompile.tensor.subclass import weight_of
from zcompile.transforms import tiling, wrap


def is_language_model(module: nn.Module) -> bool:
    causal = type(module).__name__.endswith(("ForCausalLM", "LMHeadModel"))
    return causal and hasattr(type(module), "loss_function") and isinstance(getattr(module, "lm_head", None), nn.Module)


def is_causal(loss: Any) -> bool:
    """Say whether `loss` is transformers' own next-token loss, tiled or not."""
    tiled = isinstance(loss, functools.partial) and loss.func is _loss
    return getattr(loss.args[0] if tiled else loss, "__name__", None) == "ForCausalLMLoss"


class _Evaluation:
    loss_only = False


_evaluation = _Evaluation()


def wants_logits() -> bool:
    """Say whether a call with labels must also return its logits."""
    return not (torch.is_grad_enabled() or _evaluation.loss_only)


@contextlib.contextmanager
def loss_only() -> Iterator[None]:
    """Skip the logits while this context is active, for an evaluation that is known to discard them."""
    before = _evaluation.loss_only
    _evaluation.loss_only = True
    try:
        yield
    finally:
        _evaluation.loss_only = before


def install(model: Any, tokens: int) -> None:
    tiling.install(model.lm_head, tokens, _project)
    model.loss_function = functools.partial(_loss, model.loss_function)
    parameters = list(inspect.signature(type(model).forward).parameters)[1:]
    compat.dynamo.only_inlined(_without_logits.__code__)
    wrap.wrap(model, "_forward_inside_tiled_loss", functools.partial(_without_logits, parameters.index("labels")))


class _Logits:
    """The head returns a `_Logits` in place of the logits. It carries the hidden states to the tiled loss.

    A model that computes with it gets an error, and not a wrong loss.
    """

    def __init__(self, head: nn.Module, hidden: Tensor) -> None:
        self.head = head
        self.hidden = hidden
        self.autocast = tiling.autocast_dtype(hidden)

    def float(self) -> _Logits:
        return self

    @staticmethod
    def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise ShardingError(
            "This model uses or changes its logits outside its loss_function, so the loss cannot be tiled. "
            "Name only the MLPs in tile_modules."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Libraries probe for protocols under such names.
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        cls._refuse()

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __neg__ = __pow__ = __matmul__ = __getitem__ = __setitem__ = __lt__ = __gt__ = _refuse


def _without_logits(place: int, model: Any, inner: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call the model so that its loss is tiled and no logits exist.

    A call runs unchanged if it has no labels, or if gradients are off outside `loss_only`, because its caller needs
    the logits.
    """
    labels = args[place] if len(args) > place else kwargs.get("labels")
    if labels is None or wants_logits():
        return inner(*args, **kwargs)
    if not hasattr(model.lm_head, "_tiling"):
        raise ShardingError("lm_head has been replaced since it was tiled. Shard the model after replacing it.")
    state = model.lm_head._tiling
    state.deferring = True
    try:
        output = inner(*args, **kwargs)
    finally:
        state.deferring = False
    if isinstance(output, tuple):
        return tuple(None if isinstance(item, _Logits) else item for item in output)
    return type(output)(**{name: item for name, item in output.items() if not isinstance(item, _Logits)})


def _project(head: Any, inner: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return _Logits(head, args[0]) if head._tiling.deferring else inner(*args, **kwargs)


def _loss(plain: Callable[..., Tensor], logits: Any, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not isinstance(logits, _Logits):
        return plain(logits, labels, *args, **kwargs)
    ignored = kwargs.get("ignore_index", -100)
    targets = kwargs.get("shift_labels")
    count = kwargs.get("num_items_in_batch")
    if targets is None:
        targets = nn.functional.pad(labels[..., 1:], (0, 1), value=ignored)
    hidden = logits.hidden
    targets = targets.reshape(-1).to(hidden.device)
    losses = tiling.run(logits.head, hidden.reshape(-1, hidden.shape[-1]), logits.autocast, targets, ignored)
    if not compiler.is_compiling():
        _note_scratch(logits.head, len(targets))
    return losses.sum() / (targets.ne(ignored).sum() if count is None else count)


def _note_scratch(head: Any, tokens: int) -> None:
    """Tell the recorder of a tile's scratch memory: log-probabilities, their two gradients, and a weight gradient."""
    param = next(head.parameters())
    if weight := weight_of(param):
        gradients = param.requires_grad * (4 * param.numel() + weight.nbytes)
        runtime_of(weight).recorder.note_scratch(12 * min(tokens, head._tiling.tokens) * len(param) + gradients)
