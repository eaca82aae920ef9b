"""This module says which functions Dynamo may trace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch
from packaging.version import InvalidVersion, Version

__all__ = ["disable", "enable", "is_compiling"]

_Function = TypeVar("_Function", bound=Callable[..., Any])

disable = torch.compiler.disable
is_compiling = torch.compiler.is_compiling


@overload
def enable(min_version: _Function) -> _Function: ...
@overload
def enable(min_version: str | None = None) -> Callable[[_Function], _Function]: ...
def enable(min_version: Any = None) -> Any:
    """Decorate a function so that Dynamo traces it only if torch is recent enough. Any rank may use this.

    Write either `@enable` or `@enable(min_version=...)`.

    Args:
        min_version: The oldest torch that may trace the function. Local, dev and rc builds count as their release.

    Raises:
        ValueError: `min_version` is not a version.
    """
    if callable(min_version):
        return min_version
    traced = min_version is None or _release(torch.__version__) >= _release(min_version)
    return lambda function: function if traced else disable(function)


def _release(version: str) -> Version:
    try:
        return Version(Version(version).base_version)
    except (InvalidVersion, TypeError) as error:
        raise ValueError(f"min_version must be a version such as '2.7.0', not {version!r}.") from error
