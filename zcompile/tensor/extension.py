"""This module defines *extensions*: kinds of tensor that wrap a sharded tensor, such as DTensor.

The rest of zcompile knows an extension only through the `Extension` protocol. To add a kind, implement the protocol and
call `register`.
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
        """Return a parameter over the inner tensor, to be sharded."""

    def adopt(self, wrapper: Tensor, inner: Any) -> None:
        """Put `inner`, now sharded, into `wrapper`."""

    def like(self, wrapper: Tensor, inner: Tensor) -> Tensor:
        """Wrap another inner tensor, such as a gradient, as `wrapper` is wrapped."""

    def rebuilder(self, wrapper: Any) -> Callable[[Tensor], Tensor]:
        """Return a function that does the same as `like`, for a compiled graph to trace."""

    def full_tensor(self, wrapper: Any, inner: Tensor) -> Tensor:
        """Return the plain value of `wrapper`, given its unsharded inner tensor."""

    def place_part(self, wrapper: Any, part: LocalPart) -> LocalPart:
        """Translate `part` of the inner tensor into a part of the tensor that a checkpoint stores for `wrapper`."""

    def is_tp_sharded(self, wrapper: Any) -> bool:
        """Say whether the other `tp` ranks hold different values of `wrapper`."""

    def take_gradient_now(self, wrapper: Any) -> None:
        """Hand the gradient that autograd has left on `wrapper` to the reducer."""


class _Kind(NamedTuple):
    recognizes: Callable[[Any], bool]
    unwrap: Callable[[Any], Any]
    load: Callable[[], Extension]


_kinds: list[_Kind] = []


def register(recognizes: Callable[[Any], bool], unwrap: Callable[[Any], Any], load: Callable[[], Extension]) -> None:
    """Add a kind of wrapper.

    `recognizes` says whether a value is such a wrapper. `unwrap` returns a wrapper's inner tensor, and any other value
    unchanged. `load` returns the `Extension`. It is called only once a wrapper has been found, so it may be slow.
    """
    _kinds.append(_Kind(recognizes, unwrap, load))


def extension_of(tensor: Any) -> Extension | None:
    return next((kind.load() for kind in _kinds if kind.recognizes(tensor)), None)


def inner_of(tensor: Any) -> Any:
    """Return a wrapper's inner tensor, or any other value itself."""
    for kind in _kinds:
        tensor = kind.unwrap(tensor)
    return tensor


def wrap_like(wrapper: Tensor, inner: Tensor) -> Tensor:
    """Wrap `inner` as `wrapper` is wrapped. If `wrapper` belongs to no extension, return `inner` unchanged."""
    extension = extension_of(wrapper)
    return extension.like(wrapper, inner) if extension else inner
