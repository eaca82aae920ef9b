"""Tensors that wrap a sharded tensor, such as a DTensor whose local part is sharded in turn.

The rest of zcompile knows them only through `Extension`. A new kind implements that, and calls `register`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from zcompile.compat.storage import LocalPart
from zcompile.options import Options


class Extension(Protocol):
    """A *wrapper* is a tensor of the extension's kind. Its *inner* tensor is the one that gets sharded."""

    def check(self, name: str, wrapper: Any, options: Options) -> None:
        """Raise if the parameter cannot be sharded with these options."""

    def inner_parameter(self, wrapper: Tensor) -> nn.Parameter:
        """A parameter over the inner tensor, to be sharded."""

    def adopt(self, wrapper: Tensor, inner: Any) -> None:
        """Put `inner`, now sharded, into `wrapper`."""

    def like(self, wrapper: Tensor, inner: Tensor) -> Tensor:
        """Another inner tensor, such as a gradient, wrapped as `wrapper` is."""

    def rebuilder(self, wrapper: Any) -> Callable[[Tensor], Tensor]:
        """The same for a compiled graph, which traces the function that this returns."""

    def full_tensor(self, wrapper: Any, inner: Tensor) -> Tensor:
        """The plain value of `wrapper`, given its unsharded inner tensor."""

    def place_part(self, wrapper: Any, part: LocalPart) -> LocalPart:
        """A part of the inner tensor, as a part of what a checkpoint stores."""

    def is_tp_sharded(self, wrapper: Any) -> bool:
        """Whether other `tp` ranks hold other values of it."""

    def take_gradient_now(self, wrapper: Any) -> None:
        """Hand the gradient that autograd has left on `wrapper` to the reducer."""


class _Kind(NamedTuple):
    recognizes: Callable[[Any], bool]
    unwrap: Callable[[Any], Any]
    load: Callable[[], Extension]


_kinds: list[_Kind] = []


def register(recognizes: Callable[[Any], bool], unwrap: Callable[[Any], Any], load: Callable[[], Extension]) -> None:
    """`unwrap` returns any other value as it is. `load` is called only for a wrapper, so it may import slow modules."""
    _kinds.append(_Kind(recognizes, unwrap, load))


def extension_of(tensor: Any) -> Extension | None:
    return next((kind.load() for kind in _kinds if kind.recognizes(tensor)), None)


def inner_of(tensor: Any) -> Any:
    """A wrapper's inner tensor, or any other value itself."""
    for kind in _kinds:
        tensor = kind.unwrap(tensor)
    return tensor


def wrap_like(wrapper: Tensor, inner: Tensor) -> Tensor:
    """`inner`, wrapped as `wrapper` is, if that is one."""
    extension = extension_of(wrapper)
    return extension.like(wrapper, inner) if extension else inner
