"""This module tells the user when code that was to be compiled runs eagerly, and why.

Running eagerly does not change what the code computes.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

from zcompile import compat, compiler
from zcompile.logs import announce

_EAGERLY = "zcompile runs %s eagerly, because %s."
_NO_GRAPH = 'Dynamo captured no graph that reads its weights. TORCH_LOGS="graph_breaks" shows where it gave up'


class _Thread(threading.local):
    # A graph with weights sets this when it runs, and so does eager code that has given its own reason.
    accounted_for = False


thread = _Thread()


def run(name: str, reason: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the eager `function` of the model or block `name`, and log the `reason` the first time."""
    thread.accounted_for = True
    announce(_EAGERLY, name, reason)
    return function(*args, **kwargs)


def watched(name: str, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `compiled`, to log a line if its first call runs no graph with weights.

    Dynamo logs nothing when it falls back to eager code.
    """
    is_first_call = True

    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_first_call
        if not is_first_call or compiler.is_compiling() or compat.dynamo.is_forced_eager():
            return compiled(*args, **kwargs)
        is_first_call = False
        thread.accounted_for = False
        result = compiled(*args, **kwargs)
        if not thread.accounted_for:
            announce(_EAGERLY, name, _NO_GRAPH)
        return result

    return call
